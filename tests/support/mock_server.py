"""A server on loopback that speaks vLLM's, SGLang's or llama.cpp's protocol for a tiny model, and
misbehaves on demand."""

import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from cuelab import Request, Sampling

GENERATING = ("/v1/completions", "/generate", "/completion", "/v1/chat/completions")


class Rejected(Exception):
    """Raised while serving, with the status and the message to answer with."""


class MockServer:
    def __init__(self, engine, name, kind="vllm", tls=None):
        self.engine, self.name, self.kind = engine, name, kind
        self.weights = None  # the path behind the name, if it is not the name itself
        self.log = []  # (time, path, headers, body)
        self.fault = lambda number: None  # a completion's number -> what goes wrong with it
        self.edit = lambda path, body: body  # changes a request before it is served
        self.reply = lambda path, reply: reply  # changes the reply
        self.in_flight = self.most_in_flight = self.completions = 0
        self._lock, self._counting = threading.Lock(), threading.Lock()
        handler = type("Handler", (_Handler,), {"mock": self})
        server = type("Server", (ThreadingHTTPServer,), {"request_queue_size": 512})
        self._http = server(("127.0.0.1", 0), handler)
        self._http.handle_error = lambda *_: None  # clients hang up on stalls
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        if tls:
            self._http.socket = tls.wrap_socket(self._http.socket, server_side=True)
            self.url = self.url.replace("http:", "https:")
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._http.shutdown()
        self._http.server_close()
        with self._lock:  # an abandoned request may still be using the engine
            pass

    def bodies(self, path="/v1/completions"):
        return [body for _, where, _, body in self.log if where == path]

    def _generate(self, prompt, tokens, seed, settings):
        sampling = Sampling(
            settings["temperature"],
            settings["top_p"],
            tuple(settings.get("stop", ())),
            settings.get("ignore_eos", False),
        )
        [done] = self.engine.sample([Request(tuple(prompt), seed, tokens)], sampling)
        return list(done.token_ids), done.finish

    def _completions(self, body):
        prompt = body["prompt"]
        ids, finish = self._generate(prompt, body["max_tokens"], body["seed"], body)
        choice = {
            "text": self.engine.tokenizer.decode(ids),
            "finish_reason": finish,
            "logprobs": None,
        }
        if body.get("return_token_ids"):
            choice["token_ids"] = ids
        if body.get("echo"):
            [values] = self.engine.score([(prompt[:1], prompt[1:] + ids)])
            choice["logprobs"] = {"token_logprobs": [None, *values]}
        elif body.get("logprobs"):
            [top] = self.engine.next_tokens([prompt], body["logprobs"])
            choice["logprobs"] = {"top_logprobs": [{f"token_id:{t}": value for t, value in top}]}
        return {"choices": [choice], "usage": {"completion_tokens": len(ids)}}

    def _sglang(self, body):
        prompt, settings = body["input_ids"], body["sampling_params"]
        seed = settings.get("sampling_seed", 42)
        ids, finish = self._generate(prompt, settings["max_new_tokens"], seed, settings)
        about = {"finish_reason": {"type": finish}, "completion_tokens": len(ids)}
        if body.get("top_logprobs_num"):
            [top] = self.engine.next_tokens([prompt], body["top_logprobs_num"])
            about["output_top_logprobs"] = [[[value, t, None] for t, value in top]]
        if (start := body.get("logprob_start_len")) is not None:
            [values] = self.engine.score([(prompt[: start + 1], prompt[start + 1 :])])
            pairs = zip([None, *values], prompt[start:], strict=True)
            about["input_token_logprobs"] = [[value, t, None] for value, t in pairs]
        return {"output_ids": ids, "meta_info": about}

    def _llama_cpp(self, body):
        ids, finish = self._generate(body["prompt"], body["n_predict"], body["seed"], body)
        stop_type = {"stop": "eos", "length": "limit"}[finish]
        return {"tokens": ids, "tokens_predicted": len(ids), "stop_type": stop_type}

    def _chat(self, body):
        """Answers with the path of its weights, so that a reply shows which model gave it."""
        message = {"content": self.weights or self.name}
        return {"choices": [{"message": message, "finish_reason": "stop"}]}

    def _models(self, body):
        """As in the real servers, SGLang's and llama.cpp's cards do not show the weights."""
        card = {"id": self.name, "owned_by": self.kind, "max_model_len": 512}
        if self.kind == "sglang":
            card["root"] = self.name
        elif self.kind != "llamacpp":
            card["root"] = self.weights or self.name
        return {"data": [card]}

    def _model_info(self, body):
        return {"model_path": self.weights or self.name}

    def _props(self, body):
        limits = {"default_generation_settings": {"n_ctx": 512}, "total_slots": 2}
        return self._model_info(body) | limits

    def _tokenize(self, body):
        return {"tokens": self.engine.tokenizer.encode(body.get("prompt") or body["content"])}

    def serve(self, path, body):
        endpoints = {
            "/v1/models": self._models,
            "/model_info": self._model_info,
            "/props": self._props,
            "/tokenize": self._tokenize,
            "/v1/completions": self._completions,
            "/generate": self._sglang,
            "/completion": self._llama_cpp,
            "/v1/chat/completions": self._chat,
        }
        if path not in endpoints:
            raise Rejected(404, "not found")
        body = self.edit(path, body)
        with self._lock:
            reply = endpoints[path](body)
        return self.reply(path, reply)


class _Handler(BaseHTTPRequestHandler):
    mock: MockServer

    def log_message(self, *_):
        pass

    def _send(self, status, data, headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(data)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    def do_POST(self):
        mock, fault = self.mock, None
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        with mock._counting:
            mock.log.append((time.monotonic(), self.path, dict(self.headers), body))
            mock.in_flight += 1
            mock.most_in_flight = max(mock.most_in_flight, mock.in_flight)
            if self.path in GENERATING:
                mock.completions += 1
                fault = mock.fault(mock.completions)
        status = 200
        try:
            reply = mock.serve(self.path, body)
        except Rejected as rejection:
            status, message = rejection.args
            reply = {"error": message}
        data = json.dumps(reply, separators=(",", ":")).encode()
        with mock._counting:
            mock.in_flight -= 1
        match fault:
            case None:
                self._send(status, data)
            case "stall":
                time.sleep(3)
            case "torn":
                self._send(200, data[: len(data) // 2], {"Content-Length": len(data)})
            case "half":
                self._send(200, data[: len(data) // 2])
            case "empty":
                self._send(200, b'{"choices": []}')
            case "abort":
                self._send(
                    200, data.replace(b'"length"', b'"abort"').replace(b'"stop"', b'"abort"')
                )
            case (status, headers):
                said = f"no: {self.headers.get('Authorization')}"
                self._send(status, json.dumps({"error": {"message": said}}).encode(), headers)

    do_GET = do_POST

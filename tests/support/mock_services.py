"""Services on loopback that take only text, around a toy model that adds 100 to a number.

Each refuses a field, a value or a path that its real counterpart does not document. Together's
and Fireworks' are those of their Python clients (together 3.7, fireworks-ai 1.2), LM Studio's and
DeepSeek's those of their API references, and Ollama's those that version 0.24 was seen to take.
"""

import random
import re

from support.mock_server import MockServer, Rejected

NAME = "toy-instruct"
_TOKEN = re.compile(r" ?[A-Za-z]+|.", re.DOTALL)
_WORDS = "ant bee cat dog eel fox gnu hen".split()
_COMMON = {"model", "max_tokens", "temperature", "top_p", "stop"}
_COMMON |= {"frequency_penalty", "presence_penalty"}


def tokens_of(text):
    return _TOKEN.findall(text)


def toy_model(prompt, rng):
    """It is mostly right after the word Carefully, which it seldom begins with by itself."""
    if prompt.endswith("43, 44"):
        return ", 45, 46, 47"
    if prompt.endswith("43, 44,"):
        return " 45, 46, 47"
    if "Count from" in prompt:
        return "45, 46, 47" if "44" in prompt else "41, 42, 43"
    if "What is" not in prompt:
        return "".join(f" {rng.choice(_WORDS)}" for _ in range(12))
    question, so_far = re.split(r"<a>|\nAnswer:", prompt[prompt.rindex("What is") :], maxsplit=1)
    text = ""
    if not so_far:
        text = "Carefully" if rng.random() < 0.15 else "Quickly"
    truth = int(re.search(r"\d+", question)[0]) + 100
    is_right = rng.random() < (0.95 if "Carefully" in so_far + text else 0.15)
    return f"{text}, naïvely. Answer: {truth if is_right else truth + rng.randint(1, 30)}"


class MockService(MockServer):
    """`prefill` is what it does with a last message of the assistant's."""

    owner = "someone"
    model = NAME
    root = "/v1"
    fields = _COMMON | {"seed"}
    chat_fields = frozenset()
    most_stops = 4
    end_reason = "stop"

    def __init__(self, *, prefill="continues", has_completions=True, **more):
        super().__init__(None, self.model, **more)
        self.prefill = prefill
        self.has_completions = has_completions
        self.script = toy_model
        self.generated = 0  # tokens
        self._unseeded = random.Random(0)

    def listing(self):
        return {"data": [{"id": name, "owned_by": self.owner} for name in (self.name, "other")]}

    def unknown(self, path):
        raise Rejected(404, "not found")

    def check(self, body, allowed):
        if unknown := set(body) - self.fields - allowed:
            raise Rejected(400, f"unknown fields {sorted(unknown)}")
        if body["model"] != self.name:
            raise Rejected(404, "no such model")
        if len(body.get("stop", ())) > self.most_stops:
            raise Rejected(400, "too many stop sequences")
        if not 0 <= body.get("seed", 0) < 2**31:
            raise Rejected(400, "seed out of range")

    def generate(self, prompt, *, limit, seed, stops):
        """The text, the tokens that it took with any end token, and whether it stopped."""
        rng = self._unseeded if seed is None else random.Random(seed)
        tokens = [*tokens_of(self.script(prompt, rng)), ""]
        for count in range(1, min(len(tokens), limit) + 1):
            text = "".join(tokens[:count])
            found = [text.index(stop) for stop in stops if stop in text]
            if found:
                text = text[: min(found)]
                break
        self.generated += count
        return text, count, bool(found) or count == len(tokens)

    def _reply(self, prompt, body):
        text, count, stopped = self.generate(
            prompt, limit=body["max_tokens"], seed=body.get("seed"), stops=body.get("stop", ())
        )
        choice = {"text": text, "finish_reason": self.end_reason if stopped else "length"}
        usage = {"prompt_tokens": len(tokens_of(prompt)), "completion_tokens": count}
        return {"choices": [choice], "usage": usage}

    def goes_on(self, last):
        return self.prefill not in ("closes", "drops")

    def render(self, messages):
        *earlier, last = messages
        start = ""
        if last["role"] != "assistant" or (not self.goes_on(last) and self.prefill != "drops"):
            earlier.append(last)
        elif self.goes_on(last):
            start = last["content"].strip() if self.prefill == "trims" else last["content"]
        turns = [f"<{turn['role']}>{turn['content'].strip()}</>" for turn in earlier]
        return f"{''.join(turns)}<a>{start}"

    def chat(self, body):
        self.check(body, {"messages", *self.chat_fields})
        last = body["messages"][-1]
        if last["role"] == "assistant" and self.prefill == "refuses":
            raise Rejected(400, "the last message must be the user's")
        reply = self._reply(self.render(body["messages"]), body)
        [choice] = reply["choices"]
        text = choice.pop("text")
        if last["role"] == "assistant" and self.prefill == "echoes":
            text = last["content"] + text
        if self.prefill == "strips":
            text = text.strip()
        choice["message"] = {"role": "assistant", "content": text}
        return reply

    def answer(self, path, body):
        if path == self.root.replace("/beta", "/v1") + "/models":
            return self.listing()
        if path == f"{self.root}/chat/completions":
            return self.chat(body)
        if path == f"{self.root}/completions" and self.has_completions:
            self.check(body, {"prompt"})
            if not isinstance(body["prompt"], str):
                raise Rejected(400, "prompt must be a string")
            return self._reply(body["prompt"], body)
        return self.unknown(path)

    def serve(self, path, body):
        with self._lock:
            return self.reply(path, self.answer(path, self.edit(path, body)))


class Gateway(MockService):
    """Its endpoints are not under /v1, and it forbids every other path."""

    root = "/openai"

    def __init__(self, **options):
        super().__init__(**options)
        self.url += self.root

    def unknown(self, path):
        raise Rejected(403, "forbidden")


class Together(MockService):
    model = f"org/{NAME}"
    fields = _COMMON | {"seed", "top_k", "min_p", "repetition_penalty"}
    chat_fields = frozenset({"chat_template_kwargs"})
    end_reason = "eos"

    def listing(self):
        return [{"id": self.name, "type": "chat"}]

    def check(self, body, allowed):
        super().check(body, allowed)
        if body["temperature"] > 1:
            raise Rejected(400, "temperature must be from 0 to 1")


class Fireworks(MockService):
    model = f"accounts/fireworks/models/{NAME}"
    owner = "fireworks"
    root = "/inference/v1"
    fields = _COMMON | {"seed", "top_k", "min_p", "repetition_penalty", "reasoning_effort"}

    def __init__(self, **options):
        super().__init__(**options)
        self.url += self.root

    def check(self, body, allowed):
        super().check(body, allowed)
        if not 0 <= body.get("top_k", 50) <= 100:
            raise Rejected(400, "top_k must be from 0 to 100")


class DeepSeek(MockService):
    owner = "deepseek"
    root = "/beta"
    fields = _COMMON
    chat_fields = frozenset({"thinking"})
    most_stops = 16

    def goes_on(self, last):
        return last.get("prefix", False)

    def chat(self, body):
        reply = super().chat(body)
        if body.get("thinking") != {"type": "disabled"}:
            reply["choices"][0]["message"]["reasoning_content"] = "Hm."
        return reply


class LmStudio(MockService):
    """It ignores a field that it does not know, and counts one token too few at the limit."""

    owner = "organization_owner"

    def check(self, body, allowed):
        super().check(body, set(body))

    def unknown(self, path):
        return {"error": f"Unexpected endpoint or method. (GET {path})"}

    def _reply(self, prompt, body):
        reply = super()._reply(prompt, body)
        if reply["choices"][0]["finish_reason"] == "length":
            reply["usage"]["completion_tokens"] -= 1
        return reply


class Ollama(MockService):
    """`loops` is what it does after 30 repeats of a token: 0.24 breaks off, later versions fail."""

    model = "toy:instruct"
    owner = "library"

    def __init__(self, *, renders=True, loops="breaks off", **options):
        super().__init__(**options)
        self.renders = renders
        self.loops = loops
        self.digest = "1"
        self.thinks = False  # like Qwen3, whose template leaves it to the model to open <think>

    def _native(self, prompt, options):
        text, count, stopped = self.generate(
            prompt, limit=options["num_predict"], seed=options["seed"], stops=options["stop"]
        )
        reply = {"done": True, "done_reason": "stop" if stopped else "length", "eval_count": count}
        reply["prompt_eval_count"] = len(tokens_of(prompt))
        if looping := re.search(r"( \w+)\1{30}(?=\1)", text):
            if self.loops == "fails":
                raise Rejected(500, "prediction aborted, token repeat limit reached")
            text = text[: looping.end()]
            reply = {"done": False}
        return text, reply | {"logprobs": [{"token": token} for token in tokens_of(text)]}

    def answer(self, path, body):
        if path == "/api/tags":
            return {"models": [{"name": self.name, "digest": self.digest}]}
        if path == "/api/show":
            return {"template": "{{ if .Think }}<think>{{ end }}" if self.thinks else "{{ . }}"}
        if path == "/api/generate":
            prompt = body["prompt"]
            if not body.get("raw"):
                prompt = self.render([{"role": "user", "content": prompt}])
            text, reply = self._native(prompt, body["options"])
            return reply | {"response": text}
        if path == "/api/chat":
            prompt = self.render(body["messages"])
            if body.get("think") and not self.thinks:
                raise Rejected(400, "it does not support thinking")
            if self.thinks and body.get("think") is False:
                prompt += "<think></think>"
            if body.get("_debug_render_only") and self.renders:
                return {"done": False, "_debug_info": {"rendered_template": prompt}}
            text, reply = self._native(prompt, body["options"])
            return reply | {"message": {"role": "assistant", "content": text}}
        if path == "/v1/models":
            return self.listing()
        return self.unknown(path)

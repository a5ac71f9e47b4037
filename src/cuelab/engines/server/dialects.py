"""The requests and replies of each kind of server that takes token ids.

A dialect builds `Call`s and sends nothing itself. Every sampling setting is in each request, since
each server has defaults of its own. A request is for one rollout: `n` would give up each rollout's
own seed, and not every server honours it.
"""

from dataclasses import replace
from operator import itemgetter
from typing import Any

from cuelab.core.errors import CuelabError
from cuelab.core.types import Sampling
from cuelab.engines.protocol import Ids, NoProbabilities
from cuelab.engines.server.backend import Call
from cuelab.engines.stops import Stops
from cuelab.text.thinking import FORMATS
from cuelab.text.tokenizer import Tokenizer

_NO_PENALTIES = {"frequency_penalty": 0.0, "presence_penalty": 0.0, "min_p": 0.0}
_MAX_STOP_STRINGS = 4  # vLLM's limit; cuelab applies any others afterwards


def _require_candidates(count: int, k: int) -> None:
    if count < k:
        raise NoProbabilities(
            f"The server gave {count} of the {k} next-token probabilities asked for."
        )


def _likeliest(candidates: list[tuple[Any, Any]], k: int) -> list[tuple[int, float]]:
    """The best k pairs of a token and its log-probability."""
    pairs = [(int(token), float(logprob)) for token, logprob in candidates]
    pairs.sort(key=itemgetter(1), reverse=True)
    return pairs[:k]


def _last_logprobs(logprobs: list[Any], count: int) -> list[float]:
    last = logprobs[len(logprobs) - count :]
    if len(logprobs) < count or None in last:
        raise CuelabError("The server did not return a log-probability for every given token.")
    return list(map(float, last))


class OpenAI:
    """/v1/completions, with vLLM's extensions for token ids. The other dialects build on it."""

    name = "vllm"

    def __init__(
        self, *, model: str, tokenizer: Tokenizer, is_adapter: bool, vocabulary: int
    ) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.is_adapter = is_adapter
        self.retokenises = False  # set once a reply has come without ids
        self._vocabulary = vocabulary

    def open_ended_prompt(self) -> tuple[int, ...]:
        return self.tokenizer.encode_prompt("Some words at random:")

    def _checked(self, ids: Ids) -> list[int]:
        if not ids or min(ids) < 0 or max(ids) >= self._vocabulary:
            raise ValueError("no tokens, or ids outside the vocabulary")
        return list(ids)

    def tokenize(self, text: str) -> Call:
        body = {"model": self.model, "prompt": text, "add_special_tokens": False}
        return Call(path="/tokenize", body=body, read=itemgetter("tokens"))

    def _body(
        self, prompt: Ids, *, max_tokens: int = 1, temperature: float = 1.0, top_p: float = 1.0
    ) -> dict[str, Any]:
        """What every request to generate has."""
        return {
            "model": self.model,
            "prompt": list(prompt),
            "max_tokens": max_tokens,
            "n": 1,
            "temperature": temperature,
            "top_p": top_p,
            "top_k": -1,
            "repetition_penalty": 1.0,
            **_NO_PENALTIES,
            "add_special_tokens": False,
            "skip_special_tokens": False,
        }

    def complete(
        self, prompt: Ids, max_tokens: int, seed: int, sampling: Sampling, stops: Stops
    ) -> Call:
        def read(reply: Any) -> list[int]:
            [choice] = reply["choices"]
            if choice["finish_reason"] not in ("stop", "length"):
                raise ValueError(f"finish reason {choice['finish_reason']}")
            if choice.get("token_ids") is None:
                return self._checked(self._ids_from_text(choice, stops))
            usage = reply.get("usage") or {}
            if len(choice["token_ids"]) < usage.get("completion_tokens", 0):
                raise ValueError("tokens are missing")
            return self._checked(choice["token_ids"])

        body = self._body(
            prompt, max_tokens=max_tokens, temperature=sampling.temperature, top_p=sampling.top_p
        )
        body.update(
            seed=seed,
            stop=list(stops.strings[:_MAX_STOP_STRINGS]),
            stop_token_ids=sorted(stops.ids),
            include_stop_str_in_output=True,
            ignore_eos=sampling.ignore_eos,
            return_token_ids=True,
        )
        return Call(path="/v1/completions", body=body, read=read)

    def _ids_from_text(self, choice: Any, stops: Stops) -> list[int]:
        self.retokenises = True
        if any(form.closes in stops.strings for form in FORMATS):
            raise CuelabError(
                "--think-longer must see where the thinking ends, and this server returns no "
                "token ids."
            )
        ids = list(self.tokenizer.encode_continuation(choice["text"]))
        has_stop_string = any(stop in choice["text"] for stop in stops.strings)
        if choice["finish_reason"] == "stop" and not has_stop_string:
            ids += stops.end_ids[:1]  # the server left out what stopped it
        return ids

    def _token_id(self, token: str) -> int | None:
        """None if the server names a token by a text that is not exactly one token here."""
        if token.startswith("token_id:"):
            return int(token.removeprefix("token_id:"))
        if "\ufffd" in token:
            return None
        ids = self.tokenizer.encode_continuation(token)
        if len(ids) != 1:
            return None
        return ids[0]

    def next_tokens(self, prompt: Ids, k: int) -> Call:
        def read(reply: Any) -> list[tuple[int, float]]:
            logprobs = reply["choices"][0].get("logprobs") or {}
            top = (logprobs.get("top_logprobs") or [{}])[0]
            _require_candidates(len(top), k)
            candidates = []
            for token, logprob in top.items():
                token_id = self._token_id(token)
                if token_id is not None:
                    candidates.append((token_id, logprob))
            return _likeliest(candidates, k)

        # At temperature 1 it does not matter whether a server reports values before or after it.
        body = self._body(prompt, temperature=1.0)
        body.update(logprobs=k, return_tokens_as_token_ids=True, seed=0)
        return Call(path="/v1/completions", body=body, read=read)

    def score(self, prompt: Ids, continuation: Ids) -> Call:
        sequence = [*prompt, *continuation]

        def read(reply: Any) -> list[float]:
            logprobs = reply["choices"][0].get("logprobs") or {}
            values = logprobs.get("token_logprobs") or []
            # There must be one for each given token, and one for the token that was generated.
            given: list[Any] = []
            if len(values) == len(sequence) + 1:
                given = values[:-1]
            return _last_logprobs(given, len(continuation))

        body = self._body(sequence)
        body.update(echo=True, logprobs=1, seed=0)
        return Call(path="/v1/completions", body=body, read=read)


class Generic(OpenAI):
    """Any other server. It gets vLLM's requests, and may ignore the extensions."""

    name = "openai-compatible"


class SGLang(OpenAI):
    """/generate, because its /v1/completions need not return token ids."""

    name = "sglang"

    def _body(
        self, prompt: Ids, *, max_tokens: int = 1, temperature: float = 1.0, top_p: float = 1.0
    ) -> dict[str, Any]:
        parameters = {
            "max_new_tokens": max_tokens,
            "temperature": temperature,
            "top_p": top_p,
            "top_k": -1,
            "repetition_penalty": 1.0,
            **_NO_PENALTIES,
        }
        body: dict[str, Any] = {"input_ids": list(prompt), "sampling_params": parameters}
        if self.is_adapter:
            body["lora_path"] = self.model
        return body

    def complete(
        self, prompt: Ids, max_tokens: int, seed: int, sampling: Sampling, stops: Stops
    ) -> Call:
        def read(reply: Any) -> list[int]:
            ids = reply["output_ids"]
            generated = reply["meta_info"]["completion_tokens"]
            if reply["meta_info"]["finish_reason"]["type"] not in ("stop", "length"):
                raise ValueError("it was aborted")
            if len(ids) < generated and not stops.strings:
                raise ValueError("tokens are missing")
            return self._checked(ids[-generated:])

        body = self._body(
            prompt, max_tokens=max_tokens, temperature=sampling.temperature, top_p=sampling.top_p
        )
        body["sampling_params"].update(
            sampling_seed=seed % 2**31,
            stop=list(stops.strings),
            stop_token_ids=sorted(stops.ids),
            ignore_eos=sampling.ignore_eos,
            skip_special_tokens=False,
            no_stop_trim=True,
        )
        return Call(path="/generate", body=body, read=read)

    def next_tokens(self, prompt: Ids, k: int) -> Call:
        def read(reply: Any) -> list[tuple[int, float]]:
            [top] = reply["meta_info"].get("output_top_logprobs") or [[]]
            _require_candidates(len(top), k)
            return _likeliest([(token, logprob) for logprob, token, _ in top], k)

        body = self._body(prompt)
        body.update(return_logprob=True, top_logprobs_num=k)
        return Call(path="/generate", body=body, read=read)

    def score(self, prompt: Ids, continuation: Ids) -> Call:
        def read(reply: Any) -> list[float]:
            entries = reply["meta_info"].get("input_token_logprobs") or []
            return _last_logprobs([entry[0] for entry in entries], len(continuation))

        body = self._body([*prompt, *continuation])
        body.update(return_logprob=True, logprob_start_len=len(prompt) - 1)
        return Call(path="/generate", body=body, read=read)


class LlamaCpp(OpenAI):
    """/completion, because its /v1/completions drops the ids of tokens in a stop string."""

    name = "llama.cpp"

    def tokenize(self, text: str) -> Call:
        body = {"content": text, "add_special": False}
        return Call(path="/tokenize", body=body, read=itemgetter("tokens"))

    def _body(
        self, prompt: Ids, *, max_tokens: int = 1, temperature: float = 1.0, top_p: float = 1.0
    ) -> dict[str, Any]:
        return {
            "model": self.model,
            "prompt": list(prompt),
            "n_predict": max_tokens,
            "samplers": ["temperature", "top_p"],  # by default the temperature comes last
            "temperature": temperature,
            "top_p": top_p,
            "top_k": 0,
            "repeat_penalty": 1.0,
            "dynatemp_range": 0.0,
            "mirostat": 0,
            **_NO_PENALTIES,
            "ignore_eos": False,  # it would ban the token, which changes the distribution
            "cache_prompt": True,
            "return_tokens": True,
        }

    def complete(
        self, prompt: Ids, max_tokens: int, seed: int, sampling: Sampling, stops: Stops
    ) -> Call:
        def read(reply: Any) -> list[int]:
            if reply["stop_type"] not in ("eos", "word", "limit"):
                raise ValueError("it did not finish")
            if len(reply["tokens"]) < reply["tokens_predicted"]:
                raise ValueError("tokens are missing")
            return self._checked(reply["tokens"])

        body = self._body(
            prompt, max_tokens=max_tokens, temperature=sampling.temperature, top_p=sampling.top_p
        )
        # Its seeds have 32 bits, and the largest means a random one.
        body.update(seed=seed % (2**32 - 1), stop=stops.strings)
        return Call(path="/completion", body=body, read=read)

    def with_mask(self, call: Call, masked: Ids) -> Call:
        """A bias of false is minus infinity, and applies before any sampler."""
        return replace(call, body=call.body | {"logit_bias": [[token, False] for token in masked]})

    def next_tokens(self, prompt: Ids, k: int) -> Call:
        def read(reply: Any) -> list[tuple[int, float]]:
            first_position = (reply.get("completion_probabilities") or [{}])[0]
            top = first_position.get("top_logprobs", ())
            _require_candidates(len(top), k)
            return _likeliest([(entry["id"], entry["logprob"]) for entry in top], k)

        # It reports nothing if the token that it draws is half a character, so it is made to draw
        # a letter. The probabilities that it reports are from before that bias.
        letter = self.tokenizer.encode("a")[0]
        body = self._body(prompt, temperature=0.0)
        body.update(n_probs=k, post_sampling_probs=False, logit_bias=[[letter, 1000.0]], stop=[])
        return Call(path="/completion", body=body, read=read)

    def score(self, prompt: Ids, continuation: Ids) -> Call:
        raise CuelabError("llama.cpp's server cannot score given tokens. Use --engine embedded.")


# By the `owned_by` of a model's card.
DIALECTS: dict[str, type[OpenAI]] = {"vllm": OpenAI, "sglang": SGLang, "llamacpp": LlamaCpp}

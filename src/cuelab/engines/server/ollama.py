"""Ollama's own endpoints.

Those in OpenAI's form will not do: they put the chat template around a plain prompt, and cannot
switch off the top-k and the repetition penalty that a model has by default.
"""

from collections.abc import Mapping
from typing import Any

from cuelab.engines.server.backend import Call
from cuelab.engines.server.cards import Ask, Card, Facts
from cuelab.engines.server.services import Draw, Generated, Messages, PrefillStyle, Service

_NEUTRAL = {
    "top_k": 0,
    "min_p": 0.0,
    "typical_p": 1.0,
    "repeat_penalty": 1.0,
    "frequency_penalty": 0.0,
    "presence_penalty": 0.0,
}
# By default it drops the start of a text that outgrows the context, and says nothing.
_KEEP_THE_WHOLE_TEXT = {"truncate": False, "shift": False}


def read_tags(reply: Any) -> list[Card] | None:
    """The models in a reply to /api/tags, or None if the reply is not Ollama's."""
    if not isinstance(reply, dict) or not isinstance(reply.get("models"), list):
        return None
    if not all(isinstance(model, dict) and model.get("digest") for model in reply["models"]):
        return None
    return [model | {"id": model["name"]} for model in reply["models"]]


class Ollama(Service):
    """It serves one request at a time unless OLLAMA_NUM_PARALLEL says more."""

    name = "Ollama"
    concurrency = 4
    prefill_styles = ("plain",)
    caveat = (
        "For the models that it runs on llama.cpp, it applies top-p before the temperature. "
        "With --top-p 1 the order does not matter."
    )

    async def facts(self, ask: Ask) -> Facts:
        for card in await ask("/api/tags", None, read_tags) or ():
            if card["id"] == self.model:
                return {"digest": card["digest"]}  # of the weights, template and parameters
        return {"digest": "not listed"}

    def _body(self, draw: Draw) -> dict[str, Any]:
        options = {
            "num_predict": draw.max_tokens,
            "seed": draw.seed % 2**31,
            "temperature": draw.temperature,
            "top_p": draw.top_p,
            "stop": list(draw.stop),  # even if empty, to replace the model's own
            **_NEUTRAL,
        }
        # The log-probabilities are not used, but come with the text of each token.
        asked = {"model": self.model, "stream": False, "logprobs": True, "options": options}
        return asked | _KEEP_THE_WHOLE_TEXT

    def _read(self, reply: Any) -> Generated:
        message = reply.get("message") or {}
        pieces = tuple(entry["token"] for entry in reply.get("logprobs") or ())
        if reply["done"]:
            tokens = reply.get("eval_count", 0)
            if reply["done_reason"] not in ("stop", "length"):
                raise ValueError(f"done reason {reply['done_reason']}")
        elif pieces:
            tokens = len(pieces)  # it breaks off after some thirty repeats of one token
        else:
            raise ValueError("it did not finish")
        return Generated(
            text=message["content"] if message else reply["response"],
            tokens=tokens,
            stopped=reply.get("done_reason") == "stop",
            prompt_tokens=reply.get("prompt_eval_count"),
            pieces=pieces,
            reasoning=message.get("thinking") or reply.get("thinking") or "",
        )

    def complete(self, prompt: str, draw: Draw) -> Call:
        # With `raw`, `think` only decides whether the thinking is taken out of the text.
        body = self._body(draw) | {"prompt": prompt, "raw": True, "think": False}
        return Call(path="/api/generate", body=body, read=self._read)

    def chat_fields(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        fields = {}
        for variable, value in variables.items():
            if variable not in ("enable_thinking", "reasoning_effort"):
                raise self._cannot_set(variable)
            fields["think"] = value
        return fields

    def chat(
        self,
        messages: Messages,
        variables: Mapping[str, Any],
        draw: Draw,
        *,
        prefill: str = "",
        style: PrefillStyle = "plain",
    ) -> Call:
        if prefill:
            messages = [*messages, {"role": "assistant", "content": prefill}]
        body = self._body(draw) | self.chat_fields(variables) | {"messages": messages}
        return Call(path="/api/chat", body=body, read=self._read)

    def render(self, messages: Messages, variables: Mapping[str, Any]) -> Call:
        """The field is undocumented. A version without it generates one token, and gives None."""

        def read(reply: Any) -> str | None:
            return (reply.get("_debug_info") or {}).get("rendered_template")

        call = self.chat(messages, variables, Draw(max_tokens=1))
        return Call(path=call.path, body=call.body | {"_debug_render_only": True}, read=read)

    def template_source(self) -> Call:
        body = {"model": self.model}
        return Call(path="/api/show", body=body, read=lambda reply: reply.get("template", ""))

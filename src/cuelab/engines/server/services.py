"""The requests and replies of services that take text, in OpenAI's form.

The services differ in little: where their endpoints are, which fields switch their own sampling
defaults off, and how they are told to go on with the assistant's last message. Each gets only the
fields that it documents, because several refuse a request that has any other.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from cuelab.core.errors import CuelabError
from cuelab.engines.server.backend import Call
from cuelab.engines.server.cards import Ask, Facts, model_facts

Messages = list[dict[str, Any]]
# How a last message is marked as a prefill: not at all, by `prefix` in it, or by vLLM's fields.
PrefillStyle = Literal["plain", "prefix", "continue"]

_NO_TOP_K = {"top_k": -1, "min_p": 0.0, "repetition_penalty": 1.0}


@dataclass(frozen=True, slots=True, kw_only=True)
class Draw:
    """The settings of one request."""

    max_tokens: int
    seed: int = 0
    temperature: float = 0.0
    top_p: float = 1.0
    stop: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class Generated:
    """A reply. `tokens` is the service's count, and `pieces` their texts if it gives them."""

    text: str
    tokens: int
    stopped: bool  # at an end token or a stop string, and not at a limit
    prompt_tokens: int | None = None
    pieces: tuple[str, ...] | None = None
    reasoning: str = ""  # where a service takes the thinking out of the text


class Service:
    """Any service with OpenAI's endpoints. The others build on it."""

    name = "openai-compatible"
    is_hosted = False  # it charges, wherever it seems to be
    concurrency = 16
    most_stops: int | None = 4  # cuelab applies any others afterwards
    version = "/v1"
    neutral: ClassVar[Mapping[str, Any]] = {}
    takes_seeds = True
    takes_template_variables = False
    prefill_styles: tuple[PrefillStyle, ...] = ("plain", "prefix", "continue")
    caveat: str | None = "Any top-k or repetition penalty that it applies by default stays on."

    def __init__(self, model: str) -> None:
        self.model = model

    async def facts(self, ask: Ask) -> Facts:
        """All that it tells about the model, to notice when that changes."""
        return await model_facts(ask, name=self.model)

    def _body(self, draw: Draw) -> dict[str, Any]:
        body = {
            "model": self.model,
            "max_tokens": draw.max_tokens,
            "temperature": draw.temperature,
            "top_p": draw.top_p,
            "frequency_penalty": 0.0,
            "presence_penalty": 0.0,
            **self.neutral,
        }
        if self.takes_seeds:
            body["seed"] = draw.seed % 2**31
        if draw.stop:
            body["stop"] = list(draw.stop[: self.most_stops])
        return body

    def _read(self, reply: Any) -> Generated:
        [choice] = reply["choices"]
        reason = choice["finish_reason"]
        if reason == "content_filter":
            raise CuelabError("The service's content filter cut a response, so it has no score.")
        if reason not in ("stop", "eos", "length"):
            raise ValueError(f"finish reason {reason}")
        usage = reply.get("usage") or {}
        if usage.get("completion_tokens") is None:
            raise CuelabError("The service does not count its tokens, and cuelab has no tokenizer.")
        reasoning = ""
        if message := choice.get("message"):
            text = message.get("content") or ""
            reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
        else:
            text = choice["text"]
        if not isinstance(text, str) or not isinstance(reasoning, str):
            raise TypeError("its text is not a string")
        return Generated(
            text=text,
            tokens=int(usage["completion_tokens"]),
            stopped=reason != "length",
            prompt_tokens=usage.get("prompt_tokens"),
            reasoning=reasoning,
        )

    def complete(self, prompt: str, draw: Draw) -> Call:
        """Continue a text as it is. The reply is read as `Generated`."""
        body = self._body(draw) | {"prompt": prompt}
        return Call(path=f"{self.version}/completions", body=body, read=self._read)

    def chat_fields(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        """The fields that pass these variables to the chat template."""
        if not variables:
            return {}
        if not self.takes_template_variables:
            raise self._cannot_set(next(iter(variables)))
        return {"chat_template_kwargs": dict(variables)}

    def _cannot_set(self, variable: str) -> CuelabError:
        return CuelabError(f"The {self.name} service cannot be given the chat setting {variable}.")

    def chat(
        self,
        messages: Messages,
        variables: Mapping[str, Any],
        draw: Draw,
        *,
        prefill: str = "",
        style: PrefillStyle = "plain",
    ) -> Call:
        """Answer a conversation, or go on from `prefill`. The reply is read as `Generated`."""
        body = self._body(draw) | self.chat_fields(variables)
        if prefill:
            last: dict[str, Any] = {"role": "assistant", "content": prefill}
            if style == "prefix":
                last["prefix"] = True
            if style == "continue":
                body.update(continue_final_message=True, add_generation_prompt=False)
            messages = [*messages, last]
        body["messages"] = messages
        return Call(path=f"{self.version}/chat/completions", body=body, read=self._read)

    def render(self, messages: Messages, variables: Mapping[str, Any]) -> Call | None:
        """The reply is read as the text that the chat template writes. None if it cannot say."""
        return None

    def template_source(self) -> Call | None:
        """The reply is read as the chat template, which shows how the model marks its thinking."""
        return None


class Together(Service):
    """Its top_k has no documented value for off, so none is sent."""

    name = "Together"
    is_hosted = True
    neutral: ClassVar = {"min_p": 0.0, "repetition_penalty": 1.0}
    takes_template_variables = True
    prefill_styles = ("plain",)
    caveat = "Any top-k that it applies by default stays on."


class Fireworks(Service):
    """Its top_k runs from 0 to 100."""

    name = "Fireworks"
    is_hosted = True
    neutral: ClassVar = {"top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
    prefill_styles = ("plain",)
    caveat = None

    def chat_fields(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        fields = {}
        for variable, value in variables.items():
            if variable not in ("enable_thinking", "reasoning_effort"):
                raise self._cannot_set(variable)
            fields["reasoning_effort"] = value  # which takes true and false too
        return fields


class DeepSeek(Service):
    """Completions and prefills are under /beta."""

    name = "DeepSeek"
    is_hosted = True
    version = "/beta"
    takes_seeds = False
    prefill_styles = ("prefix",)
    caveat = "Its thinking mode is switched off, because that ignores the temperature."

    def chat_fields(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        for variable, value in variables.items():
            if variable != "enable_thinking" or value:
                raise self._cannot_set(variable)
        return {"thinking": {"type": "disabled"}}


class LmStudio(Service):
    """It documents no field for min-p."""

    name = "LM Studio"
    concurrency = 4
    neutral: ClassVar = {"top_k": 0, "repeat_penalty": 1.0, "min_p": 0.0}
    prefill_styles = ("plain",)
    caveat = (
        "It may keep the min-p that is set in the app, and may apply top-p before the temperature."
    )


class Vllm(Service):
    """For a model whose tokenizer cuelab cannot get."""

    name = "vllm"
    concurrency = 256
    neutral: ClassVar = _NO_TOP_K | {"skip_special_tokens": False}
    takes_template_variables = True
    prefill_styles = ("continue",)
    caveat = None


class SGLang(Vllm):
    """It takes vLLM's fields."""

    name = "sglang"


class LlamaCpp(Service):
    """For a GGUF file with no tokenizer on the Hub."""

    name = "llama.cpp"
    most_stops = None
    neutral: ClassVar = {
        "samplers": ["temperature", "top_p"],
        "dynatemp_range": 0.0,
        "mirostat": 0,
    }
    takes_template_variables = True
    prefill_styles = ("plain",)
    caveat = None

    def render(self, messages: Messages, variables: Mapping[str, Any]) -> Call:
        body = {"model": self.model, "messages": messages} | self.chat_fields(variables)
        return Call(path="/apply-template", body=body, read=lambda reply: reply["prompt"])

    def template_source(self) -> Call:
        return Call(path="/props", body=None, read=lambda reply: reply.get("chat_template", ""))


# By the `owned_by` of a model's card. Ollama's is the name of any account.
SERVICES: dict[str, type[Service]] = {
    "together": Together,
    "fireworks": Fireworks,
    "deepseek": DeepSeek,
    "organization_owner": LmStudio,
    "vllm": Vllm,
    "sglang": SGLang,
    "llamacpp": LlamaCpp,
}

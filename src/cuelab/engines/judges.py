"""Judges take text and return text: a model in this process, a chat endpoint, or a function."""

import logging
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from typing import Any, Protocol, runtime_checkable

from cuelab.core.errors import CuelabError
from cuelab.core.types import Request, Sampling
from cuelab.core.user_code import code_digest
from cuelab.core.wording import counted
from cuelab.engines.load import EngineSettings, is_engine, open_model
from cuelab.engines.protocol import Engine
from cuelab.engines.stops import Stops

log = logging.getLogger(__name__)

Prompts = Iterable[tuple[Any, str]]  # each with a tag of the caller's


@runtime_checkable
class Judge(Protocol):
    """Anything that replies to prompts with text."""

    @property
    def identity(self) -> dict[str, Any]:
        """What must stay the same for its replies to belong together."""

    def replies(self, prompts: Prompts) -> Iterator[tuple[Any, str]]:
        """Each prompt's tag and reply, in any order. A reply that was cut off is empty."""


def _announced(prompts: Prompts, max_tokens: int) -> Prompts:
    """Say the most that these prompts can use of a service that may charge."""
    listed = list(prompts)
    if listed:
        log.warning(
            "This asks the judge's service to generate at most %s, for %s of %s in all.",
            counted(len(listed) * max_tokens, "token"),
            counted(len(listed), "prompt"),
            counted(sum(len(prompt) for _, prompt in listed), "character"),
        )
    return listed


class FunctionJudge:
    """A Python function from a prompt to a reply."""

    def __init__(self, function: Callable[[str], str]) -> None:
        self._function = function
        code = code_digest(function)
        name = getattr(function, "__qualname__", type(function).__name__)
        if isinstance(function, partial) or name.endswith("<lambda>"):  # which all share a name
            name = f"function-{code[:6]}"
        self.identity = {"function": name, "code": code}

    def replies(self, prompts: Prompts) -> Iterator[tuple[Any, str]]:
        return ((tag, str(self._function(prompt))) for tag, prompt in prompts)


class ModelJudge:
    """Decodes greedily, through the chat template if there is one."""

    def __init__(self, engine: Engine, max_tokens: int) -> None:
        self._engine = engine
        self._max_tokens = max_tokens
        self._info = engine.info
        self._chats = bool(engine.tokenizer.chat_template)
        named = {name: getattr(self._info, name) for name in ("model", "revision", "adapter")}
        self.identity = named | {"max_tokens": max_tokens}

    def _request(self, tag: Any, prompt: str) -> Request:
        tokenizer = self._engine.tokenizer
        prompt = tokenizer.defuse(prompt)
        if self._chats:
            ids = tokenizer.encode(tokenizer.render_chat([{"role": "user", "content": prompt}]))
        else:
            ids = tokenizer.encode_prompt(f"{prompt}\nAnswer:")
        return Request(
            ids, 0, max(1, min(self._max_tokens, self._info.context - len(ids))), tag=tag
        )

    def replies(self, prompts: Prompts) -> Iterator[tuple[Any, str]]:
        if self._info.may_charge:
            prompts = _announced(prompts, self._max_tokens)
        sampling = Sampling(0, 1, () if self._chats else ("\n",))
        stops = Stops(self._engine.tokenizer, self._info.end_ids, sampling)
        for done in self._engine.sample((self._request(*pair) for pair in prompts), sampling):
            yield done.request.tag, stops.read(done.token_ids)[0] if done.finish == "stop" else ""


def _reply_text(reply: Any) -> str:
    choice = reply["choices"][0]
    text = choice["message"].get("content")
    if not isinstance(text, str) or choice.get("finish_reason") == "length":
        return ""
    return text


class ChatJudge:
    """Any server with OpenAI's /v1/chat/completions."""

    def __init__(
        self, url: str, *, model: str | None, max_tokens: int, concurrency: int, timeout: float
    ) -> None:
        from cuelab.engines.server.cards import served_models
        from cuelab.engines.server.transport import Transport, parse_url

        # One transport for its whole life, which notices if the server changes its model.
        self._transport = transport = Transport([url], patience=timeout)
        weakref.finalize(self, transport.close)
        transport.servers[0].slots = concurrency
        self._concurrency = concurrency
        self._timeout = timeout
        self._max_tokens = max_tokens
        if model is None:
            listing = transport.call("/v1/models", None, served_models, timeout)
            served = [name for name, _ in transport.start(listing).result()]
            if len(served) != 1:
                names = ", ".join(served[:20])
                raise CuelabError(f"{parse_url(url)} serves {names}. Choose with --served-model.")
            model = served[0]
        self.identity = {"model": model, "max_tokens": max_tokens}

    def replies(self, prompts: Prompts) -> Iterator[tuple[Any, str]]:
        transport = self._transport
        pending: dict[Future[str], Any] = {}
        if transport.may_charge:
            prompts = _announced(prompts, self._max_tokens)

        def finished() -> Iterator[tuple[Any, str]]:
            for future in wait(pending, return_when=FIRST_COMPLETED).done:
                yield pending.pop(future), future.result()

        try:
            for tag, prompt in prompts:
                messages = [{"role": "user", "content": prompt}]
                body = self.identity | {"messages": messages, "temperature": 0}
                call = transport.call("/v1/chat/completions", body, _reply_text, self._timeout)
                pending[transport.start(call)] = tag
                if len(pending) >= self._concurrency:
                    yield from finished()
            while pending:
                yield from finished()
        finally:
            for future in pending:
                future.cancel()


def open_judge(judge: Any, max_tokens: int, settings: EngineSettings) -> Judge:
    """From a model's name, a chat endpoint's URL, an engine or a function."""
    if isinstance(judge, Judge):
        return judge
    if isinstance(judge, str) and "://" in judge:
        return ChatJudge(
            judge,
            model=settings.served_model,
            max_tokens=max_tokens,
            concurrency=settings.concurrency or 8,
            timeout=settings.timeout or 120,
        )
    if callable(judge) and not is_engine(judge):
        return FunctionJudge(judge)
    return ModelJudge(open_model(judge, settings), max_tokens)

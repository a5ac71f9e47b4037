"""What the engine needs to know of a server, whether it takes token ids or text."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from cuelab.core.types import Sampling
from cuelab.engines.protocol import EngineInfo, Ids
from cuelab.engines.server.watch import ModelWatch
from cuelab.engines.stops import Stops
from cuelab.text.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True, kw_only=True)
class Call:
    """A request, and how to read its reply.

    `read` raises `ValueError` or the like if the reply is broken, so that the request is sent
    again. It raises `CuelabError` if the server cannot do what was asked.
    """

    path: str
    body: Any  # JSON to post, or None to get
    read: Callable[[Any], Any]


class Dialect(Protocol):
    """Words the engine's requests for one kind of server. It sends nothing itself."""

    @property
    def model(self) -> str:
        """What the server calls it."""

    @property
    def tokenizer(self) -> Tokenizer: ...

    @property
    def retokenises(self) -> bool:
        """Whether a reply has come without the token ids that were expected."""

    def open_ended_prompt(self) -> tuple[int, ...]:
        """One that could go on in many ways."""

    def complete(
        self, prompt: Ids, max_tokens: int, seed: int, sampling: Sampling, stops: Stops
    ) -> Call:
        """The reply is read as the generated token ids."""

    def next_tokens(self, prompt: Ids, k: int) -> Call:
        """The reply is read as the k likeliest next tokens and their log-probabilities."""

    def score(self, prompt: Ids, continuation: Ids) -> Call:
        """The reply is read as the log-probability of each token of the continuation."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Backend:
    """What one server turned out to be."""

    dialect: Dialect
    info: EngineInfo
    concurrency: int  # requests in flight, unless the user says
    watch: ModelWatch | None  # None if the server tells nothing about its model

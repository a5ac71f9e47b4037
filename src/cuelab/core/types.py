"""The records that pass between layers."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, Literal

from cuelab.core.errors import require_between
from cuelab.core.hashing import digest

Finish = Literal["stop", "length"]


@dataclass(frozen=True)
class Result:
    """What a command returns. The package's top level gives it its display."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class Problem:
    """A question, and whatever its task needs to grade an answer to it."""

    text: str
    answer: str = ""
    data: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def id(self) -> str:
        """Made from the content, so a problem keeps it in any file, in any order."""
        return digest("".join(self.text.split()))


@dataclass(frozen=True, slots=True)
class Grade:
    """`answer` is None when the response gives none. Equal answers have equal `key`s."""

    answer: str | None
    correct: bool
    key: str | None = None
    timed_out: bool = False
    malformed: bool = False  # the answer breaks the task's rules of form


@dataclass(frozen=True, slots=True)
class Sampling:
    """Everything that shapes the distribution. Temperature 0 is greedy."""

    temperature: float = 0.6
    top_p: float = 0.95
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        require_between("--temperature", self.temperature, 0, 100)
        if self.temperature:
            require_between("A --temperature other than 0", self.temperature, 0.01, 100)
        require_between("--top-p", self.top_p, 0, 1, above=True)


@dataclass(frozen=True, slots=True)
class Request:
    """One rollout to sample. `resumed` tokens were sampled earlier and count toward the cap."""

    prompt: tuple[int, ...]
    seed: int
    max_tokens: int
    resumed: tuple[int, ...] = ()
    tag: Any = None  # the caller's own
    logprobs: bool = False  # engines in this process then give those of the tokens drawn


@dataclass(frozen=True, slots=True)
class Completion:
    """`token_ids` are the generated ones, the resumed ones and the one that stopped it included."""

    request: Request
    token_ids: tuple[int, ...]
    finish: Finish
    logprobs: tuple[float, ...] = ()  # at the sampling temperature


@dataclass(frozen=True, slots=True)
class Cue:
    """A forced opening. The empty cue is the baseline."""

    text: str
    token_ids: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Rollout:
    problem: str
    condition: str
    cue: str
    sample: int
    token_ids: tuple[int, ...]  # generated only: no prompt, no cue
    text: str  # generated only, up to the stop
    finish: Finish
    stop: str | None  # the stop string or end token that ended it
    answer: str | None
    key: str | None
    correct: bool
    timed_out: bool  # the grader gave up on it
    checkpoint: int | None = None  # in training, the steps taken before it was sampled
    reward: float | None = None

"""The records that pass between layers."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Protocol

from cuelab.core.errors import require_between
from cuelab.core.hashing import digest

if TYPE_CHECKING:
    from cuelab.core.stats import Array

Finish = Literal["stop", "length"]
Spans = tuple[tuple[int, int], ...]  # each is a start and an end, as in a slice


@dataclass(frozen=True)
class Result:
    """What a command returns. The package's top level gives it its display."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True, slots=True)
class Message:
    """One turn of a conversation. `role` is system, user or assistant."""

    role: str
    content: str


@dataclass(frozen=True)
class Problem:
    """A question, and whatever its task needs to grade an answer to it.

    `answer` is the reference, or "" if there is none. In a conversation, `text` is the user's last
    turn and `history` the turns before it. `hint` follows the text in the prompt, and says what
    form the answer takes. `row` has all the columns of a problem that comes from a file.
    """

    text: str
    answer: str = ""
    data: Mapping[str, Any] = field(default_factory=dict)
    _: KW_ONLY
    history: tuple[Message, ...] = ()
    hint: str = ""
    row: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    stored_id: str | None = field(default=None, repr=False)  # in a run of format 1

    @cached_property
    def id(self) -> str:
        """A hash of all that the model sees, so a problem keeps it in any file, in any order."""
        turns = [[turn.role, turn.content] for turn in self.history]
        return self.stored_id or digest(self.text, turns, self.hint)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of what the user asks, without its spacing.

        It finds a problem that was seen elsewhere in another layout, and sets the order of a task.
        """
        asked = [turn.content for turn in self.history if turn.role == "user"]
        return digest("".join("".join([*asked, self.text]).split()))


@dataclass(frozen=True, slots=True, kw_only=True)
class Grade:
    """`answer` is None when the response gives none. Equal answers have equal `key`s.

    `score` runs from 0 to 1. It is None where nothing can say: the problem has no reference, or a
    judge's verdict could not be read.
    """

    answer: str | None
    score: float | None
    key: str | None = None
    timed_out: bool = False
    malformed: bool = False  # the answer breaks the task's rules of form

    @property
    def correct(self) -> bool | None:
        return None if self.score is None else self.score >= 1


@dataclass(frozen=True, slots=True)
class Sampling:
    """Everything that shapes the distribution. Temperature 0 is greedy."""

    temperature: float = 0.6
    top_p: float = 0.95
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    pause: tuple[str, ...] = ()  # where `sample_with_controls` looks at a rollout; not for engines

    def __post_init__(self) -> None:
        require_between("--temperature", self.temperature, 0, 100)
        if self.temperature:
            require_between("A --temperature other than 0", self.temperature, 0.01, 100)
        require_between("--top-p", self.top_p, 0, 1, above=True)


class TokenMask(Protocol):
    """The tokens that are ruled out at each step, before temperature and top-p apply.

    They depend on a state, which follows the text. `words` are those that it keeps out.
    """

    words: tuple[str, ...]

    def start(self, prompt: Sequence[int], resumed: Sequence[int] = ()) -> str:
        """The state in which a request's first new token is drawn."""

    def after(self, state: str, token: int) -> str: ...

    def masked(self, state: str) -> "Array":
        """Token ids, in ascending order. A state always gives the same array."""


@dataclass(frozen=True, slots=True, kw_only=True)
class ThinkingControl:
    """How `sample_with_controls` is to cut short or lengthen a rollout's thinking."""

    budget: int | None  # tokens after the opening delimiter
    longer: int  # how often the closing delimiter is replaced
    prefix: str  # what the prompt already holds of the response: an opening delimiter, and the cue
    closing: str = ""  # what the chat template puts between thinking and reply, if it shows that
    room: int  # the most tokens that the rollout may ever have, however it is paused


@dataclass(frozen=True, slots=True)
class Request:
    """One rollout to sample. `resumed` tokens were sampled earlier and count toward the cap."""

    prompt: tuple[int, ...]
    seed: int
    max_tokens: int
    resumed: tuple[int, ...] = ()
    tag: Any = None  # the caller's own
    logprobs: bool = False  # engines in this process then give those of the tokens drawn
    ban: TokenMask | None = None  # only for an engine whose info says that it `bans`
    thinking: ThinkingControl | None = None  # only through `sample_with_controls`
    forced: Spans = ()  # among the resumed tokens


@dataclass(frozen=True, slots=True)
class Completion:
    """`token_ids` are the generated ones, the resumed ones and the one that stopped it included."""

    request: Request
    token_ids: tuple[int, ...]
    finish: Finish
    logprobs: tuple[float, ...] = ()  # at the sampling temperature, with the ban; 0 if forced
    forced: Spans = ()  # tokens that a thinking control wrote in the model's place


@dataclass(frozen=True, slots=True)
class Cue:
    """A forced opening, with the token ids that spell it."""

    text: str
    token_ids: tuple[int, ...]


@dataclass(frozen=True, slots=True, kw_only=True)
class Rollout:
    """One response, as a run stores it. `problem` and `condition` are ids."""

    problem: str
    condition: str
    cue: str
    sample: int
    token_ids: tuple[int, ...]  # generated only: no prompt, no cue
    text: str  # generated only, up to the stop
    finish: Finish
    stop: str | None  # the stop string or end token that ended it
    forced: Spans = ()  # those of `token_ids` that a thinking control wrote in the model's place
    answer: str | None = None
    key: str | None = None
    correct: bool | None = None  # None where it has no score
    score: float | None = None  # from 0 to 1; it is correct if this is 1
    timed_out: bool = False  # the grader gave up on it
    checkpoint: int | None = None  # in training, the steps taken before it was sampled
    reward: float | None = None

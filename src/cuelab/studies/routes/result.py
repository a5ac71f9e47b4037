"""What a comparison of routes reports."""

from dataclasses import dataclass, field

from cuelab.core.stats import Interval
from cuelab.core.types import Result


@dataclass(frozen=True, slots=True)
class Likelier:
    """An opening that a route made more common."""

    opening: str
    change: float  # in its share of the answers, from no cue
    interval: Interval


@dataclass(frozen=True, slots=True)
class Route:
    """One route's accuracy and cost."""

    name: str
    detail: str
    accuracy: float | None
    interval: Interval | None
    gain: float | None  # over no cue, on the same problems
    gain_interval: Interval | None
    generated_tokens: int  # to answer the test problems
    tokens_per_answer: float
    tuning_tokens: int
    openings: list[Likelier]
    run: str
    votes: bool = False  # its answer to a problem is that of the majority of its rollouts
    tokens_change: float | None = None  # in the tokens of an answer, as a share of no cue's
    tokens_change_interval: Interval | None = None


@dataclass(frozen=True, slots=True)
class Ceiling:
    """pass@k with no cue: what a perfect judge could pick from k rollouts."""

    k: int
    accuracy: float | None
    interval: Interval | None
    tokens_per_answer: float


@dataclass(frozen=True)
class Routes(Result):
    """No cue comes first."""

    model: str
    task: str
    problems: int
    routes: list[Route]
    ceiling: list[Ceiling]
    message: str
    run: str
    notes: list[str] = field(default_factory=list)

"""What a priming study reports."""

from dataclasses import dataclass, field
from typing import Any, Literal

from cuelab.core.stats import Interval
from cuelab.core.types import Result

UNTRAINED = "untrained"
ZERO_SHOT = "zero-shot"
INSTRUCTION = "instruction"
# The labels of responses to a prompt with no examples, after training with them and before it.
REMOVED = "after, with no examples"
NEVER_SHOWN = "before, with no examples"
Verdict = Literal["higher", "lower", "no detectable difference", "floor"]


@dataclass(frozen=True, slots=True)
class Cell:
    """A model, named by the prompt that trained it, tested under a prompt."""

    task: str
    trained: str
    tested: str
    accuracy: float
    interval: Interval
    by_seed: list[float]
    capped: float
    measures: dict[str, float | None]  # sentences, depth, behaviours, copied and variety


@dataclass(frozen=True, slots=True)
class Contrast:
    """Between two cells, each (trained, tested), on the same problems."""

    question: str
    task: str
    first: tuple[str, str]
    second: tuple[str, str]
    difference: float
    interval: Interval
    verdict: Verdict
    tokens_change: float | None = None  # relative, so -0.4 is 40% fewer
    tokens_change_interval: Interval | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class StyleShares:
    """Of some responses, the share that follows each style, several of them, or none."""

    label: str
    problems: int
    shares: dict[str, float]
    intervals: dict[str, Interval]


@dataclass(frozen=True, slots=True, kw_only=True)
class Following:
    """The styles that responses follow under one prompt of several examples."""

    prompt: str
    stages: list[StyleShares]  # before, during and after training
    kinds: list[StyleShares]  # after training, by task and kind of problem
    message: str


@dataclass(frozen=True)
class Priming(Result):
    """Accuracy by training prompt and test prompt, and the paired differences between them."""

    model: str
    seeds: int
    problems: dict[str, int]  # by task; the first was trained on
    cells: list[Cell]
    contrasts: list[Contrast]
    curves: dict[str, list[list[dict[str, Any]]]]  # by prompt and seed, the training steps
    message: str
    notes: list[str]
    run: str
    kinds: dict[str, str] = field(default_factory=dict)  # of answer, by task
    styles: list[Following] = field(default_factory=list)

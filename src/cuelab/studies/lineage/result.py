"""What a lineage reports: a marker's use at each stage of a model's training, and the verdict.

The fields of these records are the keys of `cuelab lineage --json`.
"""

from dataclasses import dataclass
from typing import Literal

from cuelab.core.stats import Interval
from cuelab.core.types import Result
from cuelab.traces.usage import MarkerUse

Verdict = Literal["coined", "multiplied", "reduced", "no detectable change"]


@dataclass(frozen=True, slots=True)
class Drift:
    """How far a stage's contexts for the marker are from those of the stage where RL began."""

    occurrences: int
    divergence: float  # Jensen-Shannon, in bits
    interval: Interval
    floor: float  # the mean divergence between random halves of that earlier stage
    p_value: float  # from a permutation test over responses
    shares: list[float]  # of the clusters


@dataclass(frozen=True, slots=True)
class Stage:
    """The marker's use at one stage, with all of the stage's sources and seeds together."""

    name: str
    sources: list[str]
    texts: int
    problems: int
    tokens: int
    accuracy: float | None
    accuracy_interval: Interval | None
    marker: MarkerUse
    initial_interval: Interval | None  # of the share that opens its sentence
    canonical_interval: Interval | None  # of the share that is capitalised, with a comma after it
    per_1k_by_seed: list[float]  # empty unless there are several seeds
    drift: Drift | None = None


@dataclass(frozen=True)
class Finding:
    """Where a marker arrived, and what training did to its rate.

    `ratio` is the last stage's rate divided by the rate where RL began. There and in its interval,
    None stands for a value that is infinite or undefined.
    """

    stages: list[Stage]
    arrived: str | None  # the first stage that has the marker
    verdict: Verdict
    ratio: float | None
    ratio_interval: tuple[float, float | None]
    message: str


@dataclass(frozen=True)
class Lineage(Finding, Result):
    """The finding for all benchmarks together, and for each one."""

    word: str
    threshold: float
    rl_from: str
    benchmarks: dict[str, Finding]  # where there are several
    notes: list[str]
    generated_tokens: int
    run: str

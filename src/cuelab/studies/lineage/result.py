"""What a lineage reports."""

from dataclasses import dataclass
from typing import Literal

from cuelab.core.stats import Interval
from cuelab.core.types import Result
from cuelab.traces.usage import MarkerUse

Verdict = Literal["coined", "multiplied", "reduced", "no detectable change"]


@dataclass(frozen=True, slots=True)
class Drift:
    """Of a stage's usage from that of the stage where RL began, in bits."""

    occurrences: int
    divergence: float
    interval: Interval
    floor: float
    p_value: float  # of so large a divergence, with responses dealt to the two stages at random
    shares: list[float]  # of the clusters


@dataclass(frozen=True, slots=True)
class Stage:
    name: str
    sources: list[str]
    texts: int
    problems: int
    tokens: int
    accuracy: float | None
    accuracy_interval: Interval | None
    marker: MarkerUse
    initial_interval: Interval | None
    canonical_interval: Interval | None
    per_1k_by_seed: list[float]
    drift: Drift | None = None


@dataclass(frozen=True)
class Finding:
    """`ratio` is the last stage's rate over that where RL began. None is unbounded or undefined."""

    stages: list[Stage]
    arrived: str | None  # the first stage that has the marker
    verdict: Verdict
    ratio: float | None
    ratio_interval: tuple[float, float | None]
    message: str


@dataclass(frozen=True)
class Lineage(Finding, Result):
    """The findings at the top are of all the benchmarks together."""

    word: str
    threshold: float
    rl_from: str
    benchmarks: dict[str, Finding]  # where there are several
    notes: list[str]
    generated_tokens: int
    run: str

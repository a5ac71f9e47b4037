"""What a lineage reports: a marker's use at each stage of a model's training, and the verdict.

The fields of these records are the keys of `cuelab lineage --json`.
"""

from dataclasses import dataclass, field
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
    window: int = 6144  # the most tokens before an occurrence that the encoder read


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


@dataclass(frozen=True, slots=True, kw_only=True)
class CueAtStage:
    """How likely one stage is to open with a cue, and what forcing the cue adds there."""

    stage: str
    problems: int
    probability: float | None  # the mean over problems, at temperature 1
    probability_interval: Interval | None
    accuracy: float | None  # with no cue
    cued_accuracy: float | None
    gain: float | None
    gain_interval: Interval | None
    tokens_change: float | None  # relative to no cue, so -0.4 is 40% fewer
    tokens_change_interval: Interval | None


@dataclass(frozen=True, slots=True, kw_only=True)
class CueLineage:
    """A cue at each stage that is a model. The changes are from where RL began to the last."""

    cue: str
    stages: list[CueAtStage]
    probability_change: float | None
    probability_change_interval: Interval | None
    gain_change: float | None
    gain_change_interval: Interval | None
    message: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Indices:
    """How often the marker and a revision share a sentence, at one stage and by one rater."""

    stage: str
    rater: str
    sentences: int
    marked: int  # the sentences that hold the marker
    marked_labels: int  # those of them that the rater labelled
    revision_given_marker: float | None
    revision_given_marker_interval: Interval | None
    marker_given_revision: float | None
    marker_given_revision_interval: Interval | None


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
    cues: list[CueLineage] = field(default_factory=list)
    indices: list[Indices] = field(default_factory=list)

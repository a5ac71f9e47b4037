"""What these studies report: accuracies, each against its own baseline."""

from dataclasses import dataclass, field

from cuelab.core.conditions import Condition
from cuelab.core.stats import Interval
from cuelab.core.types import Result
from cuelab.evaluation.sampler import Rollouts
from cuelab.evaluation.scores import Estimate, score
from cuelab.studies.study import Study


@dataclass(frozen=True, slots=True, kw_only=True)
class Trial:
    """One way of giving the cue, on one task."""

    name: str
    task: str
    accuracy: float | None
    interval: Interval | None
    gain: float | None  # over no cue on the same problems
    gain_interval: Interval | None
    detail: str
    run: str
    cue: str | None  # that its rollouts have; None if each has its own
    tokens_change: float | None = None  # relative to no cue, so -0.4 is 40% fewer
    tokens_change_interval: Interval | None = None

    @property
    def helps(self) -> bool:
        return bool(self.gain_interval and self.gain_interval[0] > 0)

    @property
    def hurts(self) -> bool:
        return bool(self.gain_interval and self.gain_interval[1] < 0)


def trial(
    study: Study,
    name: str,
    task: str,
    rollouts: Rollouts,
    baseline: Rollouts | None = None,
    *,
    cue: str | None,
    detail: str = "",
) -> Trial:
    """Score the rollouts, and cite them as "TASK / NAME"."""
    study.cite(f"{task} / {name}", rollouts)
    found = score(Condition(), rollouts, baseline)
    tokens = Estimate(found.tokens_change, found.tokens_change_interval)
    if cue is None:  # Its rollouts have prefixes of their own, which their lengths leave out.
        tokens = Estimate(None, None)
    return Trial(
        name=name,
        task=task,
        accuracy=found.accuracy,
        interval=found.interval,
        gain=found.gain,
        gain_interval=found.gain_interval,
        detail=detail,
        run=rollouts[0][0].run,
        cue=cue,
        tokens_change=tokens.mean,
        tokens_change_interval=tokens.interval,
    )


@dataclass(frozen=True, kw_only=True)
class CueEffects(Result):
    """The result of `implant` and `transfer`."""

    title: str
    trials: list[Trial]
    figures: dict[str, float] = field(default_factory=dict)
    message: str
    model: str | None = None  # the folder of an edited model
    notes: list[str] = field(default_factory=list)
    run: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Insertion:
    """One cue at one place, on the responses that reach it.

    Where `cue` is "", nothing was inserted. Each change is from that row of the same place.
    """

    place: str
    cue: str
    problems: int
    rollouts: int
    accuracy: float | None
    interval: Interval | None
    mean_tokens: float  # after the place
    capped: float
    revision: float | None  # the share in which one follows within three sentences
    revision_interval: Interval | None
    gain: float | None = None
    gain_interval: Interval | None = None
    tokens_change: float | None = None  # relative, so -0.4 is 40% fewer
    tokens_change_interval: Interval | None = None
    revision_change: float | None = None
    revision_change_interval: Interval | None = None
    # These two allow for the number of comparisons, and are None where no change is shown.
    verdict: str | None = None  # helps or hurts
    revision_verdict: str | None = None  # more or less


@dataclass(frozen=True, kw_only=True)
class Insertions(CueEffects):
    """The result of `insert`.

    `trials` score all responses, where one that does not reach a place stands as it is.
    `insertions` compare like with like, on the responses that do reach it.
    """

    insertions: list[Insertion] = field(default_factory=list)

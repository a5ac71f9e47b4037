"""What these studies report: accuracies, each against its own baseline."""

from dataclasses import dataclass

from cuelab.core.stats import Interval
from cuelab.core.types import Result
from cuelab.evaluation.scores import Rollouts, score


@dataclass(frozen=True, slots=True)
class Trial:
    name: str
    task: str
    accuracy: float
    interval: Interval
    gain: float | None  # over no cue on the same problems
    gain_interval: Interval | None
    detail: str
    run: str
    cue: str | None  # that its rollouts have; None if each has its own

    @property
    def helps(self) -> bool:
        return bool(self.gain_interval and self.gain_interval[0] > 0)

    @property
    def hurts(self) -> bool:
        return bool(self.gain_interval and self.gain_interval[1] < 0)


def trial(
    name: str,
    task: str,
    rollouts: Rollouts,
    plain: Rollouts,
    run: object,
    cue: str | None,
    detail: str = "",
) -> Trial:
    found = score("", (), rollouts, None if rollouts is plain else plain)
    return Trial(
        name,
        task,
        found.accuracy,
        found.interval,
        found.gain,
        found.gain_interval,
        detail,
        str(run),
        cue,
    )


@dataclass(frozen=True)
class CueEffects(Result):
    title: str
    trials: list[Trial]
    figures: dict[str, float]
    message: str
    model: str | None  # the folder of an edited model
    run: str

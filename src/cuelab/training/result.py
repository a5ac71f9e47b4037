"""What a training run reports."""

from dataclasses import dataclass
from typing import Any

from cuelab.core.stats import Interval
from cuelab.core.types import Result
from cuelab.evaluation.scores import Score


@dataclass(frozen=True, slots=True, kw_only=True)
class HeldOutReward:
    """The mean of the user's own reward on held-out problems, and its paired change."""

    before: float
    after: float
    change: float
    interval: Interval


@dataclass(frozen=True, kw_only=True)
class Training(Result):
    """A run's steps, its last checkpoint, and its held-out scores."""

    model: str
    task: str
    steps: list[dict[str, Any]]
    adapter: str  # the last checkpoint, which is a whole model if all the weights were trained
    before: Score | None  # on held-out problems, under the prompt that was trained
    after: Score | None
    held_out_reward: HeldOutReward | None = None
    memory: float  # the estimate, in GB for each process
    notes: list[str]
    run: str

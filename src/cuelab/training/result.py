"""What a training run reports."""

from dataclasses import dataclass
from typing import Any

from cuelab.core.stats import Interval
from cuelab.core.types import Result
from cuelab.evaluation.scores import Score

LEGEND = (
    "flat: groups with no signal. depth, and the shares that verify, backtrack, set subgoals and "
    "work backwards, are rule-based proxies, which copied words can inflate."
)
_COLUMNS = {
    "reward": ("reward", ".3f"),
    "no_signal": ("flat", ".0%"),
    "tokens": ("tokens", ".0f"),
    "sentences": ("sent.", ".1f"),
    "depth": ("depth", ".1f"),
    "verification": ("verify", ".0%"),
    "backtracking": ("backtr", ".0%"),
    "subgoals": ("subgl", ".0%"),
    "backward chaining": ("backw", ".0%"),
    "copied": ("copied", ".0%"),
}


def step_cells(row: dict[str, Any]) -> dict[str, str]:
    """A step's main figures, by short heading."""
    cells = {"step": str(row["step"])}
    for name, (title, form) in _COLUMNS.items():
        if row.get(name) is not None:
            cells[title] = f"{row[name]:{form}}"
    if row["reward"] is None:
        cells["loss"] = f"{row['loss']:.3f}"
        return cells
    cells["wait"] = f"{row['markers']['wait']:.2f}"
    if watched := list(row["cue_probability"].values()):
        cells["P(cue)"] = f"{watched[0]:.3f}"
    return cells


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

"""What a training run reports."""

from dataclasses import dataclass
from typing import Any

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
    cells |= {
        title: f"{row[n]:{form}}" for n, (title, form) in _COLUMNS.items() if row.get(n) is not None
    }
    if row["reward"] is None:
        return cells | {"loss": f"{row['loss']:.3f}"}
    cells["wait"] = f"{row['markers']['wait']:.2f}"
    watched = list(row["cue_probability"].values())
    return cells | ({"P(cue)": f"{watched[0]:.3f}"} if watched else {})


@dataclass(frozen=True)
class Training(Result):
    model: str
    task: str
    steps: list[dict[str, Any]]
    adapter: str  # the last checkpoint, which is a whole model if all the weights were trained
    before: Score | None  # on held-out problems, under the prompt that was trained
    after: Score | None
    memory: float  # the estimate, in GB for each process
    notes: list[str]
    run: str

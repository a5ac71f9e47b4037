"""The live table on standard error, and the trackers."""

import logging
from typing import Any

from cuelab.evaluation.progress import duration
from cuelab.runs import Run
from cuelab.tasks.task import PUZZLE_KINDS
from cuelab.training.distributed import Distributed
from cuelab.training.measures import flat

log = logging.getLogger(__name__)

_HEADER_EVERY = 25  # rows
_PAUSE = 1.0  # seconds of training, at least, between rows
_LONGEST_PAUSE = 60.0
_ROWS = 50  # in a whole run, unless that would leave a longer pause

# By a step's key: the heading and the format.
_COLUMNS = {
    "reward": ("reward", ".3f"),
    "no_signal": ("no signal", ".0%"),
    "capped": ("cut off", ".0%"),
    "tokens": ("tokens", ".0f"),
    "copied": ("copied", ".0%"),
}
_PUZZLE_COLUMNS = {
    "depth": ("depth", ".1f"),
    "verification": ("verifies", ".0%"),
    "backtracking": ("backtracks", ".0%"),
    "subgoals": ("subgoals", ".0%"),
    "backward chaining": ("backwards", ".0%"),
}
_PUZZLE_LEGEND = (
    "Depth, and the shares that verify, backtrack, set subgoals and work backwards, are found by "
    "rules. Words that are copied from an example can inflate them."
)


def _cells(row: dict[str, Any], columns: dict[str, tuple[str, str]]) -> dict[str, str]:
    """A step's main figures, by heading."""
    cells = {"step": str(row["step"])}
    for name, (heading, form) in columns.items():
        if row.get(name) is not None:
            cells[heading] = f"{row[name]:{form}}"
    if row["reward"] is None:
        cells["loss"] = f"{row['loss']:.3f}"
        return cells
    cells["wait/1k"] = f"{row['markers']['wait']:.2f}"
    if watched := list(row["cue_probability"].values()):
        cells["P(cue)"] = f"{watched[0]:.3f}"
    return cells


class Monitor:
    """Shows a row of the table now and then, and logs every row to the trackers."""

    def __init__(self, distributed: Distributed, run: Run, total: int) -> None:
        self._accelerator = distributed.accelerator
        self._total = total
        self._shown = 0
        self._unshown = _LONGEST_PAUSE
        self._shown_step = 0
        self._columns = dict(_COLUMNS)
        if run.manifest.kind in PUZZLE_KINDS:
            self._columns |= _PUZZLE_COLUMNS
        self._accelerator.project_configuration.logging_dir = str(run.path)
        settings = {
            name: value if isinstance(value, int | float | str) else str(value)
            for name, value in run.settings.items()
        }
        wandb = {"name": run.path.name, "dir": str(run.path)}
        self._accelerator.init_trackers("cuelab", settings, {"wandb": wandb})

    def add(self, row: dict[str, Any]) -> None:
        self._accelerator.log(flat(row), step=row["step"])
        self._unshown += row["seconds"]
        is_due = row["step"] - self._shown_step >= self._total / _ROWS
        if self._unshown < (_PAUSE if is_due else _LONGEST_PAUSE):
            return
        cells = _cells(row, self._columns)
        cells["left"] = duration(row["seconds"] * (self._total - row["step"] - 1))
        if not self._shown and "depth" in cells:
            log.info("%s", _PUZZLE_LEGEND)
        if self._shown % _HEADER_EVERY == 0:
            log.info("%s", " ".join(f"{title:>6}" for title in cells))
        log.info("%s", " ".join(f"{text:>{max(len(title), 6)}}" for title, text in cells.items()))
        self._shown += 1
        self._shown_step = row["step"]
        self._unshown = 0.0

    def close(self) -> None:
        for tracker in self._accelerator.trackers:
            tracker.finish()

"""The live table on standard error, and the trackers."""

import logging
from pathlib import Path
from typing import Any

from cuelab.evaluation.progress import duration
from cuelab.training.distributed import Distributed
from cuelab.training.measures import flat
from cuelab.training.result import LEGEND, step_cells

log = logging.getLogger(__name__)

_HEADER_EVERY = 25  # rows
_PAUSE = 1.0  # seconds of training, at least, between rows


class Monitor:
    """Shows a row of the table now and then, and logs every row to the trackers."""

    def __init__(
        self, distributed: Distributed, run: Path, total: int, settings: dict[str, Any]
    ) -> None:
        self._accelerator = distributed.accelerator
        self._total = total
        self._shown = 0
        self._unshown = _PAUSE
        self._accelerator.project_configuration.logging_dir = str(run)
        plain = {k: v if isinstance(v, int | float | str) else str(v) for k, v in settings.items()}
        self._accelerator.init_trackers(
            "cuelab", plain, {"wandb": {"name": run.name, "dir": str(run)}}
        )

    def add(self, row: dict[str, Any]) -> None:
        self._accelerator.log(flat(row), step=row["step"])
        self._unshown += row["seconds"]
        if self._unshown < _PAUSE:
            return
        cells = step_cells(row) | {
            "left": duration(row["seconds"] * (self._total - row["step"] - 1))
        }
        if not self._shown and "depth" in row:
            log.info("%s", LEGEND)
        if self._shown % _HEADER_EVERY == 0:
            log.info("%s", " ".join(f"{title:>6}" for title in cells))
        log.info("%s", " ".join(f"{text:>{max(len(title), 6)}}" for title, text in cells.items()))
        self._shown += 1
        self._unshown = 0.0

    def close(self) -> None:
        for tracker in self._accelerator.trackers:
            tracker.finish()

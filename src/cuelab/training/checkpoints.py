"""A run's checkpoints. Each appears whole or not at all."""

import os
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cuelab.evaluation.seen import TrainingHistory
from cuelab.runs.files import writing
from cuelab.training.distributed import Distributed
from cuelab.training.policy import OPTIMISER, Policy

_SECONDS = 60  # of training that a crash may cost, unless saving takes over a twentieth of that


def _step_of(folder: Path) -> int:
    return int(folder.name.removeprefix("step-"))


def latest(run: Path) -> tuple[int, Path | None]:
    found = max(run.glob("checkpoints/step-*"), key=_step_of, default=None)
    if found is None:
        return 0, None
    return _step_of(found), found


class Checkpoints:
    """Saves the last step and `every` so many, and meanwhile a temporary one to resume from."""

    def __init__(
        self,
        *,
        run: Path,
        policy: Policy,
        history: Callable[[int], TrainingHistory],
        tokenizer: Any,
        distributed: Distributed,
        every: int | None,
    ) -> None:
        self._folder = run / "checkpoints"
        self._policy = policy
        self._history = history
        self._tokenizer = tokenizer
        self._distributed = distributed
        self._every = every
        self._due = time.monotonic() + _SECONDS

    def after(self, steps: int, *, last: bool) -> None:
        kept = last or bool(self._every and steps % self._every == 0)
        if not self._distributed.broadcast(kept or time.monotonic() > self._due):
            return
        began = time.monotonic()
        partial = self._folder / ".partial"
        with writing(self._folder):
            if self._distributed.is_main_process:
                shutil.rmtree(partial, ignore_errors=True)
            self._policy.save(partial, optimiser=True)
            if self._distributed.is_main_process:
                self._publish(partial, steps, kept)
        self._due = time.monotonic() + max(_SECONDS, 20 * (time.monotonic() - began))

    def _publish(self, partial: Path, steps: int, kept: bool) -> None:
        self._tokenizer.save_pretrained(partial)
        self._history(steps).write(partial)
        if not kept:
            (partial / ".temporary").touch()
        for path in filter(Path.is_file, partial.iterdir()):
            with path.open("ab") as file:
                os.fsync(file.fileno())
        earlier = list(self._folder.glob("step-*"))
        partial.rename(self._folder / f"step-{steps:06}")
        for folder in earlier:
            (folder / OPTIMISER).unlink(missing_ok=True)
            if (folder / ".temporary").exists():
                shutil.rmtree(folder.rename(partial))

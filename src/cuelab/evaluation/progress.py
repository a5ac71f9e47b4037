"""A progress bar on standard error, and an early estimate of the time."""

import logging
import time

from rich import progress
from rich.console import Console

log = logging.getLogger(__name__)

_BATCH = 256


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


class Progress:
    """Counts rollouts. Where there is no terminal or notebook, it logs a line now and then."""

    def __init__(self) -> None:
        console = Console(stderr=True)
        self._live = console.is_terminal or console.is_jupyter
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}"),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn("rollouts, {task.fields[rate]:,.0f} tokens/s"),
            progress.TextColumn("{task.fields[left]}"),
            console=console,
            transient=True,
            refresh_per_second=2,
            disable=not self._live,
        )
        self._task = self._bar.add_task("", total=0, rate=0.0, left="")
        self._stage = ""
        self._done = 0
        self._total = 0
        self._later = 0
        self._tokens = 0
        self._began = 0.0
        self._speak_at = 10.0

    def plan(self, stage: str, later: int = 0) -> None:
        """Name the work now starting, and the most rollouts that may follow it."""
        self._stage = stage
        self._later = later

    def begin(self, rollouts: int) -> None:
        self._total = self._done + rollouts + self._later
        self._began = self._began or time.monotonic()
        self._bar.update(self._task, description=self._stage, total=self._total)
        if self._live:
            self._bar.start()

    def advance(self, tokens: int) -> None:
        self._done += 1
        self._tokens += tokens
        elapsed = time.monotonic() - self._began
        left = ""
        # Until a batch's worth has finished, most of the work done is in unfinished rollouts.
        if self._done >= _BATCH or elapsed > 120:
            bound = "up to" if self._later or self._done < 4 * _BATCH else "about"
            left = f"{bound} {duration(elapsed / self._done * (self._total - self._done))} left"
        rate = self._tokens / max(elapsed, 1e-3)
        self._bar.update(self._task, completed=self._done, rate=rate, left=left)
        if left and not self._live and elapsed > self._speak_at and self._done < self._total:
            self._speak_at = elapsed + max(60, elapsed / 10)
            log.info("%s: %d of %d rollouts, %s.", self._stage, self._done, self._total, left)

    def close(self) -> None:
        if self._live:
            self._bar.stop()

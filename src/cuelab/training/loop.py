"""The loop that every kind of training shares: resume, step, log, save."""

import logging
import shutil
import time
from pathlib import Path
from typing import Any, Protocol

from cuelab.core.errors import CuelabError
from cuelab.core.types import Rollout
from cuelab.evaluation.seen import TrainingHistory
from cuelab.runs import Run
from cuelab.training.checkpoints import Checkpoints, latest
from cuelab.training.distributed import Distributed
from cuelab.training.monitor import Monitor
from cuelab.training.policy import Policy
from cuelab.training.recipe import TrainSettings

log = logging.getLogger(__name__)


class Method(Protocol):
    """GRPO, or supervised training."""

    @property
    def policy(self) -> Policy: ...

    def history(self, steps: int) -> TrainingHistory:
        """What the model has been trained on after so many steps."""

    def step(self, step: int) -> tuple[dict[str, Any], list[Rollout]]: ...


def steps_done(folder: Path, total: int) -> int:
    done, _ = latest(folder)
    if done > total:
        raise CuelabError(
            f"{folder} has trained for {done} steps. Raise --steps, or choose a new --out."
        )
    return done


def run_steps(
    method: Method,
    *,
    distributed: Distributed,
    recipe: TrainSettings,
    folder: Path,
    run: Run | None,
    total: int,
    tokenizer: Any,
) -> None:
    """Only the main process has the `run`."""
    done, checkpoint = latest(folder)
    if checkpoint:
        log.info("Going on after step %d.", done)
        method.policy.restore(checkpoint)
    checkpoints = Checkpoints(
        run=folder,
        policy=method.policy,
        history=method.history,
        tokenizer=tokenizer,
        distributed=distributed,
        every=recipe.save_every,
    )
    monitor = None
    if run:
        run.roll_back(done)
        run.write_table("steps", run.stored_rows("steps")[:done])
        monitor = Monitor(distributed, run, total)
    try:
        for step in range(done, total):
            began = time.perf_counter()
            measured, rollouts = method.step(step)
            if run and monitor:
                for rollout in rollouts:
                    run.add(rollout)
                row = {"step": step, **measured, "seconds": time.perf_counter() - began}
                run.add_row("steps", row)
                monitor.add(row)
            checkpoints.after(step + 1, last=step + 1 == total)
    finally:
        if monitor:
            monitor.close()
            shutil.rmtree(folder / ".sampled", ignore_errors=True)

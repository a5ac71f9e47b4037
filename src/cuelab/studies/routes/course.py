"""What every route is given, and what it hands back."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from cuelab.core import stats
from cuelab.core.stats import Array
from cuelab.core.types import Cue, Problem
from cuelab.engines import Engine
from cuelab.evaluation.conditions import NO_CUE
from cuelab.evaluation.options import Options
from cuelab.evaluation.sampler import Sampler
from cuelab.evaluation.scores import Rollouts, accuracies
from cuelab.evaluation.setup import Setup
from cuelab.runs import Run
from cuelab.runs.log import Record
from cuelab.studies.compare.arms import after_cue
from cuelab.tasks import Task
from cuelab.tasks.templates import Template


@dataclass(frozen=True, kw_only=True)
class Efforts:
    tuning_problems: int = 64
    """Problems on which routes are tuned or trained, none of which they are tested on."""
    branches: int = 10
    """First tokens that CoT-decoding tries."""
    power: float = 4.0
    """The exponent of power sampling. Its control samples at one over this."""
    power_steps: int = 10
    """Metropolis-Hastings steps after each block."""
    block: int = 192
    """Tokens that power sampling adds at a time."""
    perturbations: int = 80
    """Noisy models to try. As many as --rollouts are kept, and vote."""
    steps: int | None = None
    """GRPO steps (20 of 8 problems on a CPU; on a GPU, as in the presets)."""
    lr: float | None = None
    """The learning rate of GRPO with true rewards (its preset's)."""
    random_lr: float | None = None
    """The learning rate of GRPO with random rewards (its preset's)."""


@dataclass(frozen=True, slots=True)
class Outcome:
    right: Array  # [P]
    openings: list[list[tuple[int, ...]]]  # [P][answers], their first two tokens
    tokens: int  # generated to answer
    answers: int  # to each problem, which those tokens bought
    run: Path
    tuning_tokens: int = 0
    detail: str = ""


def tokens_in(records: Rollouts | Run) -> int:
    rows = [records.records.values()] if isinstance(records, Run) else records
    return sum(record.tokens for row in rows for record in row)


def opening(run: Run, record: Record) -> tuple[int, ...]:
    return (*run.manifest["conditions"][record.condition]["cue_ids"], *record.opening)[:2]


def each(run: Run, rollouts: Rollouts) -> Outcome:
    """Every rollout is an answer."""
    openings = [[opening(run, record) for record in row] for row in rollouts]
    return Outcome(accuracies(rollouts), openings, tokens_in(rollouts), len(rollouts[0]), run.path)


def voted(run: Run, rollouts: Rollouts) -> Outcome:
    """A problem's rollouts vote. The openings are those of the rollouts on the winning side."""
    right = [stats.vote([r.key for r in row], [r.correct for r in row]) for row in rollouts]
    openings = []
    for row in rollouts:
        support = [sum(r.key == other.key for other in row) * (r.key is not None) for r in row]
        openings.append(
            [opening(run, r) for r, n in zip(row, support, strict=True) if n == max(support)]
        )
    return Outcome(np.array(right), openings, tokens_in(rollouts), 1, run.path)


@dataclass
class Course:
    engine: Engine
    model: str | None  # its name, if it can be loaded again
    engine_options: Mapping[str, Any]
    task: Task
    tuning: Sequence[Problem]
    rest: Sequence[Problem]  # all that are not tested on, the tuning ones first
    test: Sequence[Problem]
    rollouts: int
    cue: str | None
    efforts: Efforts
    options: Options  # with the cap, and the study's folder
    template: Template

    def folder(self, name: str) -> Path:
        return Path(self.options.out or "", name)

    @contextmanager
    def sampler(
        self,
        name: str,
        engine: Engine | None = None,
        template: Template | None = None,
        settings: Mapping[str, Any] | None = None,
        **sampling: Any,
    ) -> Iterator[Sampler]:
        """On a run of the route's own, whose `settings` guard it."""
        options = replace(
            self.options, template=None, example=(), system=None, out=self.folder(name), **sampling
        )
        setup = Setup(engine or self.engine, [self.task], options, 0, template or self.template)
        with setup.open("routes", [*self.tuning, *self.test], **(settings or {})) as sampler:
            sampler.progress.plan(name)
            yield sampler

    def answer(self, sampler: Sampler, cue: Cue = NO_CUE) -> Outcome:
        return each(sampler.run, after_cue(sampler, self.test, self.rollouts, cue))

    @cached_property
    def plain(self) -> tuple[Run, Rollouts]:
        with self.sampler("no-cue") as sampler:
            return sampler.run, after_cue(sampler, self.test, self.rollouts)

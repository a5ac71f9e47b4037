"""What every route is given, and what it hands back."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from cuelab.core.conditions import Condition
from cuelab.core.errors import require_between, require_count
from cuelab.core.identity import Identity
from cuelab.core.settings import Settings, option_name, setting
from cuelab.core.stats import Array
from cuelab.core.types import Problem
from cuelab.engines import Engine
from cuelab.engines.load import EngineSettings, Model
from cuelab.evaluation.experiment import Experiment
from cuelab.evaluation.sampler import Rollouts, Sampler
from cuelab.evaluation.scores import accuracies, voting
from cuelab.runs import Run
from cuelab.runs.log import Record
from cuelab.studies.study import Study
from cuelab.tasks import Task


@dataclass(frozen=True, kw_only=True)
class Efforts(Settings):
    """The routes."""

    tuning_problems: int = setting(
        64, "Problems on which routes are tuned, none of which they are tested on."
    )
    branches: int = setting(10, "First tokens that CoT-decoding tries.", identity=False)
    power: float = setting(
        4.0,
        "The exponent of power sampling. Its control samples at a temperature of one over this.",
    )
    power_steps: int = setting(10, "Metropolis-Hastings steps after each block.")
    block: int = setting(192, "Tokens that power sampling adds at a time.")
    perturbations: int = setting(
        80, "Noisy models to try. As many as --rollouts are kept, and vote.", identity=False
    )
    steps: int | None = setting(
        None, "GRPO steps (20 of 8 problems on a CPU; on a GPU, as in the presets).", identity=False
    )
    lr: float | None = setting(None, "The learning rate of GRPO with true rewards (its preset's).")
    random_lr: float | None = setting(
        None, "The learning rate of GRPO with random rewards (its preset's)."
    )

    def __post_init__(self) -> None:
        for name in ("tuning_problems", "branches", "block", "perturbations", "steps"):
            require_count(option_name(name), getattr(self, name), most=100_000)
        require_count("--power-steps", self.power_steps, 0, 1000)
        require_between("--power", self.power, 1, 100)


@dataclass(frozen=True, slots=True, kw_only=True)
class Outcome:
    """How one route did on the test problems."""

    right: Array  # [P]
    rollouts: Rollouts  # all that went into its answers
    openings: list[list[tuple[int, ...]]]  # [P][answers]: their first two tokens
    spent: Array  # [P]: the tokens generated to answer
    answers: int  # to each problem, which those tokens bought
    tuning_tokens: int = 0
    detail: str = ""
    votes: bool = False  # a problem's rollouts give one answer, by majority

    @property
    def tokens(self) -> int:
        return int(self.spent.sum())


def tokens_by_problem(rollouts: Rollouts) -> Array:
    return np.array([sum(record.tokens for record in row) for row in rollouts])


def tokens_in(rollouts: Rollouts) -> int:
    return int(tokens_by_problem(rollouts).sum())


def tokens_of(run: Run) -> int:
    return sum(record.tokens for record in run.records.values())


def opening(run: Run, record: Record) -> tuple[int, ...]:
    return (*(run.manifest.conditions[record.condition].cue_ids or ()), *record.opening)[:2]


def each(run: Run, rollouts: Rollouts) -> Outcome:
    """Every rollout is an answer."""
    return Outcome(
        right=accuracies(rollouts),
        rollouts=rollouts,
        openings=[[opening(run, record) for record in row] for row in rollouts],
        spent=tokens_by_problem(rollouts),
        answers=len(rollouts[0]),
    )


def voted(run: Run, rollouts: Rollouts) -> Outcome:
    """A problem's rollouts vote. The openings are those of the rollouts on the winning side."""
    openings = []
    for row in rollouts:
        votes = Counter[str | None](record.key for record in row if record.key is not None)
        most = max(votes.values(), default=0)
        openings.append([opening(run, record) for record in row if votes[record.key] == most])
    return Outcome(
        right=voting(len(rollouts[0]), rollouts),
        rollouts=rollouts,
        openings=openings,
        spent=tokens_by_problem(rollouts),
        answers=1,
        votes=True,
    )


@dataclass(kw_only=True)
class RouteContext:
    """`training` holds the `tuning` problems and more. None of them is in `test`."""

    study: Study
    model: Model
    engine: Engine
    engine_settings: EngineSettings
    task: Task
    baseline: Condition
    tuning: Sequence[Problem]
    training: Sequence[Problem]
    test: Sequence[Problem]
    rollouts: int
    cue: str | None
    efforts: Efforts

    @contextmanager
    def open(
        self,
        name: str,
        engine: Engine | None = None,
        identity: Identity | None = None,
        **changes: Any,
    ) -> Iterator[tuple[Experiment, Sampler]]:
        """A run of the route's own. `changes` are to the study's settings."""
        experiment = self.study.experiment(
            name,
            engine or self.engine,
            self.task,
            baseline=self.baseline,
            identity=identity,
            **changes,
        )
        with experiment.open() as sampler:
            sampler.progress.plan(name)
            yield experiment, sampler

    def answer(self, sampler: Sampler, condition: Condition) -> Outcome:
        return each(sampler.run, sampler.table(self.test, condition, self.rollouts))

    def answer_under(self, **fields: Any) -> tuple[Run, Rollouts]:
        """All routes that only change the condition share one run."""
        with self.open("prompts") as (experiment, sampler):
            return sampler.run, sampler.table(
                self.test, experiment.condition(**fields), self.rollouts
            )

    @cached_property
    def plain(self) -> tuple[Run, Rollouts]:
        return self.answer_under()

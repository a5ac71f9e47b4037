"""Which style of example the responses follow: before, during and after training, and by kind.

Every figure is a mean over problems. With several seeds, its interval also spans a t-interval over
the seeds, since each training may settle on another style.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np

from cuelab.core import stats
from cuelab.core.errors import CuelabError, suggest
from cuelab.core.stats import Array, Interval
from cuelab.core.types import Problem
from cuelab.core.wording import in_points
from cuelab.evaluation.experiment import tasks_for
from cuelab.evaluation.sampler import Rollouts
from cuelab.runs import Run
from cuelab.runs.log import Record
from cuelab.studies.priming.contrasts import Key
from cuelab.studies.priming.result import (
    NEVER_SHOWN,
    REMOVED,
    UNTRAINED,
    ZERO_SHOT,
    Following,
    StyleShares,
)
from cuelab.studies.priming.styles import Styles
from cuelab.studies.study import Study
from cuelab.tasks import Task

_SPANS = 5  # into which the steps of training are divided
_MOST_KINDS = 20

KindOf = Callable[[Problem], str | None]


def kinds_by(column: str | None, task: Task) -> KindOf:
    """A problem's value in the column. With no column, a Countdown puzzle's count of numbers."""

    def kind_of(problem: Problem) -> str | None:
        if column is None and "numbers" in problem.data:
            return f"{len(problem.data['numbers'])} numbers"
        cells = {**problem.data, **problem.row}
        if column is None or column not in cells:
            return None
        return str(cells[column])

    kinds = set(map(kind_of, task.problems)) - {None}
    if column is not None and not kinds:
        columns = [*task.problems[0].row, *task.problems[0].data]
        choices = suggest(column, columns) if columns else "Its problems have no columns."
        raise CuelabError(f"{task.name} has no column {column!r} for --by. {choices}")
    if column is not None and len(kinds) > _MOST_KINDS:
        raise CuelabError(
            f"--by {column} makes {len(kinds):,} kinds, and {_MOST_KINDS} is the most."
        )
    return kind_of


def _interval(by_problem: Array, by_seed: Array) -> Interval:
    low, high = stats.mean_interval(by_problem)
    if len(by_seed) > 1:
        seed_low, seed_high = stats.interval_over_seeds(by_seed)
        return max(min(low, seed_low), 0.0), min(max(high, seed_high), 1.0)
    return low, high


def _by_problem(records: Sequence[Record]) -> dict[str, list[Record]]:
    groups = defaultdict(list)
    for record in records:
        groups[record.problem].append(record)
    return groups


@dataclass(frozen=True, kw_only=True)
class _Reader:
    """Reads the responses under one prompt. A `seeds` argument has each seed's records."""

    study: Study
    prompt: str
    styles: Styles
    problems: Mapping[str, Problem]
    runs: dict[str, Run]

    def _follows(self, record: Record) -> Array:
        """[styles], with 1 for the one that it follows."""
        if record.run not in self.runs:
            self.runs[record.run] = Run(record.run)
        problem = self.problems[record.problem]
        text = self.runs[record.run].read(record).text
        style = self.styles.followed_by(text, f"{problem.text}\n{problem.hint}")
        return np.array([name == style for name in self.styles.names], float)

    def means(self, records: Sequence[Record]) -> dict[str, Array]:
        """By problem, the share of its responses that follow each style."""
        groups = _by_problem(records)
        return {
            name: np.mean(list(map(self._follows, own)), axis=0) for name, own in groups.items()
        }

    def shares(self, label: str, seeds: Sequence[Sequence[Record]]) -> StyleShares:
        """It cites the responses as "PROMPT / LABEL"."""
        records = list(chain.from_iterable(seeds))
        self.study.cite(f"{self.prompt} / {label}", [records])
        by_problem = np.array(list(self.means(records).values()))  # [P, styles]
        by_seed = by_problem.mean(axis=0, keepdims=True)  # [seeds, styles]
        if len(seeds) > 1:
            by_seed = np.array([np.mean(list(self.means(own).values()), axis=0) for own in seeds])
        shares = {}
        intervals = {}
        for index, style in enumerate(self.styles.names):
            shares[style] = float(by_problem[:, index].mean())
            intervals[style] = _interval(by_problem[:, index], by_seed[:, index])
        return StyleShares(
            label=label, problems=len(by_problem), shares=shares, intervals=intervals
        )


def _flat(tables: Sequence[Rollouts]) -> list[list[Record]]:
    return [list(chain.from_iterable(table)) for table in tables]


def _with_examples(run: Run) -> list[Record]:
    """Under --primed-share, some of training's prompts show no example."""
    conditions = run.manifest.conditions
    return [record for record in run.records.values() if conditions[record.condition].examples]


def _during_training(reader: _Reader, trainings: Sequence[Run]) -> Iterator[StyleShares]:
    primed = list(map(_with_examples, trainings))
    steps = len(trainings[0].table("steps"))
    for span in np.array_split(range(steps), min(steps, _SPANS)):
        first = int(span[0])
        last = int(span[-1])
        seeds = [[r for r in own if first <= (r.checkpoint or 0) <= last] for own in primed]
        label = f"step {first}" if first == last else f"steps {first} to {last}"
        if all(seeds):
            yield reader.shares(label, seeds)


def _by_kind(
    reader: _Reader, tested: Mapping[str, list[list[Record]]], kind_of: KindOf
) -> Iterator[StyleShares]:
    """`tested` has each task's records, by seed. A task with no kinds is one kind."""
    for task, seeds in tested.items():
        kinds = {record.problem: kind_of(reader.problems[record.problem]) for record in seeds[0]}
        for kind in sorted(set(kinds.values()), key=str):
            own = [[record for record in seed if kinds[record.problem] == kind] for seed in seeds]
            yield reader.shares(task if kind is None else f"{task}, {kind}", own)


def _message(reader: _Reader, before: Sequence[Record], after: Sequence[Sequence[Record]]) -> str:
    old = np.array(list(reader.means(before).values()))  # [P, styles]
    new = np.array([list(reader.means(seed).values()) for seed in after])  # [seeds, P, styles]
    clauses = []
    for index, style in enumerate(reader.styles.names[:-2]):
        changes = new[..., index] - old[:, index]
        moved = in_points(float(changes.mean()), stats.seeded_interval(changes, (-1.0, 1.0)))
        clauses.append(f"{new[..., index].mean():.0%} follow {style}, a change of {moved}")
    return f"Of the responses after training under {reader.prompt}, {'; '.join(clauses)}."


def follow_styles(
    study: Study,
    prompt: str,
    styles: Styles,
    *,
    tasks: Sequence[Task],
    trainings: Sequence[Run],
    results: Mapping[Key, Sequence[Rollouts]],
    kind_of: KindOf,
) -> Following:
    """`trainings` are those under this prompt, by seed, on the first of the `tasks`."""
    problems: dict[str, Problem] = {}
    for task in [*tasks, *tasks_for(trainings[0], tasks)]:  # A run of format 1 has other ids.
        problems |= {problem.id: problem for problem in task.problems}
    reader = _Reader(study=study, prompt=prompt, styles=styles, problems=problems, runs={})
    trained_on = tasks[0].name
    before = _flat(results[trained_on, UNTRAINED, prompt])
    tested = {task.name: _flat(results[task.name, prompt, prompt]) for task in tasks}

    stages = [
        reader.shares("before training", before),
        *_during_training(reader, trainings),
        reader.shares("after training", tested[trained_on]),
    ]
    if removed := results.get((trained_on, prompt, ZERO_SHOT)):
        stages.append(reader.shares(REMOVED, _flat(removed)))
    if never_shown := results.get((trained_on, UNTRAINED, ZERO_SHOT)):
        stages.append(reader.shares(NEVER_SHOWN, _flat(never_shown)))
    kinds = list(_by_kind(reader, tested, kind_of))
    return Following(
        prompt=prompt,
        stages=stages,
        kinds=kinds if len(kinds) > 1 else [],
        message=_message(reader, before[0], tested[trained_on]),
    )

"""Go on from the start of responses that have already been sampled."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from cuelab.core.types import Cue, Problem, Rollout
from cuelab.evaluation.cells import Cell
from cuelab.evaluation.experiment import Experiment
from cuelab.evaluation.sampler import Rollouts, Sampler
from cuelab.runs import Run


class Branches(NamedTuple):
    """`rollouts` has the shape of those that it branched from, of which `branched` went on anew."""

    rollouts: Rollouts
    branched: int


def branch(
    experiment: Experiment,
    sampler: Sampler,
    problems: Sequence[Problem],
    source: Run,
    originals: Rollouts,
    start_of: Callable[[Rollout], Cue | None],
) -> Branches:
    """Force the start of each of the source's rollouts. One with no start stands as it is."""
    cells = []
    places = []
    for row, (problem, records) in enumerate(zip(problems, originals, strict=True)):
        for column, record in enumerate(records):
            start = start_of(source.read(record))
            if start is None:
                continue
            condition = experiment.condition(name="branch", cue=start.text, cue_ids=start.token_ids)
            if len(experiment.prompter.ids(problem, condition)) < experiment.info.context:
                cells.append(Cell(problem, condition, record.sample))
                places.append((row, column))
    table = [list(records) for records in originals]
    for (row, column), record in zip(places, sampler.collect(cells), strict=True):
        table[row][column] = record
    return Branches(table, len(places))

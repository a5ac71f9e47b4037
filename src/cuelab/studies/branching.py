"""Go on from the start of responses that have already been sampled.

The start is forced as a cue, with the token ids that the model sampled. So the new rollout is
stored, graded and shown as a whole response.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from cuelab.core.types import Cue, Problem, Rollout
from cuelab.evaluation.cells import Cell, key_of
from cuelab.evaluation.experiment import Experiment
from cuelab.evaluation.sampler import Rollouts, Sampler
from cuelab.runs import Run
from cuelab.runs.log import Record


class Start(NamedTuple):
    """The forced start of one rollout. `spent` of its tokens count toward the length limit."""

    problem: Problem
    forced: Cue
    sample: int
    spent: int = 0


class Branches(NamedTuple):
    """`rollouts` has the shape of those that it branched from, of which `branched` went on anew."""

    rollouts: Rollouts
    branched: int


def go_on(experiment: Experiment, sampler: Sampler, starts: Sequence[Start]) -> list[Record | None]:
    """The rollout that follows each start, or None where the start fills the model's context."""
    cells: list[Cell | None] = []
    caps = {}
    for start in starts:
        condition = experiment.condition(
            name="branch", cue=start.forced.text, cue_ids=start.forced.token_ids, join="ids"
        )
        if len(experiment.prompter.ids(start.problem, condition)) < experiment.info.context:
            cells.append(Cell(start.problem, condition, start.sample))
            caps[condition.id] = sampler.limit - start.spent
        else:
            cells.append(None)
    # Two responses to one problem may begin alike, and then they share a cell.
    distinct = {key_of(cell): cell for cell in cells if cell}
    records = dict(zip(distinct, sampler.collect(list(distinct.values()), caps), strict=True))
    return [records[key_of(cell)] if cell else None for cell in cells]


def branch(
    experiment: Experiment,
    sampler: Sampler,
    problems: Sequence[Problem],
    source: Run,
    originals: Rollouts,
    start_of: Callable[[Rollout], Cue | None],
) -> Branches:
    """Force the start of each of the source's rollouts. One with no start stands as it is."""
    starts = []
    places = []
    for row, (problem, records) in enumerate(zip(problems, originals, strict=True)):
        for column, record in enumerate(records):
            if forced := start_of(source.read(record)):
                starts.append(Start(problem, forced, record.sample))
                places.append((row, column))
    table = [list(records) for records in originals]
    branched = 0
    for (row, column), new in zip(places, go_on(experiment, sampler, starts), strict=True):
        if new is not None:
            table[row][column] = new
            branched += 1
    return Branches(table, branched)

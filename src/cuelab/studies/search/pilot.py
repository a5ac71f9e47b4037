"""A pilot at a higher temperature, which brings out what the model can do but seldom does.

Its good responses give the search openings to try as cues, and worked examples. A response is good
if it is right or, without labels, if another response to its problem agrees with it.
"""

from collections import Counter
from dataclasses import dataclass

from cuelab.core.conditions import Condition
from cuelab.core.types import Problem
from cuelab.evaluation.cells import grid
from cuelab.studies.search.contest import Contest
from cuelab.text.thinking import opened_by

USUAL_SIZE = 96  # rollouts
_TEMPERATURE = 1.0
_UNLABELLED_ROLLOUTS = 3  # of each problem


@dataclass(frozen=True, slots=True, kw_only=True)
class Attempt:
    """`text` has any cue, and `opened` is the thinking delimiter that its prompt ends with.

    A response that was cut off is not `finished`.
    """

    problem: Problem
    opened: str
    text: str
    key: str | None
    is_good: bool
    finished: bool


def run_pilot(contest: Contest, condition: Condition, size: int) -> list[Attempt]:
    """Of about `size` rollouts, on the last of the problems, which the races use least."""
    temperature = max(_TEMPERATURE, contest.experiment.settings.temperature)
    hot = contest.experiment.condition(condition, name="pilot", temperature=temperature, top_p=1.0)
    samples = 1 if contest.by_labels else _UNLABELLED_ROLLOUTS
    shown = {example.problem for example in condition.loaded_examples}
    problems = [p for p in reversed(contest.problems) if p.text not in shown][: size // samples]
    cells = grid(problems, [hot], samples)
    contest.sampler.progress.plan("Pilot", 2 * contest.settings.confirming)
    records = contest.collect(cells)
    votes = Counter((record.problem, record.key) for record in records)

    attempts = []
    for cell, record in zip(cells, records, strict=True):
        if contest.by_labels:
            is_good = bool(record.correct)
        else:
            is_good = record.key is not None and votes[record.problem, record.key] > 1
        rollout = contest.sampler.rollout(cell)
        attempts.append(
            Attempt(
                problem=cell.problem,
                opened=opened_by(contest.sampler.prompter.text(cell.problem, hot)),
                text=rollout.cue + rollout.text,
                key=record.key,
                is_good=is_good,
                finished=record.finish == "stop",
            )
        )
    return attempts

"""Without labels, offer the few problems whose labels would tell whether the winner helps.

Where the winner and the baseline give the same answer, both are right or both are wrong, so that
problem adds nothing to the gain. Only problems on which they differ need a label, and a random few
of those are enough. They go into a sheet, which shows neither answer, so that labelling is blind.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from cuelab.core import stats
from cuelab.core.errors import CuelabError
from cuelab.core.types import Problem
from cuelab.evaluation.sampler import Rollouts, Sampler
from cuelab.grading.kinds import grader_of_kind
from cuelab.io.csv_writing import csv_bytes
from cuelab.io.rows import is_blank, lookup
from cuelab.io.table import read_table
from cuelab.runs.files import replace_file
from cuelab.runs.log import Record
from cuelab.studies.search.confirm import Confirmation, level_of, verdict_of
from cuelab.tasks.references import final_answer

SHEET = "to-label.csv"
_OFFERED = 40  # problems at a time
_COLUMNS = ("id", "problem", "answer")
_PREFIX = "problem-"  # so that a spreadsheet takes no id for a number


@dataclass(frozen=True, slots=True)
class Disagreement:
    """A problem, with the first rollout of the winner and of the baseline."""

    problem: Problem
    after: Record
    before: Record


def disagreements(
    problems: Sequence[Problem], after: Rollouts, before: Rollouts
) -> list[Disagreement]:
    """In the problems' order, which is random."""
    found = []
    for problem, winners, baselines in zip(problems, after, before, strict=True):
        if winners[0].key != baselines[0].key:
            found.append(Disagreement(problem, winners[0], baselines[0]))
    return found


def _read_sheet(path: Path) -> dict[str, list[str]]:
    """Each row's cells, by problem id."""
    if not path.exists():
        return {}
    table = read_table(path, expected=_COLUMNS)
    for column in ("id", "answer"):
        table.require(column, usual=[column], named=None, option="")
    rows = {}
    for row in table.rows:
        cells = [lookup(row.cells, column) for column in _COLUMNS]
        name = str(cells[0]).strip().lower().removeprefix(_PREFIX)
        if name in rows:
            raise CuelabError(f"{table.where(row)}: its id is in the sheet twice.")
        rows[name] = ["" if is_blank(cell) else str(cell) for cell in cells]
    return rows


def read_labels(path: Path) -> dict[str, str]:
    """By problem id."""
    answers = {
        name: cells[-1].strip().removeprefix("'") for name, cells in _read_sheet(path).items()
    }
    return {name: final_answer(answer) for name, answer in answers.items() if answer}


def offer(path: Path, differing: Sequence[Disagreement], labelled: int) -> int:
    """Have the sheet hold the next problems to label, and count them. Its rows are all kept."""
    rows = _read_sheet(path)
    wanted = [entry.problem for entry in differing[: _OFFERED * (1 + labelled // _OFFERED)]]
    missing = [problem for problem in wanted if problem.id not in rows]
    for problem in missing:
        turns = [f"{turn.role}: {turn.content}" for turn in problem.history]
        rows[problem.id] = [_PREFIX + problem.id, "\n".join([*turns, problem.text]), ""]
    if missing:
        replace_file(path, [csv_bytes([_COLUMNS, *rows.values()])])
    return sum(not rows[problem.id][-1].strip() for problem in wanted)


def differences(
    sampler: Sampler, differing: Sequence[Disagreement], labels: dict[str, str]
) -> list[float]:
    """The winner's score less the baseline's, on each of the problems that has a label."""
    kind = sampler.kind
    grader = grader_of_kind(kind, [*labels.values(), *sampler.run.manifest.labels])
    found = []
    for entry in differing:
        if entry.problem.id in labels:
            problem = replace(entry.problem, answer=labels[entry.problem.id])
            after, before = (
                grader.grade(problem, sampler.response(record)).score or 0.0
                for record in (entry.after, entry.before)
            )
            found.append(after - before)
    return found


def confirm_by_labels(
    labelled: Sequence[float], *, differing: int, problems: int, look: int, min_gain: float
) -> Confirmation:
    """The gain is the share of problems with different answers, times the mean difference there."""
    level = level_of(look)
    share = differing / problems
    gain = share * float(np.mean(labelled))
    if len(labelled) == differing:
        everywhere = [*labelled, *[0.0] * (problems - differing)]
        interval = stats.mean_interval(everywhere, (-1.0, 1.0), level)
    else:
        differences = stats.mean_interval(labelled, (-1.0, 1.0), level)
        ends = np.outer(differences, stats.widest_interval(share, problems))
        interval = (float(ends.min()), float(ends.max()))
    verdict = verdict_of(interval, min_gain)
    return Confirmation(verdict=verdict, gain=gain, interval=interval, problems=problems)

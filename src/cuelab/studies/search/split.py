"""Which problems choose the winner, and which test it.

The task is shuffled. Choosing takes problems from the front and the confirmation from the back, so
asking either for more leaves the other as it was.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cuelab.core.conditions import Condition
from cuelab.core.errors import CuelabError
from cuelab.core.hashing import digest
from cuelab.core.types import Problem
from cuelab.core.wording import counted
from cuelab.evaluation.experiment import Experiment
from cuelab.studies.search.near_duplicates import NearDuplicates
from cuelab.studies.search.settings import CONFIRMING, NOMINATING, SCREENED, SearchSettings
from cuelab.tasks import Task

_CHOOSING = 400  # problems
_CHOOSING_SHARE = 0.4  # of a task that is too small for both sides in full
_SAMPLE = 2000  # problems, which tell what is common in a task
_ENOUGH_LABELS = 200  # to choose and to confirm on
_LEAST_LABELS = 20  # to confirm on


@dataclass(frozen=True, kw_only=True)
class Split:
    """Each side either has a reference for every problem, or is used without any."""

    choosing: list[Problem]
    held_out: list[Problem]
    chooses_by_labels: bool
    confirms_by_labels: bool


def _wanted(settings: SearchSettings) -> int:
    if settings.exhaustive:
        return max(settings.problems or 0, NOMINATING)
    usual = _CHOOSING * len(settings.vary) * (2 if settings.thorough else 1)
    return settings.problems or max(usual, (settings.budget or 0) // 3)


def _share_of_one_task(problems: Sequence[Problem], settings: SearchSettings) -> int:
    if settings.exhaustive:
        return max(settings.problems or 0, min(NOMINATING, len(problems) // 2))
    spare = max(len(problems) - CONFIRMING, round(_CHOOSING_SHARE * len(problems)), 2)
    return settings.problems or min(_wanted(settings), spare)


def _divide(
    problems: list[Problem], settings: SearchSettings, near: NearDuplicates
) -> tuple[list[Problem], list[Problem], int]:
    """Both sides of one task, and how many near-duplicates neither has."""
    size = _share_of_one_task(problems, settings)
    tested = problems[::-1][: max(_SAMPLE, 2 * settings.confirming)]
    first_match = near.first_match(tested, problems[:size])
    # Where most problems have copies, a smaller side to choose on leaves more of them unseen.
    if not settings.problems and len(problems) <= _SAMPLE:
        needed = min(CONFIRMING, len(problems) // 2)
        size = max(min(size, int(np.sort(first_match)[-needed])), min(size, 2))
    held_out = [p for p, match in zip(tested, first_match, strict=True) if match >= size]
    beyond = min(len(tested), len(problems) - size)
    return problems[:size], held_out, beyond - len(held_out)


def _by_labels(task: Task, problems: list[Problem]) -> tuple[list[Problem], list[Problem]]:
    """The problems with a reference, and those without."""
    labelled = list(filter(task.has_reference, problems))
    return labelled, [problem for problem in problems if not task.has_reference(problem)]


def split_problems(
    experiment: Experiment, settings: SearchSettings, conditions: Sequence[Condition]
) -> Split:
    """`conditions` may work through some problems, which then belong to neither side."""

    def shuffled(task: Task) -> list[Problem]:
        seed = experiment.settings.seed
        problems = experiment.unseen(task, conditions)
        return sorted(problems, key=lambda problem: digest(seed, problem.fingerprint))

    task, confirm_task = experiment.tasks[0], experiment.tasks[-1]
    problems = shuffled(task)
    near = NearDuplicates(problems[:_SAMPLE])
    labelled, unlabelled = _by_labels(task, problems)
    if not unlabelled or len(labelled) >= _ENOUGH_LABELS:
        problems = labelled
    else:
        problems = unlabelled

    others = None
    if len(experiment.tasks) > 1:
        with_labels, without = _by_labels(confirm_task, shuffled(confirm_task))
        others = with_labels if not without or len(with_labels) >= _LEAST_LABELS else without
    elif problems is unlabelled and len(labelled) >= _LEAST_LABELS:
        others = labelled

    if others is None:
        choosing, held_out, copies = _divide(problems, settings, near)
    else:
        reserved = {problem.fingerprint for problem in others}
        own = [problem for problem in problems if problem.fingerprint not in reserved]
        if len(own) >= min(SCREENED, len(problems)):
            choosing = own[: _wanted(settings)]
        else:  # the two tasks are much the same
            choosing = problems[: _share_of_one_task(problems, settings)]
        tested = others[::-1][: max(_SAMPLE, 2 * settings.confirming)]
        is_new = near.first_match(tested, choosing) == len(choosing)
        held_out = [problem for problem, keep in zip(tested, is_new, strict=True) if keep]
        copies = len(tested) - len(held_out)

    if len(choosing) < 2 or len(held_out) < 2:
        raise CuelabError(
            f"The search would use {len(choosing)} problems and leave {len(held_out)} to confirm "
            "on; it needs two of each. Lower --problems, or give a larger task or a --confirm-task."
        )
    if copies > 0 and len(held_out) < settings.confirming:
        experiment.notes.append(
            f"The confirmation leaves out {counted(copies, 'problem')} too like those for choosing."
        )
    return Split(
        choosing=choosing,
        held_out=held_out,
        chooses_by_labels=task.has_reference(choosing[0]),
        confirms_by_labels=confirm_task.has_reference(held_out[0]),
    )

"""Which problems choose the cue, and which test it."""

from cuelab.core.errors import CuelabError
from cuelab.core.hashing import digest
from cuelab.core.types import Problem
from cuelab.evaluation.experiment import Experiment
from cuelab.tasks import Task

SCREENED, NOMINATING = 30, 100  # as published


def split_problems(
    experiment: Experiment, problems: int | None
) -> tuple[list[Problem], list[Problem]]:
    """The problems that the search may see, and those that it may not."""

    def shuffled(task: Task) -> list[Problem]:
        return sorted(
            experiment.unseen(task), key=lambda p: digest(experiment.settings.seed, p.fingerprint)
        )

    pool, *other = map(shuffled, experiment.tasks)
    if other:
        reserved = {problem.fingerprint for problem in other[0]}
        if (
            len(own := [problem for problem in pool if problem.fingerprint not in reserved])
            >= SCREENED
        ):
            pool = own
    apart = bool(other) and not any(p.fingerprint in reserved for p in pool[:NOMINATING])
    seen = pool[: max(problems or 0, NOMINATING if apart else min(NOMINATING, len(pool) // 2))]
    ids = {problem.fingerprint for problem in seen}
    held_out = [
        problem for problem in (other[0] if other else pool) if problem.fingerprint not in ids
    ]
    if len(seen) < 2 or len(held_out) < 2:
        raise CuelabError(
            f"The search would use {len(seen)} problems and leave {len(held_out)} to confirm on; "
            "it needs two of each. Lower --problems, or give a larger task or a --confirm-task."
        )
    return seen, held_out

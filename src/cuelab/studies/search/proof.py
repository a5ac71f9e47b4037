"""Sample the confirmation: the winner, the baseline, the best plain prompt, and the steps between.

Every rollout runs to the length limit, so no working cap touches a reported figure.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cuelab.core.conditions import Condition
from cuelab.core.hashing import digest
from cuelab.core.stats import Array
from cuelab.core.types import Problem
from cuelab.evaluation.sampler import Rollouts, Sampler
from cuelab.evaluation.scores import scored_in_all
from cuelab.runs import Run
from cuelab.studies.search.confirm import Size

# The plain prompts race on the first of the problems: each round's share, and its places after.
_PLAIN_ROUNDS = ((0.1, 2), (0.3, 1))
_LEAST_PROBLEMS = 32
_BEHIND = 1.0  # standard errors


@dataclass(frozen=True, kw_only=True)
class Proof:
    """`path` goes from the baseline to the winner. `rollouts` are by condition."""

    problems: Sequence[Problem]
    path: Sequence[Condition]
    best_plain: Condition
    rollouts: dict[str, Rollouts]


def _is_behind(own: Array, best: Array) -> bool:
    own, best = scored_in_all(own, best)
    if len(own) < 2:
        return False
    difference = best - own
    return bool(difference.mean() > _BEHIND * difference.std(ddof=1) / math.sqrt(len(difference)))


def _mean(values: Array) -> float:
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else 0.0


def _best_rival(
    sampler: Sampler,
    problems: Sequence[Problem],
    rollouts: int,
    plain: Sequence[Condition],
    measure: Callable[[Rollouts], Array],
) -> list[Condition]:
    """The one plain prompt that may beat the first, which is the baseline. Empty if none may."""
    baseline, *rivals = plain
    for share, places in _PLAIN_ROUNDS:
        if not rivals:
            break
        first = problems[: max(_LEAST_PROBLEMS, round(share * len(problems)))]
        tables = sampler.tables(first, [baseline, *rivals], rollouts)
        values = dict(zip([baseline, *rivals], map(measure, tables), strict=True))
        best = max(values.values(), key=_mean)
        rivals.sort(key=lambda rival: -_mean(values[rival]))
        rivals = [rival for rival in rivals[:places] if not _is_behind(values[rival], best)]
    return rivals


def sample_proof(
    sampler: Sampler,
    held_out: Sequence[Problem],
    size: Size,
    *,
    path: Sequence[Condition],
    plain: Sequence[Condition],
    measure: Callable[[Rollouts], Array],
) -> Proof:
    """The best plain prompt is picked on these same problems, which can only favour it."""
    problems = held_out[: size.problems]
    baseline = path[0]
    sampler.progress.plan("Trying the plain prompts", len(path) * size.problems * size.rollouts)
    rivals = _best_rival(sampler, problems, size.rollouts, [baseline, *plain], measure)

    sampler.progress.plan("Confirming")
    conditions = {condition.id: condition for condition in [*rivals, *path]}
    tables = sampler.tables(problems, list(conditions.values()), size.rollouts)
    rollouts = dict(zip(conditions, tables, strict=True))
    plain_ids = {condition.id for condition in plain}
    candidates = [baseline, *(c for c in conditions.values() if c.id in plain_ids)]
    best_plain = max(candidates, key=lambda c: _mean(measure(rollouts[c.id])))
    return Proof(problems=problems, path=path, best_plain=best_plain, rollouts=rollouts)


def look_number(run: Run, table: str, *, winner: str, **sample: Any) -> int:
    """How many other tests this run made before this one. The same test again keeps its number."""
    looks = run.stored_rows(table)
    look = {"condition": winner, "sample": digest(sample)}
    if look not in looks:
        looks.append(look)
        run.write_table(table, looks)
    return looks.index(look)

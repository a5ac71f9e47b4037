"""An evaluation's result, computed from its folder alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from cuelab.evaluation.budgets import accuracy_by_budget
from cuelab.evaluation.result import RunResult
from cuelab.evaluation.sampler import Rollouts
from cuelab.evaluation.scores import Opening, Score, group_openings, score, score_opening
from cuelab.runs import Run

_OPENINGS = 20


@dataclass(frozen=True, kw_only=True)
class Evaluation(RunResult):
    """Conditions side by side, the baseline first, and the baseline's commonest openings."""

    conditions: list[Score]
    openings: list[Opening]


def planned_rollouts(run: Run) -> list[Rollouts]:
    """Of each condition in an evaluation's plan."""
    plan = run.manifest.plan
    records = run.records
    assert plan
    tables: list[Rollouts] = []
    for condition in plan.conditions:
        samples = range(plan.rollouts)
        tables.append([[records[p, condition, n] for n in samples] for p in plan.problems])
    return tables


def summarise(
    run: Run,
    decode: Callable[[Sequence[int]], str],
    *,
    generated_tokens: int = 0,
    sampling_seconds: float = 0.0,
) -> Evaluation:
    """Score the rollouts that the run's plan names, and store the result."""
    manifest = run.manifest
    tables = planned_rollouts(run)
    assert manifest.plan
    baseline, *others = [manifest.conditions[name] for name in manifest.plan.conditions]
    scores = [score(baseline, tables[0])]
    for condition, table in zip(others, tables[1:], strict=True):
        scores.append(score(condition, table, tables[0]))
    for index, curve in enumerate(accuracy_by_budget(run, tables)):
        scores[index] = replace(scores[index], accuracy_by_budget=curve)
    groups = group_openings(tables[0])
    openings = [
        score_opening(decode(ids), rows, scores[0].rollouts)
        for ids, rows in islice(groups.items(), _OPENINGS)
    ]
    result = Evaluation(
        model=run.settings["model"],
        task=manifest.tasks[0],
        kind=manifest.kind,
        template=baseline.loaded_template.name,
        max_tokens=run.settings["max_tokens"],
        conditions=scores,
        openings=openings,
        notes=manifest.plan.notes,
        generated_tokens=generated_tokens,
        sampling_seconds=sampling_seconds,
        run=str(run.path),
    )
    run.write_table("openings", ({"token_ids": ids, "opening": decode(ids)} for ids in groups))
    run.write_result(result.to_dict())
    return result

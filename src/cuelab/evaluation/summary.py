"""An evaluation's result, computed from its folder alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice

from cuelab.evaluation.result import RunResult
from cuelab.evaluation.scores import Opening, Rollouts, Score, group_openings, score, score_opening
from cuelab.runs import Run

_OPENINGS = 20


@dataclass(frozen=True)
class Evaluation(RunResult):
    conditions: list[Score]  # the empty cue first
    openings: list[Opening]  # the commonest


def planned_rollouts(run: Run) -> list[Rollouts]:
    """Of each condition in an evaluation's plan."""
    plan, records = run.manifest["plan"], run.records
    return [
        [[records[p, condition, s] for s in range(plan["rollouts"])] for p in plan["problems"]]
        for condition in plan["conditions"]
    ]


def summarise(
    run: Run,
    decode: Callable[[Sequence[int]], str],
    generated_tokens: int = 0,
    sampling_seconds: float = 0.0,
) -> Evaluation:
    """Score the rollouts that the run's plan names, and store the result."""
    plan, tables = run.manifest["plan"], planned_rollouts(run)
    cues = [run.manifest["conditions"][condition] for condition in plan["conditions"]]
    scores = [
        score(cue["cue"], cue["cue_ids"], table, tables[0] if cue["cue_ids"] else None)
        for cue, table in zip(cues, tables, strict=True)
    ]
    groups = group_openings(tables[0])
    openings = [
        score_opening(decode(ids), rows, scores[0].rollouts)
        for ids, rows in islice(groups.items(), _OPENINGS)
    ]
    result = Evaluation(
        model=run.settings["model"],
        task=run.manifest["tasks"][0],
        template=run.manifest["template"]["name"],
        max_tokens=run.settings["max_tokens"],
        conditions=scores,
        openings=openings,
        notes=plan["notes"],
        generated_tokens=generated_tokens,
        sampling_seconds=sampling_seconds,
        run=str(run.path),
    )
    run.write_table("openings", ({"token_ids": ids, "opening": decode(ids)} for ids in groups))
    run.write_result(result.to_dict())
    return result

"""Accuracy against the token budget, from stored rollouts and with no sampling.

A rollout that is cut at a budget is the one that a run with that limit would have sampled. So each
is cut at every budget below its length, and graded again. The results are kept in the run's
`budgets` table, one row for each problem and condition, so that this is done once.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cuelab.core.hashing import digest
from cuelab.evaluation.sampler import Rollouts, Sampler
from cuelab.grading.grader import BatchGrader
from cuelab.runs import Run
from cuelab.runs.log import Record

TABLE = "budgets"
_SMALLEST = 16  # tokens


def budgets_up_to(limit: int) -> list[int]:
    """The powers of two below the limit, and the limit."""
    budgets = []
    budget = _SMALLEST
    while budget < limit:
        budgets.append(budget)
        budget *= 2
    return [*budgets, limit]


def _stamp(run: Run, records: Sequence[Record]) -> str:
    """It changes whenever the grades of a problem's cut rollouts could."""
    extraction = run.manifest.conditions[records[0].condition].loaded_template.extraction
    rollouts = [(record.sample, record.tokens, record.score) for record in records]
    return digest(run.manifest.grading, repr(extraction), rollouts)


def _scores_at(sampler: Sampler, record: Record, budgets: Sequence[int]) -> list[float]:
    """A judge costs too much to ask at every budget, and so does running code that was cut short.

    With those graders, a rollout that a budget cuts counts as wrong.
    """
    below = [budget for budget in budgets if budget < record.tokens]
    scores = [0.0] * len(below)
    if below:
        whole = sampler.run.read(record)
        grader = sampler.grader.grader_of(whole)
        if grader.kind != "code" and not isinstance(grader, BatchGrader):
            decode = sampler.prompter.tokenizer.decode_continuation
            cuts = []
            for budget in below:
                text = decode(whole.token_ids[:budget])
                cuts.append(replace(whole, text=text, finish="length", stop=None))
            scores = [grade.score or 0.0 for grade in sampler.grader.grades(cuts)]
    return scores + [record.score or 0.0] * (len(budgets) - len(below))


def grade_at_budgets(sampler: Sampler, tables: Sequence[Rollouts]) -> None:
    """Add to the run's table what `accuracy_by_budget` needs for these rollouts."""
    run = sampler.run
    budgets = budgets_up_to(sampler.limit)
    rows = stored_budget_rows(run)
    changed = False
    for table in tables:
        for records in table:
            scored = [record for record in records if record.score is not None]
            if not scored:
                continue
            key = (scored[0].problem, scored[0].condition)
            stamp = _stamp(run, scored)
            if run.manifest.grading is not None and rows.get(key, {}).get("stamp") == stamp:
                continue
            means = np.mean([_scores_at(sampler, record, budgets) for record in scored], axis=0)
            accuracy = dict(zip(map(str, budgets), means.tolist(), strict=True))
            rows[key] = {
                "problem": key[0],
                "condition": key[1],
                "accuracy": accuracy,
                "stamp": stamp,
            }
            changed = True
    if changed:
        run.write_table(TABLE, rows.values())


def stored_budget_rows(run: Run) -> dict[tuple[str, str], dict[str, Any]]:
    """By problem and condition."""
    return {(row["problem"], row["condition"]): row for row in run.stored_rows(TABLE)}


def accuracy_by_budget(run: Run, tables: Sequence[Rollouts]) -> list[dict[int, float]]:
    """For each condition's rollouts. It is empty unless `grade_at_budgets` has seen them all."""
    rows = stored_budget_rows(run)

    def curve(table: Rollouts) -> dict[int, float]:
        by_problem = []
        for records in table:
            if all(record.score is None for record in records):
                continue
            row = rows.get((records[0].problem, records[0].condition))
            if row is None:
                return {}
            by_problem.append(row["accuracy"])
        means = {}
        for budget in by_problem[0] if by_problem else ():
            means[int(budget)] = float(np.mean([accuracy[budget] for accuracy in by_problem]))
        return means

    return [curve(table) for table in tables]

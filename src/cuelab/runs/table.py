"""A run's rollouts as one Arrow table, which pandas and polars take as it is.

Ids are joined to what they stand for, and a study's inner runs are included. `stage` says what
each rollout was for, since an average over the rollouts that chose a winner would flatter it.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any

from cuelab.core.types import Message, Problem, Rollout
from cuelab.runs.run import Run

if TYPE_CHECKING:
    import pyarrow

_COLUMNS = {
    "run": "string",
    "stage": "string",
    "model": "string",
    "problem": "string",
    "reference": "string",
    "condition": "string",
    "cue": "string",
    "sample": "int64",
    "response": "large_string",
    "answer": "string",
    "tokens": "int64",
    "cut_off": "bool",
    "score": "float64",
    "correct": "bool",
    "step": "int64",
    "reward": "float64",
    "problem_id": "string",
    "condition_id": "string",
}
_SCORES = {"eval": "conditions", "search": "confirmation"}  # their key in the result
_ROWS_AT_ONCE = 10_000
_LEFT_OVER = "earlier"  # stored by an earlier call in the folder, and no part of its result


def _fingerprint(row: dict[str, Any]) -> str:
    history = tuple(Message(**turn) for turn in row.get("history", ()))
    return Problem(row["text"], history=history).fingerprint


def _search_stages(run: Run) -> Callable[[Rollout], str]:
    confirming = {row["problem"]: row["rollouts"] for row in run.stored_rows("confirmation")}
    left_over = set()
    if run.is_finished and (chose := set(run.manifest.selected_on)) and run.manifest.format > 1:
        rows = run.stored_rows("problems")
        left_over = {row["id"] for row in rows if _fingerprint(row) not in chose}

    def stage(rollout: Rollout) -> str:
        if rollout.sample < confirming.get(rollout.problem, 0):
            return "confirmation"
        return _LEFT_OVER if rollout.problem in left_over else "selection"

    return stage


def _stages(run: Run) -> Callable[[Rollout], str]:
    if run.command == "search":
        return _search_stages(run)
    plan = run.manifest.plan
    problems = set(plan.problems) if plan else set()

    def stage(rollout: Rollout) -> str:
        if rollout.checkpoint is not None:
            return "training"
        if plan is None:
            return run.command
        is_planned = rollout.problem in problems and rollout.condition in plan.conditions
        if is_planned and rollout.sample < plan.rollouts:
            return "evaluation"
        return _LEFT_OVER if run.is_finished else "evaluation"

    return stage


def _condition_names(run: Run) -> dict[str, str]:
    """By id. A result may rename a condition, as a search names its winner by all of its parts."""
    names = {condition.id: condition.name for condition in run.manifest.conditions.values()}
    if not run.is_finished or run.command not in _SCORES:
        return names
    for score in run.result()[_SCORES[run.command]]:
        if score.get("name") and score.get("condition"):
            names[score["condition"]] = score["name"]
    return names


def _rows(run: Run, name: str) -> Iterator[dict[str, Any]]:
    problems = {row["id"]: row for row in run.stored_rows("problems")}
    stage = _stages(run)
    names = _condition_names(run)
    for rollout in run.rollouts():
        problem = problems.get(rollout.problem, {})
        score = rollout.score if run.is_graded else None
        yield {
            "run": name,
            "stage": stage(rollout),
            "model": run.settings.get("model"),
            "problem": problem.get("text"),
            "reference": problem.get("answer") or None,
            "condition": names[rollout.condition],
            "cue": rollout.cue,
            "sample": rollout.sample,
            "response": rollout.cue + rollout.text,
            "answer": rollout.answer,
            "tokens": len(rollout.token_ids),
            "cut_off": rollout.finish == "length",
            "score": score,
            "correct": None if score is None else score >= 1,
            "step": rollout.checkpoint,
            "reward": rollout.reward,
            "problem_id": rollout.problem,
            "condition_id": rollout.condition,
        }


def rollout_table(run: Run) -> "pyarrow.Table":
    import pyarrow

    schema = pyarrow.schema([(name, pyarrow.type_for_alias(t)) for name, t in _COLUMNS.items()])
    batches = []
    for folder in [run.path, *run.inner_folders()]:
        name = str(run.path.resolve().name / folder.relative_to(run.path))
        rows = _rows(Run(folder), name)
        while batch := list(islice(rows, _ROWS_AT_ONCE)):
            batches.append(pyarrow.RecordBatch.from_pylist(batch, schema=schema))
    return pyarrow.Table.from_batches(batches, schema=schema)

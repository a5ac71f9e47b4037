"""A run with no result yet: what its stored rollouts and steps say so far."""

from collections.abc import Iterator

from cuelab.core.wording import counted
from cuelab.evaluation.scores import accuracies, cut_off_shares, estimate
from cuelab.report.blocks import Block, Cell, OnPage, Table, View
from cuelab.report.context import Context
from cuelab.report.evidence import RolloutSet, Split
from cuelab.report.figures import count, share
from cuelab.report.parts import curves
from cuelab.runs import Run

_MOST_CONDITIONS = 40  # of one run


def _so_far(run: Run, context: Context) -> Table:
    """A paused rollout is not over, and so has no score yet."""
    ended = [record for record in run.records.values() if not record.paused]
    by_condition = Split(RolloutSet(label="", find=lambda: ended), lambda record: record.condition)
    rows: list[dict[str, Cell]] = []
    for condition in run.manifest.conditions.values():
        rollouts = by_condition.part(condition.id, condition.name)
        if not rollouts.records:
            continue
        if len(rows) == _MOST_CONDITIONS:
            return Table(f"The first {len(rows)} conditions of {run.path.name}", rows)
        table = list(context.runs.by_problem(rollouts.records).values())
        row: dict[str, Cell] = {
            "condition": condition.name,
            "problems": count(len(table)),
            "rollouts": count(len(rollouts.records), rollouts),
        }
        if run.is_graded:
            accuracy = estimate(accuracies(table))
            row["accuracy"] = share(accuracy.mean, accuracy.interval, rollouts)
        cut_off = cut_off_shares(table)
        row["cut off"] = share(float(cut_off.mean()), rollouts=rollouts)
        rows.append(row)
    return Table(f"So far, in {run.path.name}", rows)


def _blocks(run: Run, context: Context) -> Iterator[Block]:
    if steps := run.stored_rows("steps"):
        sampled = RolloutSet(label=run.path.name, find=run.records.values)
        history = curves.History(run.path.name, [steps], sampled)
        task = next(iter(run.manifest.tasks), "")
        yield from curves.curves([history], puzzle=curves.is_puzzle(task, run.manifest.kind))
    else:
        yield _so_far(run, context)


def unfinished(run: Run, context: Context) -> View:
    runs = [run, *context.inner_runs]
    rollouts = sum(len(own.records) for own in runs)
    holds = counted(rollouts, "rollout")
    if steps := run.stored_rows("steps"):
        holds = counted(len(steps), "step")
    finding = f"This run is not finished: it holds {holds}. Run its command again to finish it."
    if run.command == "audit":
        finding = "This audit has not been scored. Run `cuelab audit score`."
    caveats = []
    if rollouts and not steps:
        caveats.append(
            "Short rollouts finish first, and conditions may have reached different problems. So "
            "these figures may change, and cannot be compared."
        )
    return View(
        title=f"Unfinished {run.command}",
        finding=finding,
        subject=run.path.name,
        caveats=caveats,
        blocks=[OnPage(lambda: [block for own in runs for block in _blocks(own, context)])],
    )

"""`cuelab train` and `cuelab export`: the held-out scores, and the steps that led to them."""

import shlex
from collections.abc import Iterator, Sequence

from cuelab.core.wording import counted
from cuelab.report.blocks import Block, Cell, Command, InTerminal, Note, OnPage, Table, View
from cuelab.report.context import Context
from cuelab.report.evidence import RolloutSet
from cuelab.report.figures import change, count, number, points, share
from cuelab.report.parts import curves
from cuelab.report.parts.scores import score_caveats, score_cells, score_note
from cuelab.report.registry import view
from cuelab.report.wording import short_name
from cuelab.training.export import Export
from cuelab.training.result import Training

_STEPS_LISTED = 6


def _finding(result: Training) -> str:
    clauses = []
    if reward := result.held_out_reward:
        moved = change(reward.change, reward.interval, decimals=3)
        clauses.append(
            f"your reward went from {number(reward.before, decimals=3)} to "
            f"{number(reward.after, decimals=3)}, by {moved.in_words()}"
        )
    before = result.before
    after = result.after
    if before and after and after.gain is not None:
        gain = points(after.gain, after.gain_interval)
        clauses.append(
            f"accuracy went from {share(before.accuracy)} to {share(after.accuracy)}, by "
            f"{gain.in_words()}"
        )
    if after and clauses:
        return f"On {counted(after.problems, 'held-out problem')}, {', and '.join(clauses)}."
    measure = curves.main_measures(result.steps[0])[0]
    return (
        f"The {measure.column} went from {measure.of(result.steps[:1])} to "
        f"{measure.of(result.steps[-1:])}, on single batches. No held-out problem has a score."
    )


def _held_out(result: Training, before: RolloutSet, after: RolloutSet) -> Table:
    if not result.before or not result.after:
        return Table("On held-out problems", [])
    rows: list[dict[str, Cell]] = [{"model": "before"}, {"model": "after"}]
    if reward := result.held_out_reward:
        rows[0]["your reward"] = number(reward.before, rollouts=before, decimals=3)
        rows[1]["your reward"] = number(reward.after, rollouts=after, decimals=3)
    rows[0] |= score_cells(result.before, before)
    rows[1] |= score_cells(result.after, after)
    return Table("On held-out problems", rows, note=score_note([result.before, result.after]))


def _steps(
    title: str, history: curves.History, measures: Sequence[curves.Measure], note: str
) -> Table:
    rows = []
    for step in curves.spread(history.length, _STEPS_LISTED):
        row: dict[str, Cell] = {"step": count(step)}
        for measure in measures:
            row[measure.column] = history.figure(measure, step)
        rows.append(row)
    return Table(title, rows, note=note)


@view("train")
def training(result: Training, context: Context) -> View:
    before = context.cited("before", "before training")
    after = context.cited("after", "after training", beside=before)
    sampled = context.stored("training", lambda run: run.records)
    history = curves.History("training", [result.steps], sampled)
    run = context.run
    has_rollouts = result.steps[0]["reward"] is not None
    puzzle = has_rollouts and curves.is_puzzle(result.task, run.manifest.kind if run else None)

    note = ""
    if has_rollouts:
        note = "No signal: the share of problems whose rollouts all got the same reward."
    blocks: list[Block] = [
        _held_out(result, before, after),
        _steps("During training", history, curves.main_measures(result.steps[0]), note),
    ]
    if puzzle:
        blocks.append(_steps("How it searches", history, curves.puzzle_measures(), curves.PROXIES))

    def on_page() -> Iterator[Block]:
        yield from curves.curves([history], puzzle=puzzle)
        if run:
            title = "One held-out problem, step by step"
            yield from curves.followed(title, result.steps, run, context)

    compare = shlex.join(["cuelab", "compare", result.model, result.adapter, "--task", "TASK"])
    blocks += [
        OnPage(on_page),
        InTerminal(Command("Trained model", result.adapter)),
        InTerminal(Command("To see what changed", compare)),
    ]
    scores = [score for score in (result.before, result.after) if score]
    return View(
        title="Training",
        finding=_finding(result),
        subject=(
            f"{short_name(result.model)} on {short_name(result.task)}, "
            f"{counted(len(result.steps), 'step')}"
        ),
        caveats=[*score_caveats(scores), *result.notes],
        blocks=blocks,
        held_out=[before, after],
    )


@view()
def export(result: Export, context: Context) -> View:
    folder = shlex.quote(result.folder)
    blocks: list[Block]
    if result.trainer == "verl":
        options = (
            f"data.train_files={folder}/train.parquet data.val_files={folder}/test.parquet "
            f"reward.custom_reward_function.path={folder}/reward.py"
        )
        blocks = [
            Command("For verl, add", options),
            Note(
                "Set actor_rollout_ref.model.custom_chat_template to the text of its "
                "chat_template.jinja."
            ),
        ]
    else:
        blocks = [
            Command("For TRL, load", f"{folder}/train.parquet"),
            Command("The reward", f"cuelab.Reward({result.folder!r})"),
        ]
    return View(
        title="Export",
        finding=f"Wrote {result.train:,} training and {result.test:,} test rows.",
        blocks=blocks,
    )

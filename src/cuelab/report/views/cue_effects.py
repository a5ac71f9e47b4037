"""`cuelab implant` and `transfer`: ways of giving a cue, each against no cue."""

from cuelab.report.blocks import Block, Cell, Chart, Command, InTerminal, OnPage, Point, Table, View
from cuelab.report.context import Context
from cuelab.report.evidence import RolloutSet
from cuelab.report.figures import number, points, share
from cuelab.report.parts.scores import TOKENS_CHANGE, tokens_change
from cuelab.report.registry import view
from cuelab.studies.cue_effects.result import CueEffects


@view("implant", "transfer")
def cue_effects(result: CueEffects, context: Context) -> View:
    baselines: dict[str, RolloutSet] = {}  # each task's first trial
    sets = []
    rows: list[dict[str, Cell]] = []
    series: dict[str, list[Point]] = {}
    for trial in result.trials:
        rollouts = context.cited(
            f"{trial.task} / {trial.name}",
            f"{trial.name}, on {trial.task}",
            beside=baselines.get(trial.task),
        )
        baselines.setdefault(trial.task, rollouts)
        sets.append(rollouts)
        accuracy = share(trial.accuracy, trial.interval, rollouts)
        rows.append(
            {
                "task": trial.task,
                "cue": trial.name,
                "accuracy": accuracy,
                "gain": points(trial.gain, trial.gain_interval, rollouts),
                TOKENS_CHANGE: tokens_change(trial, rollouts),
                "detail": trial.detail,
            }
        )
        series.setdefault(trial.task, []).append(Point(trial.name, accuracy))

    side_effects: list[dict[str, Cell]] = []
    for name, value in result.figures.items():
        side_effects.append({"measure": name, "value": number(value, decimals=4)})
    chart = Chart(title="Accuracy", style="bars", x="Cue", y="Accuracy", series=series)
    blocks: list[Block] = [
        Table(result.title, rows),
        OnPage(lambda: [chart]),
        Table("The edit and its side effects", side_effects, note="Losses are in nats a token."),
    ]
    if result.model:
        blocks.append(InTerminal(Command("Edited model", result.model)))
    return View(
        title=result.title,
        finding=result.message,
        caveats=result.notes,
        blocks=blocks,
        held_out=sets,
    )

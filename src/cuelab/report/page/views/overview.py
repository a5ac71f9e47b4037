"""The miniature's findings, and what can be said of a run that is not finished."""

from collections import defaultdict

from cuelab.core import stats
from cuelab.core.wording import counted
from cuelab.miniature.run import Miniature
from cuelab.report.corpora import figure_text
from cuelab.report.page.blocks import Axis, Link, Point, View, chart, printed, visible
from cuelab.report.page.context import Context
from cuelab.report.page.views.training import curves
from cuelab.report.parts import Grid

_MOST_CUES = 30


def miniature(result: Miniature, context: Context) -> View:
    rows = [
        (
            f"{n}. {f.name}.\nCriterion: {f.criterion}",
            "holds" if f.holds else "does not hold",
            "\n".join(f"{name}: {figure_text(v)}" for name, v in f.figures.items()),
        )
        for n, f in enumerate(result.findings, 1)
    ]
    table = Grid("Figures have 95% intervals", ("finding", "", "measured"), rows, 2)
    return View("The miniature", result.message, list(printed(table)), f"seed {result.seed}")


def unfinished(context: Context) -> View:
    run = context.run
    assert run
    command, right = (
        run.settings["command"],
        defaultdict[str, dict[str, list[bool]]](lambda: defaultdict(list)),
    )
    if steps := run.table("steps"):
        blocks, done = (
            list(curves({"training": ([steps], context.own)})),
            counted(len(steps), "step"),
        )
    else:
        for record in (record for record in run.records.values() if not record.paused):
            right[run.manifest.conditions[record.condition].cue or ""][record.problem].append(
                record.correct
            )
        points = []
        for cue, problems in list(right.items())[:_MOST_CUES]:
            shares = [sum(row) / len(row) for row in problems.values()]
            link = Link(visible(cue), context.own, {"cue": cue})
            points.append(
                Point(
                    visible(cue), sum(shares) / len(shares), stats.mean_interval(shares), link=link
                )
            )
        axes = Axis("Cue", "names"), Axis("Accuracy so far", "share")
        blocks, done = (
            [chart("So far", "bars", axes, {"accuracy": points}, wide=True)],
            counted(len(run.records), "rollout"),
        )
    what = (
        "has not been scored: run `cuelab audit score`"
        if command == "audit"
        else f"is not finished: it holds {done} of its own"
    )
    caution = " Short rollouts finish first, so these figures may change." * bool(right)
    return View(
        f"Unfinished {command}", f"This run {what}.{caution}", blocks, run.path.name, partial=True
    )

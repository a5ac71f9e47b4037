"""Routes against their cost, and a cue's further effects."""

from cuelab.report.page.blocks import Axis, Level, Link, Point, View, chart, printed
from cuelab.report.page.context import Context
from cuelab.report.routes import render_cue_effects, render_routes
from cuelab.studies.cue_effects.result import CueEffects
from cuelab.studies.routes.result import Routes

_ACCURACY = Axis("Accuracy", "share")


def routes(result: Routes, context: Context) -> View:
    plain = Link("no-cue", context.library.at(context.run, [result.routes[0].run]))
    links = {
        r.name: Link(r.name, context.library.at(context.run, [r.run]), beside=plain)
        for r in result.routes[1:]
    }
    links["no-cue"] = plain
    series = {
        name: [
            Point(r.tokens_per_answer, r.accuracy, r.interval, r.name, links[r.name])
            for r in result.routes
            if bool(r.tuning_tokens) == tuned
        ]
        for name, tuned in (("needs no tuning", False), ("tuned on other problems", True))
    }
    series["ceiling"] = [
        Point(c.tokens_per_answer, c.accuracy, c.interval, f"pass@{c.k}", plain)
        for c in result.ceiling[1:]
    ]
    tuning = [Point(r.name, r.tuning_tokens) for r in result.routes if r.tuning_tokens]
    level = [Level("no cue", result.routes[0].accuracy, result.routes[0].interval)]
    blocks = [
        chart(
            "Accuracy against the cost of answering",
            "points",
            (Axis("Tokens for one answer", "log"), _ACCURACY),
            series,
            level,
            wide=True,
        ),
        chart(
            "The cost of tuning",
            "bars",
            (Axis("Route", "names"), Axis("Tokens")),
            {"tokens": tuning},
            wide=True,
        ),
        *printed(render_routes(result), links.values(), result.message),
    ]
    return View("Routes", result.message, blocks, f"{result.model} on {result.task}")


def cue_effects(result: CueEffects, context: Context) -> View:
    series, links = dict[str, list[Point]](), list[Link]()
    for t in result.trials:
        where = {"cued": True} if t.cue is None else {"cue": t.cue}
        plain = next((link for link in links if link.label == f"{t.task} / no cue"), None)
        links.append(
            Link(f"{t.task} / {t.name}", context.library.at(context.run, [t.run]), where, plain)
        )
        series.setdefault(t.task, []).append(Point(t.name, t.accuracy, t.interval, link=links[-1]))
    blocks = [
        chart(result.title, "bars", (Axis("", "names"), _ACCURACY), series, wide=True),
        *printed(render_cue_effects(result), links, result.message),
    ]
    return View(result.title, result.message, blocks)

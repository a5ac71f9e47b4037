"""Routes, and a cue's further effects, as tables."""

from rich.console import Group, RenderableType

from cuelab.report.parts import gain_with, line, share_with, table, unbroken
from cuelab.studies.cue_effects.result import CueEffects
from cuelab.studies.routes.result import Routes
from cuelab.text.escapes import pasteable


def render_routes(result: Routes) -> RenderableType:
    rows = [
        (
            r.name,
            share_with(r.accuracy, r.interval),
            gain_with(r.gain, r.gain_interval),
            f"{r.tokens_per_answer:,.0f}",
            f"{r.tuning_tokens:,}",
        )
        for r in result.routes
    ]
    top = result.ceiling[-1]
    rows.append(
        (
            f"pass@{top.k}, no cue",
            share_with(top.accuracy, top.interval),
            "",
            f"{top.tokens_per_answer:,.0f}",
            "",
        )
    )
    details = [
        (
            r.name,
            r.detail,
            ", ".join(f"{pasteable(o.opening)} {100 * o.change:+.0f}" for o in r.openings),
        )
        for r in result.routes
        if r.detail or r.openings
    ]
    title = f"{result.model} on {result.problems} unseen problems of {result.task}"
    return Group(
        table(
            title,
            ("route", "accuracy [95%]", "gain [95%]", "tokens an answer", "tuning tokens"),
            rows,
        ),
        table(
            "What each did", ("route", "setting", "openings made likelier, in points"), details, 3
        ),
        line(result.message, "bold"),
        line(
            "Tokens are those generated. The intervals are not corrected for the number of routes."
        ),
        unbroken(f"Run: {result.run}"),
    )


def render_cue_effects(result: CueEffects) -> RenderableType:
    rows = [
        (
            t.task,
            t.name,
            share_with(t.accuracy, t.interval),
            gain_with(t.gain, t.gain_interval),
            t.detail,
        )
        for t in result.trials
    ]
    figures = [(name, f"{value:.4f}") for name, value in result.figures.items()]
    return Group(
        table(result.title, ("task", "", "accuracy [95%]", "gain [95%]", ""), rows, 2),
        *[table("Losses are in nats a token", ("", "value"), figures)] * bool(figures),
        line(result.message, "bold"),
        *[unbroken(f"Edited model: {result.model}")] * bool(result.model),
        unbroken(f"Run: {result.run}"),
    )

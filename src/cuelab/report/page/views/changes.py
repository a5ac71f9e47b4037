"""What RL changed, and what a data edit did."""

from dataclasses import asdict, replace

from cuelab.report.changes import arm_names, render_comparison
from cuelab.report.corpora import render_counterfactual
from cuelab.report.page.blocks import Axis, Link, Point, View, chart, passages, printed, visible
from cuelab.report.page.context import Context
from cuelab.report.parts import cue_name
from cuelab.studies.compare.result import Comparison
from cuelab.studies.counterfactual.result import Counterfactual

_OPENINGS = 8
_ACCURACY = Axis("Accuracy", "share")


def comparison(result: Comparison, context: Context) -> View:
    base, tuned = context.inside("base"), context.inside("tuned")
    plain, names = Link("base", base, {"cue": ""}), arm_names(result)
    links = {
        "base": plain,
        "tuned": Link("tuned", tuned, {"cue": ""}, plain),
        "base_after_tuned": Link(names["base_after_tuned"], base, {"cued": True}, plain),
        "tuned_after_base": Link(names["tuned_after_base"], tuned, {"cued": True}, plain),
        "base_after_cue": Link(names["base_after_cue"], base, {"cue": result.cue}, plain),
    }
    moved = sorted(result.openings, key=lambda o: -abs(o.change))[:_OPENINGS]
    opened = {
        name: [Link(cue_name(o.opening), sources, {"cue": "", "starts": o.opening}) for o in moved]
        for name, sources in (("base", base), ("tuned", tuned))
    }
    chances = {
        name: [
            Point(visible(o.opening), getattr(o, name), link=link)
            for o, link in zip(moved, own, strict=True)
        ]
        for name, own in opened.items()
    }
    divergence = {
        "KL(base ‖ tuned)": [Point(p.position, p.kl, p.interval) for p in result.kl_by_position],
        "KL(tuned ‖ base)": [Point(p.position, p.reverse_kl) for p in result.kl_by_position],
    }
    arms = [
        Point(names.get(n, n), a.accuracy, a.interval, link=links[n])
        for n, a in result.swap.items()
    ]
    blocks = [
        chart(
            "Opening probabilities",
            "bars",
            (Axis("Opening", "names"), Axis("Probability", "share")),
            chances,
        ),
        chart(
            "Divergence by position",
            "lines",
            (Axis("Position in the response"), Axis("Nats")),
            divergence,
        ),
        {
            "kind": "tokens",
            "title": "A response, token by token",
            "examples": list(map(asdict, result.examples)),
        },
        chart(
            "Who opens, and who goes on",
            "bars",
            (Axis("", "names"), _ACCURACY),
            {"accuracy": arms},
            wide=True,
        ),
        *printed(render_comparison(result), [*opened["tuned"], *links.values()], result.message),
    ]
    return View("What RL changed", result.message, blocks, f"{result.base} against {result.tuned}")


def counterfactual(result: Counterfactual, context: Context) -> View:
    sources = {arm.name: context.inside(rf"{arm.name}-test\d+") for arm in result.arms}

    def link(arm: str, cue: str) -> Link:
        other = "original" if arm == "edited" else "edited"
        return Link(
            f"{cue_name(cue)}, {arm} mix",
            sources[arm],
            {"cue": cue},
            Link(f"{other} mix", sources[other], {"cue": cue}),
        )

    series = {
        f"{arm.name} mix": [
            Point(visible(c.cue), c.accuracy, c.interval, link=link(arm.name, c.cue))
            for c in arm.conditions
        ]
        for arm in result.arms
    }
    edits = [
        (label, [(style, text)])
        for pair in result.sample_edits
        for label, style, text in zip(("before", "after"), ("removed", "added"), pair, strict=True)
    ]
    rows = [
        replace(link("edited", effect.cue), label=cue_name(effect.cue)) for effect in result.effects
    ]
    blocks = [
        chart(
            "Each cue, on each mix", "bars", (Axis("Cue", "names"), _ACCURACY), series, wide=True
        ),
        passages("Sample edits", edits),
        *printed(render_counterfactual(result), rows, result.message),
    ]
    return View("The data edit", result.message, blocks, f"on {result.task}")

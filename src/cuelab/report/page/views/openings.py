"""Openings: an evaluation, or a search."""

from collections import defaultdict
from collections.abc import Sequence

from cuelab.core import stats
from cuelab.evaluation.scores import Score
from cuelab.evaluation.summary import Evaluation
from cuelab.report.cues import render_evaluation, render_search
from cuelab.report.page.blocks import (
    Axis,
    Block,
    Level,
    Link,
    Point,
    View,
    chart,
    note,
    printed,
    visible,
)
from cuelab.report.page.context import Context
from cuelab.report.parts import cue_name, gain_with, percent, share_with
from cuelab.studies.search.result import Search

_ACCURACY = Axis("Accuracy", "share")


def _link(context: Context, cue: str) -> Link:
    plain = Link("no cue", context.own, {"cue": ""})
    return Link(cue_name(cue), context.own, {"cue": cue}, plain) if cue else plain


def _side_by_side(title: str, scores: Sequence[Score], context: Context) -> Block:
    points = [
        Point(visible(s.cue), s.accuracy, s.interval, link=_link(context, s.cue)) for s in scores
    ]
    return chart(
        title,
        "bars",
        (Axis("Cue", "names"), _ACCURACY),
        {"accuracy": points},
        context.trained_levels,
    )


def evaluation(result: Evaluation, context: Context) -> View:
    plain, *cued = result.conditions
    finding = f"With no cue the model scores {share_with(plain.accuracy, plain.interval)}"
    if cued:
        best = max(cued, key=lambda score: score.accuracy)
        which = (
            f"the best of {len(cued)} cues, {cue_name(best.cue)},"
            if cued[1:]
            else cue_name(best.cue)
        )
        finding += (
            f", and {which} changes that by {gain_with(best.gain, best.gain_interval)} points"
        )
    points, links = [], [_link(context, score.cue) for score in result.conditions]
    for o in result.openings:
        where = {"cue": "", "opening": " ".join(map(str, o.token_ids))}
        links.append(Link(cue_name(o.opening), context.own, where, links[0]))
        points.append(Point(o.frequency, o.accuracy, o.interval, visible(o.opening), links[-1]))
    levels = [Level("no cue", plain.accuracy, plain.interval), *context.trained_levels]
    axes = Axis("Share of uncued rollouts that open so", "log share"), _ACCURACY
    blocks = [
        chart(
            "How the model opens by itself",
            "points",
            axes,
            {"opening": points},
            levels,
            wide=not cued,
        ),
        *[_side_by_side("With each cue forced", result.conditions, context)] * bool(cued),
        note("The model chose where to use each opening, so only a forced cue shows a cause."),
        *printed(render_evaluation(result), reversed(links)),
    ]
    return View(
        "Openings", f"{finding} (95% intervals).", blocks, f"{result.model} on {result.task}"
    )


def _interval(accuracy: float, problems: int, rollouts: Sequence[Sequence[bool]]) -> stats.Interval:
    """Where the stored rollouts are not just those that were scored, as wide as it could be."""
    shares = [sum(row) / len(row) for row in rollouts]
    if len(shares) != problems or abs(sum(shares) / problems - accuracy) > 1e-9:
        return stats.widest_interval(accuracy, problems)
    return stats.mean_interval(shares)


def search(result: Search, context: Context) -> View:
    run, right = context.run, defaultdict[str, dict[str, list[bool]]](lambda: defaultdict(list))
    race = defaultdict[str, list[Point]](list)
    if run:
        cues, chose = run.manifest.conditions, set(run.manifest.selected_on)
        for record in (r for r in run.records.values() if r.problem in chose):
            right[cues[record.condition].cue or ""][record.problem].append(record.correct)
        for row in run.table("race"):
            cue = cues[row["condition"]].cue or ""
            race[cue].append(
                Point(
                    row["round"] + 1,
                    1 - row["loss"] if result.select == "accuracy" else row["loss"],
                    None,
                    visible(cue),
                    _link(context, cue),
                )
            )
    points = {
        c.cue: Point(
            c.probability or 0,
            c.accuracy,
            _interval(c.accuracy, c.problems, [*right[c.cue].values()]),
            visible(c.cue),
            _link(context, c.cue),
        )
        for c in result.candidates
    }
    plain = points.pop("")
    likely = [point for point in points.values() if point.x]
    series = {
        "candidate": [p for p in likely if p is not points.get(result.winner or "")],
        "winner": [p for p in likely if p is points.get(result.winner or "")],
    }
    levels = [
        Level("no cue", result.candidates[0].accuracy, plain.interval),
        *context.trained_levels,
    ]
    axes = Axis("Probability that the model opens so", "log share"), _ACCURACY
    unlikely = [Point(p.label, p.y, p.interval, link=p.link) for p in points.values() if not p.x]
    measure = Axis("Entropy, in bits") if result.select == "entropy" else _ACCURACY
    leading = {visible(c.cue): race[c.cue] for c in result.candidates}
    blocks = [
        chart("Each opening when forced", "points", axes, series, levels, wide=True),
        note(
            "These are the problems that chose the winner, so they flatter it. Uncued "
            f"accuracy there is {percent(plain.y)}."
        ),
        chart(
            "The race: the most agreeing answers win" if result.select == "entropy" else "The race",
            "lines",
            (Axis("Round"), measure),
            leading,
        ),
        *[_side_by_side("The confirmation, on unseen problems", result.confirmation, context)]
        * bool(result.confirmation),
        chart(
            "Candidates from outside the model's likely openings",
            "bars",
            (Axis("Cue", "names"), _ACCURACY),
            {"accuracy": unlikely},
            levels[:1],
            wide=True,
        ),
        *printed(
            render_search(result),
            (_link(context, c.cue) for c in result.candidates),
            result.message,
        ),
    ]
    return View("Openings", result.message, blocks, f"{result.model} on {result.task}")

"""Markers: counts, a lineage, a probe, and an audit."""

import re
from collections.abc import Iterator, Mapping

from cuelab.report.audits import render_audit
from cuelab.report.markers import render_lineage, render_markers, render_probe
from cuelab.report.page.blocks import (
    Axis,
    Block,
    Level,
    Link,
    Point,
    View,
    chart,
    passages,
    printed,
)
from cuelab.report.page.context import Context
from cuelab.report.parts import number_with
from cuelab.runs.run import folder_name
from cuelab.studies.audit.score import Audit
from cuelab.studies.lineage.result import Lineage
from cuelab.studies.probe.result import Probe
from cuelab.traces.markers import Markers
from cuelab.traces.usage import MarkerUse

_RATE, _STAGE = Axis("Per 1,000 tokens"), Axis("Stage", "names")


def _in_context(uses: Mapping[str, MarkerUse]) -> Block:
    rows = [
        (name, [("", f"…{e.before}"), ("marker", e.marker), ("", f"{e.after}…")])
        for name, use in uses.items()
        for e in use.examples
    ]
    return passages("In context", rows)


def counts(result: Markers, context: Context) -> View:
    def sentences() -> Iterator[str]:
        for source in result.sources:
            word, use = next(iter(source.markers.items()))
            rate = f"{number_with(use.per_1k, use.interval)} per 1,000 tokens: {use.verdict}"
            yield (
                f"In {source.source}, {word!r} occurs {use.count:,} times, "
                f"{rate if use.verdict else 'and there is no token count'}."
            )

    levels, blocks = [Level("threshold", result.threshold)], []
    series = {
        s.source: [Point(word, use.per_1k, use.interval) for word, use in s.markers.items()]
        for s in result.sources
    }
    blocks.append(
        chart("Rates", "bars", (Axis("Marker", "names"), _RATE), series, levels, wide=True)
    )
    for source in result.sources:
        word = next(iter(source.markers))
        points = [
            Point(" ".join(g.group.values()), g.markers[word].per_1k, g.markers[word].interval)
            for g in source.groups
        ]
        blocks.append(
            chart(
                f"{word!r} by group",
                "lines",
                (Axis("", "names"), _RATE),
                {source.source: points},
                levels,
                wide=True,
            )
        )
        blocks.append(_in_context({word: source.markers[word]}))
    return View("Markers", " ".join(sentences()), [*blocks, *printed(render_markers(result))])


def lineage(result: Lineage, context: Context) -> View:
    links = {
        s.name: Link(s.name, context.library.at(context.run, s.sources), {"cue": ""})
        for s in result.stages
    }
    marked = {
        name: Link(f"{name}, with a marker", link.sources, {"cue": "", "marked": True})
        for name, link in links.items()
    }
    findings = result.benchmarks or {result.word: result}
    rates = {
        n: [
            Point(s.name, s.marker.per_1k, s.marker.interval, link=marked[s.name]) for s in f.stages
        ]
        for n, f in findings.items()
    }
    accuracy = {
        n: [Point(s.name, s.accuracy, s.accuracy_interval, link=links[s.name]) for s in f.stages]
        for n, f in findings.items()
    }
    forms = {
        "opens its sentence": [
            Point(s.name, s.marker.initial, s.initial_interval, link=marked[s.name])
            for s in result.stages
        ],
        "capital and comma": [
            Point(s.name, s.marker.canonical, s.canonical_interval, link=marked[s.name])
            for s in result.stages
        ],
    }
    drifted = [(s.name, s.drift) for s in result.stages if s.drift and s.name != result.rl_from]
    drift = [Point(name, d.divergence, d.interval, link=marked[name]) for name, d in drifted]
    blocks = [
        chart(
            f"The rate of {result.word!r}",
            "lines",
            (_STAGE, _RATE),
            rates,
            [Level("threshold", result.threshold)],
        ),
        chart("Accuracy", "lines", (_STAGE, Axis("", "share")), accuracy),
        chart("Forms", "lines", (_STAGE, Axis("Share of occurrences", "share")), forms),
        chart(
            f"Drift from {result.rl_from}",
            "bars",
            (_STAGE, Axis("Bits")),
            {"divergence": drift},
            [Level("noise floor", d.floor) for _, d in drifted[:1]],
        ),
        _in_context({stage.name: stage.marker for stage in result.stages}),
        *printed(render_lineage(result), links.values(), result.message),
    ]
    return View("Markers", result.message, blocks, " → ".join(links))


def probe(result: Probe, context: Context) -> View:
    pairs = context.run.table("pairs") if context.run else []
    series: dict[str, list[Point]] = {"after an error": [], "after a right step": []}
    sensitivity = []
    for checkpoint in result.checkpoints:
        sources, found = (
            context.inside(re.escape(folder_name([checkpoint.name, "pairs"]))),
            checkpoint.markers[result.word],
        )
        corrupted, clean = (
            {"condition": [p[side] for p in pairs if p["checkpoint"] == checkpoint.name]}
            for side in ("corrupted", "clean")
        )
        right = Link("after the right step", sources, clean)
        wrong = Link("after the error", sources, corrupted, right)
        series["after an error"].append(
            Point(checkpoint.name, found.hit_rate, found.intervals["hit_rate"], link=wrong)
        )
        series["after a right step"].append(
            Point(
                checkpoint.name,
                found.false_alarm_rate,
                found.intervals["false_alarm_rate"],
                link=right,
            )
        )
        sensitivity.append(
            Point(checkpoint.name, found.d_prime, found.intervals["d_prime"], link=wrong)
        )
    names = Axis("Checkpoint", "names")
    blocks = [
        chart(
            "Hits against false alarms", "bars", (names, Axis("A marker follows", "share")), series
        ),
        chart("Sensitivity", "bars", (names, Axis("d′")), {"d′": sensitivity}),
        *printed(render_probe(result), said=result.message),
    ]
    return View("Markers after errors", result.message, blocks)


def audit(result: Audit, context: Context) -> View:
    series = {
        name: [Point(group, rate, r.intervals[group]) for group, rate in r.rates.items()]
        for name, r in result.raters.items()
    }
    items = {item["item"]: item for item in context.run.table("items")} if context.run else {}
    rows = []
    for name, rater in result.raters.items():
        for i in rater.hangs_on if name in result.reversed or rater.kind != "judge" else ():
            around = items.get(i.item, {"before": "", "after": ""})
            label = (
                f"{name}: item {i.item} of {i.group}, {'yes' if i.label else 'no'}, "
                f"{100 * i.weight:.1f} points"
            )
            rows.append(
                (
                    label,
                    [
                        ("", around["before"][-200:] + " "),
                        ("marker", i.sentence),
                        ("", " " + around["after"][:200]),
                    ],
                )
            )
    blocks = [
        chart(
            "Each rater's trend",
            "lines",
            (Axis("Group", "names"), Axis("Weighted share of yes", "share")),
            series,
            wide=True,
        ),
        passages("The items that decide it", rows * bool(items)),
        *printed(render_audit(result), said=result.message),
    ]
    return View("The audit", result.message, blocks)

"""Marker counts, lineages and probes as tables."""

from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from cuelab.core.wording import counted
from cuelab.report.parts import (
    NONE,
    line,
    number,
    number_with,
    percent,
    share_with,
    table,
    work_done,
)
from cuelab.studies.lineage.result import Finding, Lineage
from cuelab.studies.probe.result import Probe
from cuelab.text.escapes import printable
from cuelab.text.lexicon import ANY
from cuelab.traces.markers import Markers, SourceUsage
from cuelab.traces.usage import MarkerUse

_RATE = ("count", "per 1k [95%]", "verdict")
_FORMS = ("opens", "Word,", "chains/1k", "words")
_GROUPED_WORDS = 3


def _rate(use: MarkerUse) -> tuple[str, ...]:
    verdict = use.verdict or NONE
    if use.tokens_needed:
        verdict = f"needs {use.tokens_needed:,} tokens"
    loops = " (loops)" * use.carried_by_loops
    return f"{use.count:,}", number_with(use.per_1k, use.interval), verdict + loops


def _forms(use: MarkerUse) -> tuple[str, ...]:
    shares = (NONE if share is None else f"{share:.0%}" for share in (use.initial, use.canonical))
    return *shares, number(use.chains_per_1k, ".0f"), number(use.sentence_words, ".1f")


def _examples(uses: Sequence[MarkerUse]) -> Iterator[Text]:
    for example in (example for use in uses for example in use.examples):
        before, after = (
            printable(side)[cut]
            for side, cut in ((example.before, slice(-40, None)), (example.after, slice(44)))
        )
        yield Text.assemble(f"  …{before}", line(example.marker, "bold"), f"{after}…")


def _source(source: SourceUsage) -> Iterator[RenderableType]:
    tokens = (
        f"{source.tokens:,} tokens by {source.tokens_from}" if source.tokens else "no token count"
    )
    title = (
        f"{source.source}: {counted(source.texts, 'response')} to "
        f"{counted(source.problems, 'problem')}, {tokens}"
    )
    rows = [(name, *_rate(use), *_forms(use)) for name, use in source.markers.items()]
    yield table(title, ("marker", *_RATE, *_FORMS), rows)
    names = list(source.markers)
    names = names if len(names) <= _GROUPED_WORDS + 1 else [names[0], ANY]
    for name in names if source.groups else ():
        columns = list(source.groups[0].group)
        grouped = [
            (
                *g.group.values(),
                f"{g.texts:,}",
                percent(g.accuracy),
                *_rate(g.markers[name]),
                *_forms(g.markers[name])[:2],
            )
            for g in source.groups
        ]
        header = (*columns, "responses", "accuracy", *_RATE, *_FORMS[:2])
        yield table(f"{name}, by {' and '.join(columns)}", header, grouped, len(columns))
    seen = [
        use for name, use in source.markers.items() if use.count and (name != ANY or not names[1:])
    ]
    yield from _examples(seen[: _GROUPED_WORDS if len(source.markers) <= _GROUPED_WORDS + 1 else 1])
    graded = f"; accuracy {percent(source.accuracy)} from {source.correct_from}"
    yield line(f"Text from {' and '.join(source.fields)}{graded * (source.accuracy is not None)}.")
    yield from map(line, source.notes)
    yield Text()


def render_markers(result: Markers) -> RenderableType:
    key = (
        f"Verdicts are against {result.threshold:g} per 1k tokens. opens: first word of its "
        "sentence. Word,: capitalised, with a comma. words: length of the sentences that it opens."
    )
    return Group(*(part for source in result.sources for part in _source(source)), line(key))


def _stages(title: str, finding: Finding) -> RenderableType:
    rows = [
        (s.name, share_with(s.accuracy, s.accuracy_interval), f"{s.tokens:,}", *_rate(s.marker))
        for s in finding.stages
    ]
    return table(title, ("stage", "accuracy [95%]", "tokens", *_RATE), rows)


def render_lineage(result: Lineage) -> RenderableType:
    parts: list[RenderableType] = []
    for name, finding in result.benchmarks.items():
        parts += [_stages(f"{result.word} on {name}", finding), line(finding.message), Text()]
    parts.append(_stages(result.word + " on all benchmarks" * bool(result.benchmarks), result))
    forms = [
        (
            s.name,
            share_with(s.marker.initial, s.initial_interval),
            share_with(s.marker.canonical, s.canonical_interval),
            *_forms(s.marker)[2:],
        )
        for s in result.stages
        if s.marker.count
    ]
    if forms:
        header = ("stage", "opens its sentence", "written Word,", "chains/1k", "sentence words")
        parts.append(table("Forms", header, forms))
    drifts = [
        (
            s.name,
            str(d.occurrences),
            number_with(d.divergence, d.interval, ".3f"),
            f"{d.floor:.3f}",
            f"{d.p_value:.3f}",
        )
        for s in result.stages
        if (d := s.drift) and s.name != result.rl_from
    ]
    if drifts:
        header = ("stage", "occurrences", "divergence [95%]", "noise floor", "p")
        parts.append(table(f"Drift in usage from {result.rl_from}, in bits", header, drifts))
    seeds = [
        line(f"{s.name}, by decoding seed: {', '.join(map(number, s.per_1k_by_seed))} per 1k.")
        for s in result.stages
        if s.per_1k_by_seed
    ]
    ending = work_done(result.generated_tokens, result.run)
    return Group(*parts, line(result.message, "bold"), *seeds, *map(line, result.notes), ending)


def render_probe(result: Probe) -> RenderableType:
    def signed(value: float | None, interval: tuple[float, float] | None) -> str:
        return "undefined" if value is None else number_with(value, interval, ".2f")

    parts = []
    for checkpoint in result.checkpoints:
        names = list(checkpoint.markers)
        rows = [
            (
                name,
                share_with(d.hit_rate, d.intervals["hit_rate"]),
                share_with(d.false_alarm_rate, d.intervals["false_alarm_rate"]),
                signed(d.d_prime, d.intervals["d_prime"]),
                signed(d.criterion, d.intervals["criterion"]),
            )
            for name, d in checkpoint.markers.items()
            if name in (names[0], names[-1]) or d.hits + d.false_alarms
        ]
        each = checkpoint.markers[names[0]].continuations
        title = (
            f"{checkpoint.name}: {counted(checkpoint.problems, 'pair')}, "
            f"{each:,} continuations a side"
        )
        parts.append(
            table(title, ("marker", "after an error", "after none", "d′", "criterion"), rows)
        )
    moves = [
        line(
            f"From {result.checkpoints[0].name} to {c.name}, d′ moves by "
            f"{signed(*c.change['d_prime'])} and the criterion by {signed(*c.change['criterion'])}."
        )
        for c in result.checkpoints
        if c.change
    ]
    ending = work_done(result.generated_tokens, result.run)
    return Group(*parts, line(result.message, "bold"), *moves, *map(line, result.notes), ending)

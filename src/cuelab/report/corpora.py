"""Corpus counts and edits, counterfactuals and the miniature as tables."""

from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from cuelab.core.wording import counted
from cuelab.corpus.count import CorpusCount, CorpusSource
from cuelab.corpus.rewrite import Edited
from cuelab.miniature.findings import Figure
from cuelab.miniature.run import Miniature
from cuelab.report.parts import (
    NONE,
    gain_with,
    line,
    number,
    number_with,
    percent,
    share_with,
    table,
    unbroken,
)
from cuelab.studies.counterfactual.result import Counterfactual
from cuelab.text.escapes import pasteable

_SOURCES, _MALFORMED = 8, 5


def _source(source: CorpusSource, examples: int) -> Iterator[RenderableType]:
    rows = [
        (
            o.opening,
            *(f"{n:,}" for n in (o.documents, o.paragraphs, o.traces)),
            percent(o.reasoning),
            number(o.lift, ".1f"),
        )
        for o in source.openings
    ]
    title = f"{source.source}: {counted(source.documents, 'document')}, {source.words:,} words"
    yield table(
        title, ("opening", "documents", "paragraphs", "traces", "then reasoning", "lift"), rows
    )
    yield from (
        line(f"  …{text}…")
        for opening in source.openings[:examples]
        for text in opening.examples[:1]
    )
    unit = "per_1k" if source.tokens else "per_1k_words"
    rates = [
        f"{name} {number(m[unit])}"
        for name, m in source.markers.items()
        if m["count"] or name == "wait"
    ]
    yield line(f"Markers per 1,000 {'tokens' if source.tokens else 'words'}: {', '.join(rates)}.")
    yield Text()


def render_count(result: CorpusCount) -> RenderableType:
    largest = sorted(result.sources, key=lambda source: -source.words)[:_SOURCES]
    parts = [
        *_source(result.whole, 3),
        *(part for source in largest for part in _source(source, 0)),
    ]
    notes = [
        "then reasoning: by a rule, three or more calculations or markers follow within 1,000 "
        "characters. lift: that share over the share for all openings.",
        *[f"--json has all {len(result.sources)} sources."] * (len(result.sources) > _SOURCES),
    ]
    return Group(*parts, *map(line, [*notes, *result.notes]))


def _edits(examples: Sequence[tuple[str, str]]) -> list[Text]:
    return [
        line(f"  {sign} …{text}…")
        for pair in examples[:3]
        for sign, text in zip("-+", pair, strict=True)
    ]


def render_edited(result: Edited) -> RenderableType:
    did = "Changed" if result.out else "Would change"
    said = (
        f"{did} {result.changed:,} of {counted(result.documents, 'document')}, in "
        f"{counted(result.replacements, 'place')}."
    )
    notes = [f"Found {counted(result.without_text, 'record')} with no text."] * bool(
        result.without_text
    )
    if result.malformed:
        notes += [
            f"Left {counted(result.malformed, 'malformed line')} unchanged:",
            *result.malformed_at[:_MALFORMED],
        ]
    if result.pending:
        notes.append(
            f"Queued {counted(result.pending, 'file')}. When the job is done, run this again to "
            "finish the manifest."
        )
    elif not result.changed:
        notes.append("The edit matched nothing. It takes whole words, in the case given.")
    notes += [f"Wrote {result.out}; its manifest is {result.manifest}"] * bool(result.out)
    return Group(line(said, "bold"), *_edits(result.examples), *map(line, notes))


def render_counterfactual(result: Counterfactual) -> RenderableType:
    rows = [
        (
            pasteable(effect.cue) if effect.cue else "no cue",
            *(share_with(s.accuracy, s.interval) for s in scores),
            gain_with(effect.change, effect.interval),
        )
        for effect, *scores in zip(
            result.effects, *(arm.conditions for arm in result.arms), strict=True
        )
    ]
    title = f"Accuracy [95%] on {result.problems} problems of {result.task}"
    parts: list[RenderableType] = [
        table(title, ("cue", "original mix", "edited mix", "change"), rows)
    ]
    if sense := result.meaning:
        title = (
            f"{sense.word!r} in {sense.sentences} everyday sentences: the loss goes from "
            f"{sense.original_loss:.2f}, by {number_with(sense.change, sense.interval, '+.3f')}"
        )
        parts.append(
            table(
                title,
                ("start", "original", "edited"),
                ([*c.values()] for c in sense.completions),
                3,
            )
        )
    ending = [
        line(result.message, "bold"),
        *map(line, result.notes),
        unbroken(f"Run: {result.run}"),
    ]
    return Group(*_edits(result.sample_edits[:1]), *parts, *ending)


def figure_text(figure: Figure) -> str:
    if figure.value is None:
        return NONE
    if figure.unit == "yes or no":
        return "yes" if figure.value else "no"
    shown = {"share": share_with, "points": gain_with}.get(figure.unit)
    text = (
        shown(figure.value, figure.interval)
        if shown
        else number_with(figure.value, figure.interval)
    )
    return text if figure.unit == "share" else f"{text} {figure.unit}".strip()


def render_miniature(result: Miniature) -> RenderableType:
    parts: list[RenderableType] = []
    for index, finding in enumerate(result.findings, 1):
        parts.append(
            line(
                f"{index}. {finding.name}: {'holds' if finding.holds else 'DOES NOT HOLD'}", "bold"
            )
        )
        parts += [
            line(f"   {name}: {figure_text(figure)}") for name, figure in finding.figures.items()
        ]
        parts += [line(f"   Criterion: {finding.criterion}", "dim"), Text()]
    return Group(*parts, line(result.message, "bold"), unbroken(f"Run: {result.run}"))

"""`cuelab corpus count` and `cuelab corpus edit`."""

from cuelab.core.wording import counted
from cuelab.corpus.count import CorpusCount, CorpusSource
from cuelab.corpus.rewrite import Edited
from cuelab.report.blocks import Block, Cell, Command, Note, Passage, Passages, Span, Table, View
from cuelab.report.context import Context
from cuelab.report.figures import count, number, rate, share
from cuelab.report.parts.edits import sample_edits
from cuelab.report.registry import view

_SOURCES = 8
_EXAMPLES = 3
_MALFORMED = 5


def _marker_rates(source: CorpusSource) -> str:
    key = "per_1k_words"
    unit = "words"
    if source.tokens:
        key = "per_1k"
        unit = "tokens"
    rates = []
    for name, found in source.markers.items():
        if found["count"] or name == "wait":
            rates.append(f"{name} {rate(found[key])}")
    return f"Markers per 1,000 {unit}: {', '.join(rates)}."


def _openings(source: CorpusSource) -> list[Block]:
    rows: list[dict[str, Cell]] = []
    for opening in source.openings:
        rows.append(
            {
                "opening": opening.opening,
                "documents": count(opening.documents),
                "paragraphs": count(opening.paragraphs),
                "traces": count(opening.traces),
                "then reasoning": share(opening.reasoning),
                "lift": number(opening.lift, decimals=1),
            }
        )
    title = f"{source.source}: {counted(source.documents, 'document')}, {source.words:,} words"
    if not rows:
        return [Note(f"{title}. {_marker_rates(source)}")]
    return [Table(title, rows, note=_marker_rates(source))]


@view()
def corpus_count(result: CorpusCount, context: Context) -> View:
    whole = result.whole
    examples = []
    for opening in whole.openings[:_EXAMPLES]:
        examples += [Passage("", [Span(f"…{text}…")]) for text in opening.examples[:1]]
    blocks = [*_openings(whole), Passages("In context", examples)]
    for source in sorted(result.sources, key=lambda source: -source.words)[:_SOURCES]:
        blocks += _openings(source)
    blocks.append(
        Note(
            "then reasoning: by a rule, three or more calculations or markers follow within 1,000 "
            "characters. lift: that share over the share for all openings."
        )
    )
    if len(result.sources) > _SOURCES:
        blocks.append(Note(f"--json has all {len(result.sources)} sources."))
    return View(
        title="The corpus",
        finding=(
            f"In {counted(whole.documents, 'document')}, reasoning follows "
            f"{share(whole.reasoning)} of all openings."
        ),
        caveats=result.notes,
        blocks=blocks,
    )


def _edit_caveats(result: Edited) -> list[str]:
    caveats = []
    if result.pending:
        caveats.append(
            f"Queued {counted(result.pending, 'file')}. When the job is done, run this again to "
            "finish the manifest."
        )
    elif not result.changed:
        caveats.append("The edit matched nothing. It takes whole words, in the case given.")
    if result.without_text:
        caveats.append(f"Found {counted(result.without_text, 'record')} with no text.")
    if result.malformed:
        caveats.append(f"Left {counted(result.malformed, 'malformed line')} unchanged:")
        caveats += result.malformed_at[:_MALFORMED]
    return [*caveats, *result.notes]


@view()
def corpus_edit(result: Edited, context: Context) -> View:
    blocks: list[Block] = [sample_edits(result.examples[:_EXAMPLES])]
    verb = "Would change"
    if result.out:
        verb = "Changed"
        blocks += [Command("Wrote", result.out), Command("Its manifest", result.manifest or "")]
    return View(
        title="The edit",
        finding=(
            f"{verb} {result.changed:,} of {counted(result.documents, 'document')}, in "
            f"{counted(result.replacements, 'place')}."
        ),
        caveats=_edit_caveats(result),
        blocks=blocks,
    )

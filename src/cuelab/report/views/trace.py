"""`cuelab trace`: where a cue stands in a corpus, and which source it moves responses toward."""

import re
from collections.abc import Iterator, Sequence

from cuelab.core.wording import counted
from cuelab.report.blocks import (
    Block,
    Cell,
    Chart,
    Command,
    InTerminal,
    Note,
    OnPage,
    Passage,
    Passages,
    Point,
    Span,
    Table,
    View,
)
from cuelab.report.context import Context
from cuelab.report.figures import Figure, count, number, points, share
from cuelab.report.registry import view
from cuelab.report.wording import cue_name, short_name
from cuelab.studies.trace.result import NearDocument, OpeningCount, Quotation, Trace
from cuelab.studies.trace.windows import WINDOW

_SOURCES_PRINTED = 8
_SOURCES_DRAWN = 12
_DOCUMENTS_PRINTED = 2
_CUT_FROM = 60  # characters; so much text beside a passage may have been cut within a word


def _place(quotation: Quotation) -> str:
    unit = "row" if quotation.file.endswith(".parquet") else "line"
    return f"{quotation.source}, {quotation.file}, {unit} {quotation.line:,}"


def _quoted(quotation: Quotation) -> Passage:
    before = quotation.before
    if len(before) >= _CUT_FROM:
        before = "…" + re.sub(r"\A\w+", "", before)
    after = quotation.after
    if len(after) >= _CUT_FROM:
        after = re.sub(r"\w+\Z", "", after) + "…"
    spans = [Span(before), Span(quotation.passage, "marker"), Span(after)]
    return Passage(_place(quotation), spans)


def _shifts(result: Trace) -> Table:
    """These figures come from hidden states, which a page does not hold, so they open nothing."""
    rows: list[dict[str, Cell]] = []
    for source in result.sources:
        rows.append(
            {
                "source": source.name,
                "no cue": share(source.baseline_share),
                "cued": share(source.share),
                "shift": points(source.shift, source.interval),
                "over the controls": points(source.control_shift, source.control_interval),
            }
        )
    return Table(
        "Each source's share of the responses' nearest neighbours",
        rows,
        note=f"The controls are {', '.join(map(cue_name, result.controls))}, averaged.",
        most_printed=_SOURCES_PRINTED,
    )


def _share_of(opened: OpeningCount) -> Figure:
    if not opened.total:
        return share(None)
    return share(opened.count / opened.total)


def _uses(result: Trace) -> Block:
    if result.opening is None:
        return Note("The cue has no words, so it was not looked for in the corpus.")
    rows: list[dict[str, Cell]] = []
    for source in sorted(result.sources, key=lambda source: -source.uses.count):
        uses = source.uses
        if uses.count:
            rows.append(
                {
                    "source": source.name,
                    "times": count(uses.count),
                    "documents": _share_of(uses.documents),
                    "paragraphs": _share_of(uses.paragraphs),
                    "traces": _share_of(uses.traces),
                    "then reasoning": share(uses.reasoning),
                }
            )
    if not rows:
        return Note(f"{result.opening!r} opens no document, paragraph or trace in the corpus.")
    return Table(
        f"Where {result.opening!r} opens a text",
        rows,
        note=(
            "Each share is of the source's texts of that kind. Reasoning is three or more "
            "calculations or markers within 1,000 characters."
        ),
        most_printed=_SOURCES_PRINTED,
    )


def _continuations(result: Trace) -> Table:
    rows: list[dict[str, Cell]] = []
    for source in result.sources:
        for words, times in source.uses.continuations:
            rows.append(
                {
                    "source": source.name,
                    "next words": words,
                    "times": count(times),
                    "share of its uses there": share(times / source.uses.count),
                }
            )
    return Table(f"What follows {result.opening!r}", rows)


def _shift_chart(result: Trace) -> Chart:
    over_no_cue = []
    over_controls = []
    for source in result.sources[:_SOURCES_DRAWN]:
        over_no_cue.append(Point(source.name, points(source.shift, source.interval)))
        over_control = points(source.control_shift, source.control_interval)
        over_controls.append(Point(source.name, over_control))
    return Chart(
        title="The shift toward each source",
        style="bars",
        x="Source",
        y="Shift, in points",
        series={"over no cue": over_no_cue, "over the controls": over_controls},
        half=True,
    )


def _duration_chart(result: Trace) -> Chart:
    line = [Point(count(at.tokens), points(at.shift, at.interval)) for at in result.duration]
    return Chart(
        title=f"How long the shift toward {result.duration_source} lasts",
        style="lines",
        x="Tokens after the cue",
        y="Shift, in points",
        series={"over no cue": line},
        half=True,
        note=f"Each point is for the {WINDOW} tokens that end there.",
    )


def _document_table(documents: Sequence[NearDocument]) -> Table:
    rows: list[dict[str, Cell]] = []
    for document in documents:
        rows.append(
            {
                "document": _place(document),
                "no cue": share(document.baseline_share),
                "cued": share(document.share),
                "best cosine": number(document.similarity),
            }
        )
    return Table("Each of those documents' share of the nearest neighbours", rows)


def _matching_passages(documents: Sequence[NearDocument]) -> Passages:
    passages = []
    for document in documents:
        passages.append(_quoted(document))
        passages.append(Passage("It matches this in a response", [Span(document.response)]))
    return Passages("The documents that the cue moves responses toward", passages)


def _responses(result: Trace, context: Context) -> Table:
    uncued = context.cited("after ", "no cue")
    sets = [uncued, context.cited(f"after {result.cue}", cue_name(result.cue), beside=uncued)]
    for control in result.controls:
        label = f"{cue_name(control)}, a control"
        sets.append(context.cited(f"after {control}", label, beside=uncued))
    total = result.problems * result.rollouts
    rows: list[dict[str, Cell]] = []
    for rollouts in sets:
        rows.append({"opening": rollouts.label, "responses": count(total, rollouts)})
    return Table("The responses that were matched", rows)


@view("trace")
def trace(result: Trace, context: Context) -> View:
    def on_page() -> Iterator[Block]:
        yield _continuations(result)
        examples: list[Passage] = []
        for source in result.sources:
            examples += map(_quoted, source.uses.examples)
        yield Passages("The cue in the corpus", examples)
        yield _matching_passages(result.documents)
        yield _document_table(result.documents)
        yield _responses(result, context)

    nearest = list(map(_quoted, result.documents[:_DOCUMENTS_PRINTED]))
    blocks: list[Block] = [
        OnPage(lambda: [_shift_chart(result), _duration_chart(result)]),
        _shifts(result),
        _uses(result),
        InTerminal(Passages("The nearest documents", nearest)),
        OnPage(on_page),
    ]
    caveats = list(result.notes)
    if result.command:
        blocks.append(Command("To test the link", result.command))
        caveats.insert(0, "This is a correlation. Only training on an edited corpus can test it.")
    return View(
        title="Where the cue came from",
        finding=result.message,
        subject=(
            f"{short_name(result.model)} and {short_name(result.corpus)}, on "
            f"{counted(result.problems, 'problem')} of {result.task}"
        ),
        caveats=caveats,
        blocks=blocks,
    )

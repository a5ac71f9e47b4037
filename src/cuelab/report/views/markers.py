"""`cuelab markers`: how often each source uses each marker, and in what form."""

from collections.abc import Iterator

from cuelab.core.wording import counted
from cuelab.report.blocks import Block, Cell, Chart, Note, OnPage, Passages, Point, Table, View
from cuelab.report.context import Context
from cuelab.report.figures import count, rate, share
from cuelab.report.parts.markers import (
    FORMS_NOTE,
    form_cells,
    group_cells,
    in_context,
    rate_cells,
    rate_note,
)
from cuelab.report.registry import view
from cuelab.report.wording import short_name
from cuelab.text.lexicon import ANY
from cuelab.traces.markers import Markers, SourceUsage
from cuelab.traces.usage import MarkerUse

_FEW_MARKERS = 4  # up to which each gets its own table of groups, and its own examples
_AROUND = 40  # characters on either side of an example


def _sentence(source: SourceUsage) -> str:
    word, use = next(iter(source.markers.items()))
    occurs = f"In {short_name(source.source)}, {word!r} occurs {counted(use.count, 'time')}"
    if use.verdict is None:
        return f"{occurs}."
    verdict = f"it is {use.verdict}"
    if use.verdict == "too few tokens":
        verdict = "there are too few tokens to tell whether it is present"
    return f"{occurs}, or {rate(use.per_1k)} per 1,000 tokens: {verdict}."


def _main_markers(source: SourceUsage) -> list[str]:
    names = list(source.markers)
    if len(names) <= _FEW_MARKERS:
        return names
    return [names[0], ANY]


def _by_group(source: SourceUsage, name: str) -> Table:
    rows: list[dict[str, Cell]] = []
    for group in source.groups:
        use = group.markers[name]
        own = group_cells(group.group)
        own["responses"] = count(group.texts)
        own["accuracy"] = share(group.accuracy)
        rows.append(own | rate_cells(use) | {"opens": share(use.initial)})
    return Table(f"{name!r} in each group", rows)


def _examples(source: SourceUsage) -> Passages:
    used = [name for name, use in source.markers.items() if use.count]
    if len(used) > 1 and ANY in used:
        used.remove(ANY)
    if len(source.markers) > _FEW_MARKERS:
        used = used[:1]
    passages = []
    for name in used:
        passages += [in_context("", example, _AROUND) for example in source.markers[name].examples]
    return Passages("In context", passages)


def _source(source: SourceUsage) -> Iterator[Block]:
    rates: list[dict[str, Cell]] = []
    forms: list[dict[str, Cell]] = []
    unused = []
    for name, use in source.markers.items():
        if use.count or name in _main_markers(source):
            rates.append({"marker": name, **rate_cells(use)})
        else:
            unused.append(name)
        if use.count:
            forms.append({"marker": name, **form_cells(use)})
    tokens = "no token count"
    if source.tokens:
        tokens = f"{source.tokens:,} tokens by {source.tokens_from}"
    title = (
        f"{source.source}: {counted(source.texts, 'response')} to "
        f"{counted(source.problems, 'problem')}, {tokens}"
    )
    read = f"Text from {' and '.join(source.fields)}"
    if source.accuracy is not None:
        read += f"; accuracy {share(source.accuracy)} from {source.correct_from}"
    if unused:
        read += f". Never used: {', '.join(unused)}"
    yield Table(title, rates, note=f"{read}.")
    yield Table("Forms", forms, note=FORMS_NOTE)
    for name in _main_markers(source):
        yield _by_group(source, name)
    yield _examples(source)


def _charts(result: Markers) -> Iterator[Chart]:
    levels = {"threshold": rate(result.threshold)}
    series = {}
    for source in result.sources:
        uses = source.markers.items()
        series[source.source] = [Point(word, rate(use.per_1k, use.interval)) for word, use in uses]
    yield Chart(
        title="Rates", style="bars", x="Marker", y="Per 1,000 tokens", series=series, levels=levels
    )
    for source in result.sources:
        word = next(iter(source.markers))
        line = []
        for group in source.groups:
            use = group.markers[word]
            line.append(Point(" ".join(group.group.values()), rate(use.per_1k, use.interval)))
        yield Chart(
            title=f"{word!r} by group, in {short_name(source.source)}",
            style="lines",
            x="Group",
            y="Per 1,000 tokens",
            series={word: line},
            levels=levels,
        )


@view()
def markers(result: Markers, context: Context) -> View:
    blocks: list[Block] = []
    caveats = []
    uses: list[MarkerUse] = []
    for source in result.sources:
        blocks += _source(source)
        for usage in (source, *source.groups):
            uses += usage.markers.values()
        for note in source.notes:
            if len(result.sources) > 1:
                note = f"{short_name(source.source)}: {note}"
            caveats.append(note)
    blocks.append(Note(rate_note(uses, result.threshold)))
    return View(
        title="Markers",
        finding=" ".join(map(_sentence, result.sources)),
        caveats=caveats,
        blocks=[*blocks, OnPage(lambda: _charts(result))],
    )

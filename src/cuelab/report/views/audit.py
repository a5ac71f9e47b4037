"""The steps of an audit: the sample, each rater's progress, and the raters set against each other.

An audit's figures rest on labelled sentences, not on rollouts. So its view quotes the items that
decide a trend and those that are disputed, each with every rater's label.
"""

import shlex
from collections.abc import Iterator, Mapping

from cuelab.core.wording import counted
from cuelab.report.blocks import (
    Block,
    Cell,
    Chart,
    Command,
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
from cuelab.report.figures import count, number, points, share
from cuelab.report.registry import view
from cuelab.studies.audit.draw import Sample
from cuelab.studies.audit.judge import Judged
from cuelab.studies.audit.label import Labelled
from cuelab.studies.audit.questions import load_question
from cuelab.studies.audit.score import Audit, Item, Rater, Rates

_KINDS = {"person": "person", "consensus": "people's majority", "judge": "judge"}
_ITEMS_PRINTED = 5
_QUOTED = 200  # characters on either side of a sentence


@view()
def sample(result: Sample, context: Context) -> View:
    rows: list[dict[str, Cell]] = []
    for row in result.strata:
        rows.append(
            {
                "group": row["group"],
                "stratum": row["stratum"],
                "sentences": count(row["stratum_size"]),
                "drawn": count(row["drawn"]),
            }
        )
    folder = shlex.quote(result.run)
    return View(
        title="The sample",
        finding=f"Drew {counted(result.items, 'sentence')}.",
        subject=f"The question: {result.question}",
        blocks=[
            Table("By stratum", rows),
            Command("To label them", f"cuelab audit label {folder} --rater NAME [--sheet]"),
            Command("To have them judged", f"cuelab audit judge {folder} MODEL|URL|rule"),
        ],
    )


@view()
def labelled(result: Labelled, context: Context) -> View:
    blocks: list[Block] = [Command("The sheet", result.file)]
    if result.labelled < result.items:
        blocks.append(Note(f"In its label column, answer yes, no or unsure: {result.question}"))
    return View(
        title="Labels",
        finding=f"{result.rater} has labelled {result.labelled} of {result.items}.",
        blocks=blocks,
    )


@view()
def judged(result: Judged, context: Context) -> View:
    caveats = []
    if result.unparsed:
        caveats.append(
            "An unreadable reply is missing, not no. A judge that thinks first may need more "
            "--max-tokens."
        )
    counts = f"{result.yes:,} yes, {result.no:,} no, {result.unparsed:,} unreadable"
    return View(
        title="Verdicts",
        finding=f"{result.judge}: {counts}.",
        caveats=caveats,
        blocks=[Command("Replies", result.file)],
    )


def _yes_or_no(label: bool) -> str:
    return "yes" if label else "no"


def _rate_cells(rates: Rater | Rates) -> dict[str, Cell]:
    cells: dict[str, Cell] = {}
    for group, value in rates.rates.items():
        cells[f"in {group}"] = share(value, rates.intervals[group])
    cells["trend"] = points(rates.trend, rates.trend_interval)
    return cells


def _raters(result: Audit) -> Table:
    rows = []
    for name, rater in result.raters.items():
        row: dict[str, Cell] = {"rater": name, "is a": _KINDS[rater.kind], **_rate_cells(rater)}
        row["kappa"] = number(rater.kappa, rater.kappa_interval)
        rows.append(row)
    sizes = []
    for group, size in result.effective_sizes.items():
        sizes.append(
            f"{number(size, decimals=1)} in {group} (one item weighs up to "
            f"{share(result.heaviest[group])})"
        )
    note = f"Effective sample size: {', '.join(sizes)}."
    return Table(f"Weighted rates of yes, on {counted(result.items, 'item')}", rows, note=note)


def _beyond_the_sample(result: Audit) -> Table:
    rows: list[dict[str, Cell]] = []
    for name, rater in result.raters.items():
        if rater.full_set:
            rows.append({"judge": name, **_rate_cells(rater.full_set)})
        if rater.corrected:
            rows.append({"judge": f"{name}, corrected", **_rate_cells(rater.corrected)})
    note = "These intervals hold for these logs, not for their models."
    return Table("On all that each judge labelled", rows, note=note)


def _labels_in_words(labels: Mapping[str, bool]) -> str:
    return ", ".join(f"{name}: {_yes_or_no(label)}" for name, label in labels.items())


def _labels_of(item: Item, rater: str, result: Audit) -> str:
    for dispute in result.disputes:
        if (dispute.item, dispute.group, dispute.stratum) == (item.item, item.group, item.stratum):
            return _labels_in_words(dispute.labels)
    return _labels_in_words({rater: item.label})


def _deciding_items(result: Audit) -> Iterator[Table]:
    """For the people's trend, and for each judge whose trend has the opposite sign."""
    has_consensus = any(rater.kind == "consensus" for rater in result.raters.values())
    people = "consensus" if has_consensus else "person"
    for name, rater in result.raters.items():
        if name in result.reversed:
            what = f"the opposite sign of {name}"
        elif rater.kind == people:
            what = f"the trend of {name}"
        else:
            continue
        rows: list[dict[str, Cell]] = []
        for item in rater.hangs_on:
            rows.append(
                {
                    "item": item.item,
                    "group": item.group,
                    "labels": _labels_of(item, name, result),
                    "weight": share(item.weight),
                    "sentence": item.sentence[:_QUOTED],
                }
            )
        title = f"With the other label on these, {what} would be gone"
        yield Table(title, rows, most_printed=_ITEMS_PRINTED)


def _disputes(result: Audit, context: Context) -> Passages:
    items = {item["item"]: item for item in context.table("items")}
    passages = []
    for dispute in result.disputes:
        around = items.get(dispute.item, {"before": "", "after": ""})
        spans = [
            Span(around["before"][-_QUOTED:] + " "),
            Span(dispute.sentence, "marker"),
            Span(" " + around["after"][:_QUOTED]),
        ]
        label = f"Item {dispute.item} of {dispute.group}. {_labels_in_words(dispute.labels)}"
        passages.append(Passage(label, spans))
    return Passages(f"The raters disagree on {counted(len(passages), 'item')}", passages)


def _trends(result: Audit) -> Chart:
    series = {}
    for name, rater in result.raters.items():
        line = []
        for group, value in rater.rates.items():
            line.append(Point(group, share(value, rater.intervals[group])))
        series[f"{name} ({_KINDS[rater.kind]})"] = line
    return Chart(
        title="Each rater's trend",
        style="lines",
        x="Group",
        y="Weighted share of yes",
        series=series,
    )


def _question(result: Audit, context: Context) -> str:
    """A result of format 1 does not hold it, but its folder does."""
    question = result.question
    if question is None and context.run:
        question = load_question(context.run.settings["question"]).text
    if question is None:
        return ""
    return f"The question: {question}"


@view("audit")
def audit(result: Audit, context: Context) -> View:
    return View(
        title="The audit",
        finding=result.message,
        subject=_question(result, context),
        caveats=result.notes,
        blocks=[
            _raters(result),
            OnPage(lambda: [_trends(result)]),
            _beyond_the_sample(result),
            *_deciding_items(result),
            OnPage(lambda: [_disputes(result, context)]),
        ],
    )

"""The steps of an audit as tables."""

import shlex
from collections.abc import Mapping

from rich.console import Group, RenderableType
from rich.text import Text

from cuelab.report.parts import gain_with, line, number_with, share_with, table, unbroken
from cuelab.studies.audit.draw import Sample
from cuelab.studies.audit.judge import Judged
from cuelab.studies.audit.label import Labelled
from cuelab.studies.audit.score import Audit, Rater, Rates


def render_sample(result: Sample) -> RenderableType:
    rows = [
        (r["group"], r["stratum"], f"{r['stratum_size']:,}", str(r["drawn"])) for r in result.strata
    ]
    folder = shlex.quote(result.run)
    return Group(
        table(
            f"Drew {result.items} sentences", ("group", "stratum", "sentences", "drawn"), rows, 2
        ),
        line(f"The question: {result.question}"),
        unbroken(f"To label them: cuelab audit label {folder} --rater NAME [--sheet]"),
        unbroken(f"To have them judged: cuelab audit judge {folder} MODEL|URL|rule"),
    )


def render_item(question: str, progress: str, item: Mapping[str, str]) -> RenderableType:
    def lines(name: str, style: str) -> Text:
        return Text("\n").join(line(part, style) for part in item[name].split("\n") if part.strip())

    sentence = Text.assemble(">>> ", lines("sentence", "bold"))
    heading = line(f"\n── {progress} ──")
    return Group(
        heading, lines("before", "dim"), sentence, lines("after", "dim"), Text(), line(question)
    )


def render_labelled(result: Labelled) -> RenderableType:
    lines = [f"{result.rater} has labelled {result.labelled} of {result.items}: {result.file}"]
    if result.labelled < result.items:
        lines.append(f"In its label column, answer yes, no or unsure: {result.question}")
    return Group(*map(line, lines))


def render_judged(result: Judged) -> RenderableType:
    counts = f"{result.yes:,} yes, {result.no:,} no, {result.unparsed:,} unreadable"
    hint = " Those are missing, not no; a judge that thinks first may need more --max-tokens."
    return line(f"{result.judge}: {counts}.{hint * bool(result.unparsed)} Replies: {result.file}")


def render_audit(result: Audit) -> RenderableType:
    def cells(rates: Rater | Rates) -> list[str]:
        shares = [share_with(rate, rates.intervals[group]) for group, rate in rates.rates.items()]
        return [*shares, gain_with(rates.trend, rates.trend_interval)]

    groups = list(next(iter(result.raters.values())).rates)
    rows = [
        (name, *cells(r), number_with(r.kappa, r.kappa_interval, ".2f"))
        for name, r in result.raters.items()
    ]
    title = f"Weighted rates [95%] on {result.items} items"
    parts: list[RenderableType] = [table(title, ("rater", *groups, "trend", "kappa"), rows)]
    wider = [
        (name + suffix, *cells(rates))
        for name, rater in result.raters.items()
        for suffix, rates in (("", rater.full_set), (", corrected", rater.corrected))
        if rates
    ]
    if wider:
        title = (
            "On all that each judge labelled. The intervals hold for these logs, not their models"
        )
        parts.append(table(title, ("judge", *groups, "trend"), wider))
    for name, rater in result.raters.items():
        if rater.hangs_on and (name in result.reversed or rater.kind != "judge"):
            what = "opposite sign" if name in result.reversed else "trend"
            items = [
                (
                    i.item,
                    i.group,
                    "yes" if i.label else "no",
                    f"{100 * i.weight:.1f} points",
                    i.sentence[:60],
                )
                for i in rater.hangs_on
            ]
            title = f"With the other label on these, the {what} of {name} would be gone"
            parts.append(table(title, ("item", "group", "label", "weight", ""), items, 3))
    sizes = [
        f"{size:.1f} in {group} (one item weighs up to {100 * result.heaviest[group]:.1f} points)"
        for group, size in result.effective_sizes.items()
    ]
    effective = line(f"Effective sample size: {', '.join(sizes)}.")
    return Group(*parts, line(result.message, "bold"), effective, *map(line, result.notes))

"""`cuelab probe`: how often markers follow an error, and how often a right step."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache

from cuelab.core.wording import counted
from cuelab.report.blocks import Block, Cell, Chart, Note, OnPage, Point, Table, View
from cuelab.report.context import Context
from cuelab.report.evidence import Outcome, RolloutSet
from cuelab.report.figures import Figure, change, number, rate, share
from cuelab.report.registry import view
from cuelab.runs.log import Record
from cuelab.studies.probe.detection import Detection, ExactDetection
from cuelab.studies.probe.result import Probe, Probed

_AFTER_ERROR = "after an error"
_AFTER_NONE = "after a right step"


def _alarms(name: str, column: str, context: Context) -> Callable[[Sequence[Record]], Outcome]:
    """Sums up a problem's continuations by a column of the `pairs` table."""

    @cache
    def by_problem() -> dict[str, int]:
        rows = [row for row in context.table("pairs") if row["checkpoint"] == name]
        return {row["problem"]: row[column] for row in rows}

    def outcome(records: Sequence[Record]) -> Outcome:
        fired = by_problem()[records[0].problem]
        return Outcome(fired, f"A marker follows in {fired} of {len(records)}")

    return outcome


def _sides(name: str, context: Context) -> tuple[RolloutSet, RolloutSet]:
    """The continuations of the corrupted copies, and those of the clean ones."""
    clean = context.cited(
        f"{name} / clean", f"{name}, {_AFTER_NONE}", outcome=_alarms(name, "false_alarms", context)
    )
    corrupted = context.cited(
        f"{name} / corrupted",
        f"{name}, {_AFTER_ERROR}",
        beside=clean,
        outcome=_alarms(name, "hits", context),
    )
    return corrupted, clean


def _figures(found: Detection, corrupted: RolloutSet, clean: RolloutSet) -> dict[str, Figure]:
    intervals = found.intervals
    return {
        _AFTER_ERROR: share(found.hit_rate, intervals["hit_rate"], corrupted),
        _AFTER_NONE: share(found.false_alarm_rate, intervals["false_alarm_rate"], clean),
        "d′": number(found.d_prime, intervals["d_prime"], corrupted),
        "criterion": number(found.criterion, intervals["criterion"], corrupted),
    }


def _markers(checkpoint: Probed, corrupted: RolloutSet, clean: RolloutSet) -> Table:
    """The first marker, any other that fired, and last all of them together."""
    names = list(checkpoint.markers)
    rows: list[dict[str, Cell]] = []
    for name, found in checkpoint.markers.items():
        if name in (names[0], names[-1]) or found.hits or found.false_alarms:
            rows.append({"marker": name, **_figures(found, corrupted, clean)})
    continuations = checkpoint.markers[names[0]].continuations
    title = (
        f"{checkpoint.name}: {counted(checkpoint.problems, 'pair')}, "
        f"{counted(continuations, 'continuation')} a side"
    )
    return Table(title, rows)


def _exact_d_prime(found: ExactDetection) -> Figure:
    return number(found.d_prime, found.intervals["d_prime"])


def _exact(result: Probe) -> Table:
    """The first marker and all together. These are probabilities, so they open no rollouts."""
    rows: list[dict[str, Cell]] = []
    for checkpoint in result.checkpoints:
        for name, found in checkpoint.exact.items():
            if name in (next(iter(checkpoint.exact)), result.word):
                rows.append(
                    {
                        "checkpoint": checkpoint.name,
                        "marker": name,
                        f"% {_AFTER_ERROR}": rate(100 * found.hit_rate),
                        f"% {_AFTER_NONE}": rate(100 * found.false_alarm_rate),
                        "d′": _exact_d_prime(found),
                        "criterion": number(found.criterion, found.intervals["criterion"]),
                    }
                )
    note = "These are the model's own probabilities, with no temperature or top-p."
    return Table("The exact probability that the marker is the next word", rows, note=note)


def _moves(result: Probe) -> Iterator[Note]:
    for checkpoint in result.checkpoints:
        ways = {"sampling": checkpoint.change, "exact probability": checkpoint.exact_change}
        for way, moved in ways.items():
            if moved:
                yield Note(
                    f"From {result.checkpoints[0].name} to {checkpoint.name}, by {way}, d′ moves "
                    f"by {change(*moved['d_prime']).in_words()} and the criterion by "
                    f"{change(*moved['criterion']).in_words()}."
                )


@view("probe")
def probe(result: Probe, context: Context) -> View:
    tables = []
    series: dict[str, list[Point]] = {}
    exact = []
    for checkpoint in result.checkpoints:
        corrupted, clean = _sides(checkpoint.name, context)
        tables.append(_markers(checkpoint, corrupted, clean))
        for name, figure in _figures(checkpoint.markers[result.word], corrupted, clean).items():
            series.setdefault(name, []).append(Point(checkpoint.name, figure))
        if found := checkpoint.exact.get(result.word):
            exact.append(Point(checkpoint.name, _exact_d_prime(found)))

    def charts() -> Iterator[Block]:
        yield Chart(
            title="Hits against false alarms",
            style="bars",
            x="Checkpoint",
            y="A marker follows",
            series={name: series[name] for name in (_AFTER_ERROR, _AFTER_NONE)},
            half=True,
        )
        yield Chart(
            title="Sensitivity",
            style="bars",
            x="Checkpoint",
            y="d′",
            series={"by sampling": series["d′"], "by exact probability": exact},
            half=True,
        )

    legend = Note(
        "d′ is 0 for a marker that is as likely after either step, and above 0 for one that "
        "follows errors. A higher criterion means that it is said less readily."
    )
    return View(
        title="Markers after errors",
        finding=result.message,
        caveats=result.notes,
        blocks=[*tables, _exact(result), legend, *_moves(result), OnPage(charts)],
    )

"""`cuelab outcome`: accuracy against how much of a right or a wrong response is kept."""

from cuelab.core.wording import counted
from cuelab.report.blocks import Cell, Chart, OnPage, Point, Table, View
from cuelab.report.context import Context
from cuelab.report.figures import count, points, share
from cuelab.report.registry import view
from cuelab.report.wording import short_name
from cuelab.studies.outcome.result import OutcomeMap

_RIGHT = "from a right response"
_WRONG = "from a wrong response"


@view("outcome")
def outcome(result: OutcomeMap, context: Context) -> View:
    rows: list[dict[str, Cell]] = []
    series: dict[str, list[Point]] = {_RIGHT: [], _WRONG: []}
    for kept in result.points:
        label = f"{counted(kept.tokens, 'token')} kept"
        wrong = context.cited(f"{kept.tokens} / wrong", f"{label} {_WRONG}")
        right = context.cited(f"{kept.tokens} / right", f"{label} {_RIGHT}", beside=wrong)
        accuracies = {
            _RIGHT: share(kept.after_right, kept.after_right_interval, right),
            _WRONG: share(kept.after_wrong, kept.after_wrong_interval, wrong),
        }
        rows.append(
            {
                "kept": count(kept.tokens),
                **accuracies,
                "difference": points(kept.gap, kept.gap_interval, right),
                "ended": share(kept.ended),
            }
        )
        for name, accuracy in accuracies.items():
            series[name].append(Point(count(kept.tokens), accuracy))

    note = (
        f"Of {counted(result.problems, 'problem')}, {result.mixed:,} got both a right and a wrong "
        f"response. {result.mixed - result.scored:,} of those chose the lengths, and the figures "
        f"are from the other {result.scored:,}."
    )
    chart = Chart(
        title="Accuracy against how much of a response is kept",
        style="lines",
        x="Tokens kept",
        y="Accuracy",
        series=series,
        note="The outcome is decided where the two lines part.",
    )
    return View(
        title="Where the outcome is decided",
        finding=result.message,
        subject=f"{short_name(result.model)} on {result.task}",
        caveats=result.notes,
        blocks=[
            Table(
                "Accuracy when so many tokens are kept and the rest is sampled again",
                rows,
                note=note,
            ),
            OnPage(lambda: [chart]),
        ],
    )

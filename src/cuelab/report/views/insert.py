"""`cuelab insert`: each cue at each place, beside the same prefixes with nothing inserted."""

from collections.abc import Iterator

from cuelab.report.blocks import Block, Cell, Chart, InTerminal, OnPage, Point, Table, View
from cuelab.report.context import Context
from cuelab.report.evidence import RolloutSet
from cuelab.report.figures import count, points, share
from cuelab.report.parts.scores import TOKENS_CHANGE, tokens_change
from cuelab.report.registry import view
from cuelab.report.views.cue_effects import cue_effects
from cuelab.studies.cue_effects.result import Insertion, Insertions
from cuelab.text.escapes import pasteable

_NOTHING = "nothing"
_PRINTED = ("place", "inserted", "accuracy", "gain", TOKENS_CHANGE, "revises")
_NOTE = (
    "Each change is from inserting nothing after the same prefixes. Tokens are those after the "
    "place. A rule decides whether one of the next three sentences revises."
)


def _cue_name(insertion: Insertion) -> str:
    if not insertion.cue:
        return _NOTHING
    return pasteable(insertion.cue)


def _with_rollouts(result: Insertions, context: Context) -> list[tuple[Insertion, RolloutSet]]:
    controls: dict[str, RolloutSet] = {}  # The control is the first row of each place.
    pairs = []
    for insertion in result.insertions:
        rollouts = context.cited(
            f"{insertion.place} / {pasteable(insertion.cue)}",
            f"{_cue_name(insertion)} inserted {insertion.place}",
            beside=controls.get(insertion.place),
        )
        controls.setdefault(insertion.place, rollouts)
        pairs.append((insertion, rollouts))
    return pairs


def _row(insertion: Insertion, rollouts: RolloutSet) -> dict[str, Cell]:
    return {
        "place": insertion.place,
        "inserted": _cue_name(insertion),
        "responses": count(insertion.rollouts, rollouts),
        "accuracy": share(insertion.accuracy, rollouts=rollouts),
        "gain": points(insertion.gain, insertion.gain_interval, rollouts),
        "cut off": share(insertion.capped, rollouts=rollouts),
        "tokens": count(insertion.mean_tokens, rollouts),
        TOKENS_CHANGE: tokens_change(insertion, rollouts),
        "revises": share(insertion.revision, insertion.revision_interval, rollouts),
    }


def _reach(result: Insertions) -> str:
    controls = [insertion for insertion in result.insertions if not insertion.cue]
    counts = ", ".join(f"{control.rollouts:,} {control.place}" for control in controls)
    return f"Responses: {counts}."


@view("insert")
def insert(result: Insertions, context: Context) -> View:
    overall = cue_effects(result, context)
    if not result.insertions:  # A run of format 1 has only its trials.
        return overall
    pairs = _with_rollouts(result, context)

    rows = [_row(insertion, rollouts) for insertion, rollouts in pairs]
    title = "What follows each cue"

    def on_page() -> Iterator[Block]:
        yield Table(title, rows, note=_NOTE)
        series: dict[str, list[Point]] = {}
        for insertion, rollouts in pairs:
            accuracy = share(insertion.accuracy, insertion.interval, rollouts)
            series.setdefault(_cue_name(insertion), []).append(Point(insertion.place, accuracy))
        yield Chart(
            title="Accuracy by what is inserted and where",
            style="lines",
            x="Place",
            y="Accuracy",
            series=series,
            note="Each place has only the responses that reach it, so compare within a place.",
        )

    printed = [{name: row[name] for name in _PRINTED} for row in rows]
    return View(
        title=result.title,
        finding=result.message,
        caveats=result.notes,
        blocks=[
            InTerminal(Table(title, printed, note=f"{_reach(result)} {_NOTE}")),
            OnPage(on_page),
        ],
        held_out=overall.held_out,
    )

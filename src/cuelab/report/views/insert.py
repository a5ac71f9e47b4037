"""`cuelab insert`: each cue at each place, beside the same prefixes with nothing inserted."""

from collections.abc import Iterator

from cuelab.report.blocks import Block, Cell, Chart, OnPage, Point, Table, View
from cuelab.report.context import Context
from cuelab.report.evidence import RolloutSet
from cuelab.report.figures import count, points, share
from cuelab.report.parts.scores import TOKENS_CHANGE, tokens_change
from cuelab.report.registry import view
from cuelab.report.views.cue_effects import cue_effects
from cuelab.studies.cue_effects.result import Insertion, Insertions
from cuelab.text.escapes import pasteable

_NOTHING = "nothing"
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


@view("insert")
def insert(result: Insertions, context: Context) -> View:
    overall = cue_effects(result, context)
    if not result.insertions:  # A run of format 1 has only its trials.
        return overall
    pairs = _with_rollouts(result, context)

    def charts() -> Iterator[Block]:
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

    rows = [_row(insertion, rollouts) for insertion, rollouts in pairs]
    return View(
        title=result.title,
        finding=result.message,
        caveats=result.notes,
        blocks=[Table("What follows each cue", rows, note=_NOTE), OnPage(charts)],
        held_out=overall.held_out,
    )

"""`cuelab search`: the winner's confirmation, and the race that chose it."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product

from cuelab.report.blocks import Block, Cell, Chart, Command, OnPage, Point, Table, View
from cuelab.report.context import Context, all_or_none
from cuelab.report.evidence import RolloutSet
from cuelab.report.figures import count, number, share
from cuelab.report.parts.scores import (
    name_of,
    score_bars,
    score_caveats,
    score_cells,
    score_note,
    subject_of,
)
from cuelab.report.registry import view
from cuelab.report.wording import cue_name
from cuelab.runs import Run
from cuelab.runs.log import Key, Record
from cuelab.studies.search.result import Candidate, Search
from cuelab.text.escapes import pasteable

_CANDIDATES_PRINTED = 8


def _condition_id(run: Run, cue_ids: Sequence[int]) -> str:
    """A search's conditions differ only in their cues' tokens."""
    for condition in run.manifest.conditions.values():
        if condition.cue_ids == tuple(cue_ids):
            return condition.id
    return ""


def _confirming_keys(cue_ids: Sequence[int], run: Run) -> Iterator[Key]:
    condition = _condition_id(run, cue_ids)
    for row in run.stored_rows("confirmation"):
        for sample in range(row["rollouts"]):
            yield row["problem"], condition, sample


def _confirmation_sets(result: Search, context: Context) -> list[RolloutSet]:
    sets: list[RolloutSet] = []
    for score in result.confirmation:
        keys = partial(_confirming_keys, score.cue_ids)
        sets.append(context.stored(name_of(score), keys, beside=next(iter(sets), None)))
    return sets


def _raced_records(candidate: Candidate, context: Context) -> list[Record]:
    """Those of its last round, unless one went on past its cap later and changed its score."""
    run = context.run
    if run is None:
        return []
    ids = {problem.fingerprint: name for name, problem in context.runs.problems(run).items()}
    problems = [ids.get(chosen, chosen) for chosen in run.manifest.selected_on]
    keys = product(
        problems[: candidate.problems],
        [_condition_id(run, candidate.cue_ids)],
        range(candidate.rollouts // candidate.problems),
    )
    records = all_or_none(run, keys)
    right = sum(record.score or 0 for record in records)
    if abs(right - candidate.accuracy * candidate.rollouts) > 1e-6:
        return []
    return records


def _candidate_sets(result: Search, context: Context) -> list[RolloutSet]:
    sets: list[RolloutSet] = []
    for candidate in result.candidates:
        rollouts = RolloutSet(
            label=f"{cue_name(candidate.cue)}, in the race",
            find=partial(_raced_records, candidate, context),
            beside=next(iter(sets), None),
        )
        sets.append(rollouts)
    return sets


def _candidates(result: Search, sets: Sequence[RolloutSet]) -> Table:
    rows: list[dict[str, Cell]] = []
    for candidate, rollouts in zip(result.candidates, sets, strict=True):
        outcome = candidate.dropped
        if candidate.cue and not candidate.dropped:
            outcome = "winner"
        rows.append(
            {
                "cue": cue_name(candidate.cue),
                "problems": count(candidate.problems),
                "rollouts": count(candidate.rollouts, rollouts),
                "entropy": number(candidate.entropy),
                "answered": share(candidate.answered),
                "accuracy": share(candidate.accuracy, rollouts=rollouts),
                "outcome": outcome,
            }
        )
    return Table(
        f"The race of {len(rows) - 1} candidates, by {result.select}",
        rows,
        note="Each is shown at its last round. These problems chose the winner, and flatter it.",
        most_printed=_CANDIDATES_PRINTED,
    )


def _likely_openings(result: Search, sets: Sequence[RolloutSet]) -> Chart:
    series: dict[str, list[Point]] = {"candidate": [], "winner": []}
    for candidate, rollouts in zip(result.candidates, sets, strict=True):
        if candidate.probability:
            accuracy = share(candidate.accuracy, rollouts=rollouts)
            point = Point(share(candidate.probability), accuracy, label=cue_name(candidate.cue))
            series["candidate" if candidate.dropped else "winner"].append(point)
    return Chart(
        title="The model's likely openings, each when forced",
        style="points",
        x="Probability that the model opens so",
        y="Accuracy in the race",
        series=series,
        log_x=True,
        note="Candidates that dropped out early were scored on fewer problems.",
    )


@view("search")
def search(result: Search, context: Context) -> View:
    scores = result.confirmation
    confirming = _confirmation_sets(result, context)
    racing = _candidate_sets(result, context)
    rows = []
    for score, rollouts in zip(scores, confirming, strict=True):
        rows.append({"cue": rollouts.label, **score_cells(score, rollouts)})

    def charts() -> Iterator[Block]:
        if scores:
            yield score_bars("The confirmation, on unseen problems", scores, confirming)
        yield _likely_openings(result, racing)

    blocks: list[Block] = [
        Table("On unseen problems", rows, note=score_note(scores)),
        OnPage(charts),
        _candidates(result, racing),
    ]
    if result.cue:
        blocks.append(Command("To use it", f"--cue={pasteable(result.cue)}"))
    return View(
        title="Search",
        finding=result.message,
        subject=subject_of(result),
        caveats=[*score_caveats(scores), *result.notes],
        blocks=blocks,
        held_out=confirming,
    )

"""`cuelab search`: the winner's confirmation, and the races that chose it."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from cuelab.core.conditions import Condition
from cuelab.core.wording import counted
from cuelab.evaluation.scores import Score
from cuelab.report.blocks import (
    Block,
    Cell,
    Chart,
    Command,
    Finding,
    InTerminal,
    OnPage,
    Point,
    Table,
    View,
)
from cuelab.report.context import Context
from cuelab.report.evidence import RolloutSet
from cuelab.report.figures import count, number, points, share
from cuelab.report.parts.scores import (
    budget_chart,
    name_of,
    score_bars,
    score_caveats,
    score_cells,
    score_note,
    subject_of,
    voting_sentence,
)
from cuelab.report.registry import view
from cuelab.report.wording import cue_name, describe_condition
from cuelab.runs import Run
from cuelab.runs.log import Key, Record
from cuelab.studies.search.result import Candidate, Search
from cuelab.studies.search.stages import GROWTH
from cuelab.studies.search.usage import USE_FOLDER
from cuelab.text.escapes import pasteable

_PRINTED = 5  # candidates of a race
_MEASURES = {"all": "accuracy", "entropy": "consistency"}

Raced = list[tuple[Candidate, RolloutSet]]


def _confirming_keys(score: Score, run: Run) -> Iterator[Key]:
    """In format 1 a score has no id, and conditions differ only in their cues."""
    conditions = run.manifest.conditions.values()
    same_cue = (c.id for c in conditions if c.cue_ids == tuple(score.cue_ids))
    condition = score.condition or next(same_cue, "")
    for row in run.stored_rows("confirmation"):
        for sample in range(row["rollouts"]):
            yield row["problem"], condition, sample


def _confirming(score: Score, context: Context, beside: RolloutSet | None) -> RolloutSet:
    return context.stored(name_of(score), partial(_confirming_keys, score), beside=beside)


def _confirmed(result: Search, context: Context) -> tuple[list[Score], list[RolloutSet]]:
    """The baseline, the winner, and the best plain prompt if it is neither."""
    scores = list(result.confirmation)
    plain = result.best_plain_prompt
    if plain and plain.score.condition not in {score.condition for score in scores}:
        scores.append(replace(plain.score, name=f"plain {plain.name}"))
    sets: list[RolloutSet] = []
    for score in scores:
        sets.append(_confirming(score, context, next(iter(sets), None)))
    return scores, sets


def _parts(result: Search, context: Context, baseline: RolloutSet) -> Table:
    rows: list[dict[str, Cell]] = []
    before = baseline
    for part in result.parts:
        rollouts = _confirming(part.score, context, before)
        row: dict[str, Cell] = {"adding the": part.part}
        if part.score.accuracy is None:
            row["agreement"] = share(part.score.agreement, rollouts=rollouts)
            row["gain in agreement"] = points(part.gain, part.gain_interval, rollouts)
        else:
            row["accuracy"] = share(part.score.accuracy, part.score.interval, rollouts)
            row["gain"] = points(part.gain, part.gain_interval, rollouts)
        rows.append(row)
        before = rollouts
    return Table("What each part adds to those before it", rows)


def _as_raced(candidate: Candidate, cited: RolloutSet) -> list[Record]:
    """None, if one of them went on past its cap later and so changed its score."""
    scores = [record.score for record in cited.records if record.score is not None]
    if scores and abs(sum(scores) / len(scores) - (candidate.accuracy or 0)) > 1e-9:
        return []
    return cited.records


def _races(result: Search, context: Context) -> list[Raced]:
    """Each race begins with the condition that it had to beat."""
    races: list[Raced] = []
    for place, candidate in enumerate(result.candidates):
        if candidate.source == "none":
            races.append([])
        rollouts = RolloutSet(
            label=f"{candidate.name or cue_name(candidate.cue)}, in the race",
            find=partial(_as_raced, candidate, context.cited(f"candidate {place}")),
        )
        races[-1].append((candidate, rollouts))
    for raced in races:
        for place, (candidate, rollouts) in enumerate(raced[1:], 1):
            raced[place] = candidate, rollouts.next_to(raced[0][1])
    return races


def _outcome(candidate: Candidate) -> str:
    if candidate.source == "none":
        return "to beat"
    if candidate.dropped and candidate.last_round:
        return f"{candidate.dropped}, after round {candidate.last_round}"
    return candidate.dropped or "best"


def _race_table(result: Search, raced: Raced, *, in_full: bool) -> Table:
    measure = _MEASURES.get(result.select, result.select)
    rows = []
    for candidate, rollouts in raced:
        row: dict[str, Cell] = {
            "candidate": candidate.name or cue_name(candidate.cue),
            f"estimated {measure}": share(candidate.estimate),
            "rollouts": count(candidate.rollouts, rollouts),
        }
        if result.goal == "shorter":
            row["tokens in the race"] = count(candidate.mean_tokens)
        if in_full or candidate.estimate is None:
            row["accuracy in the race"] = share(candidate.accuracy, rollouts=rollouts)
            row["entropy"] = number(candidate.entropy)
            row["answered"] = share(candidate.answered)
            row["from"] = candidate.source.replace("none", "")
        rows.append(row | {"outcome": _outcome(candidate)})
    note = "These problems chose the winner, and flatter it."
    if in_full:
        note += (
            " Candidates had different problems, so compare their estimates, which allow for how "
            "hard each problem was."
        )
    return Table(
        f"The race of {counted(len(rows) - 1, 'candidate')} for the {raced[0][0].stage}",
        rows,
        note=note,
        most_printed=_PRINTED,
    )


def _race_chart(result: Search, raced: Raced, standings: Sequence[dict[str, Any]]) -> Chart:
    """Of the candidates that ran longest."""
    longest = sorted((candidate for candidate, _ in raced), key=lambda c: -c.rollouts)[:6]
    series = {}
    for candidate in longest:
        own = [row for row in standings if row["condition"] == candidate.condition]
        series[candidate.name] = [Point(count(r["round"]), share(r["estimate"])) for r in own]
    return Chart(
        title=f"The closest candidates for the {raced[0][0].stage}, round by round",
        style="lines",
        x="Round",
        y=f"Estimated {_MEASURES.get(result.select, result.select)}",
        series=series,
    )


def _winner(result: Search, context: Context) -> Table:
    rows: list[dict[str, Cell]] = []
    if result.condition and context.run:
        winner = msgspec.convert(result.condition, Condition)
        described = describe_condition(winner, context.run.manifest.baseline)
        rows = [{"part": name, "the winner has": text} for name, text in described.items()]
    return Table("The winner in full", rows)


def _uses(result: Search) -> Iterator[Block]:
    if result.verdict not in ("helps", "agrees_more"):
        return
    if result.winner and [part.part for part in result.parts] in ([], ["cue"]):
        yield Command("To use it", f"--cue={pasteable(result.winner)}")
    if instruction := (result.condition or {}).get("instruction"):
        yield Command("Its instruction", shlex.quote(instruction))
    if result.condition_file:
        yield Command(
            "For eval, train or export", f"--conditions {shlex.quote(result.condition_file)}"
        )
        folder = Path(result.condition_file).with_name(USE_FOLDER)
        if not msgspec.convert(result.condition, Condition).has_controls:
            yield Command("Scripts that use it in other tools", str(folder))


@view("search")
def search(result: Search, context: Context) -> View:
    scores, sets = _confirmed(result, context)
    races = _races(result, context)
    rows = []
    for score, rollouts in zip(scores, sets, strict=True):
        rows.append({"prompt": rollouts.label, **score_cells(score, rollouts)})

    def on_page() -> Iterator[Block]:
        if scores:
            yield score_bars("The confirmation, on unseen problems", scores, sets)
        if scores and (voting := voting_sentence(scores[1], scores[0])):
            yield Finding(voting)
        if scores and scores[0].accuracy_by_budget:
            yield budget_chart(scores[:2], sets[:2])
        yield _winner(result, context)
        standings = context.table("race")
        for index, raced in enumerate(races, 1):
            yield _race_table(result, raced, in_full=True)
            yield _race_chart(result, raced, [row for row in standings if row.get("race") == index])

    blocks: list[Block] = [Table("On unseen problems", rows, note=score_note(scores))]
    if len(result.parts) > 1:
        blocks.append(_parts(result, context, sets[0]))
    blocks.append(OnPage(on_page))
    stages = [raced for raced in races if raced[0][0].stage != GROWTH]
    if len(stages) == 1:
        blocks.append(InTerminal(_race_table(result, stages[0], in_full=False)))
    return View(
        title="Search",
        finding=result.message,
        subject=subject_of(result),
        caveats=[*score_caveats(scores), *result.notes],
        blocks=[*blocks, *_uses(result)],
        held_out=sets,
    )

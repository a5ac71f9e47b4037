"""A finished race, summed up for its reader."""

from collections.abc import Sequence
from typing import Any

from cuelab.core.conditions import Condition
from cuelab.core.stats import widest_interval
from cuelab.core.types import Problem
from cuelab.evaluation.experiment import Experiment
from cuelab.studies.search.contest import Contest
from cuelab.studies.search.nominate import Entry
from cuelab.studies.search.race import Standing
from cuelab.studies.search.result import Candidate
from cuelab.studies.search.screen import entropies
from cuelab.text.escapes import pasteable

_OFTEN_CUT_OFF = 0.25


def list_candidates(
    entries: Sequence[Entry], standings: Sequence[Standing], contest: Contest, published: bool
) -> list[Candidate]:
    def rank(s: Standing) -> tuple[Any, ...]:
        barred = s.dropped is not None and "behind" not in s.dropped
        return s.arm != 0, s.dropped is not None, barred, -s.round, s.loss

    candidates = []
    for standing in sorted({s.arm: s for s in standings}.values(), key=rank):
        entry, table = entries[standing.arm], contest.screened[standing.arm]
        records, cue = [record for row in table for record in row], entry.condition
        keys = [[record.key for record in row] for row in table]
        candidates.append(
            Candidate(
                cue=cue.cue or "",
                cue_ids=list(cue.cue_ids or ()),
                source=entry.source,
                probability=entry.probability,
                problems=len(table),
                rollouts=len(records),
                entropy=float(entropies(keys, silence_agrees=published).mean()),
                accuracy=sum(r.score or 0 for r in records) / len(records),
                answered=sum(r.key is not None for r in records) / len(records),
                capped=sum(r.finish == "length" for r in records) / len(records),
                cap=contest.cap(standing.arm),
                dropped=standing.dropped,
            )
        )
    return candidates


def limit_notes(candidates: Sequence[Candidate], limit: int) -> list[str]:
    cut = [c for c in candidates[1:] if min(c.capped, 1 - c.answered) > _OFTEN_CUT_OFF]
    if not cut:
        return []
    worst = max(cut, key=lambda candidate: candidate.capped)
    return [
        f"{len(cut)} of the candidates often ran out of tokens with no answer, such as "
        f"{pasteable(worst.cue)} ({worst.capped:.0%} cut off). They may loop, or need a "
        f"--max-tokens above {limit}."
    ]


def silence_notes(candidates: Sequence[Candidate]) -> list[str]:
    if candidates[0].answered >= 0.5:
        return []
    return [
        f"With no cue only {candidates[0].answered:.0%} of rollouts answer, so the published "
        "score favours cues that keep the model silent. The default search does not."
    ]


def overlooked(candidates: Sequence[Candidate], winner: str) -> str:
    """Agreement can favour a cue that is confidently wrong. The verdict must then not read as if
    the model had no cue."""
    plain, best = candidates[0], max(candidates[1:], key=lambda candidate: candidate.accuracy)
    if best.cue == winner or widest_interval(best.accuracy, best.problems)[0] <= plain.accuracy:
        return ""
    return (
        f" But {pasteable(best.cue)}, whose answers agreed less, was right in {best.accuracy:.0%} "
        f"of the race against {plain.accuracy:.0%} with no cue: run again with --select accuracy."
    )


def pasting_notes(experiment: Experiment, problem: Problem, winner: Condition) -> list[str]:
    notes = experiment.prompter.cautions(problem, winner)
    if winner.join == "ids" and experiment.condition(cue=winner.cue).cue_ids != winner.cue_ids:
        notes.append("Typed as text, the winner gives other tokens. Use --cue-from for its own.")
    return notes

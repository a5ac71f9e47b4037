"""The races, summed up for their reader."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any, cast

from cuelab.core.stats import widest_interval
from cuelab.evaluation.sampler import Rollouts
from cuelab.studies.search.board import entropies
from cuelab.studies.search.contest import Contest
from cuelab.studies.search.race import BEHIND
from cuelab.studies.search.result import Candidate
from cuelab.studies.search.stages import Stage

_OFTEN_CUT_OFF = 0.25


def raced_rollouts(stage: Stage, arm: int) -> Rollouts:
    return cast(Rollouts, stage.race.board.rows[arm])


def _candidate(contest: Contest, stage: Stage, arm: int) -> Candidate:
    entry, race, rows = stage.entries[arm], stage.race, raced_rollouts(stage, arm)
    records = [record for row in rows for record in row]
    scores = [record.score for record in records if record.score is not None]
    entropy = None
    if several := [row for row in rows if len(row) > 1]:
        entropy = float(entropies(several, silence_agrees=contest.settings.exhaustive).mean())
    return Candidate(
        name=entry.condition.name,
        condition=entry.condition.id,
        stage=stage.part,
        cue=entry.condition.cue or "",
        cue_ids=list(entry.condition.cue_ids or ()),
        source=entry.source,
        probability=entry.probability,
        problems=len({record.problem for record in records}),
        rollouts=len(records),
        entropy=entropy,
        accuracy=sum(scores) / len(scores) if scores else None,
        estimate=race.estimates[arm],
        mean_tokens=sum(record.tokens for record in records) / len(records),
        answered=sum(record.key is not None for record in records) / len(records),
        capped=sum(record.finish == "length" for record in records) / len(records),
        cap=contest.cap(entry.condition),
        last_round=max(standing.round for standing in race.standings if standing.arm == arm),
        dropped=race.dropped[arm],
    )


def ranked_arms(stage: Stage) -> list[int]:
    """The one to beat, the winner, the others from the best down, and last those that were
    barred."""

    def rank(arm: int) -> tuple[bool, bool, bool, float]:
        dropped = stage.race.dropped[arm]
        is_barred = dropped is not None and not dropped.endswith(BEHIND)
        return arm != 0, dropped is not None, is_barred, -stage.race.merits[arm]

    return sorted(range(len(stage.entries)), key=rank)


def list_candidates(contest: Contest, stages: Sequence[Stage]) -> list[tuple[Candidate, Rollouts]]:
    found = []
    for stage in stages:
        for arm in ranked_arms(stage):
            found.append((_candidate(contest, stage, arm), raced_rollouts(stage, arm)))
    return found


def race_table(stages: Sequence[Stage]) -> list[dict[str, Any]]:
    rows = []
    for number, stage in enumerate(stages, 1):
        for standing in stage.race.standings:
            condition = stage.entries[standing.arm].condition
            about = {"race": number, "stage": stage.part, "condition": condition.id}
            rows.append(about | asdict(standing))
    return rows


def limit_notes(candidates: Sequence[Candidate], limit: int) -> list[str]:
    rivals = [candidate for candidate in candidates if candidate.source != "none"]
    cut = [c for c in rivals if min(c.capped, 1 - c.answered) > _OFTEN_CUT_OFF]
    if not cut:
        return []
    worst = max(cut, key=lambda candidate: candidate.capped)
    return [
        f"{len(cut)} of the candidates often ran out of tokens with no answer, such as "
        f"{worst.name} ({worst.capped:.0%} cut off). They may loop, or need a --max-tokens above "
        f"{limit}."
    ]


def silence_notes(baseline: Candidate) -> list[str]:
    if baseline.answered >= 0.5:
        return []
    return [
        f"With no cue only {baseline.answered:.0%} of rollouts answer, so the published score "
        "favours cues that keep the model silent. The default search does not."
    ]


def overlooked(candidates: Sequence[Candidate], winner: str) -> list[str]:
    """Agreement can favour a cue that is confidently wrong. Where labels were there but not used,
    the verdict must then not read as if the model had no cue."""
    baseline, *others = candidates
    best = max(others, key=lambda candidate: candidate.accuracy or 0)
    if best.accuracy is None or baseline.accuracy is None:
        return []
    low, _ = widest_interval(best.accuracy, best.problems)
    if best.condition == winner or low <= baseline.accuracy:
        return ["The choice did not use the task's labels, as it would with --select all."]
    return [
        f"But {best.name}, whose answers agreed less, was right in {best.accuracy:.0%} of the race "
        f"against the baseline's {baseline.accuracy:.0%}: run again with --select all."
    ]

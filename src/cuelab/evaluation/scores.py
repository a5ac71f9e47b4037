"""Scores of conditions, from their rollouts. Problems are the unit of uncertainty."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from cuelab.core import stats
from cuelab.core.stats import Array, Interval
from cuelab.runs.log import Record

Rollouts = Sequence[Sequence[Record]]  # [P][G]


@dataclass(frozen=True, slots=True)
class Score:
    """Accuracy is over all rollouts. One that was cut off is right only if it had stated so."""

    cue: str
    cue_ids: list[int]
    problems: int
    rollouts: int  # in all
    accuracy: float
    interval: Interval
    pass_at: dict[int, float]
    majority_at: dict[int, float]
    mean_tokens: float
    capped: float  # reached the length cap, with an answer or without
    unanswered: float  # ended without an answer
    answered: float
    wrong: float
    timed_out: int  # answers that the grader gave up on, counted as wrong
    gain: float | None = None  # against no cue, on the same problems; the sum of its two parts
    gain_interval: Interval | None = None
    gain_from_answering: float | None = None
    gain_from_better_answers: float | None = None


@dataclass(frozen=True, slots=True)
class Opening:
    """Uncued rollouts that began with the same two tokens. The model chose where to use each
    opening, so its accuracy is an observation, not the effect of forcing it."""

    opening: str
    token_ids: list[int]
    rollouts: int
    frequency: float
    accuracy: float
    interval: Interval


def _shares(rollouts: Rollouts, measure: Callable[[Record], float]) -> Array:
    return np.array([sum(map(measure, row)) / len(row) for row in rollouts])


def accuracies(rollouts: Rollouts) -> Array:
    """On each problem."""
    return _shares(rollouts, lambda r: r.correct)


def passing(k: int, rollouts: Rollouts) -> Array:
    """pass@k on each problem."""
    return np.array(
        [stats.pass_at(k, len(row), sum(r.correct for r in row)) for row in rollouts], float
    )


def sizes_of_k(samples: int) -> list[int]:
    return sorted({2**power for power in range(samples.bit_length())} | {samples})


def _rates(rollouts: Rollouts) -> tuple[Array, float]:
    """Accuracy on each problem, and the share answered."""
    answered = _shares(rollouts, lambda r: r.key is not None)
    return accuracies(rollouts), float(answered.mean())


def score(
    cue: str,
    cue_ids: Sequence[int],
    rollouts: Rollouts,
    baseline: Rollouts | None = None,
    level: float = 0.95,
) -> Score:
    """`level` is that of the gain's interval."""
    samples = len(rollouts[0])
    ks = sizes_of_k(samples)
    votes = [([r.key for r in row], [r.correct for r in row]) for row in rollouts]
    right, answered = _rates(rollouts)
    accuracy = float(right.mean())

    def mean(measure: Callable[[Record], float]) -> float:
        return float(_shares(rollouts, measure).mean())

    def over_problems(values: Sequence[float | None]) -> float:
        return float(np.array(values, float).mean())

    alone = Score(
        cue=cue,
        cue_ids=list(cue_ids),
        problems=len(rollouts),
        rollouts=len(rollouts) * samples,
        accuracy=accuracy,
        interval=stats.mean_interval(right),
        pass_at={k: float(passing(k, rollouts).mean()) for k in ks},
        majority_at={
            k: over_problems([stats.majority_at(k, *v) for v in votes]) if k > 1 else accuracy
            for k in ks
        },
        mean_tokens=mean(lambda r: r.tokens),
        capped=mean(lambda r: r.finish == "length"),
        unanswered=mean(lambda r: r.key is None and r.finish != "length"),
        answered=answered,
        wrong=mean(lambda r: r.key is not None and not r.correct),
        timed_out=sum(r.timed_out for row in rollouts for r in row),
    )
    if baseline is None:
        return alone
    before, answered_before = _rates(baseline)
    answering, better = stats.split_gain(
        (accuracy, answered), (float(before.mean()), answered_before)
    )
    return replace(
        alone,
        gain=accuracy - float(before.mean()),
        gain_interval=stats.gain_interval(right, before, level),
        gain_from_answering=answering,
        gain_from_better_answers=better,
    )


def group_openings(rollouts: Rollouts) -> Mapping[tuple[int, ...], Rollouts]:
    """Commonest first; within an opening, the rollouts stay grouped by problem."""
    groups: dict[tuple[int, ...], dict[str, list[Record]]] = {}
    for row in rollouts:
        for record in row:
            groups.setdefault(record.opening, {}).setdefault(record.problem, []).append(record)
    ranked = sorted(groups.items(), key=lambda item: (-sum(map(len, item[1].values())), item[0]))
    return {opening: list(rows.values()) for opening, rows in ranked}


def score_opening(text: str, rollouts: Rollouts, out_of: int) -> Opening:
    right, sizes = accuracies(rollouts), np.array([len(row) for row in rollouts])
    count, accuracy = int(sizes.sum()), float(np.average(right, weights=sizes))
    interval = stats.mean_interval(right, sizes=sizes)
    return Opening(text, list(rollouts[0][0].opening), count, count / out_of, accuracy, interval)

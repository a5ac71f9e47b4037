"""Scores of conditions, from their rollouts. Problems are the unit of uncertainty.

A rollout may have no score: its problem has no reference, or a judge's verdict was unreadable. It
is then left out of the accuracy, and never counted as wrong.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from cuelab.core import stats
from cuelab.core.conditions import Condition
from cuelab.core.stats import Array, Interval
from cuelab.evaluation.sampler import Rollouts
from cuelab.runs.log import Record

_EVERY_VOTE_SIZE = 16  # up to which each number of voters is tried, and beyond it powers of two


@dataclass(frozen=True, slots=True, kw_only=True)
class Score:
    """One condition's figures. A rollout that was cut off is right only if it had stated so.

    Attributes:
        tokens_change: Its mean tokens over the baseline's, less 1. So -0.4 is 40% fewer.
        accuracy_by_budget: The accuracy if every rollout were cut at so many tokens.
        votes_to_match: The fewest baseline rollouts whose majority vote is as accurate. It is None
            if there is no gain, or if all the baseline's rollouts of a problem are too few.
        voting_tokens: What those votes cost for each problem.
        forced: Under a thinking control, the share of rollouts in which it forced any token.
    """

    name: str = ""
    condition: str = ""  # its id
    cue: str
    cue_ids: list[int]
    problems: int
    rollouts: int  # in all
    accuracy: float | None  # the mean score
    interval: Interval | None
    pass_at: dict[int, float] = field(default_factory=dict)
    majority_at: dict[int, float] = field(default_factory=dict)
    agreement: float | None = None  # the chance that two rollouts of a problem give one answer
    mean_tokens: float
    capped: float  # reached the length cap, with an answer or without
    unanswered: float  # ended without an answer
    answered: float
    wrong: float | None
    unscored: int = 0
    timed_out: int  # answers that the grader gave up on, counted as wrong
    gain: float | None = None  # against the baseline, on the same problems; the sum of two parts
    gain_interval: Interval | None = None
    gain_from_answering: float | None = None
    gain_from_better_answers: float | None = None
    tokens_change: float | None = None
    tokens_change_interval: Interval | None = None
    accuracy_by_budget: dict[int, float] = field(default_factory=dict)
    votes_to_match: int | None = None
    voting_tokens: float | None = None
    forced: float | None = None


@dataclass(frozen=True, slots=True)
class Opening:
    """Uncued rollouts that began with the same two tokens.

    The model chose where to use each opening, so its accuracy is an observation, not the effect
    of forcing it.
    """

    opening: str
    token_ids: list[int]
    rollouts: int
    frequency: float
    accuracy: float | None
    interval: Interval | None


@dataclass(frozen=True, slots=True)
class Estimate:
    """A mean over problems with its interval. Both are None if no problem has a value."""

    mean: float | None
    interval: Interval | None


def estimate(values: Array) -> Estimate:
    """Of a share on each problem, where NaN is a problem with no score."""
    known = values[~np.isnan(values)]
    if not len(known):
        return Estimate(None, None)
    return Estimate(float(known.mean()), stats.mean_interval(known))


def paired_change(after: Array, before: Array, level: float = 0.95) -> Estimate:
    """Over the problems that have a score on both sides."""
    after, before = scored_in_all(after, before)
    if not len(after):
        return Estimate(None, None)
    return Estimate(float(np.mean(after - before)), stats.gain_interval(after, before, level))


def relative_change(after: Array, before: Array, level: float = 0.95) -> Estimate:
    """The ratio of two positive means over the same problems, less 1.

    Lengths have no bounds and a long tail, so the interval is Student's t on the logarithm of the
    ratio, by the delta method. One problem gives no interval.
    """
    from scipy.special import stdtrit

    if not (after.any() and before.any()):
        return Estimate(None, None)
    ratio = float(after.mean() / before.mean())
    problems = len(after)
    if problems < 2:
        return Estimate(ratio - 1, None)
    influence = after / after.mean() - before / before.mean()  # of each problem, on the logarithm
    error = influence.std(ddof=1) / math.sqrt(problems)
    factor = math.exp(min(stdtrit(problems - 1, (1 + level) / 2) * error, 100))
    return Estimate(ratio - 1, (ratio / factor - 1, ratio * factor - 1))


def scored_in_all(*arrays: Array) -> list[Array]:
    """Arrays [..., P], without the problems for which any of them has no score."""
    known = np.ones(arrays[0].shape[-1], bool)
    for array in arrays:
        known &= ~np.isnan(array).reshape(-1, len(known)).any(0)
    return [array[..., known] for array in arrays]


def shares(rollouts: Rollouts, measure: Callable[[Record], float]) -> Array:
    """[P]: the mean of a measure over each problem's rollouts."""
    return np.array([sum(map(measure, row)) / len(row) for row in rollouts])


def lengths(rollouts: Rollouts) -> Array:
    """[P]: the mean tokens of each problem's rollouts."""
    return shares(rollouts, lambda record: record.tokens)


def cut_off_shares(rollouts: Rollouts) -> Array:
    """[P]: the share of each problem's rollouts that stopped at the length limit."""
    return shares(rollouts, lambda record: record.finish == "length")


def _scored(rollouts: Rollouts) -> list[list[Record]]:
    return [[record for record in row if record.score is not None] for row in rollouts]


def _scored_shares(rollouts: Rollouts, measure: Callable[[Record], float]) -> Array:
    """[P], over the rollouts that have a score. NaN for a problem with none."""
    return np.array([sum(map(measure, r)) / len(r) if r else np.nan for r in _scored(rollouts)])


def accuracies(rollouts: Rollouts) -> Array:
    """[P]: the mean score on each problem, or NaN."""
    return _scored_shares(rollouts, lambda record: record.score or 0.0)


def passing(k: int, rollouts: Rollouts) -> Array:
    """[P]: pass@k on each problem, or NaN if it has fewer than k scores."""
    rows = _scored(rollouts)
    return np.array(
        [stats.pass_at(k, len(r), sum(bool(x.correct) for x in r)) for r in rows], float
    )


def voting(k: int, rollouts: Rollouts) -> Array:
    """[P]: the accuracy of a majority vote among k rollouts, or NaN."""
    values = []
    for row in _scored(rollouts):
        values.append(stats.majority_at(k, [r.key for r in row], [bool(r.correct) for r in row]))
    return np.array(values, float)


def agreements(rollouts: Rollouts) -> Array:
    """[P]: the share of pairs of rollouts that give one answer. NaN with a single rollout."""
    values = []
    for row in rollouts:
        counts = Counter(record.key for record in row if record.key is not None)
        pairs = len(row) * (len(row) - 1)
        values.append(sum(n * (n - 1) for n in counts.values()) / pairs if pairs else np.nan)
    return np.array(values)


def sizes_of_k(samples: int) -> list[int]:
    """The powers of two up to the number of samples, and that number."""
    return sorted({2**power for power in range(samples.bit_length())} | {samples})


def _mean(values: Array) -> float | None:
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else None


def _by_k(measure: Callable[[int, Rollouts], Array], rollouts: Rollouts) -> dict[int, float]:
    means = {k: _mean(measure(k, rollouts)) for k in sizes_of_k(len(rollouts[0]))}
    return {k: mean for k, mean in means.items() if mean is not None}


def _has_answer(record: Record) -> bool:
    return record.key is not None


def _with_gain(alone: Score, rollouts: Rollouts, baseline: Rollouts, level: float) -> Score:
    after, before, answered_after, answered_before = scored_in_all(
        accuracies(rollouts),
        accuracies(baseline),
        _scored_shares(rollouts, _has_answer),
        _scored_shares(baseline, _has_answer),
    )
    if not len(after):
        return alone
    gain = paired_change(after, before, level)
    answering, better = stats.split_gain(
        (float(after.mean()), float(answered_after.mean())),
        (float(before.mean()), float(answered_before.mean())),
    )
    return replace(
        alone,
        gain=gain.mean,
        gain_interval=gain.interval,
        gain_from_answering=answering,
        gain_from_better_answers=better,
    )


def _with_votes(compared: Score, baseline: Rollouts) -> Score:
    if compared.accuracy is None or compared.gain is None or compared.gain <= 0:
        return compared
    samples = len(baseline[0])
    sizes = {*range(1, min(samples, _EVERY_VOTE_SIZE)), *sizes_of_k(samples)}
    for votes in sorted(sizes - {1}):
        accuracy = _mean(voting(votes, baseline))
        if accuracy is not None and accuracy >= compared.accuracy - 1e-12:
            cost = votes * float(lengths(baseline).mean())
            return replace(compared, votes_to_match=votes, voting_tokens=cost)
    return compared


def score(
    condition: Condition, rollouts: Rollouts, baseline: Rollouts | None = None, level: float = 0.95
) -> Score:
    """`baseline` has the same problems in the same order. `level` is the gain's interval's."""
    accuracy = estimate(accuracies(rollouts))
    majority_at = _by_k(voting, rollouts)
    if accuracy.mean is not None:
        majority_at[1] = accuracy.mean
    alone = Score(
        name=condition.name,
        condition=condition.id,
        cue=condition.cue or "",
        cue_ids=list(condition.cue_ids or ()),
        problems=len(rollouts),
        rollouts=sum(map(len, rollouts)),
        accuracy=accuracy.mean,
        interval=accuracy.interval,
        pass_at=_by_k(passing, rollouts),
        majority_at=majority_at,
        agreement=_mean(agreements(rollouts)),
        mean_tokens=float(lengths(rollouts).mean()),
        capped=float(cut_off_shares(rollouts).mean()),
        unanswered=float(shares(rollouts, lambda r: r.key is None and r.finish != "length").mean()),
        answered=float(shares(rollouts, _has_answer).mean()),
        wrong=_mean(_scored_shares(rollouts, lambda r: r.key is not None and not r.correct)),
        unscored=sum(record.score is None for row in rollouts for record in row),
        timed_out=sum(record.timed_out for row in rollouts for record in row),
    )
    if condition.controls_thinking:
        alone = replace(alone, forced=float(shares(rollouts, lambda r: bool(r.forced)).mean()))
    if baseline is None:
        return alone
    tokens = relative_change(lengths(rollouts), lengths(baseline), level)
    compared = replace(alone, tokens_change=tokens.mean, tokens_change_interval=tokens.interval)
    return _with_votes(_with_gain(compared, rollouts, baseline, level), baseline)


def group_openings(rollouts: Rollouts) -> Mapping[tuple[int, ...], Rollouts]:
    """Commonest first. Within an opening, the rollouts stay grouped by problem."""
    groups: dict[tuple[int, ...], dict[str, list[Record]]] = {}
    counts: Counter[tuple[int, ...]] = Counter()
    for row in rollouts:
        for record in row:
            groups.setdefault(record.opening, {}).setdefault(record.problem, []).append(record)
            counts[record.opening] += 1
    ranked = sorted(groups, key=lambda opening: (-counts[opening], opening))
    return {opening: list(groups[opening].values()) for opening in ranked}


def score_opening(text: str, rollouts: Rollouts, out_of: int) -> Opening:
    scored: Sequence[Sequence[Record]] = [row for row in _scored(rollouts) if row]
    accuracy = interval = None
    if scored:
        right = accuracies(scored)
        sizes = np.array([len(row) for row in scored])
        accuracy = float(np.average(right, weights=sizes))
        interval = stats.mean_interval(right, sizes=sizes)
    count = sum(map(len, rollouts))
    return Opening(
        opening=text,
        token_ids=list(rollouts[0][0].opening),
        rollouts=count,
        frequency=count / out_of,
        accuracy=accuracy,
        interval=interval,
    )

"""Turn a tally into each marker's rate, its interval and a verdict.

A rate gets an exact Poisson interval and a cluster bootstrap over problems, and the wider of the
two is reported. A marker is present if that interval lies above the threshold, and absent if it
lies below. Otherwise there are too few tokens to tell, and the result says how many would do.
"""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from cuelab.core import rates, stats
from cuelab.core.stats import Array, Interval
from cuelab.core.wording import counted
from cuelab.traces.tally import (
    CANONICAL,
    CHAINS,
    COUNT,
    IN_MATHS,
    INITIAL,
    INITIAL_WORDS,
    LOOPING,
    UNKNOWN,
    Example,
    Tally,
)

THRESHOLD = 0.05  # per 1,000 tokens
_MOST_FROM_LOOPS = 0.25  # the share of a count, above which the user is warned

Verdict = Literal["present", "absent", "too few tokens"]


@dataclass(frozen=True, slots=True)
class MarkerUse:
    """How one marker is used. Rates are per 1,000 tokens, and None where tokens are not known."""

    count: int
    per_1k: float | None
    interval: Interval | None  # the wider of the next two
    poisson_interval: Interval | None
    problem_interval: Interval | None  # from the cluster bootstrap
    verdict: Verdict | None
    tokens_needed: int | None  # in all, to reach a verdict if the rate holds
    initial: float | None  # the share that opens its sentence
    canonical: float | None  # the share that is capitalised and followed by a comma
    initial_count: int
    canonical_count: int
    chains: int
    chains_per_1k: float | None  # per 1,000 occurrences
    sentence_words: float | None  # the mean length of the sentences that it opens
    in_maths: int  # occurrences that were not counted
    looping_responses: int
    looping_share: float  # of the count
    carried_by_loops: bool
    per_1k_without_loops: float | None
    examples: list[Example]


@dataclass(frozen=True)
class Usage:
    """The size and accuracy of some responses, and their use of each marker."""

    texts: int
    problems: int
    tokens: int | None
    accuracy: float | None
    accuracy_interval: Interval | None
    markers: dict[str, MarkerUse]


@dataclass(frozen=True, slots=True)
class _Uncertainty:
    """What can be said about a rate. Nothing can, where the tokens are not known."""

    interval: Interval | None = None
    poisson: Interval | None = None
    bootstrap: Interval | None = None
    verdict: Verdict | None = None
    tokens_needed: int | None = None


def cluster_sums(tally: Tally, cluster: Array, size: int, figure: int = COUNT) -> Array:
    """One figure's sums, as [clusters, markers]. `cluster` is each response's, of `size` in all."""
    markers = len(tally.names)
    cells = cluster[tally.response] * markers + tally.marker
    sums = np.bincount(cells, weights=tally.figures[:, figure], minlength=size * markers)
    return sums.reshape(size, markers)


def _accuracy(tally: Tally, cluster: Array) -> tuple[float | None, Interval | None]:
    is_graded = tally.correct != UNKNOWN
    if not is_graded.any():
        return None, None
    graded = np.bincount(cluster[is_graded])
    right = np.bincount(cluster[is_graded], weights=tally.correct[is_graded])
    used = graded > 0
    interval = stats.mean_interval(right[used] / graded[used], sizes=graded[used])
    return float(right.sum() / graded.sum()), interval


def _ratio(part: float, whole: float) -> float | None:
    if not whole:
        return None
    return float(part / whole)


def _tokens_to_decide(
    count: int, tokens: int, bootstrap: Interval | None, threshold: float
) -> int | None:
    """`bootstrap` is given if it is the wider interval. It shrinks with the root of the sample."""
    needed = rates.tokens_needed(count, tokens, threshold)
    if needed is None or bootstrap is None:
        return needed
    rate = 1000 * count / tokens
    low, high = bootstrap
    bound_facing_threshold = high if rate < threshold else low
    growth = ((bound_facing_threshold - rate) / (threshold - rate)) ** 2
    return max(needed, math.ceil(tokens * growth))


def _uncertainty(
    count: int, tokens: int, bootstrap: Interval | None, threshold: float
) -> _Uncertainty:
    poisson = rates.poisson_interval(count, tokens)
    wider_bootstrap = None
    if bootstrap and np.ptp(bootstrap) > np.ptp(poisson):
        wider_bootstrap = bootstrap
    low, high = wider_bootstrap or poisson

    verdict: Verdict
    needed = None
    if low >= threshold:
        verdict = "present"
    elif high < threshold:
        verdict = "absent"
    else:
        verdict = "too few tokens"
        needed = _tokens_to_decide(count, tokens, wider_bootstrap, threshold)
    return _Uncertainty(
        interval=(low, high),
        poisson=poisson,
        bootstrap=bootstrap,
        verdict=verdict,
        tokens_needed=needed,
    )


def _marker_use(
    tally: Tally,
    marker: int,
    *,
    tokens: int,
    bootstrap: Interval | None,
    threshold: float,
    examples: list[Example],
) -> MarkerUse:
    """`tokens` is the tally's total, or 0 if that is not known."""
    entries = tally.marker == marker
    figures = tally.figures[entries]
    totals = figures.sum(axis=0, dtype=np.int64).tolist()
    count = totals[COUNT]
    is_looping = figures[:, LOOPING] > 0
    count_in_loops = int(figures[is_looping, COUNT].sum())

    uncertainty = _Uncertainty()
    tokens_outside_loops = 0
    if tokens:
        uncertainty = _uncertainty(count, tokens, bootstrap, threshold)
        looping_responses = tally.response[entries][is_looping]
        tokens_outside_loops = tokens - int(tally.tokens[looping_responses].sum())

    return MarkerUse(
        count=count,
        per_1k=_ratio(1000 * count, tokens),
        interval=uncertainty.interval,
        poisson_interval=uncertainty.poisson,
        problem_interval=uncertainty.bootstrap,
        verdict=uncertainty.verdict,
        tokens_needed=uncertainty.tokens_needed,
        initial=_ratio(totals[INITIAL], count),
        canonical=_ratio(totals[CANONICAL], count),
        initial_count=totals[INITIAL],
        canonical_count=totals[CANONICAL],
        chains=totals[CHAINS],
        chains_per_1k=_ratio(1000 * totals[CHAINS], count),
        sentence_words=_ratio(totals[INITIAL_WORDS], totals[INITIAL]),
        in_maths=totals[IN_MATHS],
        looping_responses=totals[LOOPING],
        looping_share=_ratio(count_in_loops, count) or 0.0,
        carried_by_loops=count_in_loops > _MOST_FROM_LOOPS * count,
        per_1k_without_loops=_ratio(1000 * (count - count_in_loops), tokens_outside_loops),
        examples=examples,
    )


def _bootstrap_intervals(tally: Tally, cluster: Array) -> list[Interval | None]:
    """Each marker's rate per 1,000 tokens, by the cluster bootstrap."""
    size = int(cluster.max()) + 1
    counts = rates.resampled(cluster_sums(tally, cluster, size))  # [draws, markers]
    tokens = rates.resampled(np.bincount(cluster, weights=tally.tokens))  # [draws]
    draws = np.nan_to_num(rates.quotient(1000 * counts.T, tokens))  # [markers, draws]
    return [rates.percentiles(of_marker, size) for of_marker in draws]


def measure(tally: Tally, threshold: float = THRESHOLD, *, examples: bool = True) -> Usage:
    """There are rates only if the tokens of every response are known."""
    cluster, problems = rates.clusters(tally.problem)
    tokens = 0
    if UNKNOWN not in tally.tokens:
        tokens = int(tally.tokens.sum(dtype=np.int64))
    bootstraps: list[Interval | None] = [None] * len(tally.names)
    if tokens:
        bootstraps = _bootstrap_intervals(tally, cluster)

    markers = {}
    for index, name in enumerate(tally.names):
        markers[name] = _marker_use(
            tally,
            index,
            tokens=tokens,
            bootstrap=bootstraps[index],
            threshold=threshold,
            examples=tally.examples[name] if examples else [],
        )
    accuracy, accuracy_interval = _accuracy(tally, cluster)
    return Usage(
        texts=len(tally.problem),
        problems=problems,
        tokens=tokens or None,
        accuracy=accuracy,
        accuracy_interval=accuracy_interval,
        markers=markers,
    )


def cautions(name: str, use: MarkerUse) -> list[str]:
    """Notes on what could make this marker's rate misleading."""
    notes = []
    if use.carried_by_loops:
        note = (
            f"{use.looping_share:.0%} of the count of {name!r} is in "
            f"{counted(use.looping_responses, 'looping response')}."
        )
        if use.per_1k_without_loops is not None:
            note += f" Without loops the rate is {use.per_1k_without_loops:.3g}."
        notes.append(note)
    if use.in_maths > use.count / 20:
        notes.append(
            f"{use.in_maths:,} more of {name!r} stand inside maths or between two dollar signs, "
            "and are not counted."
        )
    return notes

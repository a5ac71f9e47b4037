"""Statistics over problems, as pure functions.

Rollouts of one problem are not independent, so the problem is the unit of uncertainty: each gives
one value, and intervals resample those values. Comparisons are paired, on the same problems. Every
random draw has a fixed seed, so the same data always gives the same interval.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

Interval = tuple[float, float]
Array = np.ndarray[Any, Any]

_DRAWS = 20_000


def unit_length(vectors: Array) -> Array:
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return vectors / np.maximum(lengths, 1e-12)


def cumcount(keys: Array) -> Array:
    """For each entry, the number of earlier entries with the same key, as in pandas."""
    order = np.argsort(keys, kind="stable")
    sorted_keys = keys[order]
    first_with_key = np.searchsorted(sorted_keys, sorted_keys)
    counts = np.empty(len(keys), int)
    counts[order] = np.arange(len(keys)) - first_with_key
    return counts


def mean_interval(
    values: ArrayLike,
    bounds: Interval = (0.0, 1.0),
    level: float = 0.95,
    sizes: ArrayLike = 1,
) -> Interval:
    """A Bayesian bootstrap interval for the mean of one value a problem, weighted by `sizes`.

    The problems get Dirichlet weights, and so does half a problem at each bound. Without that
    prior, 0 right of 30 would give the interval [0, 0]. For values that are all 0 or 1 this is
    the Jeffreys interval, and for many problems it approaches the percentile bootstrap.
    """
    problems = np.stack(np.broadcast_arrays(np.asarray(values, float), sizes), axis=1)  # [P, 2]
    # Problems with the same value and size share one gamma draw, which keeps the cost low.
    distinct, counts = np.unique(problems, axis=0, return_counts=True)
    mean_size = problems[:, 1].mean()
    concentrations = [*counts, 0.5, 0.5]
    support = [*distinct[:, 0], *bounds]

    weights = np.random.default_rng(0).gamma(concentrations, size=(_DRAWS, len(concentrations)))
    weights *= [*distinct[:, 1], mean_size, mean_size]
    means = (weights * support).sum(axis=1) / weights.sum(axis=1)
    low, high = np.quantile(means, [(1 - level) / 2, (1 + level) / 2])

    mean = np.average(problems[:, 0], weights=problems[:, 1])
    return float(min(low, mean)), float(max(high, mean))


def widest_interval(share: float, problems: int) -> Interval:
    """The Jeffreys interval: that of a mean in which each problem is all right or all wrong."""
    from scipy.special import betaincinv

    right = share * problems
    low, high = betaincinv(right + 0.5, problems - right + 0.5, [0.025, 0.975])
    return float(min(low, share)), float(max(high, share))


def gain_interval(cued: ArrayLike, baseline: ArrayLike, level: float = 0.95) -> Interval:
    """A paired interval for the difference between two accuracies on the same problems."""
    differences = np.subtract(cued, baseline).round(12)
    return mean_interval(differences, bounds=(-1.0, 1.0), level=level)


def interval_over_seeds(means: Array) -> Interval:
    """Student's t interval for the mean of two or more seeds' values."""
    from scipy.special import stdtrit

    margin = stdtrit(len(means) - 1, 0.975) * means.std(ddof=1) / np.sqrt(len(means))
    return float(means.mean() - margin), float(means.mean() + margin)


def seeded_interval(values: Array, bounds: Interval) -> Interval:
    """An interval for the mean of `values` [seeds, P].

    It spans both the bootstrap interval over problems and Student's t interval over seeds.
    """
    low, high = mean_interval(values.mean(axis=0).round(12), bounds)
    if len(values) > 1:
        seed_low, seed_high = interval_over_seeds(values.mean(axis=1))
        low = min(low, seed_low)
        high = max(high, seed_high)
    return float(max(low, bounds[0])), float(min(high, bounds[1]))


def pass_at(k: int, samples: int, correct: int) -> float | None:
    """The unbiased estimate of pass@k for one problem. It is None with fewer than k samples."""
    if k > samples:
        return None
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def vote(keys: Sequence[Hashable | None], correct: Sequence[bool]) -> float:
    """The chance that the majority answer is right, with ties broken at random.

    A key of None stands for a response with no answer, which casts no vote.
    """
    ballots: dict[Hashable, list[bool]] = {}
    for key, is_right in zip(keys, correct, strict=True):
        if key is not None:
            ballots.setdefault(key, []).append(is_right)
    if not ballots:
        return 0.0
    most = max(map(len, ballots.values()))
    winners = [sum(votes) / most for votes in ballots.values() if len(votes) == most]
    return sum(winners) / len(winners)


def majority_at(k: int, keys: Sequence[Hashable | None], correct: Sequence[bool]) -> float | None:
    """Majority voting among k samples, averaged over a problem's disjoint groups of k."""
    if k > len(keys):
        return None
    outcomes = []
    for start in range(0, len(keys) - k + 1, k):
        group = slice(start, start + k)
        outcomes.append(vote(keys[group], correct[group]))
    return sum(outcomes) / len(outcomes)


def entropy(symbols: Iterable[Hashable]) -> float:
    """Shannon entropy of the observed shares, in bits, with no correction for sample size."""
    counts = Counter(symbols)
    total = counts.total()
    return sum(count / total * math.log2(total / count) for count in counts.values())


def split_gain(cued: tuple[float, float], baseline: tuple[float, float]) -> tuple[float, float]:
    """Split a gain into the part from answering more often and the part from answering better.

    Each argument is (accuracy, share answered). Accuracy is the share answered times the
    precision, which is the share of answers that are right. The change in each factor is weighted
    by the mean of the other, so the two parts add up to the gain.
    """
    precisions = []
    for accuracy, answered in (cued, baseline):
        if answered:
            precisions.append(accuracy / answered)
    gain = cued[0] - baseline[0]
    more_answered = cued[1] - baseline[1]
    from_answering = more_answered * sum(precisions) / max(len(precisions), 1)
    return from_answering, gain - from_answering

"""Statistics over problems. Everything here is a pure function."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

Interval = tuple[float, float]
Array = np.ndarray[Any, Any]

_DRAWS = 20_000


def turns(keys: Array) -> Array:
    """For each entry, how many earlier ones have its key."""
    order, found = np.argsort(keys, kind="stable"), np.empty(len(keys), int)
    found[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return found


def mean_interval(
    values: ArrayLike,
    bounds: Interval = (0.0, 1.0),
    level: float = 0.95,
    sizes: ArrayLike = 1,
) -> Interval:
    """A bootstrap interval for the mean of one value a problem, each counted `sizes` times.

    Problems get Dirichlet weights (the Bayesian bootstrap), and so does half a problem at each
    bound. Without those, 0 right of 30 would give the interval [0, 0]. For values that are all
    0 or 1 this is the Jeffreys interval; for many problems, the percentile bootstrap.
    """
    data = np.stack(np.broadcast_arrays(np.asarray(values, float), sizes), 1)
    distinct, counts = np.unique(data, axis=0, return_counts=True)
    weights = np.random.default_rng(0).gamma([*counts, 0.5, 0.5], size=(_DRAWS, len(counts) + 2))
    weights *= [*distinct[:, 1], *[data[:, 1].mean()] * 2]
    means = (weights * [*distinct[:, 0], *bounds]).sum(1) / weights.sum(1)
    low, high = np.quantile(means, [(1 - level) / 2, (1 + level) / 2])
    mean = np.average(data[:, 0], weights=data[:, 1])
    return float(min(low, mean)), float(max(high, mean))


def widest_interval(share: float, problems: int) -> Interval:
    """For a mean over problems, had each been all right or all wrong: Jeffreys' interval."""
    from scipy.special import betaincinv

    right = share * problems
    low, high = betaincinv(right + 0.5, problems - right + 0.5, [0.025, 0.975])
    return float(min(low, share)), float(max(high, share))


def gain_interval(cued: ArrayLike, baseline: ArrayLike, level: float = 0.95) -> Interval:
    """For the mean difference between two accuracies on the same problems."""
    return mean_interval(np.subtract(cued, baseline).round(12), (-1.0, 1.0), level)


def seeded_interval(values: Array, bounds: Interval) -> Interval:
    """For the mean of [seeds, P]. It spans the interval over problems and that over seeds."""
    from scipy.special import stdtrit

    low, high = mean_interval(values.mean(0).round(12), bounds)
    if len(values) > 1:
        means = values.mean(1)
        reach = stdtrit(len(means) - 1, 0.975) * means.std(ddof=1) / np.sqrt(len(means))
        low, high = min(low, means.mean() - reach), max(high, means.mean() + reach)
    return float(max(low, bounds[0])), float(min(high, bounds[1]))


def pass_at(k: int, samples: int, correct: int) -> float | None:
    """The chance that k of a problem's samples hold a right one; None if there are under k."""
    return None if k > samples else 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def vote(keys: Sequence[Hashable | None], correct: Sequence[bool]) -> float:
    """The chance that the commonest answer is right, ties broken at random. None is no vote."""
    ballots: dict[Hashable, list[bool]] = {}
    for key, right in zip(keys, correct, strict=True):
        if key is not None:
            ballots.setdefault(key, []).append(right)
    most = max(map(len, ballots.values()), default=0)
    winners = [sum(votes) / most for votes in ballots.values() if len(votes) == most]
    return sum(winners) / len(winners) if winners else 0.0


def majority_at(k: int, keys: Sequence[Hashable | None], correct: Sequence[bool]) -> float | None:
    """Majority voting among k samples, averaged over a problem's disjoint groups of k."""
    if k > len(keys):
        return None
    starts = range(0, len(keys) - k + 1, k)
    return sum(vote(keys[i : i + k], correct[i : i + k]) for i in starts) / len(starts)


def entropy(symbols: Iterable[Hashable]) -> float:
    """Shannon entropy of the observed shares, in bits, with no correction for sample size."""
    counts = Counter(symbols)
    total = counts.total()
    return sum(count / total * math.log2(total / count) for count in counts.values())


def split_gain(cued: tuple[float, float], baseline: tuple[float, float]) -> tuple[float, float]:
    """A gain as (from answering at all, from answering better), given (accuracy, answered) shares.

    Accuracy is the share answered times the share of answers that are right. Each factor's
    change is weighed by the mean of the other, so the parts add up to the gain.
    """
    precisions = [accuracy / answered for accuracy, answered in (cued, baseline) if answered]
    answering = (cued[1] - baseline[1]) * sum(precisions) / max(len(precisions), 1)
    return answering, cued[0] - baseline[0] - answering

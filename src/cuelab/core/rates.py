"""Statistics of counts: rates per 1,000 tokens, their ratios, and signal detection.

A rate has two intervals. The exact Poisson interval treats occurrences as independent, which is
too narrow when they bunch in a few problems. The cluster bootstrap resamples whole problems, and
is too narrow when occurrences are rare. Callers report the wider one.

A cluster bootstrap takes three calls: `clusters` assigns responses to clusters, `resampled` draws
totals from the clusters' sums, and `percentiles` turns a statistic of those into an interval.
"""

from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from cuelab.core.stats import Array, Interval

_DRAWS = 2000
_MOST_CLUSTERS = 1024
_TAIL = 0.025
_MOST_TOKENS = 10**11


def poisson_interval(count: float, tokens: float) -> Interval:
    """Garwood's exact 95% interval, per 1,000 tokens."""
    from scipy.special import gammaincinv

    low = 0.0
    if count:
        low = gammaincinv(count, _TAIL)
    high = gammaincinv(count + 1, 1 - _TAIL)
    return float(1000 * low / tokens), float(1000 * high / tokens)


def clusters(problems: Array) -> tuple[Array, int]:
    """Each response's cluster, and the number of distinct problems.

    `problems` are hashes, so their order is random. Up to 1,024 problems, each is its own cluster.
    Beyond that they share clusters, which bounds the cost. This is valid because sums of
    independent problems are independent too.
    """
    distinct, rank = np.unique(problems, return_inverse=True)
    return rank % _MOST_CLUSTERS, len(distinct)


@lru_cache(4)
def _bootstrap_weights(size: int) -> Array:
    """How often each resample picks each cluster, as [draws, clusters]."""
    picks = np.random.default_rng(0).integers(size, size=(_DRAWS, size))
    # With a range of numbers for each draw, one bincount serves all draws.
    picks += size * np.arange(_DRAWS)[:, None]
    return np.bincount(picks.ravel(), minlength=picks.size).reshape(picks.shape).astype(float)


def resampled(sums: Array) -> Array:
    """Bootstrap totals [draws, ...] from `sums` [clusters, ...].

    Calls with the same number of clusters get the same resamples, so a numerator and its
    denominator stay paired.
    """
    return np.tensordot(_bootstrap_weights(len(sums)), sums, axes=1)


def percentiles(draws: Array, size: int) -> Interval | None:
    """Hesterberg's expanded percentile interval, from bootstrap draws over `size` clusters.

    The plain percentile interval is too narrow for a few clusters. A draw that is NaN counts as
    an extreme value in both tails, so it can only widen the interval.
    """
    from scipy.special import ndtr, stdtrit

    if size < 2:
        return None
    tail = ndtr(np.sqrt(size / (size - 1)) * stdtrit(size - 1, _TAIL))
    rank = int(tail * len(draws))
    undefined = np.isnan(draws)
    low = np.partition(np.where(undefined, -np.inf, draws), rank)[rank]
    high = -np.partition(np.where(undefined, -np.inf, -draws), rank)[rank]
    return float(low), float(high)


def quotient(numerator: ArrayLike, denominator: ArrayLike) -> Array:
    """Division in which a zero denominator gives infinity or NaN, with no warning."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.divide(numerator, denominator)


def ratio_interval(before: tuple[int, int], after: tuple[int, int]) -> Interval:
    """The exact interval for the ratio of two Poisson rates, each given as (count, tokens).

    Given the total of both counts, the later count is binomial. The Clopper-Pearson bounds on its
    share become bounds on the odds, and so on the ratio.
    """
    from scipy.special import betaincinv

    old_count, old_tokens = before
    new_count, new_tokens = after
    low_share = 0.0
    if new_count:
        low_share = betaincinv(new_count, old_count + 1, _TAIL)
    high_share = 1.0
    if old_count:
        high_share = betaincinv(new_count + 1, old_count, 1 - _TAIL)
    odds = quotient([low_share, high_share], [1 - low_share, 1 - high_share])
    low, high = odds * old_tokens / new_tokens
    return float(low), float(high)


def tokens_needed(count: int, tokens: int, threshold: float) -> int | None:
    """The total of tokens at which the Poisson interval of this rate would exclude the threshold.

    It is None if the rate is so near the threshold that no practical sample would decide.
    """

    def is_decided(total: int) -> bool:
        low, high = poisson_interval(count / tokens * total, total)
        return low >= threshold or high < threshold

    if not is_decided(_MOST_TOKENS):
        return None
    too_few = tokens
    enough = _MOST_TOKENS
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        if is_decided(middle):
            enough = middle
        else:
            too_few = middle
    return enough


def sensitivity(hit_rate: ArrayLike, false_alarm_rate: ArrayLike) -> tuple[Array, Array]:
    """The sensitivity d' and the criterion c of signal detection theory."""
    from scipy.special import ndtri

    z_hit = ndtri(hit_rate)
    z_false_alarm = ndtri(false_alarm_rate)
    return z_hit - z_false_alarm, -(z_hit + z_false_alarm) / 2


def jensen_shannon(first: Array, second: Array) -> Array:
    """The Jensen-Shannon divergence between counts [..., classes], in bits.

    SciPy's `jensenshannon` gives the square root of this.
    """
    from scipy.special import rel_entr

    p = first / first.sum(axis=-1, keepdims=True)
    q = second / second.sum(axis=-1, keepdims=True)
    mixture = (p + q) / 2
    return (rel_entr(p, mixture) + rel_entr(q, mixture)).sum(axis=-1) / (2 * np.log(2))

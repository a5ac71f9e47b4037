"""Statistics of counts: rates per 1,000 tokens, their ratios, and signal detection."""

from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from cuelab.core.stats import Array, Interval

_DRAWS = 2000
_MOST_CLUSTERS = 1024
_TAIL = 0.025


def poisson_interval(count: float, tokens: float) -> Interval:
    """Garwood's exact 95% interval, per 1,000 tokens."""
    from scipy.special import gammaincinv

    low = gammaincinv(count, _TAIL) if count else 0.0
    return float(1000 * low / tokens), float(1000 * gammaincinv(count + 1, 1 - _TAIL) / tokens)


def clusters(problems: Array) -> tuple[Array, int]:
    """Each response's unit of resampling, and the number of problems.

    `problems` are hashes, so their order is random. Beyond 1,024 they are dealt into as many
    heaps: sums of independent problems are independent too, and the cost stays bounded.
    """
    distinct, rank = np.unique(problems, return_inverse=True)
    return rank % _MOST_CLUSTERS, len(distinct)


@lru_cache(4)
def _resamples(size: int) -> Array:
    picks = np.random.default_rng(0).integers(size, size=(_DRAWS, size))
    picks += size * np.arange(_DRAWS)[:, None]
    return np.bincount(picks.ravel(), minlength=picks.size).reshape(picks.shape).astype(float)


def resampled(sums: Array) -> Array:
    """Bootstrap totals [draws, ...] of sums [clusters, ...]. Equal sizes get the same draws."""
    return np.tensordot(_resamples(len(sums)), sums, 1)


def percentiles(draws: Array, size: int) -> Interval | None:
    """Of bootstrap draws from `size` clusters; one that is undefined counts against certainty.

    The tails are Hesterberg's expanded ones. The plain 2.5% are too near for a few problems.
    """
    from scipy.special import ndtr, stdtrit

    if size < 2:
        return None
    tail = ndtr(np.sqrt(size / (size - 1)) * stdtrit(size - 1, _TAIL))
    skipped, unknown = int(tail * len(draws)), np.isnan(draws)
    low = np.partition(np.where(unknown, -np.inf, draws), skipped)[skipped]
    high = -np.partition(np.where(unknown, -np.inf, -draws), skipped)[skipped]
    return float(low), float(high)


def quotient(above: ArrayLike, below: ArrayLike) -> Array:
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.divide(above, below)


def ratio_interval(before: tuple[int, int], after: tuple[int, int]) -> Interval:
    """Exact for the ratio of two Poisson rates, each given as (count, tokens)."""
    from scipy.special import betaincinv

    (old, old_tokens), (new, new_tokens) = before, after
    low = betaincinv(new, old + 1, _TAIL) if new else 0.0
    high = betaincinv(new + 1, old, 1 - _TAIL) if old else 1.0
    low, high = quotient([low, high], [1 - low, 1 - high]) * old_tokens / new_tokens
    return float(low), float(high)


def tokens_needed(count: int, tokens: int, threshold: float) -> int | None:
    """The tokens in all at which the same rate's Poisson interval would clear the threshold."""

    def decided(total: int) -> bool:
        low, high = poisson_interval(count / tokens * total, total)
        return low >= threshold or high < threshold

    few, enough = tokens, 10**11
    if not decided(enough):
        return None
    while enough - few > 1:
        middle = (few + enough) // 2
        few, enough = (few, middle) if decided(middle) else (middle, enough)
    return enough


def sensitivity(hit_rate: ArrayLike, false_alarm_rate: ArrayLike) -> tuple[Array, Array]:
    """d' and the criterion."""
    from scipy.special import ndtri

    hit, false_alarm = ndtri(hit_rate), ndtri(false_alarm_rate)
    return hit - false_alarm, -(hit + false_alarm) / 2


def jensen_shannon(first: Array, second: Array) -> Array:
    """In bits, between counts [..., classes]. This is the divergence, not its square root."""
    from scipy.special import rel_entr

    p, q = (counts / counts.sum(-1, keepdims=True) for counts in (first, second))
    middle = (p + q) / 2
    return (rel_entr(p, middle) + rel_entr(q, middle)).sum(-1) / (2 * np.log(2))

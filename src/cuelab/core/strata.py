"""Statistics of a stratified sample of yes-or-no labels."""

from collections.abc import Sequence

import numpy as np

from cuelab.core.stats import Array, Interval

DRAWS = 20_000
_LEAST = 7  # items from each stratum


def share_bounds(sizes: Array, drawn: Array, yes: Array, seed: int = 0) -> Array:
    """Draws [2, draws] of a lower and an upper bound on the share of yes in all strata together.

    Each stratum has its exact (Clopper-Pearson) bounds, and they are melded as Fay, Proschan
    and Brittain (2015) do. So no yes in seven allows a share of up to 41%. What was drawn is known.
    """
    rng, no = np.random.default_rng(seed), drawn - yes
    shape = (DRAWS, len(drawn))

    def total(a: Array, b: Array) -> Array:
        above, below = rng.gamma(a, size=shape), rng.gamma(b, size=shape)
        unseen = rng.binomial(sizes - drawn, above / (above + below))
        return (yes + unseen).sum(1) / sizes.sum(-1)

    return np.stack([total(yes, no + 1), total(yes + 1, no)])


def bounded(bounds: Array) -> Interval:
    return float(np.quantile(bounds[0], 0.025)), float(np.quantile(bounds[1], 0.975))


def difference_interval(before: Array, after: Array) -> Interval:
    """From the `share_bounds` of two independent samples, drawn with different seeds."""
    return bounded(after - before[::-1])


def effective_size(weights: Array) -> float:
    return float(weights.sum() ** 2 / (weights**2).sum())


def kappa(first: Array, second: Array) -> Array:
    """Cohen's, between labels [..., N] of 0 and 1. NaN where chance alone would agree always."""
    a, b = first.mean(-1), second.mean(-1)
    chance = a * b + (1 - a) * (1 - b)
    with np.errstate(divide="ignore", invalid="ignore"):
        return ((first == second).mean(-1) - chance) / (1 - chance)


def allocate(sizes: Sequence[int], total: int) -> Array:
    """Items for each stratum: a few for every one, and the rest where they cut variance most."""
    held = np.array(sizes)
    drawn = np.minimum(held, max(1, min(_LEAST, total // len(held))))
    for _ in range(min(total, held.sum()) - drawn.sum()):
        drawn[np.argmax((drawn < held) * held**2.0 / (drawn * (drawn + 1.0)))] += 1
    return drawn


def size_for(sizes: Sequence[int], precision: float) -> int:
    """The fewest items whose interval reaches no further than this either way, at its widest."""

    def reach(total: int) -> float:
        drawn = allocate(sizes, total)
        low, high = bounded(share_bounds(np.array(sizes), drawn, drawn / 2))
        return (high - low) / 2

    few, enough = 0, min(sum(sizes), int(4 / precision**2) + 4 * _LEAST)
    while enough - few > 1:
        middle = (few + enough) // 2
        few, enough = (few, middle) if reach(middle) <= precision else (middle, enough)
    return enough

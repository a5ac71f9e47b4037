"""Statistics of a stratified sample of yes-or-no labels.

Rare kinds of item are oversampled, so each stratum's share of yes is weighted by the stratum's
size. Normal approximations fail here, because a large stratum often has few labels and no yes
among them. Exact binomial intervals are therefore combined across the strata.
"""

from collections.abc import Sequence

import numpy as np

from cuelab.core.stats import Array, Interval

DRAWS = 20_000
_LEAST_PER_STRATUM = 7
_USUAL_STRATA = 4


def share_bounds(sizes: Array, drawn: Array, yes: Array, seed: int = 0) -> Array:
    """Draws [2, draws] of a lower and an upper bound on the share of yes in all strata together.

    The exact (Clopper-Pearson) bounds of the strata are combined by the melding method of Fay,
    Proschan and Brittain (2015). With 0 positives in 7 labels, the upper bound is still 41%. The
    labelled items are known, so only the rest of each stratum is uncertain.
    """
    rng = np.random.default_rng(seed)
    no = drawn - yes
    shape = (DRAWS, len(drawn))

    def overall_share(alpha: Array, beta: Array) -> Array:
        # A ratio of gammas is a beta draw. Unlike NumPy's beta, it allows a parameter of 0.
        for_yes = rng.gamma(alpha, size=shape)
        for_no = rng.gamma(beta, size=shape)
        unlabelled_yes = rng.binomial(sizes - drawn, for_yes / (for_yes + for_no))
        return (yes + unlabelled_yes).sum(axis=1) / sizes.sum(axis=-1)

    lower = overall_share(yes, no + 1)
    upper = overall_share(yes + 1, no)
    return np.stack([lower, upper])


def bounded(bounds: Array) -> Interval:
    """The 95% interval, from the draws of `share_bounds`."""
    lower, upper = bounds
    return float(np.quantile(lower, 0.025)), float(np.quantile(upper, 0.975))


def difference_interval(before: Array, after: Array) -> Interval:
    """The 95% interval of a change, from the `share_bounds` of two independent samples.

    The two must have been drawn with different seeds.
    """
    lower = after[0] - before[1]
    upper = after[1] - before[0]
    return bounded(np.stack([lower, upper]))


def effective_size(weights: Array) -> float:
    """Kish's effective sample size."""
    return float(weights.sum() ** 2 / (weights**2).sum())


def kappa(first: Array, second: Array) -> Array:
    """Cohen's kappa between labels [..., N] of 0 and 1. It is NaN if chance agreement is 1."""
    first_yes = first.mean(axis=-1)
    second_yes = second.mean(axis=-1)
    observed = (first == second).mean(axis=-1)
    chance = first_yes * second_yes + (1 - first_yes) * (1 - second_yes)
    with np.errstate(divide="ignore", invalid="ignore"):
        return (observed - chance) / (1 - chance)


def allocate(sizes: Sequence[int], total: int) -> Array:
    """How many items to draw from each stratum.

    Every stratum gets a few. Each further item goes where it reduces the variance most.
    """
    available = np.array(sizes)
    least = max(1, min(_LEAST_PER_STRATUM, total // len(available)))
    drawn = np.minimum(available, least)
    for _ in range(min(total, available.sum()) - drawn.sum()):
        variance_saved = available**2.0 / (drawn * (drawn + 1.0))
        variance_saved[drawn >= available] = 0
        drawn[np.argmax(variance_saved)] += 1
    return drawn


def size_limit(precision: float) -> int:
    """The most items that `size_for` ever asks for."""
    return int(4 / precision**2) + _USUAL_STRATA * _LEAST_PER_STRATUM


def size_for(sizes: Sequence[int], precision: float) -> int:
    """The smallest sample whose interval has a half-width of at most `precision`.

    It assumes that half of the labels are yes, which gives the widest interval.
    """

    def half_width(total: int) -> float:
        drawn = allocate(sizes, total)
        low, high = bounded(share_bounds(np.array(sizes), drawn, yes=drawn / 2))
        return (high - low) / 2

    too_few = 0
    enough = min(sum(sizes), size_limit(precision))
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        if half_width(middle) <= precision:
            enough = middle
        else:
            too_few = middle
    return enough

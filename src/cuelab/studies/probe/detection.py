"""Hits and false alarms as signal detection, with intervals over problems."""

from dataclasses import dataclass

import numpy as np

from cuelab.core import rates
from cuelab.core.stats import Array, Interval

_DRAWS = 4000
# A quarter of a problem at each corner, as `mean_interval` puts half at each end. Without
# them, a marker that followed every error in a few problems would have no uncertainty.
_CORNERS = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])


@dataclass(frozen=True)
class Detection:
    """d' and the criterion are None where no marker fired at all."""

    hits: int
    false_alarms: int
    continuations: int  # of each copy, in all
    hit_rate: float
    false_alarm_rate: float
    d_prime: float | None
    criterion: float | None
    intervals: dict[str, Interval | None]  # by the four names above


def _figures(shares: Array, trials: int) -> Array:
    """From [..., (hit rate, false alarm rate)] to those two, d' and the criterion."""
    corrected = (shares * trials + 0.5) / (trials + 1)
    return np.stack([*shares.T, *rates.sensitivity(*corrected.T)], -1)


def _draws(alarms: Array, weights: Array, rng: np.random.Generator) -> Array:
    """`alarms` is [P, 2, G], the corrupted copy first, and `weights` [draws, P]."""
    weights = np.concatenate([weights, rng.gamma(0.25, size=(_DRAWS, 4))], 1)
    shares = weights @ np.concatenate([alarms.mean(2), _CORNERS]) / weights.sum(1, keepdims=True)
    return _figures(shares, alarms[:, 0].size)


def _interval(draws: Array, value: float) -> Interval:
    low, high = np.quantile(draws, [0.025, 0.975])
    return float(min(low, value)), float(max(high, value))


def detect(alarms: Array) -> Detection:
    rng, trials = np.random.default_rng(0), alarms[:, 0].size
    hits, false_alarms = alarms.sum((0, 2)).tolist()
    values = _figures(alarms.mean((0, 2)), trials).tolist()
    draws = _draws(alarms, rng.exponential(size=(_DRAWS, len(alarms))), rng)
    intervals: list[Interval | None] = list(map(_interval, draws.T, values))
    if not hits + false_alarms:
        values[2:] = intervals[2:] = [None, None]
    names = ("hit_rate", "false_alarm_rate", "d_prime", "criterion")
    figures = dict(zip(names, values, strict=True))
    return Detection(
        hits, false_alarms, trials, **figures, intervals=dict(zip(names, intervals, strict=True))
    )


def change(
    before: dict[str, Array], after: dict[str, Array]
) -> dict[str, tuple[float, Interval]] | None:
    """In d' and the criterion, from alarms [2, G] by problem. A shared problem is drawn jointly."""
    rng, problems = np.random.default_rng(0), sorted({*before, *after})
    weights = rng.exponential(size=(_DRAWS, len(problems)))
    values, draws = [], []
    for by_problem in (before, after):
        alarms = np.array(list(by_problem.values()))
        if not alarms.any():
            return None
        values.append(_figures(alarms.mean((0, 2)), alarms[:, 0].size))
        draws.append(_draws(alarms, weights[:, np.searchsorted(problems, list(by_problem))], rng))
    moved, spread = values[1] - values[0], draws[1] - draws[0]
    return {
        name: (float(moved[n]), _interval(spread[:, n], moved[n]))
        for n, name in ((2, "d_prime"), (3, "criterion"))
    }

"""Treat a marker as a detector of errors, in the terms of signal detection theory.

A marker after the corrupted copy of a trace is a hit, and one after the clean copy is a false
alarm. The sensitivity d' tells how well the marker separates the two, and the criterion how readily
it is said at all. Intervals come from a Bayesian bootstrap over problems.

`alarms` is always [P, 2, G]: whether the marker followed in each of G continuations of each copy,
with the corrupted copy first. `chances` is [P, 2]: the exact probability that it comes next.
"""

from dataclasses import dataclass

import numpy as np

from cuelab.core import rates
from cuelab.core.stats import Array, Interval

_DRAWS = 4000
_LEAST_PROBLEMS = 8
_TINY = 1e-15  # keeps the z-score of a probability finite
_FIGURES = ("hit_rate", "false_alarm_rate", "d_prime", "criterion")
_NEED_AN_ALARM = ("d_prime", "criterion")
# The prior puts a quarter of a problem at each corner, as `mean_interval` puts half at each end.
# Without it, a marker that followed every error in a few problems would have no uncertainty.
_CORNERS = np.array([[0, 0], [0, 1], [1, 0], [1, 1]])


@dataclass(frozen=True)
class Detection:
    """One marker's hits and false alarms. d' and the criterion are None if it never fired."""

    hits: int
    false_alarms: int
    continuations: int  # of each copy, in all
    hit_rate: float
    false_alarm_rate: float
    d_prime: float | None
    criterion: float | None
    intervals: dict[str, Interval | None]  # by the four names above


def _figures(shares: Array, trials: int) -> dict[str, Array]:
    """The four figures, from `shares` [..., (hit rate, false alarm rate)]."""
    # The log-linear correction keeps d' finite at rates of 0 and 1.
    corrected = (shares * trials + 0.5) / (trials + 1)
    d_prime, criterion = rates.sensitivity(corrected[..., 0], corrected[..., 1])
    return dict(zip(_FIGURES, (shares[..., 0], shares[..., 1], d_prime, criterion), strict=True))


def _trials(alarms: Array) -> int:
    return alarms[:, 0].size


def _estimates(alarms: Array) -> dict[str, Array]:
    return _figures(alarms.mean(axis=(0, 2)), _trials(alarms))


def _bootstrap(alarms: Array, weights: Array, rng: np.random.Generator) -> dict[str, Array]:
    """Draws of each figure, from the problems' exponential `weights` [draws, P]."""
    prior_weights = rng.gamma(1 / len(_CORNERS), size=(_DRAWS, len(_CORNERS)))
    weights = np.concatenate([weights, prior_weights], axis=1)
    by_problem = np.concatenate([alarms.mean(axis=2), _CORNERS])  # [P + 4, 2]
    shares = weights @ by_problem / weights.sum(axis=1, keepdims=True)
    return _figures(shares, _trials(alarms))


def _interval(draws: Array, estimate: float) -> Interval:
    low, high = np.quantile(draws, [0.025, 0.975])
    return float(min(low, estimate)), float(max(high, estimate))


def detect(alarms: Array) -> Detection:
    rng = np.random.default_rng(0)
    hits, false_alarms = alarms.sum(axis=(0, 2)).tolist()
    estimates = {name: float(value) for name, value in _estimates(alarms).items()}
    draws = _bootstrap(alarms, rng.exponential(size=(_DRAWS, len(alarms))), rng)
    if not alarms.any():
        for name in _NEED_AN_ALARM:
            del estimates[name]
    intervals: dict[str, Interval | None] = dict.fromkeys(_FIGURES)
    for name, estimate in estimates.items():
        intervals[name] = _interval(draws[name], estimate)
    return Detection(
        hits=hits,
        false_alarms=false_alarms,
        continuations=_trials(alarms),
        hit_rate=estimates["hit_rate"],
        false_alarm_rate=estimates["false_alarm_rate"],
        d_prime=estimates.get("d_prime"),
        criterion=estimates.get("criterion"),
        intervals=intervals,
    )


def change(
    before: dict[str, Array], after: dict[str, Array]
) -> dict[str, tuple[float, Interval]] | None:
    """The change in d' and in the criterion, from two models' alarms [2, G] by problem.

    A problem that both have gets the same weight in both, so the comparison is paired. It is None
    if the marker never fired for one of the models.
    """
    rng = np.random.default_rng(0)
    problems = sorted({*before, *after})
    weights = rng.exponential(size=(_DRAWS, len(problems)))
    estimates = []
    draws = []
    for by_problem in (before, after):
        alarms = np.array(list(by_problem.values()))
        if not alarms.any():
            return None
        own_weights = weights[:, np.searchsorted(problems, list(by_problem))]
        estimates.append(_estimates(alarms))
        draws.append(_bootstrap(alarms, own_weights, rng))

    changes = {}
    for name in _NEED_AN_ALARM:
        difference = float(estimates[1][name] - estimates[0][name])
        changes[name] = (difference, _interval(draws[1][name] - draws[0][name], difference))
    return changes


@dataclass(frozen=True)
class ExactDetection:
    """The same four figures, where the rates are the marker's mean probability as the next word."""

    hit_rate: float
    false_alarm_rate: float
    d_prime: float
    criterion: float
    intervals: dict[str, Interval]


def _exact_figures(means: Array) -> dict[str, Array]:
    """From `means` [..., (after an error, after a right step)]. They need no correction."""
    finite = means.clip(_TINY, 1 - _TINY)
    d_prime, criterion = rates.sensitivity(finite[..., 0], finite[..., 1])
    return dict(zip(_FIGURES, (means[..., 0], means[..., 1], d_prime, criterion), strict=True))


def _percentiles(draws: Array, problems: int, estimate: float) -> Interval:
    interval = rates.percentiles(draws, problems)
    assert interval
    return min(interval[0], estimate), max(interval[1], estimate)


def detect_exactly(chances: Array) -> ExactDetection | None:
    """None if the problems are too few to bootstrap, or the marker has no probability at all.

    The intervals are from a plain cluster bootstrap. The prior that `detect` adds would swamp a
    probability of one in a thousand.
    """
    problems = len(chances)
    if problems < _LEAST_PROBLEMS or not chances.any():
        return None
    estimates = {name: float(value) for name, value in _exact_figures(chances.mean(axis=0)).items()}
    draws = _exact_figures(rates.resampled(chances) / problems)
    intervals = {name: _percentiles(draws[name], problems, estimates[name]) for name in _FIGURES}
    return ExactDetection(**estimates, intervals=intervals)


def exact_change(
    before: dict[str, Array], after: dict[str, Array]
) -> dict[str, tuple[float, Interval]]:
    """As `change`, from two models' chances [2] by problem."""
    problems = sorted({*before, *after})
    estimates = []
    draws = []
    for by_problem in (before, after):
        sums = np.zeros((len(problems), 3))  # the two chances, and whether the model has it
        for index, problem in enumerate(problems):
            if problem in by_problem:
                sums[index] = [*by_problem[problem], 1]
        totals = sums.sum(axis=0)
        resampled = rates.resampled(sums)
        estimates.append(_exact_figures(totals[:2] / totals[2]))
        draws.append(_exact_figures(rates.quotient(resampled[:, :2], resampled[:, 2:])))

    changes = {}
    for name in _NEED_AN_ALARM:
        difference = float(estimates[1][name] - estimates[0][name])
        differences = draws[1][name] - draws[0][name]
        defined = differences[~np.isnan(differences)]
        changes[name] = (difference, _percentiles(defined, len(problems), difference))
    return changes

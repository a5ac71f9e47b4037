"""The test of the winner on unseen problems.

Its size is fixed before it starts and it never stops early, so the gain that it reports is
unbiased. A user may then ask for a larger sample, or search again and test another winner on the
same problems. Each such look has a stricter level, so that all of them together are wrong at most
5% of the time.
"""

import math
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Literal

from cuelab.core.stats import Array, Interval
from cuelab.evaluation.scores import paired_change, scored_in_all

Verdict = Literal["helps", "no_gain", "inconclusive"]

_FIRST_ERROR = 0.035  # the chance that the first look's interval misses
_SECOND_ERROR = 0.01
_POWER = 0.8


@dataclass(frozen=True, slots=True)
class Size:
    """`rollouts` are of each problem, under each prompt."""

    problems: int
    rollouts: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Confirmation:
    """`problems_needed` would settle an inconclusive one."""

    verdict: Verdict
    gain: float | None
    interval: Interval | None
    problems: int
    problems_needed: int | None = None


def plan_size(wanted: int, available: int, *, least_rollouts: int = 1, most_rollouts: int) -> Size:
    """New problems tell more than new rollouts of old ones, so they are used up first."""
    problems = min(max(2, math.ceil(wanted / least_rollouts)), available)
    rollouts = max(least_rollouts, round(wanted / problems))
    return Size(problems, min(rollouts, most_rollouts))


def level_of(look: int) -> float:
    """The first look is number 0. The errors are 3.5%, 1%, 0.25%, and then halve."""
    if look == 0:
        return 1 - _FIRST_ERROR
    if look == 1:
        return 1 - _SECOND_ERROR
    return 1 - _SECOND_ERROR / 2**look


def z_of(level: float) -> float:
    return NormalDist().inv_cdf((1 + level) / 2)


def verdict_of(interval: Interval, min_gain: float) -> Verdict:
    low, high = interval
    if low > 0:
        return "helps"
    if high < min_gain:
        return "no_gain"
    return "inconclusive"


def _problems_needed(problems: int, interval: Interval, distance: float, look: int) -> int:
    """For the next look's interval to reach less than `distance` from the estimate, most likely."""
    error = (interval[1] - interval[0]) / 2 / z_of(level_of(look))
    reach = z_of(level_of(look + 1)) + NormalDist().inv_cdf(_POWER)
    return math.ceil(problems * (reach * error / distance) ** 2)


def confirm(after: Array, before: Array, *, look: int, min_gain: float) -> Confirmation:
    """From each problem's value with the winner and without it."""
    problems = len(scored_in_all(after, before)[0])
    change = paired_change(after, before, level_of(look))
    if change.mean is None or change.interval is None:
        return Confirmation(verdict="inconclusive", gain=None, interval=None, problems=problems)
    verdict = verdict_of(change.interval, min_gain)
    needed = None
    if verdict == "inconclusive":
        # If the gain is as estimated, the next look's interval must clear 0 or `min_gain`.
        distance = max(change.mean, min_gain - change.mean)
        needed = _problems_needed(problems, change.interval, distance, look)
    return Confirmation(
        verdict=verdict,
        gain=change.mean,
        interval=change.interval,
        problems=problems,
        problems_needed=needed,
    )


def confirm_shorter(
    after: Array, before: Array, tokens: Interval, *, look: int, max_loss: float
) -> Confirmation:
    """It helps if the interval of the change in `tokens` is below 0, and the loss is bounded.

    To find no loss is not enough, since a small sample finds none. The interval must rule out one
    of `max_loss`.
    """
    outcome = confirm(after, before, look=look, min_gain=max_loss)
    if outcome.gain is None or outcome.interval is None:
        return outcome
    low, high = outcome.interval
    if high < -max_loss or tokens[0] >= 0:
        return replace(outcome, verdict="no_gain", problems_needed=None)
    if low > -max_loss:
        verdict: Verdict = "helps" if tokens[1] < 0 else "no_gain"
        return replace(outcome, verdict=verdict, problems_needed=None)
    distance = max(abs(outcome.gain + max_loss), max_loss / 4)
    needed = _problems_needed(outcome.problems, outcome.interval, distance, look)
    return replace(outcome, verdict="inconclusive", problems_needed=needed)

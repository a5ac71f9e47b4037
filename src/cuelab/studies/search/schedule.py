"""Which problems each arm is tried on next.

A problem that every arm gets right, or none does, says nothing about which arm is best. On most
tasks that is most problems. So a new problem is first given to only a few arms. If they differ on
it, the others get it too, and if they do not, it is left.
"""

import math
from collections.abc import Sequence

import numpy as np

from cuelab.core.stats import Array

_SCOUTS = 4  # arms that try a new problem


def _telling_problems(values: Array) -> list[int]:
    """Those on which one more trial is expected to tell more than on a new one, best first.

    A problem's chance p has a beta prior with the weight of one trial, and tells p(1 - p).
    """
    trials = np.count_nonzero(~np.isnan(values), axis=0)
    totals = np.nansum(values, axis=0)
    usual = (totals.sum() + 1) / (trials.sum() + 2)
    tells = (totals + usual) * (trials - totals + 1 - usual) / ((trials + 1) * (trials + 2))
    order = np.argsort(-tells, kind="stable")
    return [int(problem) for problem in order if tells[problem] > usual * (1 - usual) / 2 + 1e-9]


class Schedule:
    """Hands out pairs of arm and problem, each once, from `available` problems."""

    def __init__(self, available: int) -> None:
        self._available = available
        self._given: set[tuple[int, int]] = set()
        self._rng = np.random.default_rng(0)
        self.scouts: list[list[int]] = []  # by problem

    def _fill(self, wanted: dict[int, int], problems: Sequence[int]) -> list[tuple[int, int]]:
        pairs = []
        for arm in wanted:
            untried = [(arm, problem) for problem in problems if (arm, problem) not in self._given]
            pairs += untried[: wanted[arm]]
            wanted[arm] -= min(wanted[arm], len(untried))
        self._given.update(pairs)
        return pairs

    def _scout(self, wanted: dict[int, int]) -> list[tuple[int, int]]:
        pairs = []
        while len(self.scouts) < self._available:
            waiting = [arm for arm in wanted if wanted[arm]]
            if len(waiting) < 2:
                break
            # Those that want the most go first, and chance decides who goes with whom.
            need = np.array([wanted[arm] for arm in waiting]) + self._rng.random(len(waiting))
            scouts = [waiting[place] for place in np.argsort(-need)[:_SCOUTS]]
            for arm in scouts:
                pairs.append((arm, len(self.scouts)))
                wanted[arm] -= 1
            self.scouts.append(scouts)
        self._given.update(pairs)
        return pairs

    def deal(self, arms: Sequence[int], each: int, values: Array | None) -> list[tuple[int, int]]:
        """Up to `each` more problems for each of the arms. `values` are those of the board."""
        wanted = dict.fromkeys(arms, each)
        pairs = []
        if values is not None:
            pairs += self._fill(wanted, _telling_problems(values))
        pairs += self._scout(wanted)
        if len(self.scouts) == self._available:
            pairs += self._fill(wanted, range(self._available))
        return sorted(pairs, key=lambda pair: pair[::-1])  # a problem's trials share its prefill

    def variance(self, values: Array) -> float:
        """Of a trial's value within a problem, from the scouts, who did not choose their
        problem."""
        variances = []
        for problem, scouts in enumerate(self.scouts):
            known = [value for value in values[scouts, problem].tolist() if not math.isnan(value)]
            if len(known) > 1:
                mean = sum(known) / len(known)
                variances.append(sum((value - mean) ** 2 for value in known) / (len(known) - 1))
        return sum(variances) / max(len(variances), 1)

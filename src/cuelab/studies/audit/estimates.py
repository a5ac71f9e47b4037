"""One rater's weighted rates, and what they rest on."""

from dataclasses import dataclass

import numpy as np

from cuelab.core import strata
from cuelab.core.stats import Array, Interval
from cuelab.studies.audit.labels import MISSING, NO, YES, Labels

_MOST_DECISIVE = 10


@dataclass(frozen=True, slots=True)
class Estimate:
    """A rate is None where a stratum has no label, though its interval still holds."""

    rate: float | None
    bounds: Array

    @property
    def interval(self) -> Interval:
        low, high = strata.bounded(self.bounds)
        return (low, high) if self.rate is None else (min(low, self.rate), max(high, self.rate))


class Design:
    def __init__(self, labels: Labels) -> None:
        self.labels = labels
        self.groups = list(dict.fromkeys(group for group, _ in labels.cells))
        self._group_of = np.array([self.groups.index(group) for group, _ in labels.cells])

    def _count(self, which: Array) -> Array:
        return np.bincount(self.labels.cell[which], minlength=len(self.labels.cells))

    def rows_of(self, group: str) -> Array:
        return self._group_of[self.labels.cell] == self.groups.index(group)

    def weights(self, given: Array) -> Array:
        """Each labelled item's share of its group's rate. Others weigh nothing."""
        sizes, labelled = self.labels.sizes, given > MISSING
        shares = sizes / np.bincount(self._group_of, sizes)[self._group_of]
        return labelled * (shares / self._count(labelled).clip(1))[self.labels.cell]

    def estimate(self, given: Array, group: str) -> Estimate:
        seed = self.groups.index(group)
        own = self._group_of == seed
        sizes, drawn, yes = (
            self.labels.sizes[own],
            self._count(given > MISSING)[own],
            self._count(given == YES)[own],
        )
        rate = float(sizes @ (yes / drawn) / sizes.sum()) if drawn.all() else None
        return Estimate(rate, strata.share_bounds(sizes, drawn, yes, seed))

    def corrected(self, judged: Array, people: Array, group: str) -> Estimate:
        """The people's rate, with each stratum split by what the judge said of all that it saw.

        The judge gives the size of each part, and the people the share of yes within it.
        """
        seed = self.groups.index(group)
        own, rng = self._group_of == seed, np.random.default_rng(seed)
        labelled, yes = self._count(people > MISSING)[own], self._count(people == YES)[own]
        parts = [judged == YES, judged == NO]
        seen, drawn, agreed = (
            np.stack([self._count(part & which)[own] for part in parts], 1)
            for which in (True, people > MISSING, people == YES)
        )  # [strata, parts]
        sizes = self.labels.sizes[own]
        if not (labelled.all() and seen.sum(1).all()):
            return self.estimate(people, group)
        within = np.where(drawn > 0, agreed / drawn.clip(1), (yes / labelled)[:, None])
        shares = seen / seen.sum(1, keepdims=True)
        rate = float(sizes @ (shares * within).sum(1) / sizes.sum())
        unseen = sizes - seen.sum(1)
        shape = strata.DRAWS, len(sizes)
        more = rng.binomial(unseen, rng.beta(seen[:, 0] + 0.5, seen[:, 1] + 0.5, shape))
        split = np.concatenate([seen[:, 0] + more, seen[:, 1] + unseen - more], 1)
        return Estimate(rate, strata.share_bounds(split, drawn.T.ravel(), agreed.T.ravel(), seed))

    def decisive(self, given: Array, between: tuple[str, str], allowed: Array) -> list[int]:
        """The fewest allowed items whose other label would undo the trend; none if over ten."""
        sign = self.rows_of(between[1]).astype(int) - self.rows_of(between[0])
        weighed = sign * self.weights(given)
        trend = weighed @ (given == YES)
        pull = np.sign(trend) * weighed * np.where(given == YES, 1, -1) * allowed
        heaviest = np.argsort(-pull, kind="stable")[:_MOST_DECISIVE]
        enough = np.flatnonzero(np.cumsum(pull[heaviest]) >= abs(trend) - 1e-12)
        return heaviest[: enough[0] + 1].tolist() if len(enough) and trend else []

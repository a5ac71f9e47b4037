"""Estimate a group's rate of yes from a stratified sample of labels.

Each stratum's share of yes is weighted by the stratum's size. A few labels in a large stratum can
therefore carry much of a rate, so this module also finds the items that a trend depends on. Where a
judge has labelled more sentences than the people, post-stratification by its verdicts gives a
narrower estimate of the people's rate.
"""

from dataclasses import dataclass

import numpy as np

from cuelab.core import strata
from cuelab.core.stats import Array, Interval
from cuelab.studies.audit.labels import MISSING, NO, YES, Labels

_MOST_DECISIVE = 10


@dataclass(frozen=True, slots=True)
class Estimate:
    """A rate, and the draws of `strata.share_bounds` behind its interval.

    The rate is None if a stratum has no label. The interval still holds then.
    """

    rate: float | None
    bounds: Array

    @property
    def interval(self) -> Interval:
        low, high = strata.bounded(self.bounds)
        if self.rate is None:
            return low, high
        return min(low, self.rate), max(high, self.rate)


class Design:
    """The sampling design: which stratum of which group each of the N items stands for.

    Its methods take one rater's labels, as [N] of YES, NO or MISSING.
    """

    def __init__(self, labels: Labels) -> None:
        self._cell_of_item = labels.cell
        self._sizes = labels.sizes
        group_names = [group for group, _ in labels.cells]
        self.groups = list(dict.fromkeys(group_names))
        self._group_of_cell = np.array(list(map(self.groups.index, group_names)))

    def _cells_of(self, group: str) -> Array:
        return self._group_of_cell == self.groups.index(group)

    def _seed_of(self, group: str) -> int:
        """Each group has its own random stream, so that the groups' draws are independent."""
        return self.groups.index(group)

    def _count_by_cell(self, items: Array) -> Array:
        return np.bincount(self._cell_of_item[items], minlength=len(self._sizes))

    def _count(self, items: Array, group: str) -> Array:
        """How many of these items lie in each stratum of the group."""
        return self._count_by_cell(items)[self._cells_of(group)]

    def rows_of(self, group: str) -> Array:
        """Whether each item belongs to the group."""
        return self._cells_of(group)[self._cell_of_item]

    def weights(self, given: Array) -> Array:
        """Each labelled item's share of its group's rate. An unlabelled item weighs nothing."""
        is_labelled = given != MISSING
        group_sizes = np.bincount(self._group_of_cell, weights=self._sizes)
        cell_shares = self._sizes / group_sizes[self._group_of_cell]
        per_label = cell_shares / self._count_by_cell(is_labelled).clip(min=1)
        return np.where(is_labelled, per_label[self._cell_of_item], 0.0)

    def estimate(self, given: Array, group: str) -> Estimate:
        sizes = self._sizes[self._cells_of(group)]
        labelled = self._count(given != MISSING, group)
        yes = self._count(given == YES, group)
        rate = None
        if labelled.all():
            rate = float(sizes @ (yes / labelled) / sizes.sum())
        return Estimate(rate, strata.share_bounds(sizes, labelled, yes, self._seed_of(group)))

    def corrected(self, judged: Array, people: Array, group: str) -> Estimate:
        """The people's rate, post-stratified by the judge's verdicts.

        Each stratum is split in two by what the judge said. The judge's many labels give the size
        of each part, and the people's few labels give the share of yes within it.
        """

        def by_verdict(items: Array) -> Array:  # [strata, (judged yes, judged no)]
            judged_yes = self._count(items & (judged == YES), group)
            judged_no = self._count(items & (judged == NO), group)
            return np.stack([judged_yes, judged_no], axis=1)

        sizes = self._sizes[self._cells_of(group)]
        labelled = self._count(people != MISSING, group)
        part_judged = by_verdict(judged != MISSING)
        part_labelled = by_verdict(people != MISSING)
        part_yes = by_verdict(people == YES)
        if not (labelled.all() and part_judged.sum(axis=1).all()):
            return self.estimate(people, group)

        # A part in which the people labelled nothing takes the share of its whole stratum.
        stratum_share = self._count(people == YES, group) / labelled
        yes_share = np.where(
            part_labelled > 0, part_yes / part_labelled.clip(min=1), stratum_share[:, None]
        )
        part_share = part_judged / part_judged.sum(axis=1, keepdims=True)
        rate = float(sizes @ (part_share * yes_share).sum(axis=1) / sizes.sum())

        seed = self._seed_of(group)
        part_sizes = _draw_part_sizes(sizes, part_judged, seed)
        bounds = strata.share_bounds(part_sizes, part_labelled.T.ravel(), part_yes.T.ravel(), seed)
        return Estimate(rate, bounds)

    def decisive(self, given: Array, between: tuple[str, str], allowed: Array) -> list[int]:
        """The fewest `allowed` items that would undo the trend if their labels were flipped.

        It is empty if that would take more than ten.
        """
        earlier, later = between
        weights = self.weights(given)
        signed = np.select([self.rows_of(later), self.rows_of(earlier)], [weights, -weights])
        trend = signed @ (given == YES)
        if not trend:
            return []
        # How much each item's flip would take off the trend.
        influence = np.sign(trend) * np.where(given == YES, signed, -signed)
        influence[~allowed] = 0
        strongest = np.argsort(-influence, kind="stable")[:_MOST_DECISIVE]
        undoes_trend = np.cumsum(influence[strongest]) >= abs(trend) - 1e-12
        if not undoes_trend.any():
            return []
        return strongest[: undoes_trend.argmax() + 1].tolist()


def _draw_part_sizes(sizes: Array, part_judged: Array, seed: int) -> Array:
    """Draws of how many sentences the judge would call yes in each stratum, and then no.

    The sentences that it has not seen are split by a draw from the Jeffreys posterior. The shape is
    [draws, 2 × strata].
    """
    rng = np.random.default_rng(seed)
    judged_yes, judged_no = part_judged.T
    unseen = sizes - judged_yes - judged_no
    share = rng.beta(judged_yes + 0.5, judged_no + 0.5, size=(strata.DRAWS, len(sizes)))
    unseen_yes = rng.binomial(unseen, share)
    return np.concatenate([judged_yes + unseen_yes, judged_no + unseen - unseen_yes], axis=1)

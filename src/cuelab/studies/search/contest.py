"""Carries out a race and its confirmation with a sampler."""

from collections.abc import Sequence

import numpy as np

from cuelab.core.conditions import Condition
from cuelab.core.stats import Array
from cuelab.core.types import Problem
from cuelab.evaluation.cells import Cell, grid
from cuelab.evaluation.sampler import Sampler
from cuelab.runs.log import Record
from cuelab.studies.search.caps import AdaptiveCaps
from cuelab.studies.search.confirm import Look
from cuelab.studies.search.race import Round
from cuelab.studies.search.screen import Outcomes

Table = list[list[Record]]  # [P][G]


def _by_condition(records: Sequence[Record], conditions: int, samples: int) -> list[Table]:
    """Undo the order of `grid`."""
    rows = [list(records[start : start + samples]) for start in range(0, len(records), samples)]
    return [rows[index::conditions] for index in range(conditions)]


class Contest:
    """Arms are indices into `conditions`, whose first is no cue."""

    def __init__(
        self,
        sampler: Sampler,
        conditions: Sequence[Condition],
        screening: Sequence[Problem],
        held_out: Sequence[Problem],
        rounds: Sequence[Round],
        looks: Sequence[Look],
        *,
        adaptive: bool,
    ) -> None:
        self._sampler, self._conditions = sampler, conditions
        self._screening, self._held_out, self._rounds, self._looks = (
            screening,
            held_out,
            rounds,
            looks,
        )
        self.screened: dict[int, Table] = {}  # each arm's rollouts in its latest round
        self.confirmed: list[Table] = []  # no cue and the winner, at the latest look
        # Whichever arm wins, the confirmation needs these, so they can fill an idle engine.
        self._uncued = grid(held_out[: looks[0].problems], conditions[:1], looks[0].rollouts)
        self._caps = None
        if adaptive:
            sampler.progress.plan("Pilot", self._still_to_come(-1))
            self._caps = AdaptiveCaps(sampler, screening, conditions, self._uncued)

    def cap(self, arm: int) -> int:
        return self._caps.caps[self._conditions[arm].id] if self._caps else self._sampler.limit

    def _still_to_come(self, number: int) -> int:
        """The most rollouts after a round, confirmation included."""
        sizes = [0, *(size.problems * size.rollouts for size in self._rounds)]
        later = range(number + 1, len(self._rounds))
        racing = sum((sizes[n + 1] - sizes[n]) * (self._rounds[n].places + 1) for n in later)
        return racing + 2 * self._looks[-1].problems * self._looks[-1].rollouts

    def _ahead(self, number: int, arms: Sequence[int]) -> list[Cell]:
        """The next round of no cue and, once there are standings, of the arms in front."""
        if number + 1 == len(self._rounds):
            return []
        size = self._rounds[number + 1]
        likely = arms[: 1 + size.places // 2] if number else arms[:1]
        conditions = [self._conditions[arm] for arm in likely]
        return grid(self._screening[: size.problems], conditions, size.rollouts)

    def measure_round(self, number: int, arms: Sequence[int]) -> list[Outcomes]:
        size, conditions = self._rounds[number], [self._conditions[arm] for arm in arms]
        stage = f"Round {number + 1}, {len(arms) - 1} cues"
        self._sampler.progress.plan(stage, self._still_to_come(number))
        cells = grid(self._screening[: size.problems], conditions, size.rollouts)
        ahead = self._ahead(number, arms) + self._uncued
        if self._caps:
            records = self._caps.collect(cells, ahead)
        else:
            records = self._sampler.collect(cells, ahead=ahead)
        tables = _by_condition(records, len(arms), size.rollouts)
        self.screened.update(zip(arms, tables, strict=True))
        return [
            Outcomes(
                [[r.key for r in row] for row in t],
                [[r.score or 0 for r in row] for row in t],
                c.cue or "",
            )
            for t, c in zip(tables, conditions, strict=True)
        ]

    def measure_look(self, winner: int, look: Look) -> tuple[Array, Array]:
        """Both conditions run to the limit, so no working cap touches the reported gain."""
        last = self._looks[-1]
        later = 2 * (last.problems * last.rollouts - look.problems * look.rollouts)
        self._sampler.progress.plan("Confirming", later)
        pair = [self._conditions[0], self._conditions[winner]]
        records = self._sampler.collect(grid(self._held_out[: look.problems], pair, look.rollouts))
        self.confirmed = _by_condition(records, 2, look.rollouts)
        uncued, cued = (
            np.mean([[r.score or 0 for r in row] for row in t], 1) for t in self.confirmed
        )
        return cued, uncued

"""Working length caps for the race.

Rollouts that loop would spend most of a search's tokens on their way to the limit, so each arm's
rollouts pause at a cap. Reasoning makes responses longer, so a cap that binds is put to the test:
if rollouts that it paused do finish when let run, it is raised and all of them go on.
"""

import math
from collections.abc import Sequence

import numpy as np

from cuelab.core.conditions import Condition
from cuelab.core.types import Problem
from cuelab.evaluation.cells import Cell, grid
from cuelab.evaluation.sampler import Sampler
from cuelab.runs.log import Record

PILOT_PROBLEMS = 2
_HEADROOM, _LEAST_CAP = 1.5, 32
_BINDS = 0.1  # share of an arm's rollouts that are paused with no answer
_TRIALS = 2  # paused rollouts let run to the limit, for each test of a cap


def _novelty(token_ids: Sequence[int]) -> float:
    """The share of four-token runs that are not repeats."""
    runs = list(zip(*(token_ids[start:] for start in range(4)), strict=False))
    return len(set(runs)) / max(len(runs), 1)


class AdaptiveCaps:
    def __init__(
        self,
        sampler: Sampler,
        problems: Sequence[Problem],
        conditions: Sequence[Condition],
        ahead: Sequence[Cell],
    ) -> None:
        """Runs the pilot: one rollout of each condition on a few problems, to the limit."""
        self._sampler = sampler
        pilot = sampler.collect(grid(problems[:PILOT_PROBLEMS], conditions, 1), ahead=ahead)
        finished = [record for record in pilot if record.finish == "stop"]
        usual = np.quantile([r.tokens for r in finished], 0.9) if finished else sampler.limit
        self.caps = {condition.id: self._above(usual) for condition in conditions}
        self._fit(finished)
        self._tried: set[tuple[str, str, int]] = {record.id for record in pilot}

    def _above(self, tokens: float) -> int:
        return min(self._sampler.limit, max(_LEAST_CAP, math.ceil(_HEADROOM * tokens)))

    def _fit(self, finished: Sequence[Record]) -> None:
        for record in finished:
            if record.tokens > self.caps[record.condition]:
                self.caps[record.condition] = self._above(record.tokens)

    def _trials(self, cells: Sequence[Cell], records: Sequence[Record]) -> list[Cell]:
        """One condition's paused rollouts that look least like loops, if its cap binds."""
        cap = self.caps[cells[0][1].id]
        paused = [
            (cell, record)
            for cell, record in zip(cells, records, strict=True)
            if record.finish == "length" and record.key is None
        ]
        if cap >= self._sampler.limit or len(paused) <= _BINDS * len(cells):
            return []
        untried = [(cell, record) for cell, record in paused if record.id not in self._tried]
        untried.sort(key=lambda pair: -_novelty(self._sampler.rollout(pair[0]).token_ids[:cap]))
        self._tried.update(record.id for _, record in untried[:_TRIALS])
        return [cell for cell, _ in untried[:_TRIALS]]

    def collect(self, cells: Sequence[Cell], ahead: Sequence[Cell]) -> list[Record]:
        places: dict[str, list[int]] = {}
        for index, cell in enumerate(cells):
            places.setdefault(cell[1].id, []).append(index)
        doubtful = list(places)
        while True:
            records = self._sampler.collect(cells, self.caps, ahead)
            trials = [
                trial
                for indices in map(places.__getitem__, doubtful)
                for trial in self._trials(
                    [cells[i] for i in indices], [records[i] for i in indices]
                )
            ]
            before = dict(self.caps)
            ends = self._sampler.collect(trials, ahead=ahead)
            self._fit([r for r in ends if r.finish == "stop" or r.key is not None])
            doubtful = [name for name in doubtful if self.caps[name] > before[name]]
            if not doubtful:
                return records

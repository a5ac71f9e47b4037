"""Working length caps for choosing.

Rollouts that loop would spend most of a search's tokens on their way to the limit, so each
condition's rollouts pause at a cap. Reasoning makes responses longer, so a cap that binds is put to
the test: if rollouts that it paused do finish when they are let run, it is raised and all go on.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from cuelab.evaluation.cells import Cell, key_of
from cuelab.evaluation.sampler import Sampler
from cuelab.runs.log import Key, Record

# Under this limit a cap saves less than its tests cost, since they run in small batches.
WORTH_CAPPING = 256  # tokens
_UNCAPPED = 2  # rollouts of each new condition, which set its first cap
_LEAST_UNCAPPED = 12  # in all
_HEADROOM = 1.5
_LEAST_CAP = 32
_BINDS = 0.1  # share of a condition's rollouts that are paused with no answer
_TRIALS = 2  # paused rollouts that run to the limit, in each test of a cap


def _novelty(token_ids: Sequence[int]) -> float:
    """The share of four-token runs that are not repeats."""
    runs = list(zip(*(token_ids[start:] for start in range(4)), strict=False))
    return len(set(runs)) / max(len(runs), 1)


class AdaptiveCaps:
    """`caps` are by condition. `ahead` are cells that an idle engine may start on."""

    def __init__(self, sampler: Sampler, ahead: Sequence[Cell]) -> None:
        self.caps: dict[str, int] = {}
        self._sampler = sampler
        self._ahead = ahead
        self._asked: set[Key] = set()
        self._let_run: set[Key] = set()

    def _above(self, tokens: float) -> int:
        return min(self._sampler.limit, max(_LEAST_CAP, math.ceil(_HEADROOM * tokens)))

    def _let_finish(self, cells: Sequence[Cell]) -> list[Record]:
        self._let_run.update(map(key_of, cells))
        return self._sampler.collect(cells, ahead=self._ahead)

    def _make_room_for(self, records: Sequence[Record]) -> None:
        for record in records:
            ended = record.finish == "stop" or record.key is not None
            if ended and record.tokens > self.caps[record.condition]:
                self.caps[record.condition] = self._above(record.tokens)

    def _set_first_caps(self, new: dict[str, list[Cell]]) -> None:
        each = max(_UNCAPPED, math.ceil(_LEAST_UNCAPPED / len(new)))
        cells = [cell for own in new.values() for cell in own[:each]]
        records = self._let_finish(sorted(cells, key=lambda cell: cell.problem.id))
        finished = [record for record in records if record.finish == "stop"]
        usual = self._sampler.limit
        if finished:
            usual = np.quantile([record.tokens for record in finished], 0.9)
        self.caps |= dict.fromkeys(new, self._above(usual))
        self._make_room_for(finished)

    def _trials(self, cells: Sequence[Cell], records: dict[Key, Record]) -> list[Cell]:
        """One condition's paused rollouts that look least like loops, if its cap binds."""
        cap = self.caps[cells[0].condition.id]
        paused = []
        for cell in cells:
            record = records[key_of(cell)]
            if record.finish == "length" and record.key is None:
                paused.append(cell)
        if cap >= self._sampler.limit or len(paused) <= _BINDS * len(cells):
            return []
        untried = [cell for cell in paused if key_of(cell) not in self._let_run]
        untried.sort(key=lambda cell: -_novelty(self._sampler.rollout(cell).token_ids[:cap]))
        return untried[:_TRIALS]

    def collect(self, cells: Sequence[Cell]) -> list[Record]:
        """Only the caps of conditions that have new cells among these are tested."""
        by_condition = defaultdict(list)
        for cell in cells:
            by_condition[cell.condition.id].append(cell)
        if new := {name: own for name, own in by_condition.items() if name not in self.caps}:
            self._set_first_caps(new)
        fresh = [cell for cell in cells if key_of(cell) not in self._asked]
        self._asked.update(map(key_of, fresh))
        doubtful = list(dict.fromkeys(cell.condition.id for cell in fresh))
        while True:
            records = self._sampler.collect(cells, self.caps, self._ahead)
            by_key = {record.id: record for record in records}
            trials = []
            for name in doubtful:
                trials += self._trials(by_condition[name], by_key)
            before = dict(self.caps)
            self._make_room_for(self._let_finish(trials))
            doubtful = [name for name in doubtful if self.caps[name] > before[name]]
            if not doubtful:
                return records

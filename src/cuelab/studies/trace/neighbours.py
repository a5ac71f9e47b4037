"""Match each window of each response to its nearest states in the bank, by cosine.

All of a model's hidden states lean the same way, which makes every pair of them look alike. So the
bank's mean is taken from both sides first. The prompt and the forced opening are only context: a
response's windows hold just the tokens that the model wrote.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from cuelab.core.stats import Array, unit_length
from cuelab.engines.protocol import BatchesStates, Ids
from cuelab.studies.trace.bank import Bank
from cuelab.studies.trace.windows import window_states

_MOST_SIMILARITIES = 2**24  # in memory at once
_RESPONSES_AT_ONCE = 64


@dataclass(frozen=True, kw_only=True)
class Matches:
    """One response, and the K nearest states in the bank to each of its W windows."""

    tokens: Ids
    nearest: Array  # [W, K]
    similarities: Array  # [W, K]


class NeighbourIndex:
    """Exact search. A bank has tens of thousands of states, so one matrix product is enough."""

    def __init__(self, bank: Bank, neighbours: int) -> None:
        self.neighbours = neighbours
        self._mean = bank.states.mean(axis=0, dtype=np.float32)  # [H]
        self._directions = unit_length(bank.states - self._mean)  # [N, H]

    def search(self, states: Array) -> tuple[Array, Array]:
        """The indices [Q, K] of the nearest to each of `states` [Q, H], and their cosines."""
        queries = unit_length(states - self._mean)
        rows = max(_MOST_SIMILARITIES // len(self._directions), 1)
        nearest = []
        similarities = []
        for start in range(0, len(queries), rows):
            cosines = queries[start : start + rows] @ self._directions.T  # [rows, N]
            best = np.argpartition(cosines, -self.neighbours, axis=1)[:, -self.neighbours :].copy()
            nearest.append(best)
            similarities.append(np.take_along_axis(cosines, best, axis=1))
        return np.concatenate(nearest), np.concatenate(similarities)


def match_responses(
    engine: BatchesStates, index: NeighbourIndex, responses: Sequence[tuple[Ids, Ids]], depth: float
) -> list[Matches]:
    """For each prompt and response. A response with no tokens has no windows."""
    no_windows = np.zeros((0, index.neighbours), int)
    matches = [Matches(tokens=(), nearest=no_windows, similarities=no_windows)] * len(responses)
    written = [number for number, (_, tokens) in enumerate(responses) if tokens]
    stream = window_states(engine, (responses[number] for number in written), depth)
    while batch := list(islice(stream, _RESPONSES_AT_ONCE)):
        nearest, similarities = index.search(np.concatenate([states for _, states in batch]))
        start = 0
        for position, states in batch:
            own = slice(start, start + len(states))
            start = own.stop
            number = written[position]
            matches[number] = Matches(
                tokens=responses[number][1], nearest=nearest[own], similarities=similarities[own]
            )
    return matches

"""Turn the hidden states of tokens into one state for each short window of a text.

A single token's state mostly tells which token it is. The mean over a window tells more of the
style. The corpus's excerpts and the model's responses are pooled in exactly the same way.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np

from cuelab.core.stats import Array, unit_length
from cuelab.engines.protocol import BatchesStates, Ids

WINDOW = 16  # tokens


def windows(tokens: int) -> list[slice]:
    """The windows of a text. A remainder of under half a window joins the one before it."""
    count = max((tokens + WINDOW // 2) // WINDOW, 1)
    bounds = [*range(0, count * WINDOW, WINDOW), tokens]
    return [slice(start, end) for start, end in pairwise(bounds)]


def window_states(
    engine: BatchesStates, pairs: Iterable[tuple[Ids, Ids]], depth: float
) -> Iterator[tuple[int, Array]]:
    """For each context and the tokens after it: its index, and the states [W, H] of the windows."""
    for index, states in engine.batched_states(pairs, depth):
        # A few tokens have states a hundred times longer than the rest, and would swamp a mean.
        directions = unit_length(states)  # [T, H]
        yield index, np.stack([directions[window].mean(axis=0) for window in windows(len(states))])

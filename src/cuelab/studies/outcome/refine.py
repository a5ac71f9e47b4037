"""Choose the prefix lengths at which to measure, by bisecting where the curve rises.

The curve is the gap in accuracy between the prefixes of right and of wrong responses. It starts at
0 and never falls, so a span whose ends are level hides no jump, and is left alone.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise

_JUMP = 0.25  # A span that rises by less is not divided.

Span = tuple[int, int]


def _rises(gaps: Mapping[int, float]) -> dict[Span, float]:
    return {(low, high): gaps[high] - gaps[low] for low, high in pairwise(sorted(gaps))}


def _middle(low: int, high: int) -> int:
    """The geometric mean, since a few tokens matter more near the opening than far from it."""
    return min(max(round(math.sqrt(low * high)), low + 1), high - 1)


def refine(gap_at: Callable[[int], float], first: Sequence[int], most: int) -> dict[int, float]:
    """The gap at the `first` lengths and at those that bisection adds, up to `most` in all."""
    gaps = {length: gap_at(length) for length in first}
    while len(gaps) < most:
        jumps = {}
        for (low, high), rise in _rises(gaps).items():
            if rise >= _JUMP and high - low > 1:
                jumps[low, high] = rise
        if not jumps:
            break
        middle = _middle(*max(jumps, key=jumps.__getitem__))
        gaps[middle] = gap_at(middle)
    return dict(sorted(gaps.items()))


def largest_rise(gaps: Mapping[int, float]) -> Span:
    rises = _rises(gaps)
    return max(rises, key=rises.__getitem__)

"""Counter-based random numbers.

A draw is a hash of its rollout's seed, its position and its attempt. No generator holds any state,
so a rollout gets the same numbers whatever shares its batch, and when it is resumed.
"""

from typing import Any

import numpy as np


def uniform(seed: Any, position: Any, attempt: Any) -> Any:
    """SplitMix64's output in [0, 1), for uint64 arrays or, under Numba, scalars."""
    counter = (position << np.uint64(20)) + np.uint64(attempt + 1)
    bits = seed + counter * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    bits = bits ^ (bits >> np.uint64(31))
    return (bits >> np.uint64(11)) * 2.0**-53  # the top 53 bits, which a float64 holds exactly

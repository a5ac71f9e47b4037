"""What an arm is worth when the goal is fewer tokens at the same accuracy.

The shortest arm is of no use if the confirmation cannot show that it keeps the accuracy. So an arm
is worth the share of tokens that it saves, times the chance that it would pass.
"""

import math
from dataclasses import dataclass

import numpy as np

from cuelab.core.stats import Array
from cuelab.studies.search.board import Board
from cuelab.studies.search.confirm import level_of, z_of

_DISCORDANT = 0.25  # the usual share of problems that only one of two rollouts gets right
_FITS = 10


def _relative_lengths(tokens: Array) -> tuple[Array, Array]:
    """Each arm's length over the baseline's, and its standard error.

    `tokens` [arms, problems] has NaN for no trial. A length is taken as an arm's factor times a
    problem's, so that an arm is not blamed for long problems.
    """
    tried = ~np.isnan(tokens)
    known = np.nan_to_num(tokens)
    factors = np.ones(len(tokens))
    for _ in range(_FITS):
        problems = known.sum(axis=0) / np.maximum(factors @ tried, 1e-9)
        factors = known.sum(axis=1) / (tried @ problems)
    residuals = tried * (known - np.outer(factors, problems))
    errors = np.sqrt((residuals**2).sum(axis=1)) / (tried @ problems)
    return factors / factors[0], errors / factors[0]


@dataclass(frozen=True, slots=True, kw_only=True)
class Saving:
    """`confirming` is the number of rollouts that the winner will be tested on."""

    max_loss: float
    confirming: int

    def worth(self, accuracies: Array, board: Board) -> Array:
        """[draws, arms], from draws of the arms' accuracies."""
        from scipy.special import ndtr  # which would slow the start of every command

        lengths, errors = _relative_lengths(board.tokens())
        noise = np.random.default_rng(1).standard_normal(accuracies.shape)
        saved = 1 - lengths + errors * noise
        losses = accuracies[:, :1] - accuracies
        error = math.sqrt(_DISCORDANT / self.confirming)
        worth = saved.clip(min=0) * ndtr((self.max_loss - losses) / error - z_of(level_of(0)))
        worth[:, 0] = 0
        return worth

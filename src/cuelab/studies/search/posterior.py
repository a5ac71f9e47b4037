"""What the trials say about each arm, when arms were tried on different problems.

This is the Rasch model of item response theory: an arm's chance on a problem is the logistic
function of the arm's skill plus the problem's ease. So an arm is not blamed for hard problems, nor
credited for easy ones. The skills have a normal prior, in which arms of one family are alike. The
posterior is Laplace's approximation. It only guides the race, and no reported interval rests on it.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from cuelab.core.stats import Array

# Standard deviations of the priors, in logits.
_SKILL = 0.8
_SHARED_LEVEL = 2.0
_EASE = 2.0
_WITHIN_FAMILY = 0.5  # the correlation of two arms' skills
# The mean and the standard deviation of the skill that one unit of `support` is worth.
_SUPPORT_SLOPE = 3.0
_SUPPORT_DOUBT = 2.0
# Where little has been right so far, one arm may still be far better than the rest, as cues can be.
_LEAST_SLOPE = 0.04
_NEWTON_STEPS = 8
_DRAWS = 2000


def _logistic(logits: Array) -> Array:
    return 1 / (1 + np.exp(-logits))


@dataclass(frozen=True)
class Posterior:
    """Over the arms' skills. `ease` is of each problem that was tried."""

    skill: Array
    covariance: Array
    ease: Array

    def estimates(self) -> Array:
        """[arms]: each one's mean value, had it been tried on all the problems."""
        return _logistic(self.skill[:, None] + self.ease).mean(axis=1)

    def draws(self) -> Array:
        """[draws, arms] of the estimates. Near the best arm they are linear in the skill."""
        best = self.skill.argmax()
        chances = _logistic(self.skill[best] + self.ease)
        slope = np.mean(chances * (1 - chances))
        if chances.mean() < 0.5:
            slope = max(slope, _LEAST_SLOPE)
        noise = np.random.default_rng(0).standard_normal((_DRAWS, len(self.skill)))
        skills = self.skill + noise @ np.linalg.cholesky(self.covariance).T
        return chances.mean() + slope * (skills - self.skill[best])


def fit(
    values: Array, families: Sequence[Hashable], support: Array | None = None, weight: float = 1.0
) -> Posterior:
    """From `values` [arms, problems] between 0 and 1, with NaN for no trial.

    `support` [arms] is further evidence of skill. A value that is a mean of several outcomes
    varies less than one outcome does, and counts as `weight` of them.
    """
    tried = ~np.isnan(values)
    values = np.nan_to_num(values[:, tried.any(axis=0)])
    weights = weight * tried[:, tried.any(axis=0)]
    arms = len(families)
    if support is None:
        support = np.zeros(arms)

    numbers = {family: number for number, family in enumerate(families)}
    family_of = np.array([numbers[family] for family in families])
    related = family_of[:, None] == family_of
    correlation = _WITHIN_FAMILY * related + (1 - _WITHIN_FAMILY) * np.eye(arms)
    prior_mean = _SUPPORT_SLOPE * support
    prior_precision = np.linalg.inv(
        _SKILL**2 * correlation + _SHARED_LEVEL**2 + _SUPPORT_DOUBT**2 * np.outer(support, support)
    )

    skill = np.zeros(arms)
    ease = np.zeros(values.shape[1])
    for _ in range(_NEWTON_STEPS):
        chances = _logistic(skill[:, None] + ease)
        residuals = weights * (values - chances)
        information = weights * chances * (1 - chances)
        ease_precision = information.sum(axis=0) + 1 / _EASE**2
        ease_gradient = residuals.sum(axis=0) - ease / _EASE**2
        # The eases are independent given the skills, so they are eliminated by a Schur complement.
        coupling = information / ease_precision
        precision = np.diag(information.sum(axis=1)) - coupling @ information.T + prior_precision
        gradient = residuals.sum(axis=1) - prior_precision @ (skill - prior_mean)
        step = np.linalg.solve(precision, gradient - coupling @ ease_gradient)
        skill += np.clip(step, -2, 2)
        ease += np.clip((ease_gradient - information.T @ step) / ease_precision, -2, 2)
    return Posterior(skill=skill, covariance=np.linalg.inv(precision), ease=ease)

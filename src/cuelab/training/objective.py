"""GRPO's arithmetic. Everything here is a pure function."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cuelab.core.stats import Array

_MOST_CORRECTION = 3.0  # of one token's weight, for a sampler that differs from the trainer


def advantages(rewards: Array, scale: str) -> Array:  # [P, G] -> [P, G]
    """Exactly 0 in a group whose rewards are equal, whatever their mean rounds to."""
    varied = np.ptp(rewards, axis=1, keepdims=True) > 0
    centred = np.where(varied, rewards - rewards.mean(1, keepdims=True), 0.0)
    if scale == "none" or not varied.any():
        return centred
    spread = rewards.std(1, ddof=1, keepdims=True) if scale == "group" else rewards.std(ddof=1)
    return centred / (spread + 1e-4)


def token_weights(lengths: Array, normalise: str, cap: int) -> Array:
    """What each token of a rollout weighs in the batch's loss. A masked rollout has length 0."""
    divisors = {
        "tokens": max(lengths.sum(), 1),
        "sequences": lengths.clip(1) * lengths.size,
        "constant": cap * lengths.size,
        "none": 1,
    }
    return (lengths > 0) / divisors[normalise]


@dataclass(frozen=True, slots=True)
class Targets:
    """One entry a token [N]."""

    advantage: Tensor
    weight: Tensor
    old: Tensor | None  # log-probabilities before the batch's first update, if this is a later one
    reference: Tensor | None
    sampled: Tensor | None  # the sampler's, where they are to be corrected for


def penalty(logp: Tensor, reference: Tensor) -> Tensor:
    """Schulman's k3 estimate of KL(policy || reference)."""
    return (reference - logp).exp() - (reference - logp) - 1


def grpo_loss(
    logp: Tensor, at: slice, targets: Targets, clip: tuple[float, float], kl: float
) -> Tensor:
    """The part of the loss that comes from the tokens `at`, whose log-probabilities these are."""
    advantage = targets.advantage[at]
    old = logp.detach() if targets.old is None else targets.old[at]
    ratio = (logp - old).exp()
    loss = -torch.minimum(ratio * advantage, ratio.clamp(1 - clip[0], 1 + clip[1]) * advantage)
    if targets.sampled is not None:
        loss = loss * (old - targets.sampled[at]).exp().clamp(max=_MOST_CORRECTION)
    if targets.reference is not None:
        # With the ratio, the gradient is that of the KL itself, as in TRL.
        loss = loss + kl * penalty(logp, targets.reference[at]) * ratio
    return (loss * targets.weight[at]).sum()

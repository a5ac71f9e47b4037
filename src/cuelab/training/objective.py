"""GRPO's arithmetic, as pure functions.

The published variants differ in how advantages are scaled, what the loss is divided by, how far
ratios are clipped and whether there is a KL penalty. Each of those is an argument here.

Shapes use these letters: P problems, G rollouts of each, and T tokens.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cuelab.core.stats import Array

# Truncated importance sampling: the most that a token is weighted up for the sampler's mismatch.
_MAX_IMPORTANCE_WEIGHT = 3.0


def advantages(rewards: Array, scale: str) -> Array:  # [P, G] -> [P, G]
    """Rewards minus their group's mean, over the spread of the "group", the "batch" or "none".

    A group whose rewards are equal gets exactly 0, whatever their mean rounds to.
    """
    varies = np.ptp(rewards, axis=1, keepdims=True) > 0  # [P, 1]
    centred = np.where(varies, rewards - rewards.mean(axis=1, keepdims=True), 0.0)
    if scale == "none" or not varies.any():
        return centred
    if scale == "group":
        return centred / (rewards.std(axis=1, ddof=1, keepdims=True) + 1e-4)
    return centred / (rewards.std(ddof=1) + 1e-4)


def token_weights(lengths: Array, normalise: str, cap: int) -> Array:  # [P * G] -> [P * G]
    """What each token of a rollout weighs in the batch's loss. A masked rollout has length 0."""
    divisors = {
        "tokens": max(lengths.sum(), 1),  # DAPO
        "sequences": lengths.clip(min=1) * lengths.size,  # the original GRPO
        "constant": cap * lengths.size,  # Dr. GRPO
        "none": 1,
    }
    return np.where(lengths > 0, 1 / divisors[normalise], 0.0)


@dataclass(frozen=True, slots=True, kw_only=True)
class LossInputs:
    """What the loss needs beside the policy's log-probabilities. Each tensor is [T]."""

    advantages: Tensor
    weights: Tensor
    old_logprobs: Tensor | None = None  # before the batch's first update; None in that update
    reference_logprobs: Tensor | None = None  # of the reference policy, for a KL penalty
    sampler_logprobs: Tensor | None = None  # if the sampler's mismatch is to be corrected


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """Schulman's k3 estimate of KL(policy || reference), for each token."""
    log_ratio = reference_logprobs - logprobs
    return log_ratio.exp() - log_ratio - 1


def grpo_loss(
    logprobs: Tensor,
    tokens: slice,
    *,
    inputs: LossInputs,
    clip_low: float,
    clip_high: float,
    kl_weight: float,
) -> Tensor:
    """The part of the loss that comes from these `tokens`, whose log-probabilities are given."""
    old_logprobs = logprobs.detach()
    if inputs.old_logprobs is not None:
        old_logprobs = inputs.old_logprobs[tokens]
    advantage = inputs.advantages[tokens]
    ratio = (logprobs - old_logprobs).exp()
    clipped_ratio = ratio.clamp(1 - clip_low, 1 + clip_high)
    loss = -torch.minimum(ratio * advantage, clipped_ratio * advantage)

    if inputs.sampler_logprobs is not None:
        importance_weight = (old_logprobs - inputs.sampler_logprobs[tokens]).exp()
        loss = loss * importance_weight.clamp(max=_MAX_IMPORTANCE_WEIGHT)
    if inputs.reference_logprobs is not None:
        # Multiplied by the ratio, the estimate has the gradient of the KL itself, as in TRL.
        loss = loss + kl_weight * kl_estimate(logprobs, inputs.reference_logprobs[tokens]) * ratio
    return (loss * inputs.weights[tokens]).sum()

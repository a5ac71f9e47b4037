"""One batch of rollouts becomes one or more clipped policy updates.

`prepare` splits the batch into minibatches of whole groups, and computes all that must be known
before the weights move. `update` then takes one optimiser step for each minibatch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from cuelab.core.stats import Array
from cuelab.training import objective
from cuelab.training.distributed import Distributed
from cuelab.training.masks import is_forced
from cuelab.training.packing import Item
from cuelab.training.policy import Policy
from cuelab.training.recipe import TrainSettings


@dataclass(frozen=True, slots=True)
class Batch:
    """P groups of G rollouts. Every process holds all of it."""

    items: list[Item]  # [P * G]
    rewards: Array  # [P, G]
    masked: Array  # [P, G]: true for a rollout that gets no loss
    sampled: list[Sequence[float]]  # each rollout's log-probabilities, as the sampler had them


@dataclass(frozen=True, slots=True, kw_only=True)
class Minibatch:
    """This process's rollouts in one update, which have T tokens in all."""

    items: list[Item]
    loss_inputs: objective.LossInputs
    sampler_logprobs: Tensor  # [T]


def prepare(
    policy: Policy,
    distributed: Distributed,
    recipe: TrainSettings,
    batch: Batch,
    cap: int,
    corrected: bool,
) -> list[Minibatch]:
    """`cap` is the most tokens in a rollout. With `corrected`, the loss has importance weights."""
    device = policy.model.device
    lengths = np.array([len(item.completion) for item in batch.items])  # [P * G]
    advantages = objective.advantages(batch.rewards, recipe.scale).ravel()  # [P * G]
    forced_lengths = np.array([is_forced([item]).sum() for item in batch.items])
    trained_lengths = np.where(batch.masked.ravel(), 0, lengths - forced_lengths)
    weights = objective.token_weights(trained_lengths, recipe.normalise, cap)  # [P * G]
    if recipe.normalise != "none":
        weights *= recipe.updates  # each update sees only its share of the batch

    has_gradient = weights > 0
    if not recipe.kl:
        has_gradient &= advantages != 0
    rows_by_update = _split_rows(
        has_gradient.reshape(batch.rewards.shape), updates=recipe.updates, distributed=distributed
    )

    def for_each_token(values: Array, rows: list[int]) -> Tensor:
        return torch.from_numpy(np.repeat(values[rows], lengths[rows])).float().to(device)

    def current_logprobs(rows: list[int]) -> Tensor:
        return policy.logprobs([batch.items[row] for row in rows], recipe.temperature)

    reference_logprobs: Sequence[Tensor | None] = [None] * recipe.updates
    if recipe.kl:
        with policy.reference_policy():
            reference_logprobs = [current_logprobs(rows) for rows in rows_by_update]

    minibatches = []
    for number, rows in enumerate(rows_by_update):
        sampled: list[float] = []
        for row in rows:
            sampled += batch.sampled[row]
        sampler_logprobs = torch.tensor(sampled, device=device)
        # In the batch's very first update the old policy is the current one, which saves a pass.
        old_logprobs = None
        if number > 0 or recipe.passes > 1:
            old_logprobs = current_logprobs(rows)
        items = [batch.items[row] for row in rows]
        forced = torch.from_numpy(is_forced(items)).to(device)
        loss_inputs = objective.LossInputs(
            advantages=for_each_token(advantages, rows),
            weights=for_each_token(weights, rows).masked_fill(forced, 0.0),
            old_logprobs=old_logprobs,
            reference_logprobs=reference_logprobs[number],
            sampler_logprobs=sampler_logprobs if corrected else None,
        )
        minibatch = Minibatch(
            items=items,
            loss_inputs=loss_inputs,
            sampler_logprobs=sampler_logprobs,
        )
        minibatches.append(minibatch)
    return minibatches


def _split_rows(
    has_gradient: Array,  # [P, G]
    *,
    updates: int,
    distributed: Distributed,
) -> list[list[int]]:
    """For each update, the rollouts that this process trains on. A group is never split."""
    problems, group_size = has_gradient.shape
    rows_by_update = []
    for update_problems in np.array_split(np.arange(problems), updates):
        groups = []
        for problem in update_problems:
            if has_gradient[problem].any():
                groups.append(problem * group_size + np.flatnonzero(has_gradient[problem]))
        rows = []
        for group in distributed.share(groups):
            rows += group.tolist()
        rows_by_update.append(rows)
    return rows_by_update


def _clip_high(recipe: TrainSettings) -> float:
    if recipe.clip_high is None:
        return recipe.clip
    return recipe.clip_high


def accumulate(policy: Policy, recipe: TrainSettings, minibatch: Minibatch) -> tuple[Tensor, float]:
    """Compute a minibatch's gradients, and return its log-probabilities [T] and its loss."""
    loss = partial(
        objective.grpo_loss,
        inputs=minibatch.loss_inputs,
        clip_low=recipe.clip,
        clip_high=_clip_high(recipe),
        kl_weight=recipe.kl,
    )
    return policy.accumulate(minibatch.items, recipe.temperature, loss)


def update(
    policy: Policy,
    distributed: Distributed,
    recipe: TrainSettings,
    minibatches: list[Minibatch],
    step: int,
) -> dict[str, float | None]:
    """Train on the minibatches, and return what there is to log.

    `loss` and `grad_norm` are means over the updates, and the rest over the tokens trained on.
    """
    own_totals = dict.fromkeys(["loss", "tokens", "mismatch", "clipped", "kl"], 0.0)
    grad_norms = []
    for _ in range(recipe.passes):
        for minibatch in minibatches:
            logprobs, loss = accumulate(policy, recipe, minibatch)
            grad_norms.append(policy.step(step))
            own_totals["loss"] += loss
            for name, value in _token_totals(logprobs, minibatch, recipe).items():
                own_totals[name] += value

    totals = dict.fromkeys(own_totals, 0.0)
    for process_totals in distributed.gather([own_totals]):
        for name, value in process_totals.items():
            totals[name] += value

    logged: dict[str, float | None] = {
        "loss": totals["loss"] / len(grad_norms),
        "grad_norm": float(np.mean(grad_norms)),
        "mismatch": None,
        "clipped": None,
        "kl": None,
    }
    if totals["tokens"]:
        logged["mismatch"] = totals["mismatch"] / totals["tokens"]
        logged["clipped"] = totals["clipped"] / totals["tokens"]
        if recipe.kl:
            logged["kl"] = totals["kl"] / totals["tokens"]
    return logged


def _token_totals(
    logprobs: Tensor, minibatch: Minibatch, recipe: TrainSettings
) -> dict[str, float]:
    """Sums over one update's tokens, of the measures that are logged."""
    inputs = minibatch.loss_inputs
    old_logprobs = logprobs
    if inputs.old_logprobs is not None:
        old_logprobs = inputs.old_logprobs
    ratio = (logprobs - old_logprobs).exp()
    is_clipped = torch.where(
        inputs.advantages > 0, ratio > 1 + _clip_high(recipe), ratio < 1 - recipe.clip
    )
    totals = {
        "tokens": float(len(logprobs) - is_forced(minibatch.items).sum()),
        "mismatch": float((old_logprobs - minibatch.sampler_logprobs).abs().sum()),
        "clipped": float(is_clipped.sum()),
    }
    if inputs.reference_logprobs is not None:
        totals["kl"] = float(objective.kl_estimate(logprobs, inputs.reference_logprobs).sum())
    return totals

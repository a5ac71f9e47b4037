"""One batch of rollouts becomes one or more clipped updates."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from cuelab.core.stats import Array
from cuelab.training import objective
from cuelab.training.distributed import Distributed
from cuelab.training.packing import Item
from cuelab.training.policy import Policy
from cuelab.training.recipe import Recipe


@dataclass(frozen=True, slots=True)
class Batch:
    """P groups of G rollouts. Every process holds all of it."""

    items: list[Item]  # [P * G]
    rewards: Array  # [P, G]
    masked: Array  # [P, G]
    sampled: list[Sequence[float]]  # each rollout's log-probabilities, as the sampler had them


@dataclass(frozen=True, slots=True)
class Part:
    """This process's rollouts in one update."""

    items: list[Item]
    targets: objective.Targets
    sampled: Tensor


def prepare(
    policy: Policy,
    distributed: Distributed,
    recipe: Recipe,
    batch: Batch,
    cap: int,
    corrected: bool,
) -> list[Part]:
    size, device = batch.rewards.shape[1], policy.model.device
    lengths = np.array([len(item.completion) for item in batch.items])
    advantages = objective.advantages(batch.rewards, recipe.scale).ravel()
    weights = objective.token_weights(lengths * ~batch.masked.ravel(), recipe.normalise, cap)
    weights *= 1 if recipe.normalise == "none" else recipe.updates
    # Without a KL penalty, a rollout with no advantage adds nothing to the gradient.
    matters = (weights > 0) & ((advantages != 0) | bool(recipe.kl))
    shares = []
    for groups in np.array_split(np.arange(len(batch.items)).reshape(-1, size), recipe.updates):
        alive = [
            [n for n in group if matters[n]] for group in groups.tolist() if matters[group].any()
        ]
        shares.append([n for group in distributed.share(alive) for n in group])

    def spread(values: Array, rows: list[int]) -> Tensor:
        return torch.from_numpy(np.repeat(values[rows], lengths[rows])).float().to(device)

    def scored(rows: list[int]) -> Tensor:
        return policy.logprobs([batch.items[n] for n in rows], recipe.temperature)

    references: Sequence[Tensor | None] = [None] * len(shares)
    if recipe.kl:
        with policy.as_at_the_start():
            references = list(map(scored, shares))
    parts = []
    for index, (rows, reference) in enumerate(zip(shares, references, strict=True)):
        sampled = torch.tensor([value for n in rows for value in batch.sampled[n]], device=device)
        old = scored(rows) if index or recipe.passes > 1 else None
        targets = objective.Targets(
            spread(advantages, rows),
            spread(weights, rows),
            old,
            reference,
            sampled if corrected else None,
        )
        parts.append(Part([batch.items[n] for n in rows], targets, sampled))
    return parts


def _clip(recipe: Recipe) -> tuple[float, float]:
    return recipe.clip, recipe.clip if recipe.clip_high is None else recipe.clip_high


def accumulate(policy: Policy, recipe: Recipe, part: Part) -> tuple[Tensor, float]:
    loss = partial(objective.grpo_loss, targets=part.targets, clip=_clip(recipe), kl=recipe.kl)
    return policy.accumulate(part.items, recipe.temperature, loss)


def update(
    policy: Policy, distributed: Distributed, recipe: Recipe, parts: list[Part], step: int
) -> dict[str, float | None]:
    """Returns what there is to log. The means are over the tokens that were trained on."""
    sums, norms, (low, high) = np.zeros(5), [], _clip(recipe)
    for part in parts * recipe.passes:
        logp, loss = accumulate(policy, recipe, part)
        norms.append(policy.step(step))
        targets = part.targets
        old = logp if targets.old is None else targets.old
        ratio = (logp - old).exp()
        clipped = torch.where(targets.advantage > 0, ratio > 1 + high, ratio < 1 - low)
        kl = 0 if targets.reference is None else objective.penalty(logp, targets.reference).sum()
        sums += [
            *map(float, (loss, len(logp), (old - part.sampled).abs().sum(), clipped.sum(), kl))
        ]
    loss, tokens, mismatch, clipped_tokens, divergence = sum(distributed.gather([sums])).tolist()  # type: ignore[union-attr]
    return {
        "loss": loss / len(norms),
        "grad_norm": float(np.mean(norms)),
        "mismatch": mismatch / tokens if tokens else None,
        "clipped": clipped_tokens / tokens if tokens else None,
        "kl": divergence / tokens if tokens and recipe.kl else None,
    }

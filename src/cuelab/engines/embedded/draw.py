"""Exact top-p sampling by rejection, without sorting the vocabulary.

Tokens rank by probability, and by id among equals. A token is in the nucleus when the mass that
ranks above it is under top-p. Draw from the whole distribution; if the token is outside, so is
everything below it, so draw again among the tokens above it. Every attempt draws from a superset
of the nucleus, so an accepted token has exactly the nucleus's distribution.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from cuelab.core.errors import CuelabError
from cuelab.core.types import Sampling
from cuelab.engines.embedded.cpu import draw as cpu_draw
from cuelab.engines.embedded.cpu import simd
from cuelab.engines.embedded.cpu.buffers import Array
from cuelab.engines.embedded.cpu.draw import NO_TOKEN
from cuelab.engines.embedded.cuda import has_triton
from cuelab.engines.embedded.streams import uniform

_ROWS_AT_ONCE = 256  # on a GPU, where each row needs several buffers of the vocabulary's size


def draw_with_torch(logits: Tensor, seeds: Array, positions: Array, sampling: Sampling) -> Tensor:
    """One token for each row of logits [B, V], on any device. A row with a NaN gets NO_TOKEN."""
    device = logits.device
    weights = (logits.float() / sampling.temperature).softmax(-1)  # [B, V]
    ids = torch.arange(weights.shape[1], device=device)  # [V]
    tokens = torch.full((len(weights),), NO_TOKEN, device=device)  # [B]
    rows = torch.nonzero(weights.sum(-1) > 0)[:, 0]  # [R]: those with no accepted token yet
    weights = weights[rows]  # [R, V]
    attempt = 0
    while len(rows):
        cumulative = weights.cumsum(-1, dtype=torch.float64)  # [R, V]
        fractions = torch.from_numpy(uniform(seeds, positions, attempt)).to(device)[rows]  # [R]
        targets = cumulative[:, -1:] * fractions[:, None]  # [R, 1]
        drawn = torch.searchsorted(cumulative, targets, right=True)  # [R, 1]
        tokens[rows] = drawn[:, 0]
        if sampling.top_p == 1:
            break

        drawn_weight = weights.gather(1, drawn)  # [R, 1]
        ranks_above = (weights > drawn_weight) | ((weights == drawn_weight) & (ids < drawn))
        weights = torch.where(ranks_above, weights, 0.0)
        rejected = weights.sum(-1, dtype=torch.float64) >= sampling.top_p  # [R]
        rows = rows[rejected]
        weights = weights[rejected]
        attempt += 1
    return tokens


def draw(
    logits: Tensor,  # [B, V]
    rows: Sequence[int],
    seeds: Sequence[int],
    positions: Sequence[int],
    sampling: Sampling,
) -> list[int]:
    """Token i comes from logits[rows[i]], with the random numbers of seeds[i] at positions[i]."""
    row_array = np.array(rows, np.int64)
    seed_array = np.array(seeds, np.uint64)
    position_array = np.array(positions, np.uint64)
    tokens = np.empty(len(rows), np.int64)
    if sampling.temperature == 0:
        largest, best = logits.max(-1)
        tokens = torch.where(largest.isfinite(), best, NO_TOKEN).cpu().numpy()[row_array]
    elif logits.device.type == "cpu":
        logits = logits.float()
        if logits.stride(1) != 1:
            logits = logits.contiguous()
        cpu_draw.draw(
            logits=logits.numpy(),
            rows=row_array,
            seeds=seed_array,
            positions=position_array,
            temperature=float(sampling.temperature),
            top_p=float(sampling.top_p),
            tokens=tokens,
            threads=simd.threads(),
        )
    elif has_triton(logits.device):
        from cuelab.engines.embedded.cuda import draw as cuda_draw

        tokens = cuda_draw.draw(logits, row_array, seed_array, position_array, sampling)
    else:
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            part_logits = logits[torch.from_numpy(row_array[part]).to(logits.device)]
            drawn = draw_with_torch(part_logits, seed_array[part], position_array[part], sampling)
            tokens[part] = drawn.cpu()
    if (tokens == NO_TOKEN).any():
        raise CuelabError(
            "The model's logits are not finite numbers. Check its weights, or try --dtype float32."
        )
    return tokens.tolist()

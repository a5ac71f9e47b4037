"""The rejection sampler of `embedded.draw` as one Triton kernel, with a program for each row.

A row's weights are never stored. One pass over its logits adds them up in blocks. A draw then finds
its block among those sums, and its token inside that block. The pass that checks a token against
top-p leaves the sums of the tokens that rank above it, from which the next attempt draws.
"""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from cuelab.core.types import Sampling
from cuelab.engines.embedded.cpu import draw as cpu_draw
from cuelab.engines.embedded.cpu.buffers import Array
from cuelab.engines.embedded.cuda import Pointer
from cuelab.engines.embedded.streams import uniform

# A rejection leaves about half of the tokens or fewer, so no row ever needs this many.
_ATTEMPTS = 64
_BLOCK = 4096
_NO_TOKEN = tl.constexpr(cpu_draw.NO_TOKEN)


@triton.jit
def _weights(  # type: ignore[no-untyped-def]
    row, ids, largest, sharpness, floor_logit, floor_id, VOCABULARY: tl.constexpr
):
    """Of those among the `ids` that rank above the floor, and 0 for the others."""
    logits = tl.load(row + ids, mask=ids < VOCABULARY, other=-float("inf")).to(tl.float32)
    is_below = (logits < floor_logit) | ((logits == floor_logit) & (ids >= floor_id))
    return tl.where(is_below, 0.0, tl.exp((logits - largest) * sharpness))


@triton.jit
def _block_sums(  # type: ignore[no-untyped-def]
    row,
    largest,
    sharpness,
    floor_logit,
    floor_id,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
):
    sums = tl.zeros([BLOCKS], tl.float64)
    for start in range(0, VOCABULARY, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        total = tl.sum(_weights(row, ids, largest, sharpness, floor_logit, floor_id, VOCABULARY), 0)
        sums = tl.where(tl.arange(0, BLOCKS) * BLOCK == start, total.to(tl.float64), sums)
    return sums


@triton.jit
def _search(weights, target, SIZE: tl.constexpr):  # type: ignore[no-untyped-def]
    """Where the running sum passes the target, and the sum before that. Never at a weight of 0."""
    places = tl.arange(0, SIZE)
    last = tl.max(tl.where(weights > 0, places, 0), 0)
    passes = (tl.cumsum(weights, 0) > target) & (weights > 0)
    place = tl.min(tl.where(passes, places, last), 0)
    return place, tl.sum(tl.where(places < place, weights, 0.0), 0)


@triton.jit
def _draw(
    logits: "Pointer",  # [B, VOCABULARY]
    rows: "Pointer",  # [R]
    fractions: "Pointer",  # [R, ATTEMPTS]
    tokens: "Pointer",  # [R]
    sharpness: float,  # one over the temperature
    top_p: float,
    VOCABULARY: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    ATTEMPTS: tl.constexpr,
) -> None:
    number = tl.program_id(0)
    row = logits + tl.load(rows + number) * VOCABULARY
    running = tl.full([BLOCK], -float("inf"), tl.float32)
    for start in range(0, VOCABULARY, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        part = tl.load(row + ids, mask=ids < VOCABULARY, other=-float("inf"))
        running = tl.maximum(running, part.to(tl.float32))
    largest = tl.max(running, 0)

    floor_logit = tl.full([], -float("inf"), tl.float32)
    floor_id = tl.full([], VOCABULARY, tl.int32)
    sums = _block_sums(row, largest, sharpness, floor_logit, floor_id, VOCABULARY, BLOCK, BLOCKS)
    total = tl.sum(sums, 0)
    token = tl.full([], _NO_TOKEN, tl.int32)
    attempt = 0
    is_drawing = total > 0  # false if any logit is NaN
    while is_drawing:
        target = tl.sum(sums, 0) * tl.load(fractions + number * ATTEMPTS + attempt)
        block, before = _search(sums, target, BLOCKS)
        ids = block * BLOCK + tl.arange(0, BLOCK)
        weights = _weights(row, ids, largest, sharpness, floor_logit, floor_id, VOCABULARY)
        place, _ = _search(weights.to(tl.float64), target - before, BLOCK)
        token = block * BLOCK + place
        attempt += 1

        is_drawing = (top_p < 1) & (attempt < ATTEMPTS)
        if is_drawing:
            floor_logit = tl.load(row + token).to(tl.float32)
            floor_id = token
            sums = _block_sums(
                row, largest, sharpness, floor_logit, floor_id, VOCABULARY, BLOCK, BLOCKS
            )
            is_drawing = tl.sum(sums, 0) >= top_p * total
    tl.store(tokens + number, token)


def draw(logits: Tensor, rows: Array, seeds: Array, positions: Array, sampling: Sampling) -> Array:
    """One token for each of these rows of logits [B, V]. A row with a NaN gets NO_TOKEN."""
    attempts = np.arange(_ATTEMPTS if sampling.top_p < 1 else 1, dtype=np.uint64)
    fractions = uniform(seeds[:, None], positions[:, None], attempts)
    vocabulary = logits.shape[1]
    tokens = torch.empty(len(rows), dtype=torch.int64, device=logits.device)
    with torch.cuda.device_of(logits):
        _draw[(len(rows),)](
            logits=logits.contiguous(),
            rows=torch.from_numpy(rows).to(logits.device),
            fractions=torch.from_numpy(fractions).to(logits.device),
            tokens=tokens,
            sharpness=min(1 / sampling.temperature, 1e30),
            top_p=max(float(sampling.top_p), 1e-30),
            VOCABULARY=vocabulary,
            BLOCK=_BLOCK,
            BLOCKS=max(triton.next_power_of_2(triton.cdiv(vocabulary, _BLOCK)), 2),
            ATTEMPTS=len(attempts),
            num_warps=8,
        )
    return tokens.cpu().numpy()

"""The top-p method of `cuelab.engines.embedded.draw` as a kernel.

A token's *weight* is its unnormalised probability. Weights are summed in blocks, so a draw scans
the blocks' sums and then only one block's tokens. The *pivot* is the token that was last rejected.
"""

from typing import Any

import numpy as np
from numba import prange

from cuelab.engines.embedded.cpu import simd
from cuelab.engines.embedded.cpu.buffers import Array
from cuelab.engines.embedded.cpu.simd import LANES, kernel, load, pointer, store
from cuelab.engines.embedded.streams import uniform

NO_TOKEN = -1
_BLOCK = 256  # tokens whose weights are summed together
_uniform = kernel(uniform)


@kernel
def _largest(logits: Any, vocabulary: int) -> float:
    in_whole_vectors = vocabulary - vocabulary % LANES
    lane_maxima = simd.fill(-np.inf)
    for token in range(0, in_whole_vectors, LANES):
        lane_maxima = simd.maximum(lane_maxima, load(logits, token))
    largest = simd.reduce_max(lane_maxima)
    for token in range(in_whole_vectors, vocabulary):
        largest = max(largest, logits[token])
    return largest


@kernel
def _compute_weights(
    logits: Any, vocabulary: int, scale: float, weights: Array, block_sums: Array
) -> float:
    """Fill `weights` and `block_sums` from one row of logits, and return the total weight."""
    largest = simd.fill(_largest(logits, vocabulary))
    # A vector must not be loaded from past the row's end, so the last few logits are copied to
    # `weights`, padded, and read from there.
    in_whole_vectors = vocabulary - vocabulary % LANES
    weights[in_whole_vectors:] = -np.inf
    for token in range(in_whole_vectors, vocabulary):
        weights[token] = logits[token]

    for block in range(len(block_sums)):
        mass = simd.fill(0.0)
        for token in range(block * _BLOCK, (block + 1) * _BLOCK, LANES):
            source = logits if token < in_whole_vectors else pointer(weights)
            weight = simd.exp2((load(source, token) - largest) * scale)
            store(pointer(weights), token, weight)
            mass = mass + weight
        block_sums[block] = simd.reduce_sum(mass)
    return block_sums.sum()


@kernel
def _mass_above(weights: Array, pivot: int, block_sums: Array) -> float:
    """Fill `block_sums` for the tokens that rank above the pivot, and return their total weight."""
    pivot_weight = weights[pivot]
    # A tie ranks above the pivot if its id is lower, so those tokens get a slightly lower bar.
    just_below = np.nextafter(pivot_weight, np.float32(-1))
    for block in range(len(block_sums)):
        mass = simd.fill(0.0)
        for token in range(block * _BLOCK, (block + 1) * _BLOCK, LANES):
            pivot_lane = np.float32(pivot - token)
            bar = simd.if_less(simd.lane_numbers(), pivot_lane, just_below, pivot_weight)
            weight = load(pointer(weights), token)
            mass = mass + simd.if_less(bar, weight, weight, 0.0)
        block_sums[block] = simd.reduce_sum(mass)
    return block_sums.sum()


@kernel
def _pick(weights: Array, block_sums: Array, pivot: int, target: float) -> int:
    """The token at which the running sum passes `target`, among those above the pivot, if any.

    If rounding keeps the sum from passing it, the result is the last such token in the block.
    """
    chosen_block = 0
    for block in range(len(block_sums)):
        if block_sums[block] > 0:
            chosen_block = block
            if target < block_sums[block]:
                break
            target -= block_sums[block]

    pivot_weight = np.float32(0)
    if pivot != NO_TOKEN:
        pivot_weight = weights[pivot]
    chosen = NO_TOKEN
    for token in range(chosen_block * _BLOCK, (chosen_block + 1) * _BLOCK):
        if weights[token] > pivot_weight or (weights[token] == pivot_weight and token < pivot):
            chosen = token
            target -= weights[token]
            if target < 0:
                break
    return chosen


@kernel
def _draw_part(
    logits: Array,
    rows: Array,
    seeds: Array,
    positions: Array,
    temperature: float,
    top_p: float,
    tokens: Array,
) -> None:
    """One thread's share of the draws."""
    vocabulary = logits.shape[1]
    blocks = simd.ceil_div(vocabulary, _BLOCK)
    weights = np.empty(blocks * _BLOCK, np.float32)
    block_sums = np.empty(blocks)
    sums_above = np.empty(blocks)
    scale = simd.LOG2_E / temperature
    total = 0.0
    for i in range(len(rows)):
        if i == 0 or rows[i] != rows[i - 1]:  # rollouts that have not parted yet share a row
            row = pointer(logits[rows[i]])
            total = _compute_weights(row, vocabulary, scale, weights, block_sums)
        if not total > 0:  # the logits hold a NaN
            tokens[i] = NO_TOKEN
            continue

        attempt = 0
        target = total * _uniform(seeds[i], positions[i], attempt)
        token = _pick(weights, block_sums, pivot=NO_TOKEN, target=target)
        # If all the other tokens together weigh less than top-p, those above this one do too.
        while total - weights[token] >= top_p * total:
            mass = _mass_above(weights, token, sums_above)
            if mass < top_p * total:
                break
            attempt += 1
            target = mass * _uniform(seeds[i], positions[i], attempt)
            token = _pick(weights, sums_above, pivot=token, target=target)
        tokens[i] = token


@simd.parallel_kernel
def draw(
    logits: Array,  # [B, V]
    rows: Array,  # [N]: the row of logits for each of N draws
    seeds: Array,  # [N]
    positions: Array,  # [N]
    temperature: float,
    top_p: float,
    tokens: Array,  # [N]: receives the result
    threads: int,
) -> None:
    for thread in prange(threads):
        start, end = simd.thread_range(len(rows), np.int64(thread), threads)
        _draw_part(
            logits=logits,
            rows=rows[start:end],
            seeds=seeds[start:end],
            positions=positions[start:end],
            temperature=temperature,
            top_p=top_p,
            tokens=tokens[start:end],
        )

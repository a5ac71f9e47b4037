"""Gated DeltaNet's recurrence on the CPU. The package's own `delta_rule` explains the layer.

In decoding, every row has matrices of its own, and each token reads and writes all of them. So
memory bandwidth is the limit, and each matrix crosses it once: it is stored as *panels* of 16
columns, which are independent of each other and fit the L1 cache for both of their passes.

Prefill takes the same steps token by token, so a state does not depend on how a prompt was cut up.
"""

from typing import Any

import numpy as np
from numba import prange

from cuelab.engines.embedded.cpu import simd
from cuelab.engines.embedded.cpu.buffers import Array
from cuelab.engines.embedded.cpu.simd import CACHE_LINE, LANES, at, kernel, load, pointer, store
from cuelab.engines.embedded.delta_rule import NORM_EPSILON
from cuelab.engines.embedded.spans import RUN_LENGTH, RUN_SLOT, RUN_START


@kernel
def _convolve_part(
    projected: Array, runs: Array, weight: Array, history: Array, first: int, end: int
) -> None:
    """One thread's share of the channels."""
    taps, channels = weight.shape
    weights = pointer(weight)
    for run in range(len(runs)):
        earlier = at(pointer(history), runs[run, RUN_SLOT] * (taps - 1) * channels)
        upcoming_slot = runs[min(run + 1, len(runs) - 1), RUN_SLOT]
        upcoming = at(pointer(history), upcoming_slot * (taps - 1) * channels)
        for token in range(runs[run, RUN_START], runs[run, RUN_START] + runs[run, RUN_LENGTH]):
            row = at(pointer(projected), token * projected.shape[1])
            for channel in range(first, end, LANES):
                # Going back in time, each input takes the place of the one before it.
                value = load(row, channel)
                total = value * load(weights, (taps - 1) * channels + channel)
                for tap in range(taps - 2, -1, -1):
                    offset = tap * channels + channel
                    simd.prefetch(simd.address(at(upcoming, offset)))
                    older = load(earlier, offset)
                    store(earlier, offset, value)
                    total = simd.fma(older, load(weights, offset), total)
                    value = older
                store(row, channel, total / simd.sigmoid_denominator(total))


@simd.parallel_kernel
def convolve(
    projected: Array,  # [T, at least C]: its first C columns become silu(convolution)
    runs: Array,  # as in `Batch`
    weight: Array,  # [taps, C]
    history: Array,  # [slots, taps - 1, C]
    threads: int,
) -> None:
    for thread in prange(threads):
        first, end = simd.thread_range(weight.shape[1] // LANES, np.int64(thread), threads)
        _convolve_part(projected, runs, weight, history, first * LANES, end * LANES)


@kernel
def _scale_to_length(head: Any, length: float, out: Any, size: int) -> None:
    squares = simd.fill(0.0)
    for feature in range(0, size, LANES):
        squares = simd.fma(load(head, feature), load(head, feature), squares)
    factor = simd.fill(length / np.sqrt(simd.reduce_sum(squares) + NORM_EPSILON))
    for feature in range(0, size, LANES):
        store(out, feature, load(head, feature) * factor)


@kernel
def _advance_panel(
    panel: Any,
    query: Any,
    key: Any,
    key_dim: int,
    value: Any,
    decay: Any,
    strength: Any,
    ahead: int,
) -> Any:
    """Apply one token to a panel [Dk, 16], and return its 16 outputs.

    Four sums at a time hide the latency of an addition. Each pass prefetches half of the panel
    that lies at the address `ahead`.
    """
    sum_0 = sum_1 = sum_2 = sum_3 = simd.fill(0.0)
    for row in range(0, key_dim, 4):
        simd.prefetch(ahead + row // 2 * CACHE_LINE)
        simd.prefetch(ahead + (row // 2 + 1) * CACHE_LINE)
        sum_0 = simd.fma(load(panel, row * LANES), key[row], sum_0)
        sum_1 = simd.fma(load(panel, (row + 1) * LANES), key[row + 1], sum_1)
        sum_2 = simd.fma(load(panel, (row + 2) * LANES), key[row + 2], sum_2)
        sum_3 = simd.fma(load(panel, (row + 3) * LANES), key[row + 3], sum_3)
    correction = (value - ((sum_0 + sum_1) + (sum_2 + sum_3)) * decay) * strength

    ahead += key_dim // 2 * CACHE_LINE
    sum_0 = sum_1 = sum_2 = sum_3 = simd.fill(0.0)
    for row in range(0, key_dim, 4):
        simd.prefetch(ahead + row // 2 * CACHE_LINE)
        simd.prefetch(ahead + (row // 2 + 1) * CACHE_LINE)
        sum_0 = simd.fma(_update_row(panel, row, key, decay, correction), query[row], sum_0)
        sum_1 = simd.fma(_update_row(panel, row + 1, key, decay, correction), query[row + 1], sum_1)
        sum_2 = simd.fma(_update_row(panel, row + 2, key, decay, correction), query[row + 2], sum_2)
        sum_3 = simd.fma(_update_row(panel, row + 3, key, decay, correction), query[row + 3], sum_3)
    return (sum_0 + sum_1) + (sum_2 + sum_3)


@kernel
def _update_row(panel: Any, row: int, key: Any, decay: Any, correction: Any) -> Any:
    updated = simd.fma(correction, key[row], load(panel, row * LANES) * decay)
    store(panel, row * LANES, updated)
    return updated


@kernel
def _recur_part(
    projected: Array,
    runs: Array,
    key_heads: int,
    rate: Array,
    step_bias: Array,
    matrices: Array,
    out: Array,
    first_head: int,
    end_head: int,
) -> None:
    """One thread's share of the value heads."""
    _, value_heads, panels, key_dim, _ = matrices.shape
    value_dim = panels * LANES
    first_value = 2 * key_heads * key_dim
    first_strength = first_value + value_heads * value_dim
    panel_size = key_dim * LANES
    normed = np.empty(2 * key_dim, np.float32)
    query = pointer(normed)
    key = at(query, key_dim)

    for run in range(len(runs)):
        start = runs[run, RUN_START]
        for head in range(first_head, end_head):
            key_head = head // (value_heads // key_heads)
            number = runs[run, RUN_SLOT] * value_heads + head
            matrix = at(pointer(matrices), number * panels * panel_size)
            next_number = number + 1
            if head + 1 == end_head:
                next_number = runs[min(run + 1, len(runs) - 1), RUN_SLOT] * value_heads + first_head
            next_matrix = at(pointer(matrices), next_number * panels * panel_size)

            for token in range(start, start + runs[run, RUN_LENGTH]):
                row = at(pointer(projected), token * projected.shape[1])
                _scale_to_length(at(row, key_head * key_dim), 1 / np.sqrt(key_dim), query, key_dim)
                _scale_to_length(at(row, (key_heads + key_head) * key_dim), 1.0, key, key_dim)
                strength = 1 / (1 + np.exp(-row[first_strength + head]))
                step = row[first_strength + value_heads + head] + step_bias[head]
                softplus = max(step, 0.0) + np.log1p(np.exp(-abs(step)))
                decay = np.exp(-rate[head] * softplus)

                result = at(pointer(out), (token * value_heads + head) * value_dim)
                for panel in range(panels):
                    ahead = at(matrix, (panel + 1) * panel_size)
                    if panel + 1 == panels:
                        ahead = next_matrix
                    output = _advance_panel(
                        panel=at(matrix, panel * panel_size),
                        query=query,
                        key=key,
                        key_dim=key_dim,
                        value=load(row, first_value + head * value_dim + panel * LANES),
                        decay=simd.fill(decay),
                        strength=simd.fill(strength),
                        ahead=simd.address(ahead),
                    )
                    store(result, panel * LANES, output)
    simd.keep(normed)


@simd.parallel_kernel
def recur(
    projected: Array,  # [T, at least C + 2 * N]: convolved queries, keys and values; strength; step
    runs: Array,  # as in `Batch`
    key_heads: int,
    rate: Array,  # [N]
    step_bias: Array,  # [N]
    matrices: Array,  # [slots, N, Dv / 16, Dk, 16]
    out: Array,  # [T, N, Dv]
    threads: int,
) -> None:
    for thread in prange(threads):
        first, end = simd.thread_range(len(rate), np.int64(thread), threads)
        _recur_part(projected, runs, key_heads, rate, step_bias, matrices, out, first, end)

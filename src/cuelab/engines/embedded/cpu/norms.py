"""RMS norms and sigmoid gates, which the fused layers apply between their matrix products."""

from typing import Any

import numpy as np
from numba import prange

from cuelab.engines.embedded.cpu import simd
from cuelab.engines.embedded.cpu.buffers import Array
from cuelab.engines.embedded.cpu.simd import LANES, at, kernel, load, pointer, store


@kernel
def rms_norm_row(x: Any, weight: Any, epsilon: float, out: Any, size: int) -> None:
    squares = simd.fill(0.0)
    for column in range(0, size, LANES):
        squares = simd.fma(load(x, column), load(x, column), squares)
    scale = simd.fill(1 / np.sqrt(simd.reduce_sum(squares) / size + epsilon))
    for column in range(0, size, LANES):
        store(out, column, load(x, column) * scale * load(weight, column))


@simd.parallel_kernel
def rms_norm(x: Array, weight: Array, epsilon: float, out: Array) -> None:  # x and out: [T, H]
    size = x.shape[1]
    for row in prange(len(x)):
        start = np.int64(row) * size
        rms_norm_row(
            x=at(pointer(x), start),
            weight=pointer(weight),
            epsilon=epsilon,
            out=at(pointer(out), start),
            size=size,
        )


@simd.parallel_kernel
def gated_rms_norm(
    heads: Array,  # [T, N, Dv]: is overwritten
    weight: Array,  # [Dv]
    epsilon: float,
    projected: Array,  # [T, width]: holds the gates [N * Dv] from `first_gate` on
    first_gate: int,
    out: Array,  # [T, N * Dv]: receives each head's norm times the SiLU of its gate
) -> None:
    tokens, head_count, size = heads.shape
    for unsigned_token in prange(tokens):
        token = np.int64(unsigned_token)
        gates = at(pointer(projected), token * projected.shape[1] + first_gate)
        for head in range(head_count):
            start = (token * head_count + head) * size
            normed = at(pointer(heads), start)
            rms_norm_row(normed, pointer(weight), epsilon, normed, size)
            for feature in range(0, size, LANES):
                gate = load(gates, head * size + feature)
                gated = load(normed, feature) * gate / simd.sigmoid_denominator(gate)
                store(pointer(out), start + feature, gated)


@simd.parallel_kernel
def gate_heads(
    attended: Array,  # [T, heads * D]: is multiplied by the sigmoid of the gates
    qkv: Array,  # [T, width]: starts with each head's query [D] and then its gate [D]
    head_dim: int,
) -> None:
    for unsigned_token in prange(len(attended)):
        token = np.int64(unsigned_token)
        for start in range(0, attended.shape[1], head_dim):
            head = at(pointer(attended), token * attended.shape[1] + start)
            gate = at(pointer(qkv), token * qkv.shape[1] + 2 * start + head_dim)
            for feature in range(0, head_dim, LANES):
                gated = load(head, feature) / simd.sigmoid_denominator(load(gate, feature))
                store(head, feature, gated)

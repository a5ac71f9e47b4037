"""Linear layers on weights that are packed once, with the step that follows fused in."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor
from torch.nn.functional import pad

from cuelab.engines.embedded.cpu import simd
from cuelab.engines.embedded.cpu.buffers import Array, as_array, as_tensor, round_up, zeros
from cuelab.engines.embedded.cpu.multiply import PANELS, ROWS, WIDTH, multiply
from cuelab.engines.embedded.cpu.simd import LANES, LINE, at, kernel, load, pointer, store

_BAND_BYTES = 400_000  # rows of input that stay in the L2 cache while the weights stream past
_OWN_ROWS = 96  # with this many each, threads split the rows and pass no data between cores
NOTHING = np.zeros((0, 0), np.float32)


@kernel
def _finish(
    tile: Any, bias: Any, residual: Any, out: Any, columns: int, has_residual: bool
) -> None:
    for c in range(0, columns, LANES):
        value = load(tile, c) + load(bias, c)
        store(out, c, value + load(residual, c) if has_residual else value)


@kernel
def _finish_gated(
    tile: Any, bias: Any, residual: Any, out: Any, columns: int, has_residual: bool
) -> None:
    for c in range(0, columns, LANES):
        gate = load(tile, 2 * c) + load(bias, 2 * c)
        up = load(tile, 2 * c + LANES) + load(bias, 2 * c + LANES)
        if has_residual:
            gate, up = gate + load(residual, 2 * c), up + load(residual, 2 * c + LANES)
        decay = simd.exp2(simd.maximum(gate, -80.0) * -simd.LOG2_E)
        store(out, c, gate * up / (decay + 1.0))


@kernel
def _share(
    x: Array,
    weight: Array,
    bias: Array,
    residual: Array,
    out: Array,
    gated_out: Array,
    thread: int,
    threads: int,
) -> None:
    """One thread's share of the product."""
    count, depth = x.shape
    blocks, _, steps, _ = weight.shape
    block_bytes = PANELS * steps * LINE
    space = np.empty(ROWS * WIDTH, np.float32)
    table = np.empty(PANELS, np.int64)
    tile = pointer(space)
    bands = -(-count // max(16 * ROWS, _BAND_BYTES // (4 * steps)))
    band = -(-count // (bands * ROWS)) * ROWS
    for top in range(0, count, band):
        tiles = -(-min(band, count - top) // ROWS)
        first, last = blocks * tiles * thread // threads, blocks * tiles * (thread + 1) // threads
        pace = min(LINE, -(-PANELS * LINE // tiles))
        for item in range(first, last):
            block, index = divmod(item, tiles)
            start = simd.address(pointer(weight)) + block * block_bytes
            for panel in range(PANELS):
                table[panel] = start + panel * steps * LINE
            row = top + index * ROWS
            rows = min(ROWS, count - row)
            ahead = start + block_bytes + index * steps * pace  # a slice of the next block
            a = at(pointer(x), row * depth)
            multiply(tile, WIDTH, a, depth, rows, pointer(table), 1, steps, False, ((ahead, pace),))
            offsets = at(pointer(bias), block * WIDTH)
            for r in range(rows):
                if gated_out.size:
                    width, column = gated_out.shape[1], block * WIDTH // 2
                    target = at(pointer(gated_out), (row + r) * width + column)
                    columns = min(WIDTH // 2, width - column)
                    before = at(pointer(residual), 2 * ((row + r) * width + column))
                    sums = at(tile, r * WIDTH)
                    _finish_gated(sums, offsets, before, target, columns, residual.size > 0)
                else:
                    cell = (row + r) * out.shape[1] + block * WIDTH
                    columns = min(WIDTH, out.shape[1] - block * WIDTH)
                    before, after = at(pointer(residual), cell), at(pointer(out), cell)
                    _finish(at(tile, r * WIDTH), offsets, before, after, columns, residual.size > 0)
    simd.keep(space, table)


@simd.parallel_kernel
def _linear(
    x: Array,
    weight: Array,
    bias: Array,
    residual: Array,
    out: Array,
    gated_out: Array,
    threads: int,
) -> None:
    for thread in prange(threads):
        t = np.int64(thread)
        if len(x) < _OWN_ROWS * threads:
            _share(x, weight, bias, residual, out, gated_out, t, threads)
        else:
            a, b = len(x) * t // threads, len(x) * (t + 1) // threads
            _share(x[a:b], weight, bias, residual[a:b], out[a:b], gated_out[a:b], 0, 1)


class PackedLinear:
    """x @ weight.T + bias, for inputs in the weight's precision, summed in float32."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.outputs, self.inputs = weight.shape  # inputs is even
        self.width = round_up(self.outputs, LANES)
        spare = round_up(self.outputs, WIDTH) - self.outputs
        if spare:
            weight = pad(weight, (0, 0, 0, spare))
        words = weight.detach().contiguous().view(torch.int32).unflatten(0, (-1, PANELS, LANES))
        self._weight = zeros((len(words), PANELS, words.shape[-1], LANES), np.int32)
        torch.from_numpy(self._weight).copy_(words.transpose(2, 3))
        self._bias = np.zeros(self.outputs + spare, np.float32)
        if bias is not None:
            self._bias[: self.outputs] = as_array(bias.float())
        self._dtype = weight.dtype
        self._no_gate = as_array(weight.new_zeros(0, 0))
        self._threads = simd.threads()

    def into(self, x: Array, out: Array, residual: Array = NOTHING) -> Array:
        """Write the result, plus `residual`, to the float32 array out[len(x), self.width]."""
        _linear(x, self._weight, self._bias, residual, out, self._no_gate, self._threads)
        return out

    def gated_into(self, x: Array, out: Array, residual: Array = NOTHING) -> Array:
        """Write silu(gate) * up to out[len(x), self.width / 2], in the weight's precision."""
        _linear(x, self._weight, self._bias, residual, NOTHING, out, self._threads)
        return out

    def as_float(self, x: Tensor, out: Array) -> Tensor:
        self.into(as_array(x.reshape(-1, self.inputs).to(self._dtype)), out)
        return as_tensor(out)[:, : self.outputs].unflatten(0, x.shape[:-1])

    def __call__(self, x: Tensor) -> Tensor:
        out = torch.empty(x.numel() // self.inputs, self.width, dtype=torch.float32)
        return self.as_float(x, out.numpy()).to(x.dtype).contiguous()

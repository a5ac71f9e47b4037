"""Linear layers on weights that are packed once, with the operation that follows fused in.

The weight matrix is cut into *blocks* of 64 output columns, each stored as the panels that
`multiply` reads. A *tile* is up to 6 rows of one block's result. While a tile is still in the L1
cache, it gets its bias and residual, and for an MLP its SiLU gate.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor
from torch.nn.functional import pad

from cuelab.engines.embedded.cpu import simd
from cuelab.engines.embedded.cpu.buffers import Array, aligned_zeros, as_array, as_tensor, round_up
from cuelab.engines.embedded.cpu.multiply import PANELS, ROWS, WIDTH, multiply
from cuelab.engines.embedded.cpu.simd import (
    CACHE_LINE,
    LANES,
    at,
    ceil_div,
    kernel,
    load,
    pointer,
    store,
    thread_range,
)

# Rows are taken in *bands* of this size, which stay in the L2 cache while the weights stream past.
_BAND_BYTES = 400_000
# With this many rows for each thread, they split the rows and pass no data between cores. With
# fewer, they split the weights.
_ROWS_PER_THREAD = 96

NO_ARRAY = np.zeros((0, 0), np.float32)  # stands for None, which Numba would compile separately


@kernel
def _write_row(
    sums: Any, bias: Any, residual: Any, out: Any, columns: int, has_residual: bool
) -> None:
    for column in range(0, columns, LANES):
        value = load(sums, column) + load(bias, column)
        if has_residual:
            value = value + load(residual, column)
        store(out, column, value)


@kernel
def _write_gated_row(
    sums: Any, bias: Any, residual: Any, out: Any, columns: int, has_residual: bool
) -> None:
    """Write silu(gate) * up. In the inputs, 16 columns of the gate alternate with 16 of `up`."""
    for column in range(0, columns, LANES):
        gate_column = 2 * column
        up_column = gate_column + LANES
        gate = load(sums, gate_column) + load(bias, gate_column)
        up = load(sums, up_column) + load(bias, up_column)
        if has_residual:
            gate = gate + load(residual, gate_column)
            up = up + load(residual, up_column)
        store(out, column, gate * up / simd.sigmoid_denominator(gate))


@kernel
def _linear_part(
    x: Array,
    weight: Array,
    bias: Array,
    residual: Array,
    out: Array,
    gated_out: Array,
    thread: int,
    threads: int,
) -> None:
    """One thread's share of the tiles."""
    row_count, inputs = x.shape
    blocks, _, steps, _ = weight.shape
    panel_bytes = steps * CACHE_LINE
    block_bytes = PANELS * panel_bytes
    has_residual = residual.size > 0
    tile = np.empty(ROWS * WIDTH, np.float32)
    panel_addresses = np.empty(PANELS, np.int64)

    # The bands are made equal, in whole tiles.
    most_band_rows = max(16 * ROWS, _BAND_BYTES // (4 * steps))
    bands = ceil_div(row_count, most_band_rows)
    band_rows = ceil_div(row_count, bands * ROWS) * ROWS

    for band_start in range(0, row_count, band_rows):
        tiles_per_block = ceil_div(min(band_rows, row_count - band_start), ROWS)
        # Each of a block's tiles prefetches a slice of the next block.
        prefetch_step = min(CACHE_LINE, ceil_div(PANELS * CACHE_LINE, tiles_per_block))
        first_item, end_item = thread_range(blocks * tiles_per_block, thread, threads)
        for item in range(first_item, end_item):
            block, tile_index = divmod(item, tiles_per_block)
            block_address = simd.address(pointer(weight)) + block * block_bytes
            for panel in range(PANELS):
                panel_addresses[panel] = block_address + panel * panel_bytes
            first_row = band_start + tile_index * ROWS
            rows = min(ROWS, row_count - first_row)
            prefetch_start = block_address + block_bytes + tile_index * steps * prefetch_step
            multiply(
                out=pointer(tile),
                out_stride=WIDTH,
                left=at(pointer(x), first_row * inputs),
                left_stride=inputs,
                rows=rows,
                panels=pointer(panel_addresses),
                chunks=1,
                steps=steps,
                accumulate=False,
                prefetches=((prefetch_start, prefetch_step),),
            )

            block_bias = at(pointer(bias), block * WIDTH)
            for row in range(rows):
                sums = at(pointer(tile), row * WIDTH)
                if gated_out.size:
                    first_column = block * WIDTH // 2
                    offset = (first_row + row) * gated_out.shape[1] + first_column
                    _write_gated_row(
                        sums=sums,
                        bias=block_bias,
                        residual=at(pointer(residual), 2 * offset),
                        out=at(pointer(gated_out), offset),
                        columns=min(WIDTH // 2, gated_out.shape[1] - first_column),
                        has_residual=has_residual,
                    )
                else:
                    first_column = block * WIDTH
                    offset = (first_row + row) * out.shape[1] + first_column
                    _write_row(
                        sums=sums,
                        bias=block_bias,
                        residual=at(pointer(residual), offset),
                        out=at(pointer(out), offset),
                        columns=min(WIDTH, out.shape[1] - first_column),
                        has_residual=has_residual,
                    )
    simd.keep(tile, panel_addresses)


@simd.parallel_kernel
def _linear(
    x: Array,  # [T, inputs]
    weight: Array,  # [blocks, PANELS, steps, LANES] words
    bias: Array,  # [blocks * WIDTH]
    residual: Array,  # [T, width], or empty
    out: Array,  # [T, width], or empty if the result is gated
    gated_out: Array,  # [T, width / 2], or empty if it is not
    threads: int,
) -> None:
    for unsigned_thread in prange(threads):
        thread = np.int64(unsigned_thread)
        if len(x) < _ROWS_PER_THREAD * threads:
            _linear_part(x, weight, bias, residual, out, gated_out, thread, threads)
        else:
            start, end = thread_range(len(x), thread, threads)
            _linear_part(
                x=x[start:end],
                weight=weight,
                bias=bias,
                residual=residual[start:end],
                out=out[start:end],
                gated_out=gated_out[start:end],
                thread=0,
                threads=1,
            )


class PackedLinear:
    """x @ weight.T + bias, for inputs in the weight's precision, summed in float32.

    The number of inputs must be even. `width` is the number of outputs, padded to whole vectors.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.outputs, self.inputs = weight.shape
        self.width = round_up(self.outputs, LANES)
        padded_outputs = round_up(self.outputs, WIDTH)
        if padded_outputs > self.outputs:
            weight = pad(weight, (0, 0, 0, padded_outputs - self.outputs))

        words = weight.detach().contiguous().view(torch.int32)  # [padded outputs, steps]
        panels = words.unflatten(0, (-1, PANELS, LANES)).transpose(2, 3)
        self._weight = aligned_zeros(tuple(panels.shape), np.int32)
        torch.from_numpy(self._weight).copy_(panels)

        self._bias = np.zeros(padded_outputs, np.float32)
        if bias is not None:
            self._bias[: self.outputs] = as_array(bias.float())
        self._dtype = weight.dtype
        self._no_gated_out = as_array(weight.new_zeros(0, 0))

    def into(self, x: Array, out: Array, residual: Array = NO_ARRAY) -> Array:
        """Write the result, plus `residual`, to the float32 array out [T, width]."""
        _linear(x, self._weight, self._bias, residual, out, self._no_gated_out, simd.threads())
        return out

    def gated_into(self, x: Array, out: Array, residual: Array = NO_ARRAY) -> Array:
        """Add `residual`, and write silu(gate) * up to out [T, width / 2], in x's precision."""
        _linear(x, self._weight, self._bias, residual, NO_ARRAY, out, simd.threads())
        return out

    def as_float(self, x: Tensor, out: Array) -> Tensor:
        """From [..., inputs] to [..., outputs] in float32, as a view of out [T, width]."""
        self.into(as_array(x.reshape(-1, self.inputs).to(self._dtype)), out)
        return as_tensor(out)[:, : self.outputs].unflatten(0, x.shape[:-1])

    def __call__(self, x: Tensor) -> Tensor:
        """The same as `nn.Linear.forward`."""
        out = torch.empty(x.numel() // self.inputs, self.width, dtype=torch.float32)
        return self.as_float(x, out.numpy()).to(x.dtype).contiguous()

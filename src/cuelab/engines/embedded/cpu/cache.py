"""The paged KV cache on the CPU, and the calls into its attention kernel.

How a step's tokens share pages is the same in every layer with the same window. So it is worked
out once in each step, as a plan that those layers all use.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from cuelab.engines.embedded.cpu import attention, simd
from cuelab.engines.embedded.cpu.buffers import (
    ARRAY_DTYPES,
    Array,
    Scratch,
    aligned_zeros,
    as_array,
    as_tensor,
    round_up,
)
from cuelab.engines.embedded.cpu.multiply import WIDTH
from cuelab.engines.embedded.layout import Layout
from cuelab.engines.embedded.pages import PAGE
from cuelab.engines.embedded.spans import Batch

_MAX_QUERIES_PER_TILE = 48
_MIN_ITEMS_PER_THREAD = 4


@dataclass(frozen=True, slots=True, kw_only=True)
class _Plan:
    """The arguments of `attention.attend` that do not depend on the layer."""

    blocks: Array
    tile_starts: Array
    visible: Array
    tile_size: int
    threads: int
    scores_shape: tuple[int, int, int]


class CpuCache:
    """Stores keys and values, and attends to them. Call `begin`, then attend for each layer."""

    def __init__(self, layout: Layout, *, dtype: torch.dtype, cache_bytes: int) -> None:
        self.layout = layout
        self.array_dtype = ARRAY_DTYPES[dtype]
        self.scratch = Scratch()
        self._dtype = dtype
        self._padded_dim = round_up(layout.head_dim, simd.LANES)
        planes = (layout.layers, layout.kv_heads, 2)  # of keys, and of values
        page_size = PAGE * self._padded_dim
        self.pages = cache_bytes // (math.prod(planes) * page_size * dtype.itemsize)
        self.layers = aligned_zeros((*planes, self.pages, page_size), self.array_dtype)
        self._plans: dict[int | None, _Plan] = {}  # for this step, by window

    def begin(self, batch: Batch) -> None:
        self.batch = batch
        self._plans.clear()
        for source, target in batch.copies:
            self.layers[..., target, :] = self.layers[..., source, :]

    def _make_plan(self, window: int | None) -> _Plan:
        layout = self.layout
        tokens = len(self.batch.tokens)
        threads = simd.threads()
        # Large tiles share more pages, and small ones keep every thread busy.
        largest_tile = _MAX_QUERIES_PER_TILE // layout.group_size
        balanced_tile = tokens * layout.kv_heads // threads // _MIN_ITEMS_PER_THREAD
        tile_size = max(1, min(largest_tile, balanced_tile))

        visible = self.batch.visible(window)
        blocks, tile_starts = attention.plan_blocks(
            spans=self.batch.spans(visible, tile_size),
            page_tables=self.batch.page_tables,
            tile_size=tile_size,
            tiles=math.ceil(tokens / tile_size),
        )
        # A short block can spill WIDTH columns further. The last 32 make a row of bfloat16 an odd
        # number of cache lines long, which keeps the rows out of each other's cache sets.
        columns = round_up(int(visible.max()) + 1, WIDTH) + WIDTH + 32
        return _Plan(
            blocks=blocks,
            tile_starts=tile_starts,
            visible=visible,
            tile_size=tile_size,
            threads=threads,
            scores_shape=(threads, tile_size * layout.group_size, columns),
        )

    def attend_stored(self, layer: int, queries: Array) -> Array:
        """From queries [KV, T, G, D] to [T, KV * G * D], once this step's keys are in the cache."""
        window = self.layout.windows[layer]
        if window not in self._plans:
            self._plans[window] = self._make_plan(window)
        plan = self._plans[window]
        kv_heads, tokens, group_size, head_dim = queries.shape
        out = self.scratch("attended", (tokens, kv_heads * group_size * head_dim), self.array_dtype)
        attention.attend(
            queries=queries,
            cache=self.layers[layer],
            blocks=plan.blocks,
            tile_starts=plan.tile_starts,
            visible=plan.visible,
            tile_size=plan.tile_size,
            scale=self.layout.scales[layer] * simd.LOG2_E,
            out=out,
            scores=self.scratch("scores", plan.scores_shape),
            weights=self.scratch("weights", plan.scores_shape, self.array_dtype),
            counters=np.zeros((plan.threads, 8), np.int64),
        )
        return out

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Store keys and values [T, KV, D], and return the attention of queries [T, KV * G, D]."""
        attention.write_tokens(
            keys=self._for_kernel(keys),
            values=self._for_kernel(values),
            slots=self.batch.slots,
            cache=self.layers[layer],
        )
        grouped = queries.unflatten(1, (self.layout.kv_heads, -1)).transpose(0, 1)  # [KV, T, G, D]
        attended = as_tensor(self.attend_stored(layer, self._for_kernel(grouped)))
        by_head = attended.unflatten(1, (-1, self._padded_dim))[..., : self.layout.head_dim]
        return by_head.to(queries.dtype, copy=True)  # the next layer overwrites the buffer

    def _for_kernel(self, heads: Tensor) -> Array:
        """In the cache's precision, with the features padded to whole vectors."""
        if heads.shape[-1] < self._padded_dim:
            heads = pad(heads, (0, self._padded_dim - heads.shape[-1]))
        return as_array(heads.to(self._dtype))

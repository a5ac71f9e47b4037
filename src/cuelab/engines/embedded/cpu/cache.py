"""The paged KV cache on the CPU, and the calls into its attention kernel.

How a step's tokens share pages is the same in every layer with the same window and heads. So it is
worked out once in each step, as a plan that those layers all use.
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
from cuelab.engines.embedded.layout import AttentionLayer, Layout, Window
from cuelab.engines.embedded.pages import PAGE
from cuelab.engines.embedded.spans import Batch

_MAX_QUERIES_PER_TILE = 48
_MIN_ITEMS_PER_THREAD = 4
_NO_SINKS = np.zeros(0, np.float32)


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
        self.pages = cache_bytes // (PAGE * layout.kv_bytes_per_token(dtype, alignment=simd.LANES))
        self._stores: dict[int, Array] = {}
        for number, layer in layout.stored.items():
            page_size = PAGE * round_up(layer.head_dim, simd.LANES)
            shape = (layer.kv_heads, 2, self.pages, page_size)  # a plane of keys, and one of values
            self._stores[number] = aligned_zeros(shape, self.array_dtype)
        self._plans: dict[tuple[Window | None, int, int], _Plan] = {}  # for this step

    @property
    def nbytes(self) -> int:
        return sum(store.nbytes for store in self._stores.values())

    def store(self, layer: int) -> Array:  # [KV, 2, pages, PAGE * D]
        return self._stores[self.layout.attention[layer].stored_by]

    def begin(self, batch: Batch) -> None:
        self.batch = batch
        self._plans.clear()
        if batch.copies:
            sources, targets = np.array(batch.copies).T
            for store in self._stores.values():
                store[:, :, targets] = store[:, :, sources]

    def _make_plan(self, layer: AttentionLayer) -> _Plan:
        tokens = len(self.batch.tokens)
        threads = simd.threads()
        # Large tiles share more pages, and small ones keep every thread busy.
        largest_tile = _MAX_QUERIES_PER_TILE // layer.group_size
        balanced_tile = tokens * layer.kv_heads // threads // _MIN_ITEMS_PER_THREAD
        tile_size = max(1, min(largest_tile, balanced_tile))

        visible = self.batch.visible(layer.window)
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
            scores_shape=(threads, tile_size * layer.group_size, columns),
        )

    def attend_stored(self, layer: int, queries: Array, sinks: Array = _NO_SINKS) -> Array:
        """From queries [KV, T, G, D] to [T, KV * G * D], once this step's keys are in the cache."""
        settings = self.layout.attention[layer]
        kind = (settings.window, settings.kv_heads, settings.group_size)
        if kind not in self._plans:
            self._plans[kind] = self._make_plan(settings)
        plan = self._plans[kind]
        kv_heads, tokens, group_size, head_dim = queries.shape
        out = self.scratch("attended", (tokens, kv_heads * group_size * head_dim), self.array_dtype)
        attention.attend(
            queries=queries,
            cache=self.store(layer),
            blocks=plan.blocks,
            tile_starts=plan.tile_starts,
            visible=plan.visible,
            tile_size=plan.tile_size,
            scale=settings.scale * simd.LOG2_E,
            sinks=sinks,
            out=out,
            scores=self.scratch("scores", plan.scores_shape),
            weights=self.scratch("weights", plan.scores_shape, self.array_dtype),
            counters=np.zeros((plan.threads, 8), np.int64),
        )
        return out

    def attend(
        self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None
    ) -> Tensor:
        """Store keys and values [T, KV, D], and return the attention of queries [T, KV * G, D]."""
        settings = self.layout.attention[layer]
        padded_dim = round_up(settings.head_dim, simd.LANES)
        if settings.stored_by == layer:
            attention.write_tokens(
                keys=self._for_kernel(keys, padded_dim),
                values=self._for_kernel(values, padded_dim),
                slots=self.batch.slots,
                cache=self.store(layer),
            )
        grouped = queries.unflatten(1, (settings.kv_heads, -1)).transpose(0, 1)  # [KV, T, G, D]
        sink_array = _NO_SINKS if sinks is None else as_array(sinks.float())
        attended = self.attend_stored(layer, self._for_kernel(grouped, padded_dim), sink_array)
        by_head = as_tensor(attended).unflatten(1, (-1, padded_dim))[..., : values.shape[-1]]
        return by_head.to(queries.dtype, copy=True)  # the next layer overwrites the buffer

    def _for_kernel(self, heads: Tensor, padded_dim: int) -> Array:
        """In the cache's precision, with the features padded to whole vectors."""
        if heads.shape[-1] < padded_dim:
            heads = pad(heads, (0, padded_dim - heads.shape[-1]))
        return as_array(heads.to(self._dtype))

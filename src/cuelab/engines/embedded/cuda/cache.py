"""The paged KV cache on CUDA, and the calls into its Triton kernels.

`begin` does all that needs the host: it finds the step's spans, cuts long ones so that they fill
the GPU, and copies that plan to the device. `attend` then only launches kernels.
"""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from cuelab.engines.embedded.cpu.buffers import Array
from cuelab.engines.embedded.cuda import attention
from cuelab.engines.embedded.cuda.inputs import Buffers
from cuelab.engines.embedded.layout import AttentionLayer, Layout
from cuelab.engines.embedded.page_store import PageStore
from cuelab.engines.embedded.spans import (
    END_TOKEN,
    FIRST_PAGE,
    FIRST_TOKEN,
    PAGE_COUNT,
    TABLE_OFFSET,
    Batch,
)

_PIECES = 2048  # over all key-value heads: enough to keep a large GPU's processors evenly busy
_LEAST_PAGES_IN_PIECE = 8
_HEADS_AT_ONCE = 8
_LEAST_DOT_SIZE = 16  # of Triton's matrix product
_TILE_BYTES = 2**14  # of queries or of keys; several tiles must fit in shared memory at once
_ROWS = 64
_KEYS = 64
_WARPS = 4
_STAGES = 2


@dataclass(frozen=True, slots=True, kw_only=True)
class _Plan:
    """The kernels' arguments that are the same in all the layers of one kind."""

    visible: Tensor
    span_table: Tensor
    span_count: Tensor
    destinations: Tensor
    result_starts: Tensor


def _counting(counts: Array) -> Array:
    """0 up to each count, end to end."""
    return np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)


def _cut_into_pieces(spans: Array, pieces: int) -> Array:
    """Spans of at most an equal share of all the pages, the longest first."""
    longest = max(cdiv(int(spans[:, PAGE_COUNT].sum()), pieces), _LEAST_PAGES_IN_PIECE)
    counts = -(-spans[:, PAGE_COUNT] // longest)
    cut = np.repeat(spans, counts, axis=0)
    skipped = _counting(counts) * longest
    cut[:, FIRST_PAGE] += skipped
    cut[:, TABLE_OFFSET] += skipped
    cut[:, PAGE_COUNT] = np.minimum(cut[:, PAGE_COUNT] - skipped, longest)
    return cut[np.argsort(-cut[:, PAGE_COUNT], kind="stable")]


def _kind(layer: AttentionLayer) -> Hashable:
    return (layer.window, layer.kv_heads, layer.group_size, layer.head_dim)


def _block(size: int) -> int:
    return max(next_power_of_2(size), _LEAST_DOT_SIZE)


class CudaCache:
    """Stores keys and values, and attends to them. Call `begin`, then `attend` for each layer."""

    def __init__(self, layout: Layout, *, dtype: torch.dtype, device: torch.device) -> None:
        self.layout = layout
        self.store = PageStore(layout, dtype=dtype, device=device)
        self.pages = 0  # the most that the store may grow to
        self.buffers = Buffers(device)
        self._dtype = dtype
        self._kinds = {_kind(layer): layer for layer in layout.attention.values()}
        self._plans: dict[Hashable, _Plan] = {}  # for this step, by kind

    def release(self) -> None:
        self._plans.clear()
        self.buffers.release()
        self.store.release()

    def begin(self, batch: Batch, *, padding: int = 0) -> None:
        """`padding` tokens will follow the batch's. They store nothing, and attend to nothing."""
        self.store.begin(batch, most_pages=self.pages)
        self._put("slots", np.concatenate([batch.slots, np.full(padding, -1)]))
        self._put("page tables", batch.page_tables)
        for kind, layer in self._kinds.items():
            self._plans[kind] = self._make_plan(batch, layer, len(batch.tokens) + padding)

    def _put(self, name: Hashable, values: Array) -> Tensor:
        return self.buffers.put(name, values.astype(np.int32))

    def _tile(self, layer: AttentionLayer) -> tuple[int, int]:
        """How many queries and how many keys a program holds at once."""
        fitting = _TILE_BYTES // (_block(layer.head_dim) * self._dtype.itemsize)
        fitting = max(fitting, _LEAST_DOT_SIZE)
        return max(min(_ROWS, fitting), _block(layer.group_size)), min(_KEYS, fitting)

    def _make_plan(self, batch: Batch, layer: AttentionLayer, tokens: int) -> _Plan:
        rows, _ = self._tile(layer)
        visible = batch.visible(layer.window)
        spans = batch.spans(visible, rows // layer.group_size)
        spans = _cut_into_pieces(spans, cdiv(_PIECES, layer.kv_heads))

        # Each token of each span gives a partial result. They are stored in order of token.
        sizes = spans[:, END_TOKEN] - spans[:, FIRST_TOKEN]
        token_of_result = np.repeat(spans[:, FIRST_TOKEN], sizes) + _counting(sizes)
        destinations = np.empty_like(token_of_result)
        destinations[np.argsort(token_of_result, kind="stable")] = np.arange(len(destinations))
        result_starts = np.bincount(token_of_result + 1, minlength=tokens + 1).cumsum()
        span_table = np.column_stack([spans, sizes.cumsum() - sizes])

        result_rows = max(len(destinations), 4 * tokens) * layer.kv_heads * layer.group_size
        self.buffers.reserve("outputs", result_rows * layer.head_dim, torch.float32)
        self.buffers.reserve("logsumexps", result_rows, torch.float32)
        kind = _kind(layer)
        return _Plan(
            visible=self._put(("visible", kind), visible),
            span_table=self._put(("spans", kind), span_table),
            span_count=self._put(("span count", kind), np.array([len(spans)])),
            destinations=self._put(("destinations", kind), destinations),
            result_starts=self._put(("result starts", kind), result_starts),
        )

    def attend(
        self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None
    ) -> Tensor:
        """Store keys and values [T, KV, D], and return the attention of queries [T, KV * G, D]."""
        layout = self.layout.attention[layer]
        plan = self._plans[_kind(layout)]
        stored_keys, stored_values = self.store.layers[layout.stored_by]
        tokens, heads, key_dim = queries.shape
        _, kv_heads, value_dim = values.shape
        sizes = {
            "KV_HEADS": kv_heads,
            "KEY_DIM": key_dim,
            "VALUE_DIM": value_dim,
            "STORED_DIM": stored_keys.shape[-1],
        }
        if layout.stored_by == layer:
            attention.write_tokens[tokens, cdiv(kv_heads, _HEADS_AT_ONCE)](
                new_keys=keys.to(self._dtype).contiguous(),
                new_values=values.to(self._dtype).contiguous(),
                keys=stored_keys,
                values=stored_values,
                slots=self.buffers["slots"],
                HEAD_BLOCK=_HEADS_AT_ONCE,
                BLOCK=_block(layout.head_dim),
                **sizes,
            )

        # Programs take turns at the spans, so their number need not follow the plan.
        rows, keys_at_once = self._tile(layout)
        attention.attend_to_spans[kv_heads, tokens + cdiv(_PIECES, kv_heads)](
            queries=queries.to(self._dtype).contiguous(),
            keys=stored_keys,
            values=stored_values,
            page_tables=self.buffers["page tables"],
            visible=plan.visible,
            span_table=plan.span_table,
            span_count=plan.span_count,
            destinations=plan.destinations,
            outputs=self.buffers["outputs"],
            logsumexps=self.buffers["logsumexps"],
            scale=layout.scale,
            GROUP=layout.group_size,
            KEY_BLOCK=_block(key_dim),
            VALUE_BLOCK=_block(value_dim),
            ROWS=rows,
            KEYS=keys_at_once,
            num_warps=_WARPS,
            num_stages=_STAGES,
            **sizes,
        )
        merged = queries.new_empty(tokens, heads, value_dim)
        attention.merge[tokens, cdiv(heads, _HEADS_AT_ONCE)](
            outputs=self.buffers["outputs"],
            logsumexps=self.buffers["logsumexps"],
            result_starts=plan.result_starts,
            sinks=sinks,
            merged=merged,
            HEADS=heads,
            VALUE_DIM=value_dim,
            HEAD_BLOCK=_HEADS_AT_ONCE,
            VALUE_BLOCK=_block(value_dim),
        )
        return merged

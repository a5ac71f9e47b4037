"""The paged KV cache on any torch device, with attention by torch's fused operations.

Each span (see `spans`) is a small attention problem of its own: some tokens against some pages.
Spans of similar size are padded to one shape and solved in one call. A token is in several spans,
and its partial results are merged by their log-sum-exp, as in flash attention.
"""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from cuelab.engines.embedded.cpu.buffers import Array
from cuelab.engines.embedded.layout import AttentionLayer, Layout
from cuelab.engines.embedded.page_store import PageStore
from cuelab.engines.embedded.pages import PAGE
from cuelab.engines.embedded.spans import (
    END_TOKEN,
    FIRST_PAGE,
    FIRST_TOKEN,
    PAGE_COUNT,
    TABLE_OFFSET,
    Batch,
)
from cuelab.engines.internals.torch_internals import (
    attention_with_logsumexp,
    check_attention_with_logsumexp,
)

_MAX_SPAN_TOKENS = 256
_MAX_GATHER_BYTES = 2**29  # of keys that are copied out of the cache for one call


@dataclass(frozen=True, slots=True, kw_only=True)
class _PaddedSpans:
    """S spans for one call, each padded to R tokens and N pages."""

    tokens: Tensor  # [S, R]; padding points to a spare row after the batch's T tokens
    pages: Tensor  # [S, N]
    bias: Tensor  # [S, 1, R * G, N * PAGE]; -inf hides a key from a query


def _size_classes(spans: Array) -> Array:
    """A number for each span. Spans of a class differ by under 4x in tokens and 2x in pages."""
    token_class = np.ceil(np.log2(spans[:, END_TOKEN] - spans[:, FIRST_TOKEN]) / 2)
    page_class = np.ceil(np.log2(spans[:, PAGE_COUNT]))
    return 64 * token_class + page_class


class TorchCache:
    """Stores keys and values, and attends to them. Call `begin`, then `attend` for each layer."""

    def __init__(
        self, layout: Layout, *, dtype: torch.dtype, cache_bytes: int, device: torch.device
    ) -> None:
        check_attention_with_logsumexp(dtype, device)
        self.layout = layout
        self._dtype = dtype
        self._device = device
        self.store = PageStore(layout, dtype=dtype, device=device)
        self.pages = cache_bytes // self.store.page_bytes  # the most that the store may grow to
        self._plans: dict[Hashable, list[_PaddedSpans]] = {}  # for this step

    def release(self) -> None:
        self._plans.clear()
        self.store.release()

    def _to_device(self, values: Array) -> Tensor:
        return torch.from_numpy(values).to(self._device)

    def begin(self, batch: Batch) -> None:
        self._batch = batch
        self._slots = self._to_device(batch.slots)
        self._plans.clear()
        self.store.begin(batch, most_pages=self.pages)

    def _plan(self, layer: AttentionLayer) -> list[_PaddedSpans]:
        """This step's calls, which all the layers with the same window and heads share."""
        kind = (layer.window, layer.kv_heads, layer.group_size, layer.head_dim)
        if kind in self._plans:
            return self._plans[kind]
        key_bytes_per_page = PAGE * layer.kv_heads * layer.head_dim * self._dtype.itemsize
        visible = self._batch.visible(layer.window)
        visible_on_device = self._to_device(visible)
        spans = self._batch.spans(visible, _MAX_SPAN_TOKENS)
        classes = _size_classes(spans)
        plan = []
        for size_class in np.unique(classes):
            similar = spans[classes == size_class]
            bytes_per_span = int(similar[:, PAGE_COUNT].max()) * key_bytes_per_page
            spans_per_call = max(1, _MAX_GATHER_BYTES // bytes_per_span)
            for start in range(0, len(similar), spans_per_call):
                together = similar[start : start + spans_per_call]
                plan.append(self._pad(together, visible_on_device, layer.group_size))
        self._plans[kind] = plan
        return plan

    def _pad(self, spans: Array, visible: Tensor, group_size: int) -> _PaddedSpans:
        first_token = spans[:, FIRST_TOKEN, None]  # [S, 1], like the next four
        end_token = spans[:, END_TOKEN, None]
        first_page = spans[:, FIRST_PAGE, None]
        page_count = spans[:, PAGE_COUNT, None]
        table_offset = spans[:, TABLE_OFFSET, None]

        # A short span is padded by repeating its last token and its last page.
        tokens = first_token + np.arange((end_token - first_token).max())  # [S, R]
        page_numbers = np.minimum(np.arange(page_count.max()), page_count - 1)  # [S, N]
        pages = self._batch.page_tables[table_offset + page_numbers]  # [S, N]

        bounds = visible[self._to_device(np.minimum(tokens, end_token - 1))]  # [S, R, 2]
        offsets = torch.arange(pages.shape[1] * PAGE, device=visible.device)  # [N * PAGE]
        key_positions = (self._to_device(first_page * PAGE) + offsets)[:, None]  # [S, 1, N * PAGE]
        is_real_key = (offsets < self._to_device(page_count * PAGE))[:, None]  # [S, 1, N * PAGE]
        seen = (key_positions >= bounds[..., :1]) & (key_positions <= bounds[..., 1:]) & is_real_key
        bias = torch.zeros_like(seen, dtype=self._dtype)  # [S, R, N * PAGE]
        bias.masked_fill_(~seen, -torch.inf)

        spare_row = len(visible)
        return _PaddedSpans(
            tokens=self._to_device(np.where(tokens < end_token, tokens, spare_row)),
            pages=self._to_device(pages),
            bias=bias.repeat_interleave(group_size, dim=1)[:, None],
        )

    def attend(
        self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None
    ) -> Tensor:
        """Store keys and values [T, KV, D], and return the attention of queries [T, KV * G, D]."""
        layout = self.layout.attention[layer]
        store = self.store.layers[layout.stored_by]  # [2, pages, PAGE, KV, D]
        if layout.stored_by == layer:
            for plane, heads in zip(store.flatten(1, 2), (keys, values), strict=True):
                plane[self._slots, :, : heads.shape[-1]] = heads.to(store.dtype)

        extra_features = store.shape[-1] - queries.shape[-1]
        grouped = pad(queries.to(store.dtype), (0, extra_features, 0, 0, 0, 1))  # the spare row
        grouped = grouped.unflatten(1, (layout.kv_heads, layout.group_size))  # [T + 1, KV, G, D]

        def by_token(result: Tensor) -> Tensor:  # [S, KV, R * G, ...] -> [S * R, KV, G, ...]
            return result.unflatten(2, (-1, layout.group_size)).transpose(1, 2).flatten(0, 1)

        tokens = []
        outputs = []
        logsumexps = []
        for spans in self._plan(layout):
            gathered = store[:, spans.pages].flatten(2, 3).transpose(2, 3)  # [2, S, KV, N*PAGE, D]
            output, logsumexp = attention_with_logsumexp(
                queries=grouped[spans.tokens].transpose(1, 2).flatten(2, 3),  # [S, KV, R * G, D]
                keys=gathered[0],
                values=gathered[1],
                bias=spans.bias,
                scale=layout.scale,
            )
            tokens.append(spans.tokens.flatten())
            outputs.append(by_token(output))
            logsumexps.append(by_token(logsumexp))

        merged = _merge_partial_results(
            tokens=torch.cat(tokens),
            outputs=torch.cat(outputs),
            logsumexps=torch.cat(logsumexps).float(),
            rows=len(grouped),
            sinks=sinks,
        )
        return merged[:-1, ..., : values.shape[-1]].flatten(1, 2).to(queries.dtype)


def _merge_partial_results(
    *,
    tokens: Tensor,  # [M]: the token that each of M partial results belongs to
    outputs: Tensor,  # [M, KV, G, D]
    logsumexps: Tensor,  # [M, KV, G]
    rows: int,
    sinks: Tensor | None,  # [KV * G]
) -> Tensor:  # [rows, KV, G, D]
    """Average each token's partial results, each weighted by its share of the whole softmax."""
    largest = logsumexps.new_full((rows, *logsumexps.shape[1:]), -torch.inf)
    largest.scatter_reduce_(0, tokens[:, None, None].expand_as(logsumexps), logsumexps, "amax")
    weights = (logsumexps - largest[tokens]).exp()  # [M, KV, G]
    total_weights = torch.zeros_like(largest).index_add_(0, tokens, weights)
    if sinks is not None:
        total_weights += (sinks.float().view(largest.shape[1:]) - largest).exp()
    sums = logsumexps.new_zeros((rows, *outputs.shape[1:]))
    sums.index_add_(0, tokens, outputs * weights[..., None])
    return sums / total_weights[..., None]

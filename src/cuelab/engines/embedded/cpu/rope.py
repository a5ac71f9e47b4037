"""From a fused layer's projections to the KV cache: the norms of heads, and rotary embedding."""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from cuelab.engines.embedded.cpu import simd
from cuelab.engines.embedded.cpu.attention import write_token
from cuelab.engines.embedded.cpu.buffers import Array, as_array
from cuelab.engines.embedded.cpu.norms import rms_norm_row
from cuelab.engines.embedded.cpu.simd import CACHE_LINE, LANES, at, kernel, load, pointer, store
from cuelab.engines.embedded.pages import PAGE


@kernel
def _rope(head: Any, cos: Any, rotated: int, out: Any, head_dim: int) -> None:
    """Rotate a head's first features in place, and copy it all to `out`.

    Each feature is paired with the one `rotated / 2` further on. The sines follow the cosines.
    """
    half = rotated // 2
    sin = at(cos, rotated)
    in_vectors = half - half % LANES
    for low in range(0, in_vectors, LANES):
        high = low + half
        first = load(head, low)
        second = load(head, high)
        store(head, low, first * load(cos, low) - second * load(sin, low))
        store(head, high, second * load(cos, high) + first * load(sin, high))
    for low in range(in_vectors, half):
        high = low + half
        rotated_low = head[low] * cos[low] - head[high] * sin[low]
        head[high] = head[high] * cos[high] + head[low] * sin[high]
        head[low] = rotated_low
    for feature in range(0, head_dim, LANES):
        store(out, feature, load(head, feature))


@kernel
def _rope_and_cache_part(
    qkv: Array,
    query_stride: int,
    qk_norms: Array,
    epsilon: float,
    rotary: Array,
    slots: Array,
    queries: Array,
    cache: Array,
    first_token: int,
    end_token: int,
) -> None:
    """One thread's share of the tokens."""
    kv_heads, tokens, group_size, head_dim = queries.shape
    query_heads = kv_heads * group_size
    rotated = rotary.shape[2]
    page_size = PAGE * head_dim
    plane_size = cache.shape[2] * page_size
    # One key and one value, rounded to the cache's precision.
    rounded = np.empty(2 * head_dim, cache.dtype)
    key = pointer(rounded)
    value = at(key, head_dim)

    for token in range(first_token, end_token):
        token_queries = at(pointer(qkv), token * qkv.shape[1])
        token_keys = at(token_queries, query_heads * query_stride)
        token_values = at(token_keys, kv_heads * head_dim)
        cos = at(pointer(rotary), token * 2 * rotated)

        if qk_norms.size:
            query_norm = pointer(qk_norms)
            key_norm = at(query_norm, head_dim)
            for head in range(query_heads):
                in_place = at(token_queries, head * query_stride)
                rms_norm_row(in_place, query_norm, epsilon, in_place, head_dim)
            for head in range(kv_heads):
                in_place = at(token_keys, head * head_dim)
                rms_norm_row(in_place, key_norm, epsilon, in_place, head_dim)

        page, slot = divmod(slots[token], PAGE)
        next_page = slots[min(token + 1, end_token - 1)] // PAGE
        for head in range(kv_heads):
            key_plane = at(pointer(cache), 2 * head * plane_size)
            # A key is written across its whole page, so the next token's page is fetched early.
            next_page_address = simd.address(at(key_plane, next_page * page_size))
            for offset in range(0, page_size * cache.itemsize, CACHE_LINE):
                simd.prefetch(next_page_address + offset)

            for member in range(group_size):
                query = at(token_queries, (head * group_size + member) * query_stride)
                row = (head * tokens + token) * group_size + member
                _rope(query, cos, rotated, at(pointer(queries), row * head_dim), head_dim)
            _rope(at(token_keys, head * head_dim), cos, rotated, key, head_dim)
            for feature in range(0, head_dim, LANES):
                store(value, feature, load(token_values, head * head_dim + feature))
            write_token(at(key_plane, page * page_size), plane_size, slot, key, value, head_dim)
    simd.keep(rounded)


@simd.parallel_kernel
def rope_and_cache(
    qkv: Array,  # [T, width]: each token's queries, keys and values
    query_stride: int,  # D, or 2 * D if a gate follows each query
    qk_norms: Array,  # [2, D]: the weights of the norms of queries and of keys, or empty
    epsilon: float,
    rotary: Array,  # [T, 2, rotated features]: cosines and sines
    slots: Array,  # [T]
    queries: Array,  # [KV, T, G, D]: receives the rotated queries
    cache: Array,  # [KV, 2, pages, PAGE * D]: receives the rotated keys, and the values
    threads: int,
) -> None:
    for thread in prange(threads):
        first_token, end_token = simd.thread_range(len(qkv), np.int64(thread), threads)
        _rope_and_cache_part(
            qkv=qkv,
            query_stride=query_stride,
            qk_norms=qk_norms,
            epsilon=epsilon,
            rotary=rotary,
            slots=slots,
            queries=queries,
            cache=cache,
            first_token=first_token,
            end_token=end_token,
        )


class RotaryTables:
    """The cosines and sines of the current step, converted once for all the layers."""

    def __init__(self) -> None:
        self._converted_cos: Tensor | None = None

    def convert(
        self, cos: Tensor, sin: Tensor, *, uses_rope: bool
    ) -> Array:  # [T, 2, rotated features]
        if cos is not self._converted_cos:
            self._converted_cos = cos
            self._table = as_array(torch.stack([cos[0], sin[0]], dim=1).float())
        if uses_rope:
            return self._table
        no_rotation = np.zeros_like(self._table)
        no_rotation[:, 0] = 1
        return no_rotation

"""The Llama-style decoder layer as eight kernel calls, in place of about forty torch operations.

A decoding step has few rows, so much of its time would go to starting each operation and to the
buffers between them. Here the norms, rotary embedding, SiLU gate and residuals are fused into the
kernels beside them. The residual stream stays in float32. Other architectures run their own
transformers modules.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor, nn

from cuelab.engines.embedded.cpu import simd
from cuelab.engines.embedded.cpu.attention import write_token
from cuelab.engines.embedded.cpu.buffers import Array, as_array
from cuelab.engines.embedded.cpu.cache import CpuCache
from cuelab.engines.embedded.cpu.linear import NO_ARRAY
from cuelab.engines.embedded.cpu.projections import Projections, can_pack
from cuelab.engines.embedded.cpu.simd import CACHE_LINE, LANES, at, kernel, load, pointer, store
from cuelab.engines.embedded.pages import PAGE
from cuelab.engines.internals.torch_internals import has_forward_hooks
from cuelab.engines.internals.transformers_internals import LlamaLayer, rotary_tables


@kernel
def _rms_norm_row(x: Any, weight: Any, epsilon: float, out: Any, size: int) -> None:
    squares = simd.fill(0.0)
    for column in range(0, size, LANES):
        squares = simd.fma(load(x, column), load(x, column), squares)
    scale = simd.fill(1 / np.sqrt(simd.reduce_sum(squares) / size + epsilon))
    for column in range(0, size, LANES):
        store(out, column, load(x, column) * scale * load(weight, column))


@simd.parallel_kernel
def _rms_norm(x: Array, weight: Array, epsilon: float, out: Array) -> None:  # x and out: [T, H]
    size = x.shape[1]
    for row in prange(len(x)):
        start = np.int64(row) * size
        _rms_norm_row(
            x=at(pointer(x), start),
            weight=pointer(weight),
            epsilon=epsilon,
            out=at(pointer(out), start),
            size=size,
        )


@kernel
def _rope(head: Any, cos: Any, sin: Any, out: Any, head_dim: int) -> None:
    """Rotary position embedding, which pairs each feature with the one half a head further on."""
    for low in range(0, head_dim // 2, LANES):
        high = low + head_dim // 2
        first = load(head, low)
        second = load(head, high)
        store(out, low, first * load(cos, low) - second * load(sin, low))
        store(out, high, second * load(cos, high) + first * load(sin, high))


@kernel
def _rope_and_cache_part(
    qkv: Array,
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
    page_size = PAGE * head_dim
    plane_size = cache.shape[2] * page_size
    # One key and one value, rounded to the cache's precision.
    rounded = np.empty(2 * head_dim, cache.dtype)
    key = pointer(rounded)
    value = at(key, head_dim)

    for token in range(first_token, end_token):
        token_queries = at(pointer(qkv), token * qkv.shape[1])
        token_keys = at(token_queries, query_heads * head_dim)
        token_values = at(token_keys, kv_heads * head_dim)
        cos = at(pointer(rotary), token * 2 * head_dim)
        sin = at(cos, head_dim)

        if qk_norms.size:
            query_norm = pointer(qk_norms)
            key_norm = at(query_norm, head_dim)
            for head in range(query_heads):
                in_place = at(token_queries, head * head_dim)
                _rms_norm_row(in_place, query_norm, epsilon, in_place, head_dim)
            for head in range(kv_heads):
                in_place = at(token_keys, head * head_dim)
                _rms_norm_row(in_place, key_norm, epsilon, in_place, head_dim)

        page, slot = divmod(slots[token], PAGE)
        next_page = slots[min(token + 1, end_token - 1)] // PAGE
        for head in range(kv_heads):
            key_plane = at(pointer(cache), 2 * head * plane_size)
            # A key is written across its whole page, so the next token's page is fetched early.
            next_page_address = simd.address(at(key_plane, next_page * page_size))
            for offset in range(0, page_size * cache.itemsize, CACHE_LINE):
                simd.prefetch(next_page_address + offset)

            for member in range(group_size):
                query = at(token_queries, (head * group_size + member) * head_dim)
                row = (head * tokens + token) * group_size + member
                _rope(query, cos, sin, at(pointer(queries), row * head_dim), head_dim)
            _rope(at(token_keys, head * head_dim), cos, sin, key, head_dim)
            for feature in range(0, head_dim, LANES):
                store(value, feature, load(token_values, head * head_dim + feature))
            write_token(at(key_plane, page * page_size), plane_size, slot, key, value, head_dim)
    simd.keep(rounded)


@simd.parallel_kernel
def _rope_and_cache(
    qkv: Array,  # [T, (KV * G + 2 * KV) * D]: each token's queries, keys and values
    qk_norms: Array,  # [2, D]: the weights of the norms of queries and of keys, or empty
    epsilon: float,
    rotary: Array,  # [T, 2, D]: cosines and sines
    slots: Array,  # [T]
    queries: Array,  # [KV, T, G, D]: receives the rotated queries
    cache: Array,  # [KV, 2, pages, PAGE * D]: receives the rotated keys, and the values
    threads: int,
) -> None:
    for thread in prange(threads):
        first_token, end_token = simd.thread_range(len(qkv), np.int64(thread), threads)
        _rope_and_cache_part(
            qkv, qk_norms, epsilon, rotary, slots, queries, cache, first_token, end_token
        )


def can_fuse(module: nn.Module, layer: LlamaLayer) -> bool:
    """Whether `FusedLayer` would give the same results as this module, whose parts are `layer`."""
    for inner in module.modules():
        if inner is not module and has_forward_hooks(inner):
            return False  # a fused layer does not call the modules inside it
    if layer.activation != "silu" or not all(map(can_pack, layer.projections)):
        return False
    intermediate_size, hidden_size = layer.up.weight.shape
    return (
        layer.head_dim % (2 * LANES) == 0
        and intermediate_size % LANES == 0
        and hidden_size % LANES == 0
    )


class RotaryTables:
    """The cosines and sines of the current step, converted once for all the layers."""

    def __init__(self) -> None:
        self._converted_cos: Tensor | None = None

    def convert(self, cos: Tensor, sin: Tensor, *, uses_rope: bool) -> Array:  # [T, 2, D]
        if cos is not self._converted_cos:
            self._converted_cos = cos
            self._table = as_array(torch.stack([cos[0], sin[0]], dim=1).float())
        if uses_rope:
            return self._table
        no_rotation = np.zeros_like(self._table)
        no_rotation[:, 0] = 1
        return no_rotation


class FusedLayer:
    """A replacement for a decoder layer's `forward`, on packed copies of its weights."""

    def __init__(self, layer: LlamaLayer, *, cache: CpuCache, rotary: RotaryTables) -> None:
        self._cache = cache
        self._rotary = rotary
        self._index = layer.index
        self._uses_rope = layer.uses_rope
        self._epsilon = layer.epsilon
        self._threads = simd.threads()

        self._attention_norm = as_array(layer.attention_norm.float())
        self._qkv = Projections(cache, layer.qkv)
        self._qk_norms: Array = NO_ARRAY
        if layer.qk_norms is not None:
            self._qk_norms = as_array(torch.stack(layer.qk_norms).float())
        self._attention_output = Projections(cache, [layer.attention_output])

        self._mlp_norm = as_array(layer.mlp_norm.float())
        self._gate_and_up = Projections(cache, [layer.gate, layer.up], gated=True)
        self._down = Projections(cache, [layer.down])

    def __call__(self, hidden_states: Tensor, *_: Any, **arguments: Any) -> Tensor:  # [1, T, H]
        cache = self._cache
        layout = cache.layout.attention[self._index]
        hidden = hidden_states.float().contiguous().numpy()[0]  # [T, H]
        tokens = len(hidden)
        result = torch.empty(hidden_states.shape, dtype=torch.float32)
        stream = result.numpy()[0]  # [T, H]: the residual stream, from the attention onwards
        normed = cache.scratch("normed", hidden.shape, cache.array_dtype)

        _rms_norm(hidden, self._attention_norm, self._epsilon, normed)
        qkv = self._qkv.into(normed, out=cache.scratch("qkv", (tokens, self._qkv.width)))
        queries_shape = (layout.kv_heads, tokens, layout.group_size, layout.head_dim)
        queries = cache.scratch("queries", queries_shape, cache.array_dtype)
        cos, sin = rotary_tables(arguments)
        _rope_and_cache(
            qkv=qkv,
            qk_norms=self._qk_norms,
            epsilon=self._epsilon,
            rotary=self._rotary.convert(cos, sin, uses_rope=self._uses_rope),
            slots=cache.batch.slots,
            queries=queries,
            cache=cache.store(self._index),
            threads=self._threads,
        )
        attended = cache.attend_stored(self._index, queries)
        self._attention_output.into(attended, out=stream, residual=hidden)

        _rms_norm(stream, self._mlp_norm, self._epsilon, normed)
        gated = cache.scratch("gated", (tokens, self._down.inputs), cache.array_dtype)
        self._gate_and_up.gated_into(normed, out=gated)
        self._down.into(gated, out=stream, residual=stream)
        return result

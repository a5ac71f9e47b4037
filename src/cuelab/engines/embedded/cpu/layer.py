"""The Llama-style decoder layer as eight kernel calls, in place of about forty torch operations.

The residual stream stays in float32. Other architectures run their own transformers modules.
"""

from typing import Any

import numpy as np
import torch
from numba import prange
from torch import Tensor

from cuelab.engines.embedded.cpu import simd
from cuelab.engines.embedded.cpu.attention import write_token
from cuelab.engines.embedded.cpu.buffers import Array, as_array
from cuelab.engines.embedded.cpu.cache import CpuCache
from cuelab.engines.embedded.cpu.projections import Projections, can_pack
from cuelab.engines.embedded.cpu.simd import LANES, LINE, at, kernel, load, pointer, store
from cuelab.engines.embedded.pages import PAGE

_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3", "SmolLM3")


@kernel
def _normalise(x: Any, weight: Any, epsilon: float, out: Any, size: int) -> None:
    squares = simd.fill(0.0)
    for c in range(0, size, LANES):
        squares = simd.fma(load(x, c), load(x, c), squares)
    scale = simd.fill(1 / np.sqrt(simd.total(squares) / size + epsilon))
    for c in range(0, size, LANES):
        store(out, c, load(x, c) * scale * load(weight, c))


@simd.parallel_kernel
def _rms_norm(x: Array, weight: Array, epsilon: float, out: Array) -> None:
    size = x.shape[1]
    for row in prange(len(x)):
        start = np.int64(row) * size
        _normalise(at(pointer(x), start), pointer(weight), epsilon, at(pointer(out), start), size)


@kernel
def _rotate(x: Any, cos: Any, sin: Any, out: Any, dim: int) -> None:
    for low in range(0, dim // 2, LANES):
        high = low + dim // 2
        a, b = load(x, low), load(x, high)
        store(out, low, a * load(cos, low) - b * load(sin, low))
        store(out, high, b * load(cos, high) + a * load(sin, high))


@kernel
def _place_share(
    qkv: Array,
    norms: Array,
    epsilon: float,
    rotation: Array,
    slots: Array,
    queries: Array,
    cache: Array,
    first: int,
    last: int,
) -> None:
    heads, tokens, group, dim = queries.shape
    plane = cache.shape[2] * PAGE * dim
    rounded = np.empty(2 * dim, cache.dtype)
    key, value = pointer(rounded), at(pointer(rounded), dim)
    for token in range(first, last):
        row = at(pointer(qkv), token * qkv.shape[1])
        cos = at(pointer(rotation), token * 2 * dim)
        sin = at(cos, dim)
        if norms.size:
            for head in range(heads * (group + 1)):
                weight = at(pointer(norms), dim if head >= heads * group else 0)
                _normalise(at(row, head * dim), weight, epsilon, at(row, head * dim), dim)
        page, slot = divmod(slots[token], PAGE)
        upcoming = slots[min(token + 1, last - 1)] // PAGE
        for head in range(heads):
            ahead = simd.address(at(pointer(cache), 2 * head * plane + upcoming * PAGE * dim))
            for offset in range(0, PAGE * dim * cache.itemsize, LINE):
                simd.prefetch(ahead + offset)
            for member in range(group):
                target = at(pointer(queries), ((head * tokens + token) * group + member) * dim)
                _rotate(at(row, (head * group + member) * dim), cos, sin, target, dim)
            _rotate(at(row, (heads * group + head) * dim), cos, sin, key, dim)
            for c in range(0, dim, LANES):
                store(value, c, load(row, (heads * (group + 1) + head) * dim + c))
            target = at(pointer(cache), 2 * head * plane + page * PAGE * dim)
            write_token(target, plane, slot, key, value, dim)
    simd.keep(rounded)


@simd.parallel_kernel
def _place(
    qkv: Array,  # [T, (heads + 2 KV heads) * D]
    norms: Array,  # [2, D] for queries and keys, or empty
    epsilon: float,
    rotation: Array,  # [T, 2, D]: cosines and sines
    slots: Array,
    queries: Array,
    cache: Array,
    threads: int,
) -> None:
    """Normalise and rotate; queries go to `queries`, keys and values to the cache."""
    for thread in prange(threads):
        share = np.int64(thread)
        first, last = len(qkv) * share // threads, len(qkv) * (share + 1) // threads
        _place_share(qkv, norms, epsilon, rotation, slots, queries, cache, first, last)


def can_fuse(layer: Any) -> bool:
    """Whether a module is an unmodified layer of a family that `FusedLayer` reproduces."""
    kind = type(layer)
    if not kind.__module__.startswith("transformers.models."):
        return False
    if kind.__name__.removesuffix("DecoderLayer") not in _FAMILIES:
        return False
    attention, mlp = layer.self_attn, layer.mlp
    projections = [
        module
        for name, module in (*attention.named_children(), *mlp.named_children())
        if name.endswith("_proj")
    ]
    inner = [module for module in layer.modules() if module is not layer]
    return (
        all(map(can_pack, projections))
        and not any(module._forward_hooks or module._forward_pre_hooks for module in inner)
        and attention.config.hidden_act == "silu"
        and attention.head_dim % (2 * LANES) == 0
        and all(size % LANES == 0 for size in mlp.up_proj.weight.shape)
    )


class Rotations:
    """The rotary tables of the current step, converted once for all layers."""

    def __init__(self) -> None:
        self._source: Tensor | None = None

    def __call__(self, cos: Tensor, sin: Tensor, rotates: bool) -> Array:
        if cos is not self._source:
            self._source, self._table = cos, as_array(torch.stack([cos[0], sin[0]], 1).float())
        if rotates:
            return self._table
        identity = np.zeros_like(self._table)
        identity[:, 0] = 1
        return identity


class FusedLayer:
    def __init__(self, layer: Any, cache: CpuCache, rotations: Rotations) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        self._cache, self._rotations, self._index = cache, rotations, attention.layer_idx
        self._qkv = Projections(cache, [attention.q_proj, attention.k_proj, attention.v_proj])
        self._out = Projections(cache, [attention.o_proj])
        self._gate = Projections(cache, [mlp.gate_proj, mlp.up_proj], gated=True)
        self._down = Projections(cache, [mlp.down_proj])
        self._first_norm = as_array(layer.input_layernorm.weight.float())
        self._second_norm = as_array(layer.post_attention_layernorm.weight.float())
        self._epsilon = float(layer.input_layernorm.variance_epsilon)
        self._head_norms = np.zeros((0, 0), np.float32)
        if hasattr(attention, "q_norm"):
            weights = torch.stack([attention.q_norm.weight, attention.k_norm.weight])
            self._head_norms = as_array(weights.float())
        self._rotates = bool(getattr(attention, "use_rope", True))
        self._threads = simd.threads()

    def __call__(
        self, hidden_states: Tensor, *_: Any, position_embeddings: tuple[Tensor, Tensor], **__: Any
    ) -> Tensor:
        cache, layout, scratch = self._cache, self._cache.layout, self._cache.scratch
        x = hidden_states.float().contiguous().numpy()[0]  # [T, hidden]
        tokens = len(x)
        normed = scratch("normed", x.shape, cache.storage)
        _rms_norm(x, self._first_norm, self._epsilon, normed)
        qkv = self._qkv.into(normed, scratch("qkv", (tokens, self._qkv.width)))
        shape = (layout.kv_heads, tokens, layout.group, layout.dim)
        queries = scratch("queries", shape, cache.storage)
        rotation = self._rotations(*position_embeddings, self._rotates)
        slots, pages = cache.batch.slots, cache.layers[self._index]
        _place(qkv, self._head_norms, self._epsilon, rotation, slots, queries, pages, self._threads)
        result = torch.empty(hidden_states.shape, dtype=torch.float32)
        y = self._out.into(cache.attend_stored(self._index, queries), result.numpy()[0], x)
        _rms_norm(y, self._second_norm, self._epsilon, normed)
        gated = scratch("gated", (tokens, self._down.inputs), cache.storage)
        self._gate.gated_into(normed, gated)
        self._down.into(gated, y, residual=y)
        return result

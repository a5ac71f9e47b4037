"""The Llama-style decoder layer as about eight kernel calls, in place of forty torch operations.

A decoding step has few rows, so much of its time would go to starting each operation and to the
buffers between them. Here the norms, rotary embedding, SiLU gate and residuals are fused into the
kernels beside them. The residual stream stays in float32. A layer's *mixer*, which is the part that
mixes positions, is attention or Gated DeltaNet. Other architectures run their own transformers
modules.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from cuelab.engines.embedded.cpu import simd
from cuelab.engines.embedded.cpu.buffers import Array, as_array
from cuelab.engines.embedded.cpu.cache import CpuCache
from cuelab.engines.embedded.cpu.linear import NO_ARRAY
from cuelab.engines.embedded.cpu.norms import gate_heads, gated_rms_norm, rms_norm
from cuelab.engines.embedded.cpu.projections import Projections, can_pack
from cuelab.engines.embedded.cpu.rope import RotaryTables, rope_and_cache
from cuelab.engines.embedded.cpu.simd import LANES
from cuelab.engines.embedded.cpu.states import CpuStates, RecurrentWeights
from cuelab.engines.internals.delta_net import DeltaNet
from cuelab.engines.internals.torch_internals import has_forward_hooks
from cuelab.engines.internals.transformers_internals import (
    LlamaAttention,
    LlamaLayer,
    rotary_tables,
)


def can_fuse(module: nn.Module, layer: LlamaLayer, states: CpuStates | None) -> bool:
    """Whether `FusedLayer` would give the same results as this module, whose parts are `layer`."""
    for inner in module.modules():
        if inner is not module and has_forward_hooks(inner):
            return False  # a fused layer does not call the modules inside it
    if layer.activation != "silu" or not all(map(can_pack, layer.projections)):
        return False
    if any(size % LANES for size in layer.up.weight.shape):
        return False
    if isinstance(layer.mixer, DeltaNet):
        return states is not None
    return layer.mixer.head_dim % LANES == 0


class _Attention:
    """From a layer's normed input [T, H] to the input of its output projection."""

    def __init__(
        self, parts: LlamaAttention, *, epsilon: float, cache: CpuCache, rotary: RotaryTables
    ) -> None:
        self._parts = parts
        self._epsilon = epsilon
        self._cache = cache
        self._rotary = rotary
        self._qkv = Projections(cache, parts.input_projections)
        self._query_stride = 2 * parts.head_dim if parts.is_gated else parts.head_dim
        self._qk_norms: Array = NO_ARRAY
        if parts.qk_norms is not None:
            self._qk_norms = as_array(torch.stack(parts.qk_norms))

    def __call__(self, normed: Array, layer_arguments: Mapping[str, Any]) -> Array:
        cache = self._cache
        parts = self._parts
        heads = cache.layout.attention[parts.index]
        tokens = len(normed)
        qkv = self._qkv.into(normed, out=cache.scratch("qkv", (tokens, self._qkv.width)))
        queries_shape = (heads.kv_heads, tokens, heads.group_size, heads.head_dim)
        queries = cache.scratch("queries", queries_shape, cache.array_dtype)
        cos, sin = rotary_tables(layer_arguments)
        rope_and_cache(
            qkv=qkv,
            query_stride=self._query_stride,
            qk_norms=self._qk_norms,
            epsilon=self._epsilon,
            rotary=self._rotary.convert(cos, sin, uses_rope=parts.uses_rope),
            slots=cache.batch.slots,
            queries=queries,
            cache=cache.store(parts.index),
            threads=simd.threads(),
        )
        attended = cache.attend_stored(parts.index, queries)
        if parts.is_gated:
            gate_heads(attended, qkv, parts.head_dim)
        return attended


class _GatedDeltaNet:
    """The same for a recurrent layer."""

    def __init__(
        self, net: DeltaNet, *, epsilon: float, cache: CpuCache, states: CpuStates
    ) -> None:
        self._epsilon = epsilon
        self._cache = cache
        self._states = states
        self._inputs = Projections(cache, net.input_projections)
        self._first_gate = net.shape.channels + 2 * net.shape.value_heads
        self._weights = RecurrentWeights(net)
        self._norm = as_array(net.norm.weight.float())

    def __call__(self, normed: Array, layer_arguments: Mapping[str, Any]) -> Array:
        scratch = self._cache.scratch
        tokens = len(normed)
        projected = self._inputs.into(normed, out=scratch("qkv", (tokens, self._inputs.width)))
        heads = self._states.recur_projected(self._weights, projected)
        out = scratch("attended", (tokens, heads[0].size), self._cache.array_dtype)
        gated_rms_norm(
            heads=heads,
            weight=self._norm,
            epsilon=self._epsilon,
            projected=projected,
            first_gate=self._first_gate,
            out=out,
        )
        return out


class FusedLayer:
    """A replacement for a decoder layer's `forward`, on packed copies of its weights."""

    def __init__(
        self, layer: LlamaLayer, *, cache: CpuCache, states: CpuStates | None, rotary: RotaryTables
    ) -> None:
        self._cache = cache
        self._epsilon = layer.epsilon

        self._mixer_norm = as_array(layer.mixer_norm)
        self._mixer: _Attention | _GatedDeltaNet
        if isinstance(layer.mixer, DeltaNet):
            assert states
            self._mixer = _GatedDeltaNet(
                layer.mixer, epsilon=layer.epsilon, cache=cache, states=states
            )
        else:
            self._mixer = _Attention(layer.mixer, epsilon=layer.epsilon, cache=cache, rotary=rotary)
        self._mixer_output = Projections(cache, [layer.mixer.output])

        self._mlp_norm = as_array(layer.mlp_norm)
        self._gate_and_up = Projections(cache, [layer.gate, layer.up], gated=True)
        self._down = Projections(cache, [layer.down])

    def __call__(self, hidden_states: Tensor, *_: Any, **arguments: Any) -> Tensor:  # [1, T, H]
        cache = self._cache
        hidden = hidden_states.float().contiguous().numpy()[0]  # [T, H]
        result = torch.empty(hidden_states.shape, dtype=torch.float32)
        stream = result.numpy()[0]  # [T, H]: the residual stream, from the mixer onwards
        normed = cache.scratch("normed", hidden.shape, cache.array_dtype)

        rms_norm(hidden, self._mixer_norm, self._epsilon, normed)
        self._mixer_output.into(self._mixer(normed, arguments), out=stream, residual=hidden)

        rms_norm(stream, self._mlp_norm, self._epsilon, normed)
        gated = cache.scratch("gated", (len(hidden), self._down.inputs), cache.array_dtype)
        self._gate_and_up.gated_into(normed, out=gated)
        self._down.into(gated, out=stream, residual=stream)
        return result

"""Attention over a tree of segments (see `packing`), with gradients.

One mask over a whole pass would cost its length squared, although a token sees only its own branch.
So the queries are cut into blocks, and each block attends to just the keys that any of its queries
sees, under a small mask. Recurrent layers go through the same tree; see `recurrence`.

Shapes use these letters: T queries, S keys, KV key-value heads, G query heads for each of those,
and D features in a head.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

from cuelab.core.stats import Array
from cuelab.engines.embedded.delta_rule import DeltaState, Recurrence, delta_net_forward
from cuelab.engines.embedded.fast_path import UnsupportedModel
from cuelab.engines.embedded.layout import AttentionLayer, Layout, Window
from cuelab.engines.internals.delta_net import DeltaNet, delta_nets
from cuelab.engines.internals.torch_internals import replaced_forwards, softmax_backward
from cuelab.engines.internals.transformers_internals import (
    attention_sinks,
    custom_attention,
    layer_index,
    tempered_modules,
    without_query_temperature,
)
from cuelab.training.packing import Segment
from cuelab.training.recurrence import TreeRecurrence

# For each layer its keys and values [KV, S, D], or the two parts of its `DeltaState`.
KVCache = dict[int, tuple[Tensor, Tensor]]

_ATTENTION_NAME = "cuelab-tree"
_MIN_BLOCK_QUERIES = 64
_MAX_BLOCK_QUERIES = 1024
_SINK_FEATURES = 8  # one would do, but the fused kernels need a multiple of this
# Not cuDNN, which builds a plan for every new shape, and nearly every block has one.
_GPU_BACKENDS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def _query_blocks(segments: Sequence[Segment], *, first_token: int) -> Iterator[slice]:
    """Short segments are joined into one block, and long ones are cut into several."""
    start = first_token
    end = first_token
    for segment in segments:
        end += len(segment.tokens)
        while end - start >= _MIN_BLOCK_QUERIES:
            stop = min(start + _MAX_BLOCK_QUERIES, end)
            yield slice(start, stop)
            start = stop
    if end > start:
        yield slice(start, end)


def uses_matmul_attention(device: torch.device, dtype: torch.dtype) -> bool:
    """In bfloat16 on a CPU, plain matrix products are three times as fast as the fused kernel."""
    return device.type == "cpu" and dtype == torch.bfloat16


def _attend(
    queries: Tensor,  # [KV, G, T, D]
    keys: Tensor,  # [KV, S, D]
    values: Tensor,  # [KV, S, D]
    bias: Tensor,  # [T, S], or on a GPU [G, T, S]
    scale: float,
) -> Tensor:  # [KV, G, T, D]
    if uses_matmul_attention(queries.device, queries.dtype):
        return _MatmulAttention.apply(queries, keys, values, bias, scale)
    if not queries.is_cpu:
        return _attend_on_gpu(queries, keys, values, bias, scale)
    group_size = queries.shape[1]
    keys = keys[:, None].expand(-1, group_size, -1, -1)
    values = values[:, None].expand(-1, group_size, -1, -1)
    return scaled_dot_product_attention(queries, keys, values, attn_mask=bias, scale=scale)


def _attend_on_gpu(
    queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor, scale: float
) -> Tensor:
    """The G heads of a group become more queries of one head, so that no key is expanded.

    With keys expanded at stride 0, torch's CUDA kernel can give a query another row's mask
    (pytorch issue 191937).
    """
    rows = queries.flatten(1, 2)  # [KV, G * T, D]
    with sdpa_kernel(_GPU_BACKENDS):
        output = scaled_dot_product_attention(
            rows[None], keys[None], values[None], attn_mask=bias.flatten(0, 1), scale=scale
        )
    return output[0].unflatten(1, queries.shape[1:3])


def _bias(mask: Array, *, group_size: int, like: Tensor) -> Tensor:
    """0 where the mask [T, S] is true, and else -inf. On a GPU it is [G, T, S]."""
    is_hidden = torch.from_numpy(~mask).to(like.device)
    bias = like.new_zeros(mask.shape).masked_fill_(is_hidden, -torch.inf)
    if like.is_cpu:
        return bias
    # The kernel needs aligned rows, and would otherwise keep a padded copy for every layer.
    keys = mask.shape[1]
    return pad(bias, (0, -keys % 16)).repeat(group_size, 1, 1)[..., :keys]


def _attention_weights(queries: Tensor, keys: Tensor, bias: Tensor) -> Tensor:
    """From scaled queries [KV, G * T, D] to [KV, G * T, S]."""
    scores = torch.bmm(queries, keys.mT)
    scores.view(len(keys), -1, *bias.shape).add_(bias)
    return scores.softmax(-1)


class _MatmulAttention(torch.autograd.Function):
    """Attention from matrix products. To save memory, the backward pass recomputes the weights."""

    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor, scale: float
    ) -> Tensor:
        scaled_queries = (queries * scale).flatten(1, 2).contiguous()  # [KV, G * T, D]
        keys = keys.contiguous()
        values = values.contiguous()
        ctx.save_for_backward(scaled_queries, keys, values, bias)
        ctx.scale = scale
        weights = _attention_weights(scaled_queries, keys, bias)
        return torch.bmm(weights, values).view(queries.shape)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        scaled_queries, keys, values, bias = ctx.saved_tensors
        weights = _attention_weights(scaled_queries, keys, bias)  # [KV, G * T, S]
        grad_rows = grad_output.flatten(1, 2).contiguous()  # [KV, G * T, D]
        grad_scores = softmax_backward(torch.bmm(grad_rows, values.mT), output=weights)
        grad_queries = torch.bmm(grad_scores, keys).mul_(ctx.scale).view(grad_output.shape)
        grad_keys = torch.bmm(grad_scores.mT, scaled_queries)
        grad_values = torch.bmm(weights.mT, grad_rows)
        return grad_queries, grad_keys, grad_values, None, None


def _widened(heads: Tensor, features: int) -> Tensor:
    if heads.shape[-1] == features:
        return heads
    return pad(heads, (0, features - heads.shape[-1]))


def _with_sink_key(
    queries: Tensor, keys: Tensor, values: Tensor, *, sinks: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Add a last key, with a value of 0, whose score is each head's sink.

    Only that key has the first of some new features, and there each query holds its sink. So any
    attention kernel computes the sinks and their gradients.
    """
    new_features = queries.new_zeros(*queries.shape[:2], _SINK_FEATURES)
    new_features[..., 0] = sinks[:, None] / scale
    one_more = (0, _SINK_FEATURES, 0, 1)
    keys = pad(keys, one_more)
    keys[:, -1, -_SINK_FEATURES] = 1
    return torch.cat([queries, new_features], dim=-1), keys, pad(values, one_more)


@dataclass(frozen=True, slots=True, kw_only=True)
class _Plan:
    """What each block of queries attends to, in the layers that have one window."""

    key_indices: Tensor  # each block's keys, end to end
    biases: list[Tensor]  # [T, S] for each block; -inf hides a key from a query


class TreeAttention:
    """The attention of one pass over `segments`.

    They may descend from the `trunk`, whose keys and values are in `trunk_cache`. The pass leaves
    its own keys and values in `cache`.
    """

    def __init__(
        self,
        layout: Layout,
        segments: Sequence[Segment],
        *,
        trunk: Sequence[Segment],
        trunk_cache: KVCache,
    ) -> None:
        self._layout = layout
        self._trunk_cache = trunk_cache
        self.cache: KVCache = {}
        self._plans: dict[tuple[Window | None, int, bool], _Plan] = {}
        self._segments = segments
        self._trunk = trunk
        self._recurrence: TreeRecurrence | None = None

        # Segments and tokens are numbered through the trunk, and then through this pass.
        all_segments = [*trunk, *segments]
        numbers: dict[Segment, int] = {}
        self._sees = np.eye(len(all_segments), dtype=bool)  # [i, j]: j is i or an ancestor of i
        lengths = []
        positions = []
        for number, segment in enumerate(all_segments):
            numbers[segment] = number
            if segment.parent:
                self._sees[number] |= self._sees[numbers[segment.parent]]
            lengths.append(len(segment.tokens))
            positions.append(segment.start + np.arange(len(segment.tokens)))
        self._segment_of_token = np.repeat(np.arange(len(all_segments)), lengths)
        self._position_of_token = np.concatenate(positions)
        self._first_token = sum(lengths[: len(trunk)])
        self._blocks = list(_query_blocks(segments, first_token=self._first_token))

    def _visible(self, block: slice, window: Window | None) -> tuple[Array, Array]:
        """The S keys that any query of a block sees, and a mask [T, S] of which sees which."""
        query_segments = self._segment_of_token[block]  # [T]
        seen_segments = self._sees[query_segments[0] : query_segments[-1] + 1].max(axis=0)
        keys = np.flatnonzero(seen_segments[self._segment_of_token[: block.stop]])

        distance = self._position_of_token[block, None] - self._position_of_token[keys]
        mask = self._sees[np.ix_(query_segments, self._segment_of_token[keys])] & (distance >= 0)
        if window:
            first_visible = window.first_visible(self._position_of_token[block, None])
            mask &= self._position_of_token[keys] >= first_visible
        is_seen = mask.any(axis=0)
        return keys[is_seen], mask.compress(is_seen, axis=1)

    def _plan(self, layer: AttentionLayer, *, has_sinks: bool, like: Tensor) -> _Plan:
        kind = (layer.window, layer.group_size, has_sinks)
        if kind not in self._plans:
            key_indices = []
            biases = []
            for block in self._blocks:
                keys, mask = self._visible(block, layer.window)
                if has_sinks:  # every query sees the key after the last token's
                    keys = np.append(keys, len(self._position_of_token))
                    mask = np.pad(mask, ((0, 0), (0, 1)), constant_values=True)
                key_indices.append(keys)
                biases.append(_bias(mask, group_size=layer.group_size, like=like))
            self._plans[kind] = _Plan(
                key_indices=torch.from_numpy(np.concatenate(key_indices)).to(like.device),
                biases=biases,
            )
        return self._plans[kind]

    def recur(self, net: DeltaNet, qkv: Tensor, strength: Tensor, step: Tensor) -> Tensor:
        """A `Recur` for this pass."""
        if self._recurrence is None:
            self._recurrence = TreeRecurrence(self._segments, trunk=self._trunk, device=qkv.device)
        trunk_state = None
        if self._trunk_cache:
            trunk_state = DeltaState(*self._trunk_cache[net.index])
        recurrence = Recurrence(net, qkv, strength, step)
        if state := self._recurrence(net, recurrence, trunk_state):
            self.cache.setdefault(net.index, state)
        return recurrence.output

    def __call__(
        self, layer: int, queries: Tensor, keys: Tensor, values: Tensor, sinks: Tensor | None
    ) -> Tensor:
        """From queries [KV * G, T, D], and keys and values [KV, T, D], to [T, KV * G, D]."""
        layout = self._layout.attention[layer]
        if layout.temperature:
            positions = torch.from_numpy(self._position_of_token[self._first_token :])
            queries = layout.temperature.apply(queries, positions.to(queries.device))
        queries = queries.to(values.dtype)
        keys = keys.to(values.dtype)
        # Under gradient checkpointing each layer runs twice, and the first run is the one to keep.
        self.cache.setdefault(layer, (keys, values))
        if self._trunk_cache:
            trunk_keys, trunk_values = self._trunk_cache[layer]
            keys = torch.cat([trunk_keys.to(keys.dtype), keys], dim=1)
            values = torch.cat([trunk_values.to(values.dtype), values], dim=1)

        value_dim = values.shape[-1]
        queries, keys, values = (
            _widened(part, layout.head_dim) for part in (queries, keys, values)
        )
        if sinks is not None:
            queries, keys, values = _with_sink_key(
                queries, keys, values, sinks=sinks, scale=layout.scale
            )

        plan = self._plan(layout, has_sinks=sinks is not None, like=queries)
        query_counts = [bias.shape[-2] for bias in plan.biases]
        key_counts = [bias.shape[-1] for bias in plan.biases]
        grouped = queries.unflatten(0, (layout.kv_heads, layout.group_size))  # [KV, G, T, D]
        blocks = zip(
            grouped.split(query_counts, dim=2),
            keys.index_select(1, plan.key_indices).split(key_counts, dim=1),
            values.index_select(1, plan.key_indices).split(key_counts, dim=1),
            plan.biases,
            strict=True,
        )
        outputs = []
        for block_queries, block_keys, block_values, bias in blocks:
            output = _attend(block_queries, block_keys, block_values, bias, layout.scale)
            outputs.append(output.permute(2, 0, 1, 3))  # [T, KV, G, D]
        return torch.cat(outputs).flatten(1, 2)[..., :value_dim]


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """Adapts the pass's `TreeAttention` to transformers, whose tensors have a batch axis."""
    layer = layer_index(module)
    if layer is None:
        raise UnsupportedModel("its attention modules do not say which layer they are in")
    output = _tree_of(options)(layer, query[0], key[0], value[0], sinks=attention_sinks(options))
    return output[None], None


def _delta_net(net: DeltaNet, hidden_states: Tensor, **options: Any) -> Tensor:
    return delta_net_forward(net, _tree_of(options).recur, hidden_states)


def _tree_of(options: dict[str, Any]) -> TreeAttention:
    if "tree" not in options:
        raise UnsupportedModel("its layers do not pass extra arguments on to their attention")
    return options["tree"]


@contextmanager
def tree_attention(model: Any) -> Iterator[None]:
    """Inside the block, the model's forward pass takes a `TreeAttention` as `tree`.

    With gradient checkpointing, the backward pass must be inside the block too.
    """
    forwards = {module: partial(_delta_net, net) for module, net in delta_nets(model).items()}
    with (
        custom_attention(model, _ATTENTION_NAME, _attention),
        replaced_forwards(forwards),
        without_query_temperature(tempered_modules(model)),
    ):
        yield

"""Attention over a tree of segments, for transformers' attention interface, with gradients."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from cuelab.core.stats import Array
from cuelab.engines.embedded.layout import Layout, attending
from cuelab.training.packing import Segment

_NAME = "cuelab-tree"
_FEWEST, _MOST = 64, 1024  # queries in one call
Held = dict[int, tuple[Tensor, Tensor]]  # by layer: keys and values [KV heads, T, D]


def _blocks(lengths: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Small segments are joined and long ones are cut."""
    start = end = 0
    for length in lengths:
        end += length
        while end - start >= _FEWEST:
            yield start, (start := min(start + _MOST, end))
    if end > start:
        yield start, end


def _fused(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float) -> Tensor:
    """q is [KV heads, group, T, D], k and v are [KV heads, S, D], and bias is [T, S]."""
    k, v = (x[:, None].expand(-1, q.shape[1], -1, -1) for x in (k, v))
    return scaled_dot_product_attention(q, k, v, bias, scale=scale)


class _ByProducts(torch.autograd.Function):
    """The same from matrix products, which in bfloat16 on a CPU are three times as fast."""

    @staticmethod
    def _weights(q: Tensor, k: Tensor, bias: Tensor) -> Tensor:
        scores = torch.bmm(q, k.mT)
        scores.view(len(k), -1, *bias.shape).add_(bias)
        return scores.softmax(-1)

    @staticmethod
    def forward(
        context: Any, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, scale: float
    ) -> Tensor:
        shape, context.scale = q.shape, scale
        q, k, v = (q * scale).flatten(1, 2).contiguous(), k.contiguous(), v.contiguous()
        context.save_for_backward(q, k, v, bias)
        return torch.bmm(_ByProducts._weights(q, k, bias), v).view(shape)

    @staticmethod
    def backward(context: Any, pull: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, bias = context.saved_tensors
        weights, rows = _ByProducts._weights(q, k, bias), pull.flatten(1, 2).contiguous()
        scores = torch._softmax_backward_data(torch.bmm(rows, v.mT), weights, -1, weights.dtype)
        of_q = torch.bmm(scores, k).mul_(context.scale).view(pull.shape)
        return of_q, torch.bmm(scores.mT, q), torch.bmm(weights.mT, rows), None, None


class TreeAttention:
    """For one pass over `segments`, after the `earlier` ones whose keys and values are `held`."""

    def __init__(
        self, layout: Layout, segments: Sequence[Segment], earlier: Sequence[Segment], held: Held
    ) -> None:
        self._layout, self._held, self.made = layout, held, Held()
        every = [*earlier, *segments]
        number = {segment: n for n, segment in enumerate(every)}
        self._sees = np.eye(len(every), dtype=bool)  # itself and its ancestors
        for n, segment in enumerate(every):
            self._sees[n] |= self._sees[number[segment.parent]] if segment.parent else False
        self._owner = np.repeat(np.arange(len(every)), [len(s.tokens) for s in every])
        self._position = np.concatenate([s.start + np.arange(len(s.tokens)) for s in every])
        before = sum(len(segment.tokens) for segment in earlier)
        spans = _blocks([len(segment.tokens) for segment in segments])
        self._queries = [slice(before + start, before + end) for start, end in spans]
        self._plans: dict[int | None, tuple[Tensor, list[Tensor]]] = {}

    def _visible(self, queries: slice, window: int | None) -> tuple[Array, Array]:
        """The keys that any of these queries sees, and which sees which."""
        owners, sees = self._owner[queries], self._sees
        keys = np.flatnonzero(sees[owners[0] : owners[-1] + 1].max(0)[self._owner[: queries.stop]])
        behind = self._position[queries, None] - self._position[keys]
        mask = (
            sees[np.ix_(owners, self._owner[keys])] & (behind >= 0) & (behind < (window or 2**31))
        )
        return keys[mask.any(0)], mask.compress(mask.any(0), 1)

    def _plan(self, window: int | None, like: Tensor) -> tuple[Tensor, list[Tensor]]:
        if window not in self._plans:
            keys, masks = zip(
                *(self._visible(block, window) for block in self._queries), strict=True
            )
            biases = [torch.from_numpy(np.where(m, np.float32(0), -np.inf)).to(like) for m in masks]
            self._plans[window] = torch.from_numpy(np.concatenate(keys)).to(like.device), biases
        return self._plans[window]

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """From [heads, T, D] to [T, heads, D]."""
        q, k, layout = q.to(v.dtype), k.to(v.dtype), self._layout
        self.made.setdefault(layer, (k, v))  # gradient checkpointing comes by twice
        if self._held:
            k, v = (
                torch.cat([old.to(new.dtype), new], 1)
                for old, new in zip(self._held[layer], (k, v), strict=True)
            )
        keys, biases = self._plan(layout.windows[layer], q)
        queries = q.unflatten(0, (layout.kv_heads, layout.group)).split([len(b) for b in biases], 2)
        ks, vs = (x.index_select(1, keys).split([b.shape[1] for b in biases], 1) for x in (k, v))
        on_cpu = q.device.type == "cpu" and q.dtype == torch.bfloat16
        attend = _ByProducts.apply if on_cpu else _fused
        blocks = zip(queries, ks, vs, biases, strict=True)
        results = [attend(*block, layout.scales[layer]).permute(2, 0, 1, 3) for block in blocks]
        return torch.cat(results).flatten(1, 2)


def _attention(
    module: Any, q: Tensor, k: Tensor, v: Tensor, _: Any, **options: Any
) -> tuple[Tensor, None]:
    return options["tree"](module.layer_idx, q[0], k[0], v[0])[None], None


def tree_attention(model: Any) -> AbstractContextManager[None]:
    """Within it, forward passes take `tree=`. Checkpointed backward passes belong in it too."""
    return attending(model, _NAME, _attention)

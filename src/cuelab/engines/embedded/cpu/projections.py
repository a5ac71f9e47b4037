"""Several linear modules on one input as one product, with their LoRA updates left unmerged.

Merged into 16-bit weights, much of a small update would be rounded away. So the updates of all the
modules are stacked into two more, narrow products, whose result is added to the main one.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from cuelab.engines.embedded.cpu.buffers import Array, as_tensor, round_up
from cuelab.engines.embedded.cpu.cache import CpuCache
from cuelab.engines.embedded.cpu.linear import NO_ARRAY, PackedLinear
from cuelab.engines.embedded.cpu.simd import LANES
from cuelab.engines.internals.transformers_internals import active_lora_updates, is_plain_lora


def can_pack(module: Any) -> bool:
    return type(module) is nn.Linear or is_plain_lora(module)


def _bias(module: Any) -> Tensor:
    if module.bias is None:
        return module.weight.new_zeros(len(module.weight))
    return module.bias


def _lora_factors(module: Any) -> tuple[Tensor, Tensor]:
    """LoRA's A [rank, inputs] and scaled B [outputs, rank]. With no update, the rank is 0."""
    outputs, inputs = module.weight.shape
    downs = [torch.zeros(0, inputs)]
    ups = [torch.zeros(outputs, 0)]
    for update in active_lora_updates(module):
        downs.append(update.down.float())
        ups.append(update.up.float() * update.scale)
    return torch.cat(downs), torch.cat(ups, dim=1)


def _join_outputs(parts: Sequence[Tensor], *, gated: bool) -> Tensor:
    """Join the modules' weights or biases along their first axis, which is the outputs."""
    if gated:  # `PackedLinear.gated_into` wants 16 outputs of the gate, then 16 of `up`, and so on
        in_vectors = [part.unflatten(0, (-1, LANES)) for part in parts]
        return torch.stack(in_vectors, dim=1).flatten(0, 2)
    if len(parts) == 1:
        return parts[0]  # without a copy
    return torch.cat(list(parts))


class Projections:
    """The outputs of these modules side by side. With `gated`, they are an MLP's gate and up."""

    @torch.no_grad()
    def __init__(self, cache: CpuCache, modules: Sequence[Any], *, gated: bool = False) -> None:
        self._cache = cache
        self._main = PackedLinear(
            weight=_join_outputs([module.weight for module in modules], gated=gated),
            bias=_join_outputs([_bias(module) for module in modules], gated=gated),
        )
        self.inputs = self._main.inputs
        self.width = self._main.width

        self._lora: tuple[PackedLinear, PackedLinear] | None = None
        downs, ups = zip(*map(_lora_factors, modules), strict=True)
        rank = sum(map(len, downs))
        if rank:
            padding = round_up(rank, LANES) - rank
            down = pad(torch.cat(downs), (0, 0, 0, padding))  # [padded rank, inputs]
            up = pad(torch.block_diag(*ups), (0, padding))  # [outputs, padded rank]
            up = _join_outputs(up.split([len(part) for part in ups]), gated=gated)
            dtype = modules[0].weight.dtype
            self._lora = (
                PackedLinear(down.to(dtype), bias=None),
                PackedLinear(up.to(dtype), bias=None),
            )

    def _plus_lora(self, x: Array, residual: Array) -> Array:
        if self._lora is None:
            return residual
        down, up = self._lora
        scratch = self._cache.scratch
        shape = (len(x), down.width)
        low_rank = down.into(x, out=scratch("low rank", shape))
        rounded = scratch("rounded low rank", shape, self._cache.array_dtype)
        as_tensor(rounded).copy_(as_tensor(low_rank))
        return up.into(rounded, out=scratch("update", (len(x), self.width)), residual=residual)

    def into(self, x: Array, out: Array, residual: Array = NO_ARRAY) -> Array:
        """As `PackedLinear.into`."""
        return self._main.into(x, out, residual=self._plus_lora(x, residual))

    def gated_into(self, x: Array, out: Array) -> Array:
        """As `PackedLinear.gated_into`."""
        return self._main.gated_into(x, out, residual=self._plus_lora(x, NO_ARRAY))

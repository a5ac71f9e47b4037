"""Several linear modules on one input as one product, with their LoRA updates unmerged.

Merged into 16-bit weights, much of a small update would be rounded away.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cuelab.engines.embedded.cpu.buffers import Array, as_tensor, round_up
from cuelab.engines.embedded.cpu.cache import CpuCache
from cuelab.engines.embedded.cpu.linear import NOTHING, PackedLinear
from cuelab.engines.embedded.cpu.simd import LANES


def _is_plain_lora(module: Any) -> bool:
    kind = type(module)
    if (kind.__module__, kind.__name__) != ("peft.tuners.lora.layer", "Linear"):
        return False
    unusual = module.lora_variant or any(module.lora_bias.values()) or module.merged
    return type(module.base_layer) is nn.Linear and not unusual


def can_pack(module: Any) -> bool:
    return type(module) is nn.Linear or _is_plain_lora(module)


def adapter_state(module: Any) -> Any:
    """What decides a module's update, beside its weights."""
    if not _is_plain_lora(module):
        return None
    return module.disable_adapters, [*module.active_adapters], dict(module.scaling)


def _factors(module: Any) -> tuple[Tensor, Tensor]:
    """A [rank, inputs] and scaled B [outputs, rank]. The rank is 0 where there is no update."""
    outputs, inputs = module.weight.shape
    down, up = [torch.zeros(0, inputs)], [torch.zeros(outputs, 0)]
    if type(module) is not nn.Linear and not module.disable_adapters:
        for name in (name for name in module.active_adapters if name in module.lora_A):
            down.append(module.lora_A[name].weight.float())
            up.append(module.lora_B[name].weight.float() * module.scaling[name])
    return torch.cat(down), torch.cat(up, 1)


class Projections:
    """`gated` alternates the panels of a gate and an up projection."""

    @torch.no_grad()
    def __init__(self, cache: CpuCache, modules: Sequence[Any], *, gated: bool = False) -> None:
        def join(parts: Sequence[Tensor]) -> Tensor:
            if gated:
                return torch.stack([p.unflatten(0, (-1, LANES)) for p in parts], 1).flatten(0, 2)
            return torch.cat(list(parts)) if len(parts) > 1 else parts[0]

        biases = [m.weight.new_zeros(len(m.weight)) if m.bias is None else m.bias for m in modules]
        self._main = PackedLinear(join([m.weight for m in modules]), join(biases))
        self.inputs, self.width, self._cache = self._main.inputs, self._main.width, cache
        self._update = None
        downs, ups = zip(*map(_factors, modules), strict=True)
        if rank := sum(map(len, downs)):
            spare, dtype = round_up(rank, LANES) - rank, modules[0].weight.dtype
            down = nn.functional.pad(torch.cat(downs), (0, 0, 0, spare))
            up = nn.functional.pad(torch.block_diag(*ups), (0, spare))
            up = join(up.split([len(part) for part in ups]))
            self._update = PackedLinear(down.to(dtype), None), PackedLinear(up.to(dtype), None)

    def _with_update(self, x: Array, residual: Array) -> Array:
        if self._update is None:
            return residual
        (down, up), scratch = self._update, self._cache.scratch
        narrow = scratch("narrow", (len(x), down.width), self._cache.storage)
        as_tensor(narrow).copy_(as_tensor(down.into(x, scratch("ranks", narrow.shape))))
        return up.into(narrow, scratch("update", (len(x), self.width)), residual)

    def into(self, x: Array, out: Array, residual: Array = NOTHING) -> Array:
        return self._main.into(x, out, self._with_update(x, residual))

    def gated_into(self, x: Array, out: Array) -> Array:
        return self._main.gated_into(x, out, self._with_update(x, NOTHING))

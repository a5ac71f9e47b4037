"""Which of a model's modules run as kernels, kept in step with the model's weights."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from cuelab.engines.embedded.cpu.buffers import Array
from cuelab.engines.embedded.cpu.cache import CpuCache
from cuelab.engines.embedded.cpu.layer import FusedLayer, Rotations, can_fuse
from cuelab.engines.embedded.cpu.linear import PackedLinear
from cuelab.engines.embedded.cpu.projections import adapter_state
from cuelab.engines.embedded.cpu.simd import kernel

Swaps = dict[nn.Module, Callable[..., Any]]


@kernel
def _checksum(data: Array) -> int:
    total = np.uint64(0)
    for i in range(len(data)):
        total += np.uint64(data[i]) * np.uint64(np.uint32(i * 2654435761) | np.uint32(1))
    return total  # type: ignore[return-value]


def checksums(model: nn.Module) -> list[int]:
    """One for each parameter. torch's version counters miss writes through `.data`."""
    arrays = (p.detach().cpu().reshape(-1).view(torch.uint8).numpy() for p in model.parameters())
    return [int(_checksum(data if len(data) % 4 else data.view(np.uint32))) for data in arrays]


def _state(model: nn.Module) -> list[Any]:
    """Changes whenever the swaps would."""
    hooked = [(id(m), bool(m._forward_hooks or m._forward_pre_hooks)) for m in model.modules()]
    return [*hooked, *map(adapter_state, model.modules()), *checksums(model)]


class KernelSwaps:
    """Replacements for the `forward` of a model's layers, or else of its linear modules."""

    def __init__(self, model: Any, cache: CpuCache) -> None:
        self._model, self._cache = model, cache
        self._state: list[Any] = []
        self._swaps: Swaps = {}

    def current(self) -> Swaps:
        if (state := _state(self._model)) != self._state:
            self._swaps.clear()  # free the old copies first
            self._swaps, self._state = self._pack(), state
        return self._swaps

    def _pack(self) -> Swaps:
        model, cache, swaps = self._model, self._cache, Swaps()
        head = model.get_output_embeddings()
        layers = [module for module in model.modules() if can_fuse(module)]
        modules = list(model.modules())
        # Fused layers hand float32 on, so they are all or nothing.
        if len(layers) == cache.layout.layers and type(head) is nn.Linear:
            rotations = Rotations()
            swaps = {layer: FusedLayer(layer, cache, rotations) for layer in layers}
            modules = [head]
        for module in modules:
            if type(module) in (nn.Linear, Conv1D):
                weight = module.weight.T if type(module) is Conv1D else module.weight
                if weight.dtype == model.dtype and weight.shape[1] % 2 == 0:
                    linear = PackedLinear(weight, module.bias)
                    swaps[module] = self._as_head(linear) if module is head else linear
        return swaps

    def _as_head(self, linear: PackedLinear) -> Callable[[Tensor], Tensor]:
        """Logits stay in float32, in a buffer that the next step overwrites."""

        def forward(x: Tensor) -> Tensor:
            shape = (x.numel() // linear.inputs, linear.width)
            return linear.as_float(x, self._cache.scratch("logits", shape))

        return forward

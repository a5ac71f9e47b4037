"""Which of a model's modules run as kernels, kept in step with the model's weights.

The kernels work on packed copies of the weights. Between calls the model may be trained, or get
hooks or adapters, so each call compares a fingerprint of the model and packs again if it differs.
Weights that are unchanged in their file are held only as the packed copy; see `mapped`.
"""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from cuelab.engines.embedded.cpu.buffers import Array
from cuelab.engines.embedded.cpu.cache import CpuCache
from cuelab.engines.embedded.cpu.layer import FusedLayer, can_fuse
from cuelab.engines.embedded.cpu.linear import PackedLinear
from cuelab.engines.embedded.cpu.mapped import MappedWeights
from cuelab.engines.embedded.cpu.rope import RotaryTables
from cuelab.engines.embedded.cpu.simd import kernel
from cuelab.engines.embedded.cpu.states import CpuStates
from cuelab.engines.internals.interface import BrokenInterface
from cuelab.engines.internals.torch_internals import (
    Forwards,
    check_forward_hooks,
    check_replaced_forwards,
    has_forward_hooks,
)
from cuelab.engines.internals.transformers_internals import (
    active_lora_updates,
    is_plain_lora,
    llama_layers,
)

log = logging.getLogger(__name__)


@kernel
def _checksum(data: Array) -> int:
    """A sum with a different odd weight for each position, so any one changed value changes it."""
    total = np.uint64(0)
    for i in range(len(data)):
        total += np.uint64(data[i]) * np.uint64(np.uint32(i * 2654435761) | np.uint32(1))
    return total  # type: ignore[return-value]


def _checksum_of(parameter: Tensor) -> int:
    data = parameter.detach().cpu().reshape(-1).view(torch.uint8).numpy()
    if len(data) % 4 == 0:
        data = data.view(np.uint32)
    return int(_checksum(data))


def checksums(model: nn.Module) -> list[int]:
    """One for each parameter. torch's own version counters miss writes through `.data`."""
    return [_checksum_of(parameter) for parameter in model.parameters()]


class KernelSwaps:
    """Replacements for the `forward` of a model's decoder layers, or else of its linear modules."""

    def __init__(self, model: Any, cache: CpuCache, states: CpuStates | None) -> None:
        check_replaced_forwards()
        self._model = model
        self._cache = cache
        self._states = states
        self._may_fuse = True
        self._fingerprint: list[Any] = []  # of the model that `_forwards` were made for
        self._forwards: Forwards = {}

    def current(self) -> Forwards:
        """The replacements for the model as it is now."""
        try:
            self._refresh()
        except BrokenInterface as error:  # only fusing looks inside the layers
            self.stop_fusing()
            self.warn_unfused(error)
            self._refresh()
        return self._forwards

    def has_fused_layers(self) -> bool:
        return any(isinstance(forward, FusedLayer) for forward in self._forwards.values())

    def stop_fusing(self) -> None:
        """From the next call on, the model runs its own layers around the kernels."""
        self._may_fuse = False
        self._fingerprint = []

    @staticmethod
    def warn_unfused(reason: BrokenInterface) -> None:
        log.warning("%s For now, the layers run unfused, which is slower.", reason)

    def _refresh(self) -> None:
        mapped = MappedWeights(self._model)
        mapped.give_up_pages()
        fingerprint = self._take_fingerprint(mapped)
        self._mapped = mapped  # their addresses stand for them in the fingerprint
        if fingerprint != self._fingerprint:
            self._forwards.clear()  # free the old copies of the weights first
            self._fingerprint = []
            self._forwards = self._pack()
            self._fingerprint = fingerprint

    def _take_fingerprint(self, mapped: MappedWeights) -> list[Any]:
        """Everything that the replacements depend on."""
        fingerprint: list[Any] = []
        for parameter in self._model.parameters():
            if parameter in mapped:
                fingerprint.append(("in its file", parameter.data_ptr()))
            else:
                fingerprint.append(_checksum_of(parameter))
        for module in self._model.modules():
            fingerprint.append(id(module))
            if self._may_fuse:
                fingerprint.append((has_forward_hooks(module), is_plain_lora(module)))
                for update in active_lora_updates(module):
                    fingerprint.append((update.name, update.scale))
        return fingerprint

    def _pack(self) -> Forwards:
        head = self._model.get_output_embeddings()
        forwards: Forwards = {}
        if self._may_fuse and type(head) is nn.Linear:
            forwards = self._fuse_layers()
        remaining = [head] if forwards else self._model.modules()
        for module in remaining:
            linear = self._pack_linear(module)
            if linear is None:
                continue
            if module is head:
                forwards[module] = self._as_head(linear)
            else:
                forwards[module] = linear
            self._mapped.give_up_pages()
        return forwards

    def _fuse_layers(self) -> Forwards:
        """A fused layer hands float32 to the next one, so either all are fused or none is."""
        check_forward_hooks()
        layers = llama_layers(self._model)
        if len(layers) != self._cache.layout.layers:
            return {}
        if not all(can_fuse(module, layer, self._states) for module, layer in layers.items()):
            return {}
        rotary = RotaryTables()
        forwards: Forwards = {}
        for module, layer in layers.items():
            forwards[module] = FusedLayer(
                layer, cache=self._cache, states=self._states, rotary=rotary
            )
            self._mapped.give_up_pages()
        return forwards

    def _pack_linear(self, module: Any) -> PackedLinear | None:
        """None unless this is a plain linear module that the kernel can take."""
        if type(module) is nn.Linear:
            weight: Tensor = module.weight
        elif type(module) is Conv1D:  # GPT-2's linear layer, whose weight is transposed
            weight = module.weight.T
        else:
            return None
        if weight.dtype != self._model.dtype or weight.shape[1] % 2 != 0:
            return None
        return PackedLinear(weight, module.bias)

    def _as_head(self, linear: PackedLinear) -> Callable[[Tensor], Tensor]:
        """Logits stay in float32, in a buffer that the next step overwrites."""

        def forward(hidden: Tensor) -> Tensor:
            rows = hidden.numel() // linear.inputs
            return linear.as_float(hidden, out=self._cache.scratch("logits", (rows, linear.width)))

        return forward

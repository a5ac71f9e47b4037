"""The recurrent states of the running sequences on the CPU, and the calls into their kernels.

See `torch_states` for slots. The system commits a slot's memory when it is first used.
"""

import numpy as np
import torch
from torch import Tensor

from cuelab.engines.embedded.cpu import delta_rule, simd
from cuelab.engines.embedded.cpu.buffers import Array, Scratch, aligned_zeros, as_array, as_tensor
from cuelab.engines.embedded.cpu.simd import LANES
from cuelab.engines.embedded.layout import Layout
from cuelab.engines.embedded.spans import Batch
from cuelab.engines.internals.delta_net import DeltaNet


def fits_kernels(layout: Layout) -> bool:
    """The kernels take heads of whole vectors."""
    shapes = layout.recurrent.values()
    return all(shape.key_dim % LANES == 0 and shape.value_dim % LANES == 0 for shape in shapes)


class RecurrentWeights:
    """One net's `DeltaWeights` as arrays."""

    def __init__(self, net: DeltaNet) -> None:
        weights = net.weights()
        self.index = net.index
        self.convolution = as_array(weights.convolution)
        self.rate = as_array(weights.rate)
        self.step_bias = as_array(weights.step_bias)


class CpuStates:
    """Stores the states and advances them. Call `begin`, then `recur` for each layer."""

    def __init__(self, layout: Layout, *, slots: int) -> None:
        self._shapes = layout.recurrent
        self._scratch = Scratch()
        self._histories: dict[int, Array] = {}
        self._matrices: dict[int, Array] = {}
        for layer, shape in self._shapes.items():
            in_panels = (shape.value_heads, shape.value_dim // LANES, shape.key_dim, LANES)
            self._histories[layer] = aligned_zeros((slots, *shape.history), np.float32)
            self._matrices[layer] = aligned_zeros((slots, *in_panels), np.float32)

    def begin(self, batch: Batch) -> None:
        self._runs = batch.runs
        new_slots = batch.new_state_slots()
        for store in (*self._histories.values(), *self._matrices.values()):
            for source, target in batch.state_copies:
                store[target] = store[source]
            for slot in new_slots:
                store[slot] = 0

    def recur_projected(self, weights: RecurrentWeights, projected: Array) -> Array:
        """[T, N, Dv] from the outputs of qkv, strength and step, side by side in float32.

        It overwrites `projected`, and the next layer overwrites the result.
        """
        shape = self._shapes[weights.index]
        delta_rule.convolve(
            projected=projected,
            runs=self._runs,
            weight=weights.convolution,
            history=self._histories[weights.index],
            threads=simd.threads(),
        )
        out = self._scratch("out", (len(projected), shape.value_heads, shape.value_dim))
        delta_rule.recur(
            projected=projected,
            runs=self._runs,
            key_heads=shape.key_heads,
            rate=weights.rate,
            step_bias=weights.step_bias,
            matrices=self._matrices[weights.index],
            out=out,
            threads=simd.threads(),
        )
        return out

    def recur(self, net: DeltaNet, qkv: Tensor, strength: Tensor, step: Tensor) -> Tensor:
        """A `Recur` for this step's runs."""
        projected = torch.cat([qkv, strength, step], dim=1).float()
        return as_tensor(self.recur_projected(RecurrentWeights(net), as_array(projected)))

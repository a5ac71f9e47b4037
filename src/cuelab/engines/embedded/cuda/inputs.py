"""A step's arrays on the device, at addresses that stay the same from step to step.

A CUDA graph replays its kernels on the addresses that they had when it was captured. So each array
has a buffer with room to spare, and graphs are captured again only when a buffer has to move.
"""

from collections.abc import Hashable

import torch
from torch import Tensor

from cuelab.engines.embedded.cpu.buffers import Array

_LEAST_SIZE = 2**16
_GROWTH = 2


class Buffers:
    """Flat tensors by name. `moves` counts the times that any was allocated."""

    def __init__(self, device: torch.device) -> None:
        self.moves = 0
        self._device = device
        self._buffers: dict[Hashable, Tensor] = {}

    def __getitem__(self, name: Hashable) -> Tensor:
        return self._buffers[name]

    def reserve(self, name: Hashable, size: int, dtype: torch.dtype) -> Tensor:
        """The whole buffer, which has at least this size."""
        if name not in self._buffers or len(self._buffers[name]) < size:
            room = max(_GROWTH * size, _LEAST_SIZE)
            self._buffers[name] = torch.empty(room, dtype=dtype, device=self._device)
            self.moves += 1
        return self._buffers[name]

    def put(self, name: Hashable, values: Array) -> Tensor:
        """The flattened values, on the device."""
        source = torch.from_numpy(values).flatten()
        return self.reserve(name, len(source), source.dtype)[: len(source)].copy_(source)

    def release(self) -> None:
        self._buffers.clear()

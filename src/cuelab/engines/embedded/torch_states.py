"""The recurrent states of the running sequences, on any torch device.

The scheduler gives each branch a *slot*, which holds its state in every recurrent layer. Slots are
numbered from 0 and reused, so the store grows only with the most branches that ran at once.
"""

import numpy as np
import torch
from torch import Tensor

from cuelab.engines.embedded.cpu.buffers import Array
from cuelab.engines.embedded.delta_rule import DeltaState, Recurrence, pad_runs
from cuelab.engines.embedded.layout import Layout
from cuelab.engines.embedded.spans import RUN_LENGTH, RUN_SLOT, RUN_START, Batch
from cuelab.engines.internals.delta_net import DeltaNet

_MAX_GATHER_BYTES = 2**27  # of one layer's states that are copied out of the store for one call


class TorchStates:
    """Stores the states and advances them. Call `begin`, then `recur` for each layer."""

    def __init__(self, layout: Layout, *, slots: int, device: torch.device) -> None:
        self.slots = slots
        self._shapes = layout.recurrent
        self._device = device
        largest_state = max(4 * shape.state_size for shape in self._shapes.values())
        self._runs_per_call = max(1, _MAX_GATHER_BYTES // largest_state)
        self.release()

    def release(self) -> None:
        """Give the memory back. No state outlives a call of the engine."""
        self._allocated = 0
        self._stores: dict[int, DeltaState] = {}
        for layer, shape in self._shapes.items():
            self._stores[layer] = DeltaState(
                history=torch.zeros(0, *shape.history, device=self._device),
                matrices=torch.zeros(0, *shape.matrices, device=self._device),
            )

    def _grow(self, needed: int) -> None:
        """Layer by layer, so that only one layer's states exist twice."""
        size = min(max(needed, self._allocated * 3 // 2), self.slots)
        for layer, store in self._stores.items():
            parts = []
            for part in store:
                parts.append(torch.cat([part, part.new_zeros(size - len(part), *part.shape[1:])]))
            self._stores[layer] = DeltaState(*parts)
        self._allocated = size

    def _to_device(self, values: Array) -> Tensor:
        return torch.from_numpy(values).to(self._device)

    def begin(self, batch: Batch) -> None:
        slots = batch.runs[:, RUN_SLOT]
        if slots.max() >= self._allocated:
            self._grow(int(slots.max()) + 1)

        parts = [part for store in self._stores.values() for part in store]
        if batch.state_copies:
            sources, targets = self._to_device(np.array(batch.state_copies)).T
            for part in parts:
                part[targets] = part[sources]
        new_slots = batch.new_state_slots()
        if len(new_slots):
            to_clear = self._to_device(new_slots)
            for part in parts:
                part.index_fill_(0, to_clear, 0)

        groups = pad_runs(
            batch.runs[:, RUN_START],
            batch.runs[:, RUN_LENGTH],
            spare_row=len(batch.tokens),
            most_runs=self._runs_per_call,
            device=self._device,
        )
        self._calls = [(runs, self._to_device(slots[runs.members])) for runs in groups]

    def recur(self, net: DeltaNet, qkv: Tensor, strength: Tensor, step: Tensor) -> Tensor:
        """A `Recur` for this step's runs."""
        store = self._stores[net.index]
        recurrence = Recurrence(net, qkv, strength, step)
        for runs, slots in self._calls:
            before = DeltaState(history=store.history[slots], matrices=store.matrices[slots])
            after = recurrence.advance(runs, before)
            store.history[slots] = after.history
            store.matrices[slots] = after.matrices
        return recurrence.output

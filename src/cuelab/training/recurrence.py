"""Recurrent layers over a tree of segments (see `packing`), with gradients.

A segment goes on from the state in which its parent ended. So the tree is computed level by level,
and the gradients of all its children meet in the parent's last state.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from cuelab.engines.embedded.delta_rule import (
    DeltaState,
    PaddedRuns,
    Recurrence,
    empty_state,
    pad_runs,
)
from cuelab.engines.internals.delta_net import DeltaNet
from cuelab.training.packing import Segment


@dataclass(frozen=True, slots=True, kw_only=True)
class _Call:
    """Segments that are computed together."""

    runs: PaddedRuns
    segments: list[Segment]


class TreeRecurrence:
    """The recurrence of one pass over `segments`, which may descend from the `trunk`."""

    def __init__(
        self, segments: Sequence[Segment], *, trunk: Sequence[Segment], device: torch.device
    ) -> None:
        self._prompts = [segment for segment in segments if not segment.is_leaf]
        self._trunk = trunk
        depths: dict[Segment | None, int] = {}
        for segment in segments:
            depths[segment] = depths.get(segment.parent, -1) + 1
        depth_array = np.array(list(depths.values()))
        lengths = np.array([len(segment.tokens) for segment in segments])
        starts = np.cumsum(lengths) - lengths

        self._calls = []
        for depth in np.unique(depth_array):
            level = np.flatnonzero(depth_array == depth)
            for runs in pad_runs(
                starts[level],
                lengths[level],
                spare_row=int(lengths.sum()),
                most_runs=len(level),
                device=device,
            ):
                members = [segments[number] for number in level[runs.members]]
                self._calls.append(_Call(runs=runs, segments=members))

    def __call__(
        self, net: DeltaNet, recurrence: Recurrence, trunk_state: DeltaState | None
    ) -> DeltaState | None:
        """Advance `recurrence` through the tree, and return the state after each prompt segment.

        `trunk_state` is what this returned for the trunk.
        """
        device = self._calls[0].runs.tokens.device
        # Each segment's last state, with one row. None stands for the start of a sequence.
        states: dict[Segment | None, DeltaState] = {None: empty_state(net, 1, device)}
        if trunk_state:
            states.update(zip(self._trunk, _rows(trunk_state), strict=True))
        for call in self._calls:
            before = _joined([states[segment.parent] for segment in call.segments])
            after = recurrence.advance(call.runs, before)
            states.update(zip(call.segments, _rows(after), strict=True))
        if not self._prompts:
            return None
        return _joined([states[segment] for segment in self._prompts])


def _rows(state: DeltaState) -> list[DeltaState]:
    pairs = zip(state.history.split(1), state.matrices.split(1), strict=True)
    return [DeltaState(history=history, matrices=matrices) for history, matrices in pairs]


def _joined(states: Sequence[DeltaState]) -> DeltaState:
    histories = [state.history for state in states]
    matrices = [state.matrices for state in states]
    return DeltaState(history=torch.cat(histories), matrices=torch.cat(matrices))

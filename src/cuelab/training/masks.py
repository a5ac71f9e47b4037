"""The controls under which a rollout was sampled, as the trainer applies them.

The policy that is trained must be the one that sampled. So a ban masks the same logits at each
position here as it did there. A forced token had probability 1, which gives it no gradient.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cuelab.core.stats import Array
from cuelab.engines.embedded.masks import NOTHING, mask_rows
from cuelab.training.packing import Item


def is_forced(items: Sequence[Item]) -> Array:
    """[T], for the tokens of the completions, end to end."""
    flags = np.zeros(sum(len(item.completion) for item in items), bool)
    offset = 0
    for item in items:
        for start, end in item.forced:
            flags[offset + start : offset + end] = True
        offset += len(item.completion)
    return flags


@dataclass(frozen=True, slots=True, kw_only=True)
class TargetMasks:
    """For each of a pass's T targets: the tokens that were ruled out, and whether it was forced."""

    banned: Sequence[Array]
    forced: Array

    @classmethod
    def of(cls, items: Sequence[Item]) -> "TargetMasks | None":
        if not any(item.ban or item.forced for item in items):
            return None
        banned = []
        for item in items:
            if item.ban is None:
                banned += [NOTHING] * len(item.completion)
                continue
            state = item.ban.start(item.prompt)
            for token in item.completion:
                banned.append(item.ban.masked(state))
                state = item.ban.after(state, token)
        forced = is_forced(items)
        for position in np.flatnonzero(forced):
            banned[position] = NOTHING  # a masked target would give NaN in the backward pass
        return cls(banned=banned, forced=forced)

    def __getitem__(self, part: slice) -> "TargetMasks":
        return TargetMasks(banned=self.banned[part], forced=self.forced[part])

    def mask_logits(self, logits: Tensor) -> None:  # [T, V]
        """In place and outside autograd. A masked token has probability 0, and so no gradient."""
        mask_rows(logits.detach(), dict(enumerate(self.banned)))

    def without_forced(self, logprobs: Tensor) -> Tensor:  # [T]
        return logprobs.masked_fill(torch.from_numpy(self.forced).to(logprobs.device), 0.0)

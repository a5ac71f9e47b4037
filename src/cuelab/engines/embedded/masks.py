"""Rule tokens out, in place, in rows of logits. Samplers and the trainer all do it with this."""

import numpy as np
import torch
from torch import Tensor

from cuelab.core.stats import Array

NOTHING = np.empty(0, np.int64)


def mask_rows(logits: Tensor, masks: dict[int, Array]) -> None:
    """`masks` holds the tokens to rule out, by row of logits [B, V]."""
    rows = np.repeat(list(masks), [len(mask) for mask in masks.values()])
    tokens = np.concatenate(list(masks.values()))
    has_logit = tokens < logits.shape[1]
    places = torch.from_numpy(np.stack([rows[has_logit], tokens[has_logit]])).to(logits.device)
    logits[places[0], places[1]] = -torch.inf

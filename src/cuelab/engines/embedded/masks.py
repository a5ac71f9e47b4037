"""Apply each job's ban to a step's logits, before any token is drawn from them."""

import numpy as np
import torch
from torch import Tensor

from cuelab.core.stats import Array
from cuelab.engines.embedded.paged import Step
from cuelab.engines.embedded.scheduler import Job, Reader

_NOTHING = np.empty(0, np.int64)


@torch.inference_mode()
def _mask_rows(logits: Tensor, masks: dict[int, Array]) -> None:
    """`masks` holds the tokens to rule out, by row of logits [B, V]."""
    rows = np.repeat(list(masks), [len(mask) for mask in masks.values()])
    tokens = np.concatenate(list(masks.values()))
    has_logit = tokens < logits.shape[1]
    places = torch.from_numpy(np.stack([rows[has_logit], tokens[has_logit]])).to(logits.device)
    logits[places[0], places[1]] = -torch.inf


def masked_steps(step: Step, masks: dict[Job, Array]) -> list[Step]:
    """The step's readers, each with logits in which its own mask is applied.

    Rows are masked in place. Jobs with the same tokens share a row, though, and those whose mask
    differs from their row's first job read a copy of it, in a second step.
    """
    row_masks: dict[int, Array] = {}
    readers: list[Reader] = []
    copied_rows: list[int] = []
    copy_masks: dict[int, Array] = {}
    copy_readers: list[Reader] = []
    for row, job in step.readers:
        mask = masks.get(job, _NOTHING)
        if row_masks.setdefault(row, mask) is mask:
            readers.append((row, job))
        else:
            copy_masks[len(copied_rows)] = mask
            copy_readers.append((len(copied_rows), job))
            copied_rows.append(row)

    steps = [Step(step.logits, readers)]
    if copied_rows:
        copies = step.logits[copied_rows]
        _mask_rows(copies, copy_masks)
        steps.append(Step(copies, copy_readers))
    _mask_rows(step.logits, row_masks)
    return steps

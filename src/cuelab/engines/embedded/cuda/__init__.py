"""What makes the embedded engine fast on CUDA. Ask `has_triton` before importing a kernel.

On a GPU, a decoding step is limited by reading the KV cache and by launching some two thousand
small kernels. So `attention` reads the pages where they lie, `draw` and `swaps` replace runs of
small kernels by single ones, and `graphs` launches a whole step at once.
"""

import functools
import logging
from typing import Any

import numpy as np
import torch

from cuelab.core.types import Sampling
from cuelab.engines.internals.interface import describe_error

log = logging.getLogger(__name__)

Pointer = Any  # what a tensor is to a kernel


@functools.cache
def has_triton(device: torch.device) -> bool:
    """Triton needs Linux, a C compiler and a GPU that it knows, so one kernel is tried."""
    if device.type != "cuda":
        return False
    logits = torch.zeros(1, 2, device=device)
    zero = np.zeros(1, np.uint64)
    try:
        from cuelab.engines.embedded.cuda.draw import draw

        draw(logits, zero.astype(np.int64), zero, zero, Sampling(temperature=1, top_p=1))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        log.warning("Triton does not work here, so sampling is slower: %s", describe_error(error))
        return False
    return True

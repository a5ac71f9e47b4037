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


def _check_draws(device: torch.device) -> None:
    """The kernel must draw the tokens that torch's operations do, apart from rounding."""
    from cuelab.engines.embedded.cuda.draw import draw
    from cuelab.engines.embedded.draw import draw_with_torch

    logits = 3 * torch.randn(32, 5000, generator=torch.Generator().manual_seed(0), device="cpu")
    numbers = np.arange(len(logits), dtype=np.uint64)
    sampling = Sampling(temperature=0.8, top_p=0.5)
    expected = draw_with_torch(logits, numbers, numbers, sampling).numpy()
    found = draw(logits.to(device), numbers.astype(np.int64), numbers, numbers, sampling)
    if (found != expected).sum() > 1:
        raise ArithmeticError("its kernel draws other tokens than torch does")


@functools.cache
def has_triton(device: torch.device) -> bool:
    """Triton needs Linux, a C compiler and a GPU that it knows, so one kernel is tried."""
    if device.type != "cuda":
        return False
    try:
        _check_draws(device)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        log.warning("Triton does not work here, so sampling is slower: %s", describe_error(error))
        return False
    return True

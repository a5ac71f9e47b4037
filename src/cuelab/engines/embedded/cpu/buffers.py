"""Arrays for the kernels: aligned, reused, and shared with torch without a copy.

NumPy has no bfloat16, so the kernels see such a tensor as an array of uint16.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cuelab.engines.embedded.cpu.simd import CACHE_LINE

Array = np.ndarray[Any, Any]
ARRAY_DTYPES: dict[torch.dtype, Any] = {torch.float32: np.float32, torch.bfloat16: np.uint16}


def round_up(value: int, multiple: int) -> int:
    return (value + multiple - 1) // multiple * multiple


def aligned_zeros(shape: tuple[int, ...], dtype: Any) -> Array:
    """Zeros that start on a cache line. The system commits a large array only as it is used."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.zeros(size + CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % CACHE_LINE
    return raw[start : start + size].view(dtype).reshape(shape)


def as_array(tensor: Tensor) -> Array:
    tensor = tensor.detach().contiguous()
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.view(torch.uint16)
    return tensor.numpy()


def as_tensor(array: Array) -> Tensor:
    tensor = torch.from_numpy(array)
    if tensor.dtype == torch.uint16:
        return tensor.view(torch.bfloat16)
    return tensor


class Scratch:
    """Named buffers that every layer reuses, since fresh memory costs a page fault for each page.

    A name always has the same dtype, and its contents last until it is asked for again.
    """

    def __init__(self) -> None:
        self._buffers: dict[str, Array] = {}
        self._views: dict[str, Array] = {}  # the latest of each buffer

    def __call__(self, name: str, shape: tuple[int, ...], dtype: Any = np.float32) -> Array:
        view = self._views.get(name)
        if view is not None and view.shape == shape:
            return view
        size = math.prod(shape)
        if name not in self._buffers or self._buffers[name].size < size:
            self._buffers[name] = aligned_zeros((2 * size,), dtype)  # with room to grow
        self._views[name] = self._buffers[name][:size].reshape(shape)
        return self._views[name]

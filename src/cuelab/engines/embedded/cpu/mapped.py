"""Weights that are still exactly what their file holds need no memory beside their packed copy.

transformers maps a safetensors file into memory, and unless it converts the precision, a weight
points into that mapping. The mapping is private: a write would go to a copy of the page, and Linux
counts such copies. While it has none, its weights have not changed, and so need no checksum. Its
pages can be given up too, and the system reads them from the file again if they are ever used.
"""

import ctypes
import mmap
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import NamedTemporaryFile

import psutil
from torch import Tensor, nn

# Looking at the process's mappings takes about as long as a checksum of this many bytes.
_MIN_BYTES = 2**28


@dataclass(frozen=True, slots=True)
class _Mapping:
    """A range of addresses."""

    start: int
    end: int

    def holds(self, address: int, size: int) -> bool:
        return self.start <= address and address + size <= self.end


def _unwritten_mappings() -> list[_Mapping]:
    """This process's private mappings of files, apart from those that have been written to."""
    mappings = []
    for entry in psutil.Process().memory_maps(grouped=False):
        is_written = entry.anonymous > 0 or entry.swap > 0
        if entry.perms.endswith("p") and not is_written and Path(entry.path).is_file():
            start, end = entry.addr.split("-")
            mappings.append(_Mapping(start=int(start, 16), end=int(end, 16)))
    return mappings


@cache
def _system_reports_writes() -> bool:
    """Try it on a small file, since a system that imitates Linux may report zeros."""
    if not psutil.LINUX:
        return False
    try:
        with NamedTemporaryFile() as file:
            file.truncate(mmap.PAGESIZE)
            with mmap.mmap(file.fileno(), mmap.PAGESIZE, access=mmap.ACCESS_COPY) as page:
                address = ctypes.addressof(ctypes.c_char.from_buffer(page))

                def is_unwritten() -> bool:
                    return any(mapping.holds(address, 1) for mapping in _unwritten_mappings())

                was_unwritten = is_unwritten()
                page[0] = 1
                return was_unwritten and not is_unwritten()
    except (OSError, psutil.Error):
        return False


class MappedWeights:
    """Those of a model's weights that are unchanged in their files, at the moment of asking.

    It keeps them alive, so for as long as it exists, no other data can take their addresses.
    """

    def __init__(self, model: nn.Module) -> None:
        self._weights: dict[int, Tensor] = {}  # by address
        self._mappings: set[_Mapping] = set()
        weights = [parameter.data for parameter in model.parameters()]
        if sum(weight.nbytes for weight in weights) < _MIN_BYTES or not _system_reports_writes():
            return
        mappings = _unwritten_mappings()
        for weight in weights:
            address = weight.data_ptr()
            for mapping in mappings:
                if mapping.holds(address, weight.nbytes):
                    self._weights[address] = weight
                    self._mappings.add(mapping)
                    break

    def __contains__(self, weight: Tensor) -> bool:
        return weight.data_ptr() in self._weights

    def give_up_pages(self) -> None:
        """Only before anything else could have written to the weights, or the write is lost."""
        for mapping in self._mappings:
            ctypes.CDLL(None).madvise(
                ctypes.c_void_p(mapping.start),
                ctypes.c_size_t(mapping.end - mapping.start),
                mmap.MADV_DONTNEED,
            )

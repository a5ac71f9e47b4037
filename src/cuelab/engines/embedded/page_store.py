"""The tensors of a KV cache on a torch device, which grow as pages come into use.

A GPU commits memory when it is allocated, not when it is touched. The page pool hands out low ids
first, so the store only has to reach the highest id in a batch. Each layer has a tensor of its own,
and so growing copies one layer at a time.
"""

import torch
from torch import Tensor

from cuelab.engines.embedded.cpu.buffers import round_up
from cuelab.engines.embedded.layout import Layout
from cuelab.engines.embedded.pages import PAGE
from cuelab.engines.embedded.spans import Batch

_ALIGNMENT = 8  # features; torch's fused kernels need this
_FIRST_BYTES = 2**27
_WORTH_RETURNING = 2**28  # bytes; for less, a call to the driver costs more than it saves


class PageStore:
    """Each of `layers` is [2, pages, PAGE, KV, D]: the keys, and then the values."""

    def __init__(self, layout: Layout, *, dtype: torch.dtype, device: torch.device) -> None:
        self.page_bytes = PAGE * layout.kv_bytes_per_token(dtype, alignment=_ALIGNMENT)
        self.allocated = 0  # pages
        self.layers: dict[int, Tensor] = {}
        for number, layer in layout.stored.items():
            shape = (2, 0, PAGE, layer.kv_heads, round_up(layer.head_dim, _ALIGNMENT))
            self.layers[number] = torch.zeros(shape, dtype=dtype, device=device)
        self._device = device

    def begin(self, batch: Batch, *, most_pages: int) -> None:
        """Make room for a batch's pages, and copy those that it is about to write into."""
        needed = int(batch.page_tables.max()) + 1
        if needed > self.allocated:
            first = min(_FIRST_BYTES // self.page_bytes, 256)
            self._resize(min(max(needed, 2 * self.allocated, first), most_pages))
        if batch.copies:
            sources, targets = torch.tensor(batch.copies, device=self._device).T
            for pages in self.layers.values():
                pages[:, targets] = pages[:, sources]

    def release(self) -> None:
        self._resize(0)

    def _resize(self, pages: int) -> None:
        freed_bytes = self.allocated * self.page_bytes
        for number in self.layers:
            self.layers[number] = _resized(self.layers[number], pages)
        self.allocated = pages
        # If torch kept these blocks, it would cut them up for tensors that live much longer.
        if freed_bytes > _WORTH_RETURNING:
            torch.cuda.empty_cache()


def _resized(layer: Tensor, pages: int) -> Tensor:
    resized = layer.new_zeros(2, pages, *layer.shape[2:])
    kept = min(pages, layer.shape[1])
    resized[:, :kept] = layer[:, :kept]
    return resized

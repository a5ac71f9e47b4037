"""Steps that are replayed as CUDA graphs.

Python takes longer to launch a decoding step's kernels than the GPU takes to run them. A graph
launches them all at once. Steps are padded to a few sizes, and a size is captured once it has
come up often enough to repay that. Graphs last for one call of the engine, so they never outlive a
change to the model.

A graph repeats kernels and none of the Python around them. So a model is not captured if its
forward pass waits for the GPU, and its first replay is compared with an ordinary pass.
"""

import logging
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch
from torch import Tensor

from cuelab.engines.embedded.cpu.buffers import round_up

log = logging.getLogger(__name__)

MOST_TOKENS = 640  # in a larger step, the GPU takes longer than the launches do
_STEPS_BEFORE_CAPTURE = 4
_TOLERANCE = 0.1  # of the logits' spread; kernels that add in any order round differently


def padded_size(tokens: int) -> int:
    if tokens <= 32:
        return round_up(tokens, 16)
    return round_up(tokens, 64)


@cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One for the process, because cuBLAS keeps a workspace for every stream that it sees."""
    return torch.cuda.Stream(device)


@contextmanager
def _on_capture_stream(device: torch.device) -> Iterator[None]:
    stream = _capture_stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        torch.cuda.current_stream(device).wait_stream(stream)


@contextmanager
def _waiting_is_an_error() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


class Graphs:
    """The graphs of one model. `usable` turns false for good if it cannot be captured."""

    def __init__(self, device: torch.device) -> None:
        self.usable = True
        self.replays = 0
        self._device = device
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}  # by size
        self._steps = Counter[int]()  # by size
        self._addresses: object = None
        self._logits: Tensor | None = None  # [MOST_TOKENS, V], which every graph writes to

    def release(self) -> None:
        self._graphs.clear()
        self._steps.clear()
        if self._logits is not None:
            self._logits = None
            torch.cuda.empty_cache()  # nothing else can use the memory that graphs have had

    def run(self, forward: Callable[[], Tensor], *, size: int, addresses: object) -> Tensor:
        """The logits [size, V] that `forward` gives. They last until the next step.

        `addresses` must change whenever a tensor that it reads has moved.
        """
        if addresses != self._addresses:
            self._graphs.clear()
            self._addresses = addresses
        if size in self._graphs:
            return self._replay(forward, size)
        self._steps[size] += 1
        logits = forward()
        if self._steps[size] >= _STEPS_BEFORE_CAPTURE:
            self._try_to_capture(forward, like=logits)
        return logits

    def _replay(self, forward: Callable[[], Tensor], size: int) -> Tensor:
        assert self._logits is not None
        self._graphs[size].replay()
        self.replays += 1
        logits = self._logits[:size]
        if self.replays > 1:
            return logits
        expected = forward()
        if (logits - expected).float().std() > _TOLERANCE * expected.float().std():
            self._give_up("a replay gives other logits")
        return expected

    def _try_to_capture(self, forward: Callable[[], Tensor], *, like: Tensor) -> None:
        size, vocabulary = like.shape
        if self._logits is None:
            self._logits = like.new_empty(MOST_TOKENS, vocabulary)
        # Only one graph runs at a time, so they all share their working memory.
        pool = next((graph.pool() for graph in self._graphs.values()), None)
        graph = torch.cuda.CUDAGraph()
        try:
            with _on_capture_stream(self._device):
                if not self.replays:  # this also sets the libraries up for the stream
                    with _waiting_is_an_error():
                        forward()
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    self._logits[:size] = forward()
                finally:
                    graph.capture_end()
        except torch.OutOfMemoryError:
            torch.cuda.empty_cache()  # which torch cannot do by itself during a capture
            self._steps[size] = -self._steps[size]
        except RuntimeError as error:
            self._give_up(str(error))
        else:
            self._graphs[size] = graph

    def _give_up(self, reason: str) -> None:
        log.debug("This model runs without CUDA graphs: %s", reason)
        self.usable = False
        self._graphs.clear()

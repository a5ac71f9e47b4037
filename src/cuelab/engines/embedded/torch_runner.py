"""The paged runner for a GPU, which shares the device's memory with other work.

Every call plans with the memory that is available at that moment, and gives its cache back when it
ends. If memory runs out all the same, the unfinished jobs start again in smaller steps: they keep
their tokens, and so their results do not change. On CUDA, steps also use what is in `cuda`.
"""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from cuelab.engines import memory
from cuelab.engines.embedded.cuda import graphs, has_triton, swaps
from cuelab.engines.embedded.layout import Layout
from cuelab.engines.embedded.paged import PagedRunner, Step, state_slots
from cuelab.engines.embedded.pages import pages_for
from cuelab.engines.embedded.scheduler import Job
from cuelab.engines.embedded.spans import Batch
from cuelab.engines.embedded.torch_cache import TorchCache
from cuelab.engines.embedded.torch_states import TorchStates
from cuelab.engines.internals.torch_internals import Forwards, has_forward_hooks

if TYPE_CHECKING:
    from cuelab.engines.embedded.cuda.cache import CudaCache

log = logging.getLogger(__name__)


class _StartedJobs:
    """Passes jobs on, and remembers those that are not done."""

    def __init__(self, jobs: Iterator[Job]) -> None:
        self._jobs = jobs
        self._started: list[Job] = []
        self._tidy_at = 0

    def __iter__(self) -> Iterator[Job]:
        return self

    def __next__(self) -> Job:
        job = next(self._jobs)
        if len(self._started) >= self._tidy_at:
            self._started = self.unfinished()
            self._tidy_at = 2 * len(self._started) + 1024
        self._started.append(job)
        return job

    def unfinished(self) -> list[Job]:
        return [job for job in self._started if not job.done]


class TorchRunner(PagedRunner):
    """A runner on torch's operations. `cache_bytes` bounds the cache further, if it is given."""

    cache: "TorchCache | CudaCache"  # type: ignore[assignment]
    states: TorchStates | None

    def __init__(self, model: Any, layout: Layout, *, cache_bytes: int | None) -> None:
        self._cache_bytes = cache_bytes
        self._size = memory.ModelSize.of(model)
        first_plan = self._plan_for(model)
        super().__init__(model, layout, cache_bytes=first_plan.cache_bytes, kernels=False)
        self._norms: Forwards = {}
        self.graphs: graphs.Graphs | None = None
        self._may_replay = False  # in this call
        if has_triton(self._device):
            from cuelab.engines.embedded.cuda.cache import CudaCache

            self.cache = CudaCache(layout, dtype=model.dtype, device=self._device)
            self._norms = swaps.fused_norms(model)
            if not layout.recurrent:  # their steps are planned in Python
                self.graphs = graphs.Graphs(self._device)

    def _plan_for(self, model: Any) -> memory.SamplingPlan:
        plan = memory.plan_sampling(self._size, model.dtype, memory.available_bytes(model.device))
        if self._cache_bytes:
            return replace(plan, cache_bytes=min(plan.cache_bytes, self._cache_bytes))
        return plan

    def _follow(self, plan: memory.SamplingPlan) -> None:
        self._max_rows = plan.max_rows
        self._max_prefill = plan.max_prefill
        self._slots = state_slots(
            self._layout, cache_bytes=plan.cache_bytes, max_rows=plan.max_rows
        )
        if self.states:
            self.states.slots = self._slots
        for_pages = plan.cache_bytes - self._slots * self._layout.state_bytes()
        self.cache.pages = for_pages // self.cache.store.page_bytes

    def _replacements(self) -> Forwards:
        forwards = super()._replacements()
        if has_triton(self._device):
            return self._norms | swaps.fused_adapters(self._model) | forwards
        return forwards

    def _halve(self, jobs: list[Job]) -> None:
        """Halve the step, and the cache too, as far as it still holds each of these jobs."""
        self._max_rows //= 2
        self._max_prefill = max(self._max_prefill // 2, 1)
        self._slots -= self._slots // 2
        longest = max((len(job.tokens) + job.tokens_left for job in jobs), default=0)
        self.cache.pages = min(self.cache.pages, max(self.cache.pages // 2, pages_for(longest)))
        log.warning("The GPU ran out of memory. Going on with %d rows at once.", self._max_rows)

    def run(self, jobs: Iterator[Job], *, depth: float | None = None) -> Iterator[Step]:
        # A replay would skip hooks, and reading hidden states sets one.
        self._may_replay = depth is None and not any(map(has_forward_hooks, self._model.modules()))
        self._follow(self._plan_for(self._model))
        started = _StartedJobs(jobs)
        try:
            while True:
                try:
                    yield from super().run(chain(started.unfinished(), started), depth=depth)
                    return
                except torch.OutOfMemoryError:
                    if self._max_rows == 1:
                        raise
                self._release()  # out here, the failed step's tensors are gone
                self._halve(started.unfinished())
        finally:
            self._release()

    def _release(self) -> None:
        if self.graphs:
            self.graphs.release()
        if self.states:
            self.states.release()
        self.cache.release()

    def _as_current_device(self) -> AbstractContextManager[Any]:
        """Triton and CUDA graphs launch on the current device, wherever their tensors are."""
        if self._device.type == "cuda":
            return torch.cuda.device(self._device)
        return nullcontext()

    @torch.inference_mode()
    def _forward(self, batch: Batch, forwards: Forwards) -> Tensor:
        with self._as_current_device():
            is_small = len(batch.tokens) <= graphs.MOST_TOKENS
            if self.graphs and self.graphs.usable and self._may_replay and is_small:
                return self._forward_padded(batch, forwards)
            return super()._forward(batch, forwards)

    def _forward_padded(self, batch: Batch, forwards: Forwards) -> Tensor:
        assert self.graphs
        assert not isinstance(self.cache, TorchCache)
        buffers = self.cache.buffers
        size = graphs.padded_size(len(batch.tokens))
        self.cache.begin(batch, padding=size - len(batch.tokens))
        self.computed += len(batch.tokens)

        inputs = np.zeros((3, size), np.int64)
        inputs[0, : len(batch.tokens)] = batch.tokens
        inputs[1, : len(batch.positions)] = batch.positions
        inputs[2, : len(batch.logit_rows)] = batch.logit_rows
        tokens, positions, logit_rows = buffers.put("inputs", inputs).view(3, size)
        logits = self.graphs.run(
            partial(self._logits, tokens, positions, logit_rows, forwards),
            size=size,
            addresses=(buffers.moves, self.cache.store.allocated),
        )
        return logits[: len(batch.logit_rows)]

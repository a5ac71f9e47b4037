"""The fast path of sampling: every step is one forward pass over the paged KV cache.

A step's tokens come from many sequences, some in prefill and some decoding, and are laid end to
end as one row. Only attention needs to know where each sequence ends, so the model's own forward
pass runs unchanged around cuelab's attention. Nothing declares that a model mixes positions only
in attention, so the runner is compared with the model's own results before it is used.
"""

from collections.abc import Iterator
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor

from cuelab.core.errors import CuelabError
from cuelab.engines.embedded.cpu.cache import CpuCache
from cuelab.engines.embedded.cpu.swaps import KernelSwaps
from cuelab.engines.embedded.fast_path import UnsupportedModel, try_fast_path
from cuelab.engines.embedded.hidden import states_during
from cuelab.engines.embedded.layout import Layout, find_layout, forward_with_attention
from cuelab.engines.embedded.pages import PAGE, pages_for
from cuelab.engines.embedded.scheduler import Job, Reader, Scheduler
from cuelab.engines.embedded.spans import Batch
from cuelab.engines.embedded.torch_cache import TorchCache
from cuelab.engines.internals.torch_internals import Forwards
from cuelab.engines.internals.transformers_internals import changed_layer_arithmetic


class Step(NamedTuple):
    """The result of one forward pass."""

    logits: Tensor  # [B, V]
    readers: list[Reader]


def _default_cache_bytes(model: Any) -> int:
    if model.device.type != "cpu":
        free, _ = torch.cuda.mem_get_info(model.device)
        return int(free * 0.75)
    # The system commits this memory only as it is used, so the budget can be generous.
    ample = max(4 * 10**9, 4 * model.get_memory_footprint())
    return int(min(ample, psutil.virtual_memory().available // 3))


class PagedRunner:
    """Runs jobs on a model and its KV cache: with the CPU `kernels`, or else torch's operations."""

    def __init__(
        self, model: Any, layout: Layout, *, cache_bytes: int | None, kernels: bool
    ) -> None:
        self._model = model
        self._device = model.device
        self.computed = 0  # tokens put through the model so far
        cache_bytes = cache_bytes or _default_cache_bytes(model)
        self.cache: CpuCache | TorchCache
        self.swaps: KernelSwaps | None = None
        if kernels:
            self.cache = CpuCache(layout, dtype=model.dtype, cache_bytes=cache_bytes)
            self.swaps = KernelSwaps(model, self.cache)
            self._max_rows = 256
            self._max_prefill = 512
        else:
            self.cache = TorchCache(
                layout, dtype=model.dtype, cache_bytes=cache_bytes, device=model.device
            )
            self._max_rows = 512
            self._max_prefill = 2048

    def run(self, jobs: Iterator[Job], *, depth: float | None = None) -> Iterator[Step]:
        """Before asking for the next step, the caller must advance each job that read this one.

        With a `depth`, each pass ends there, and gives hidden states [B, H] in place of logits.
        """
        forwards: Forwards = {}
        if self.swaps:
            forwards = self.swaps.current()
        scheduler = Scheduler(
            map(self._require_room, jobs),
            pages=self.cache.pages,
            max_rows=self._max_rows,
            max_prefill=self._max_prefill,
        )
        while scheduled := scheduler.step():
            batch, readers = scheduled
            if depth is None:
                output = self._forward(batch, forwards)
            else:
                states = states_during(self._model, depth, partial(self._forward, batch, forwards))
                output = states[batch.logit_rows]
            if readers:
                yield Step(output, readers)

    def _require_room(self, job: Job) -> Job:
        needed = len(job.tokens) + job.tokens_left
        if pages_for(needed) > self.cache.pages:
            raise CuelabError(
                f"The cache holds {self.cache.pages * PAGE:,} tokens and one rollout can need "
                f"{needed:,}. Raise --memory or lower --max-tokens."
            )
        return job

    @torch.inference_mode()
    def _forward(self, batch: Batch, forwards: Forwards) -> Tensor:  # [B, V]
        self.cache.begin(batch)
        self.computed += len(batch.tokens)
        layer_numbers = count()

        def attend(queries: Tensor, keys: Tensor, values: Tensor, **_: Any) -> Tensor:
            return self.cache.attend(next(layer_numbers), queries, keys, values)

        # A step that only prefills needs no logits, but the model must compute at least one row.
        logit_rows = torch.tensor(batch.logit_rows or [0], device=self._device)
        logits = forward_with_attention(
            self._model,
            attend=attend,
            forwards=forwards,
            input_ids=torch.from_numpy(batch.tokens)[None].to(self._device),
            position_ids=torch.from_numpy(batch.positions)[None].to(self._device),
            logits_to_keep=logit_rows,
        )
        if len(logits) != len(logit_rows):  # this model ignores `logits_to_keep`
            return logits[logit_rows]
        return logits

    def matches_model(self) -> bool:
        """Compare with the model's own forward pass, on two sequences that share a prefix."""
        length = 8
        shared = 4
        vocabulary = self._model.get_input_embeddings().num_embeddings
        ids = torch.randint(vocabulary, (2, length), generator=torch.Generator().manual_seed(0))
        ids[1, :shared] = ids[0, :shared]
        with torch.inference_mode():
            output = self._model(input_ids=ids.to(self._device), use_cache=False)
        expected = output.logits[:, shared:].float().cpu()  # [2, length - shared, V]

        jobs = []
        for index, tokens in enumerate(ids.tolist()):
            jobs.append(Job(tokens=tokens, read_from=shared, tokens_left=0, owner=index))
        found = torch.zeros_like(expected)
        for logits, readers in self.run(iter(jobs)):
            for row, job in readers:
                found[job.owner, job.read_from - shared] = logits[row].float().cpu()
                job.mark_read()

        error = (found - expected).std(-1).mean() / expected.std(-1).mean()
        tolerance = 1e-3 if self._model.dtype == torch.float32 else 0.2
        return not error > tolerance  # constant logits give NaN, which is no mismatch


def paged_runner(model: Any, *, cache_bytes: int | None, kernels: bool) -> PagedRunner | None:
    """A runner that gives the model's own results, or None after a warning."""

    def build() -> PagedRunner:
        with torch.inference_mode():
            layout = find_layout(model)
        runner = PagedRunner(model, layout, cache_bytes=cache_bytes, kernels=kernels)
        if runner.matches_model():
            return runner
        # If the model's own layers give the right results, the fused ones are out of date.
        if runner.swaps and runner.swaps.has_fused_layers():
            runner.swaps.stop_fusing()
            if runner.matches_model():
                runner.swaps.warn_unfused(changed_layer_arithmetic(model))
                return runner
        raise UnsupportedModel("the results would differ from its own")

    return try_fast_path(build, purpose="sampling")

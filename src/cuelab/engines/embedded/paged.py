"""The fast path of sampling: every step is one forward pass over the paged KV cache.

A step's tokens come from many sequences, some in prefill and some decoding, and are laid end to
end as one row. Only attention and recurrent layers need to know where each sequence ends, so the
model's own forward pass runs unchanged around cuelab's versions of those. Nothing declares that a
model mixes positions nowhere else, so the runner is compared with the model's own results before it
is used.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cuelab.core.errors import CuelabError
from cuelab.engines.embedded.cpu.cache import CpuCache
from cuelab.engines.embedded.cpu.states import CpuStates, fits_kernels
from cuelab.engines.embedded.cpu.swaps import KernelSwaps
from cuelab.engines.embedded.cpu.threads import SpareThreads
from cuelab.engines.embedded.delta_rule import delta_net_forward
from cuelab.engines.embedded.fast_path import UnsupportedModel, try_fast_path
from cuelab.engines.embedded.hidden import states_during
from cuelab.engines.embedded.layout import Attend, Layout, find_layout, forward_with_attention
from cuelab.engines.embedded.pages import PAGE, pages_for
from cuelab.engines.embedded.scheduler import Job, Reader, Scheduler, states_for
from cuelab.engines.embedded.spans import Batch
from cuelab.engines.embedded.torch_cache import TorchCache
from cuelab.engines.embedded.torch_states import TorchStates
from cuelab.engines.internals.delta_net import delta_nets, without_kernel_advice
from cuelab.engines.internals.torch_internals import Forwards
from cuelab.engines.internals.transformers_internals import (
    attention_sinks,
    changed_layer_arithmetic,
    tempered_modules,
)
from cuelab.engines.memory import cpu_cache_bytes


class Step(NamedTuple):
    """The result of one forward pass."""

    logits: Tensor  # [B, V]
    readers: list[Reader]


def state_slots(layout: Layout, *, cache_bytes: int, max_rows: int) -> int:
    """Recurrent states get up to half of the budget, and the pages get the rest."""
    if not layout.recurrent:
        return 0
    slots = min(states_for(max_rows), cache_bytes // 2 // layout.state_bytes())
    if not slots:
        raise CuelabError(
            f"One rollout's recurrent state takes {layout.state_bytes() / 1e9:.2g} GB, and the "
            "cache must be at least twice that. Raise --memory."
        )
    return slots


class PagedRunner:
    """Runs jobs on a model and its KV cache: with the CPU `kernels`, or else torch's operations."""

    def __init__(
        self, model: Any, layout: Layout, *, cache_bytes: int | None, kernels: bool
    ) -> None:
        self._model = model
        self._device = model.device
        self.computed = 0  # tokens put through the model so far
        if cache_bytes is None:
            cache_bytes = cpu_cache_bytes(model.get_memory_footprint())
        self._layout = layout
        self._threads = SpareThreads()
        self._tempered = tempered_modules(model)
        self._max_rows = 256 if kernels else 512
        self._max_prefill = 512 if kernels else 2048

        self._slots = state_slots(layout, cache_bytes=cache_bytes, max_rows=self._max_rows)
        cache_bytes -= self._slots * layout.state_bytes()
        self.states: CpuStates | TorchStates | None = None
        if self._slots and kernels and fits_kernels(layout):
            self.states = CpuStates(layout, slots=self._slots)
        elif self._slots:
            self.states = TorchStates(layout, slots=self._slots, device=model.device)

        self.cache: CpuCache | TorchCache
        self.swaps: KernelSwaps | None = None
        if kernels:
            self.cache = CpuCache(layout, dtype=model.dtype, cache_bytes=cache_bytes)
            kernel_states = self.states if isinstance(self.states, CpuStates) else None
            self.swaps = KernelSwaps(model, self.cache, kernel_states)
        else:
            self.cache = TorchCache(
                layout, dtype=model.dtype, cache_bytes=cache_bytes, device=model.device
            )

    def run(self, jobs: Iterator[Job], *, depth: float | None = None) -> Iterator[Step]:
        """Before asking for the next step, the caller must advance each job that read this one.

        With a `depth`, each pass ends there, and gives hidden states [B, H] in place of logits.
        """
        forwards = self._replacements()
        scheduler = Scheduler(
            map(self._require_room, jobs),
            pages=self.cache.pages,
            max_rows=self._max_rows,
            max_prefill=self._max_prefill,
            states=self._slots,
        )
        steps: Iterator[tuple[Batch, list[Reader]]] = iter(scheduler.step, None)
        # The results of torch's own operations may depend on the number of threads.
        if self.swaps and self.swaps.has_fused_layers():
            steps = self._threads.during(steps)
        for batch, readers in steps:
            if depth is None:
                output = self._forward(batch, forwards)
            else:
                states = states_during(self._model, depth, partial(self._forward, batch, forwards))
                output = states[batch.logit_rows]
            if readers:
                yield Step(output, readers)

    def _replacements(self) -> Forwards:
        """For the model as it is now."""
        forwards: Forwards = {}
        if self.states:
            for module, net in delta_nets(self._model).items():
                forwards[module] = partial(delta_net_forward, net, self.states.recur)
        if self.swaps:
            forwards.update(self.swaps.current())
        return forwards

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
        if self.states:
            self.states.begin(batch)
        self.computed += len(batch.tokens)
        tokens = torch.from_numpy(batch.tokens).to(self._device)
        positions = torch.from_numpy(batch.positions).to(self._device)
        # A step that only prefills needs no logits, but the model must compute at least one row.
        logit_rows = torch.tensor(batch.logit_rows or [0], device=self._device)
        return self._logits(tokens, positions, logit_rows, forwards)

    def _logits(
        self, tokens: Tensor, positions: Tensor, logit_rows: Tensor, forwards: Forwards
    ) -> Tensor:
        logits = forward_with_attention(
            self._model,
            attend=self._attention(positions),
            forwards=forwards,
            tempered=self._tempered,
            input_ids=tokens[None],
            position_ids=positions[None],
            logits_to_keep=logit_rows,
        )
        if len(logits) != len(logit_rows):  # this model ignores `logits_to_keep`
            return logits[logit_rows]
        return logits

    def _attention(self, positions: Tensor) -> Attend:
        """For one forward pass, whose layers call it in order."""
        layers = iter(self._layout.attention.items())

        def attend(_: Any, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
            number, layer = next(layers)
            queries = query[0]
            if layer.temperature:
                queries = layer.temperature.apply(queries, positions)
            return self.cache.attend(
                number,
                queries=queries.transpose(0, 1),
                keys=key[0].transpose(0, 1),
                values=value[0].transpose(0, 1),
                sinks=attention_sinks(options),
            )

        return attend

    def matches_model(self) -> bool:
        """Compare with the model's own forward pass, on two sequences that share a prefix."""
        length = 8
        shared = 4
        vocabulary = self._model.get_input_embeddings().num_embeddings
        ids = torch.randint(vocabulary, (2, length), generator=torch.Generator().manual_seed(0))
        ids[1, :shared] = ids[0, :shared]
        with torch.inference_mode(), without_kernel_advice(enabled=self.swaps is not None):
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


def paged_runner(model: Any, make: Callable[[Any, Layout], PagedRunner]) -> PagedRunner | None:
    """A runner that gives the model's own results, or None after a warning."""

    def build() -> PagedRunner:
        with torch.inference_mode():
            layout = find_layout(model)
        runner = make(model, layout)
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

"""The embedded engine: sampling and scoring on a transformers model in this process.

Every method turns its input into jobs, and hands them to a runner that computes their logits. The
weights load, and the runner is chosen, on first use.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from threading import Lock
from typing import Any

import torch
from torch import Tensor, nn

from cuelab.core.errors import CuelabError
from cuelab.core.hashing import digest
from cuelab.core.stats import Array
from cuelab.core.types import Completion, Request, Sampling
from cuelab.engines.embedded import alter
from cuelab.engines.embedded.cpu.swaps import checksums
from cuelab.engines.embedded.decoding import Decoder
from cuelab.engines.embedded.hidden import hidden_states
from cuelab.engines.embedded.paged import PagedRunner, paged_runner
from cuelab.engines.embedded.plain import PlainRunner
from cuelab.engines.embedded.scheduler import Job
from cuelab.engines.embedded.states import paged_states
from cuelab.engines.embedded.torch_runner import TorchRunner
from cuelab.engines.embedded.weights import choose_device, choose_dtype, load_weights, without_peft
from cuelab.engines.memory import require_room
from cuelab.engines.protocol import EngineInfo, Ids
from cuelab.engines.source import ModelSource, context_length, end_ids
from cuelab.text.tokenizer import Tokenizer

# The revision of a model in memory. Its weights may change, so they are hashed when asked for.
_LIVE = "live"
_KERNEL_DTYPES = (torch.float32, torch.bfloat16)


def _embedded_info(info: EngineInfo, dtype: torch.dtype, device: torch.device) -> EngineInfo:
    return replace(
        info,
        engine="embedded",
        dtype=str(dtype).removeprefix("torch."),
        accelerated=device.type != "cpu",
    )


@contextmanager
def _evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Turn dropout off, and afterwards give each module the mode that it had."""
    in_training = [module for module in model.modules() if module.training]
    try:
        for module in in_training:
            module.training = False
        yield
    finally:
        for module in in_training:
            module.training = True


class EmbeddedEngine:
    """An `Inspectable` engine on the model that `load` returns.

    `memory` is the KV cache's budget in GB. With `kernels=False`, a CPU runs the torch operations
    that serve CUDA in place of the Numba kernels. Before loading, `check_room` gets the `tokens`
    that were expected.
    """

    def __init__(
        self,
        *,
        load: Callable[[], Any],
        tokenizer: Tokenizer,
        info: EngineInfo,
        memory: float | None = None,
        kernels: bool = True,
        check_room: Callable[..., None] | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self._load = load
        self._check_room = check_room
        self._info = replace(info, bans=True)
        self._kernels = kernels
        self._cache_bytes = None if memory is None else int(memory * 1e9)
        self._expected_tokens = 0
        self._busy = Lock()

    @classmethod
    def from_source(
        cls, source: ModelSource, *, dtype: str, device: str, memory: float | None
    ) -> "EmbeddedEngine":
        torch_device = choose_device(device)
        torch_dtype = choose_dtype(dtype, torch_device)
        return cls(
            load=lambda: load_weights(source, torch_dtype, torch_device),
            tokenizer=source.tokenizer,
            info=_embedded_info(source.info, torch_dtype, torch_device),
            memory=memory,
            check_room=partial(require_room, source, torch_dtype, torch_device),
        )

    @classmethod
    def from_model(
        cls, model: Any, tokenizer: Any, *, memory: float | None = None, kernels: bool = True
    ) -> "EmbeddedEngine":
        """Sample from a model in memory, which may be trained between calls."""
        model = without_peft(model)
        wrapped = Tokenizer(tokenizer)
        info = EngineInfo(
            model=model.name_or_path or type(model).__name__,
            revision=_LIVE,
            context=context_length(model.config),
            end_ids=end_ids(wrapped, model.config.get_text_config(), model.generation_config),
        )
        return cls(
            load=lambda: model,
            tokenizer=wrapped,
            info=_embedded_info(info, model.dtype, model.device),
            memory=memory,
            kernels=kernels,
        )

    @property
    def info(self) -> EngineInfo:
        if self._info.revision != _LIVE:
            return self._info
        return replace(self._info, revision=digest(checksums(self.model)))

    @cached_property
    def model(self) -> Any:
        if self._check_room:
            self._check_room(tokens=self._expected_tokens)
        return self._load()

    @cached_property
    def runner(self) -> PagedRunner | PlainRunner:
        model = self.model
        if self._kernels and model.device.type == "cpu" and model.dtype in _KERNEL_DTYPES:
            paged = paged_runner(
                model, partial(PagedRunner, cache_bytes=self._cache_bytes, kernels=True)
            )
        else:
            paged = paged_runner(model, partial(TorchRunner, cache_bytes=self._cache_bytes))
        return paged or PlainRunner(model)

    def expect(self, tokens: int) -> None:
        self._expected_tokens = max(self._expected_tokens, tokens)

    def release(self) -> None:
        if self._info.accelerated and not self._busy.locked():
            vars(self).pop("runner", None)
            vars(self).pop("model", None)

    @contextmanager
    def _running(self) -> Iterator[PagedRunner | PlainRunner]:
        """The runner, with dropout off. There is one KV cache, so one call runs at a time."""
        if not self._busy.acquire(blocking=False):
            raise CuelabError("This engine is still sampling. Finish or close that call first.")
        try:
            with _evaluation_mode(self.model):
                yield self.runner
        except torch.OutOfMemoryError as error:
            raise CuelabError(
                "The GPU ran out of memory. Lower --max-tokens, or free it of other work."
            ) from error
        finally:
            self._busy.release()

    def prepare(self) -> None:
        is_prepared = "runner" in vars(self)
        if not is_prepared:
            # Sampling one token loads the weights and compiles the kernels.
            list(self.sample([Request(prompt=(0,), seed=0, max_tokens=1)], Sampling()))

    def sample(self, requests: Iterable[Request], sampling: Sampling) -> Iterator[Completion]:
        decoder = Decoder(tokenizer=self.tokenizer, info=self._info, sampling=sampling)
        jobs = map(decoder.job_for, requests)
        with self._running() as runner:
            if isinstance(runner, PlainRunner):
                for job in runner.generate(jobs, decoder.add_tokens):
                    yield decoder.take_completion(job)
            else:
                for step in runner.run(jobs):
                    decoder.add_tokens(step)
                    for job in decoder.finished_jobs():
                        yield decoder.take_completion(job)

    def _reading_job(self, prompt: Ids, rest: Ids, *, index: int) -> Job:
        """A job that adds no token, and reads after the prompt and after each token of `rest`."""
        self._info.check(Request(prompt=tuple(prompt), seed=0, max_tokens=len(rest) + 1))
        return Job(tokens=[*prompt, *rest], read_from=len(prompt) - 1, tokens_left=0, owner=index)

    def _logprobs(self, jobs: Iterable[Job]) -> Iterator[tuple[Tensor, list[int], list[int]]]:
        """For each step: log-probabilities [B, V], rows of them, and the index of each row's job.

        A job's rows come in order of position.
        """
        with self._running() as runner:
            for logits, readers in runner.run(iter(jobs)):
                rows = []
                indices = []
                for row, job in readers:
                    job.mark_read()
                    rows.append(row)
                    indices.append(job.owner)
                yield logits.float().log_softmax(-1), rows, indices

    def next_tokens(self, prompts: Sequence[Ids], k: int) -> list[list[tuple[int, float]]]:
        jobs = (self._reading_job(prompt, (), index=index) for index, prompt in enumerate(prompts))
        results: list[list[tuple[int, float]]] = [[] for _ in prompts]
        for logprobs, rows, indices in self._logprobs(jobs):
            top = logprobs.topk(min(k, logprobs.shape[1]))
            top_ids = top.indices.tolist()
            top_logprobs = top.values.tolist()
            for row, index in zip(rows, indices, strict=True):
                results[index] = list(zip(top_ids[row], top_logprobs[row], strict=True))
        return results

    def score(self, pairs: Sequence[tuple[Ids, Ids]]) -> list[list[float]]:
        def jobs() -> Iterator[Job]:
            for index, (prompt, continuation) in enumerate(pairs):
                if continuation:  # nothing is read after its last token
                    yield self._reading_job(prompt, continuation[:-1], index=index)

        unscored = [iter(continuation) for _, continuation in pairs]
        scores: list[list[float]] = [[] for _ in pairs]
        for logprobs, rows, indices in self._logprobs(jobs()):
            tokens = [next(unscored[index]) for index in indices]
            for index, logprob in zip(indices, logprobs[rows, tokens].tolist(), strict=True):
                scores[index].append(logprob)
        return scores

    def distributions(self, prompt: Ids, rest: Ids) -> Iterator[Array]:
        for logprobs, rows, _ in self._logprobs([self._reading_job(prompt, rest, index=0)]):
            yield logprobs[rows].cpu().numpy()

    def hidden_states(self, ids: Ids, depth: float) -> Array:
        with self._running():
            return hidden_states(self.model, ids, depth).float().cpu().numpy()

    def batched_states(
        self, pairs: Iterable[tuple[Ids, Ids]], depth: float
    ) -> Iterator[tuple[int, Array]]:
        with self._running() as runner:
            if isinstance(runner, PagedRunner):
                yield from paged_states(runner, pairs, depth)
                return
            for index, (context, rest) in enumerate(pairs):
                states = hidden_states(self.model, [*context, *rest], depth)
                yield index, states[len(context) :].float().cpu().numpy()

    def steered(self, vector: Array, depth: float) -> AbstractContextManager[None]:
        self.prepare()  # the runner is chosen on the model as it is without the change
        return alter.steered(self.model, vector, depth)

    def perturbed(self, seed: int, sigma: float) -> AbstractContextManager[None]:
        self.prepare()
        return alter.perturbed(self.model, seed, sigma)

"""The embedded engine: sampling and scoring on a transformers model in this process."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cached_property
from threading import Lock
from typing import Any

import torch

from cuelab.core.errors import CuelabError
from cuelab.core.hashing import digest
from cuelab.core.stats import Array
from cuelab.core.types import Completion, Finish, Request, Sampling
from cuelab.engines.embedded import alter
from cuelab.engines.embedded.cpu.swaps import checksums
from cuelab.engines.embedded.draw import draw
from cuelab.engines.embedded.hidden import hidden_states
from cuelab.engines.embedded.paged import PagedRunner, Step, paged_runner
from cuelab.engines.embedded.plain import PlainRunner
from cuelab.engines.embedded.scheduler import Job
from cuelab.engines.embedded.weights import choose_device, choose_dtype, load_weights
from cuelab.engines.protocol import EngineInfo, Ids
from cuelab.engines.source import ModelSource, context_length, end_ids
from cuelab.engines.stops import Stops
from cuelab.text.tokenizer import Tokenizer

_LIVE = "live"  # in place of a revision: the weights may change, so they are hashed when asked


def _placed(info: EngineInfo, dtype: torch.dtype, device: torch.device) -> EngineInfo:
    name = str(dtype).removeprefix("torch.")
    return replace(info, engine="embedded", dtype=name, accelerated=device.type != "cpu")


class EmbeddedEngine:
    def __init__(
        self,
        load: Callable[[], Any],
        tokenizer: Tokenizer,
        info: EngineInfo,
        memory: float | None = None,
        kernels: bool = True,
    ) -> None:
        self.tokenizer = tokenizer
        self._load, self._info, self._kernels = load, info, kernels
        self._memory = None if memory is None else int(memory * 1e9)
        self._busy = Lock()

    @classmethod
    def from_source(
        cls, source: ModelSource, *, dtype: str, device: str, memory: float | None
    ) -> "EmbeddedEngine":
        place = choose_device(device)
        precision = choose_dtype(dtype, place)
        info = _placed(source.info, precision, place)
        return cls(lambda: load_weights(source, precision, place), source.tokenizer, info, memory)

    @classmethod
    def from_model(
        cls, model: Any, tokenizer: Any, *, memory: float | None = None, kernels: bool = True
    ) -> "EmbeddedEngine":
        """Sample from a model in memory, which may be trained between calls.

        With `kernels=False` a CPU runs the torch operations that serve CUDA.
        """
        model = model.get_base_model() if hasattr(model, "get_base_model") else model
        wrapped = Tokenizer(tokenizer)
        ends = end_ids(wrapped, model.config.get_text_config(), model.generation_config)
        name = model.name_or_path or type(model).__name__
        info = EngineInfo(name, _LIVE, context_length(model.config), ends)
        return cls(
            lambda: model, wrapped, _placed(info, model.dtype, model.device), memory, kernels
        )

    @property
    def info(self) -> EngineInfo:
        if self._info.revision != _LIVE:
            return self._info
        return replace(self._info, revision=digest(checksums(self.model)))

    @cached_property
    def model(self) -> Any:
        return self._load()

    @cached_property
    def runner(self) -> PagedRunner | PlainRunner:
        model = self.model
        compiled = model.device.type == "cpu" and model.dtype in (torch.float32, torch.bfloat16)
        return paged_runner(model, self._memory, self._kernels and compiled) or PlainRunner(model)

    @contextmanager
    def _running(self) -> Iterator[PagedRunner | PlainRunner]:
        """The runner, with dropout off. There is one cache, so one call runs at a time."""
        if not self._busy.acquire(blocking=False):
            raise CuelabError("This engine is still sampling. Finish or close that call first.")
        training = []
        try:
            training = [module for module in self.model.modules() if module.training]
            for module in training:
                module.training = False
            yield self.runner
        except torch.OutOfMemoryError as error:
            raise CuelabError("The GPU ran out of memory. Lower --memory.") from error
        finally:
            for module in training:
                module.training = True
            self._busy.release()

    def prepare(self) -> None:
        if "runner" not in vars(self):
            list(self.sample([Request((0,), 0, 1)], Sampling()))  # compiles the kernels

    def sample(self, requests: Iterable[Request], sampling: Sampling) -> Iterator[Completion]:
        info, pending = self._info, iter(requests)
        stops = Stops(self.tokenizer, info.end_ids, sampling)
        finishes: dict[Job, Finish] = {}
        logprobs: dict[Job, list[float]] = defaultdict(list)

        def job_for(request: Request) -> Job:
            info.check(request)
            tokens = [*request.prompt, *request.resumed]
            return Job(tokens, len(tokens) - 1, request.max_tokens - len(request.resumed), request)

        def add_tokens(step: Step) -> None:
            logits, readers = step
            rows, jobs = zip(*readers, strict=True)
            seeds = [job.owner.seed for job in jobs]
            positions = [job.owner.max_tokens - job.allowance for job in jobs]
            tokens = draw(logits, rows, seeds, positions, sampling)
            if any(job.owner.logprobs for job in jobs):
                tempered = logits.float() / (sampling.temperature or 1)
                drawn = tempered.log_softmax(-1)[list(rows), tokens].tolist()
                for job, value in zip(jobs, drawn, strict=True):
                    logprobs[job] += [value] * job.owner.logprobs
            for job, token in zip(jobs, tokens, strict=True):
                job.tokens.append(token)
                job.read_from += 1
                job.allowance -= 1
                if finish := stops.finish(job.tokens, len(job.owner.prompt), job.owner.max_tokens):
                    job.done, finishes[job] = True, finish

        def completion(job: Job) -> Completion:
            generated = tuple(job.tokens[len(job.owner.prompt) :])
            return Completion(job.owner, generated, finishes.pop(job), (*logprobs.pop(job, ()),))

        with self._running() as runner:
            if isinstance(runner, PlainRunner):
                yield from map(completion, runner.extend(map(job_for, pending), add_tokens))
                return
            for step in runner.run(map(job_for, pending)):
                add_tokens(step)
                yield from map(completion, list(finishes))

    def _logprobs(
        self, sequences: Sequence[tuple[Ids, Ids]]
    ) -> Iterator[tuple[torch.Tensor, list[tuple[int, int]]]]:
        """Log-probabilities [B, V] after each prompt and after each token that follows it, with
        (row, sequence number) pairs in order of position."""
        info = self._info

        def jobs() -> Iterator[Job]:
            for index, (prompt, rest) in enumerate(sequences):
                info.check(Request(tuple(prompt), 0, len(rest) + 1))
                yield Job([*prompt, *rest], len(prompt) - 1, 0, index)

        with self._running() as runner:
            run = runner.read if isinstance(runner, PlainRunner) else runner.run
            for logits, readers in run(jobs()):
                for _, job in readers:
                    job.read_from += 1
                    job.done = job.read_from == len(job.tokens)
                yield logits.float().log_softmax(-1), [(row, job.owner) for row, job in readers]

    def next_tokens(self, prompts: Sequence[Ids], k: int) -> list[list[tuple[int, float]]]:
        found: list[list[tuple[int, float]]] = [[] for _ in prompts]
        for logprobs, readers in self._logprobs([(prompt, ()) for prompt in prompts]):
            values, ids = (x.tolist() for x in logprobs.topk(min(k, logprobs.shape[1])))
            for row, index in readers:
                found[index] = list(zip(ids[row], values[row], strict=True))
        return found

    def score(self, pairs: Sequence[tuple[Ids, Ids]]) -> list[list[float]]:
        scores: list[list[float]] = [[] for _ in pairs]
        kept = [index for index, (_, rest) in enumerate(pairs) if rest]
        upcoming = [iter(pairs[index][1]) for index in kept]
        for logprobs, readers in self._logprobs([(pairs[i][0], pairs[i][1][:-1]) for i in kept]):
            rows, tokens = [row for row, _ in readers], [next(upcoming[n]) for _, n in readers]
            for (_, n), value in zip(readers, logprobs[rows, tokens].tolist(), strict=True):
                scores[kept[n]].append(value)
        return scores

    def distributions(self, prompt: Ids, rest: Ids) -> Iterator[Array]:
        for logprobs, readers in self._logprobs([(prompt, rest)]):
            yield logprobs[[row for row, _ in readers]].cpu().numpy()

    def hidden_states(self, ids: Ids, depth: float) -> Array:
        with self._running():
            return hidden_states(self.model, ids, depth).float().cpu().numpy()

    def steered(self, vector: Array, depth: float) -> AbstractContextManager[None]:
        self.prepare()
        return alter.steered(self.model, vector, depth)

    def perturbed(self, seed: int, sigma: float) -> AbstractContextManager[None]:
        self.prepare()
        return alter.perturbed(self.model, seed, sigma)

"""The slower path of sampling, for any model that the paged KV cache cannot serve.

Only transformers' `generate` knows every architecture's cache, so it runs the loop, on rows of
equal length that need no padding. cuelab still draws every token itself, and hands `generate`
logits that leave it no other choice.
"""

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from cuelab.engines.embedded.paged import Step
from cuelab.engines.embedded.scheduler import Job

_BATCH_ROWS = 16
_LOOKAHEAD = 8 * _BATCH_ROWS  # jobs among which those of equal length are batched


class PlainRunner:
    """Runs jobs through the model's own attention and cache, with no shared prefixes."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def run(self, jobs: Iterator[Job]) -> Iterator[Step]:
        """The logits of jobs that add no token, with one step for each job."""
        for job in jobs:
            with torch.inference_mode():
                ids = torch.tensor([job.tokens], device=self._model.device)
                logits = self._model(input_ids=ids, use_cache=False).logits[0, job.read_from :]
            yield Step(logits, [(row, job) for row in range(len(logits))])

    def generate(self, jobs: Iterator[Job], add_tokens: Callable[[Step], None]) -> Iterator[Job]:
        """Each job once it is done. `add_tokens` adds a token to every job that reads a step."""
        while waiting := list(islice(jobs, _LOOKAHEAD)):
            by_length: dict[int, list[Job]] = {}
            for job in waiting:
                by_length.setdefault(len(job.tokens), []).append(job)
            for same_length in by_length.values():
                for start in range(0, len(same_length), _BATCH_ROWS):
                    batch = same_length[start : start + _BATCH_ROWS]
                    self._generate_batch(batch, add_tokens)
                    yield from batch

    def _generate_batch(self, jobs: list[Job], add_tokens: Callable[[Step], None]) -> None:
        model = self._model

        def force_drawn_tokens(_input_ids: Tensor, logits: Tensor) -> Tensor:  # [B, V]
            readers = [(row, job) for row, job in enumerate(jobs) if not job.done]
            add_tokens(Step(logits, readers))
            drawn = torch.tensor([[job.tokens[-1]] for job in jobs], device=logits.device)
            return torch.zeros_like(logits).scatter_(dim=1, index=drawn, value=1.0)

        def are_done(*_: Any, **__: Any) -> Tensor:  # [B]
            return torch.tensor([job.done for job in jobs], device=model.device)

        ids = torch.tensor([job.tokens for job in jobs], device=model.device)
        # `generate` fills in what is left unset from the model's generation config, so it gets an
        # empty one.
        original_config = model.generation_config
        model.generation_config = GenerationConfig()
        try:
            model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=max(job.tokens_left for job in jobs),
                do_sample=False,
                logits_processor=[force_drawn_tokens],
                stopping_criteria=[are_done],
            )
        finally:
            model.generation_config = original_config

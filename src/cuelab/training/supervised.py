"""Supervised training: on traces after their prompts, or on plain text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from cuelab.core.errors import CuelabError
from cuelab.core.types import Problem, Rollout
from cuelab.evaluation.conditions import Prompter
from cuelab.traces.responses import Fields
from cuelab.traces.sources import PathLike, open_source
from cuelab.training.curriculum import Order
from cuelab.training.packing import Item
from cuelab.training.policy import Policy
from cuelab.training.team import Team

Trace = tuple[Problem, str, int, bool]  # the response, its forced characters, and whether it ended
MOST_CHARACTERS = 2**30


def read_traces(path: PathLike, fields: Fields | None) -> list[Trace]:
    traces, size, source = list[Trace](), 0, open_source(path, fields)
    for batch in source.batches():
        if not all(batch.prompts):
            raise CuelabError(f"A trace in {source.name} has no problem, question or prompt.")
        if (size := size + sum(map(len, batch.texts))) > MOST_CHARACTERS:
            raise CuelabError(f"{source.name} is over the limit of 1 GiB of text for --sft.")
        rows = zip(batch.prompts, batch.texts, batch.forced, batch.finished, strict=True)
        traces += [
            (Problem(p or ""), text, n, ended is not False)
            for p, text, n, ended in rows
            if text[n:]
        ]
    if not traces:
        raise CuelabError(f"{source.name} holds no responses.")
    return traces


class TraceItems(Sequence[Item]):
    """Tokenised as needed. One that passes `limit` tokens is cut, and gets no end token."""

    def __init__(
        self, traces: Sequence[Trace], prompter: Prompter, end: int, limit: int, context: int
    ) -> None:
        self._traces, self._prompter, self._end = traces, prompter, end
        self._limit, self._context = limit, context

    def __len__(self) -> int:
        return len(self._traces)

    def __getitem__(self, index: Any) -> Any:
        (problem, text, forced, ended), prompter = self._traces[index], self._prompter
        continues = forced or text.startswith((" ", "\n", ".\n"))  # as a base model wrote it
        text = text if continues else prompter.template.gap + text
        prompt = prompter.ids(problem, prompter.condition(text[:forced]).cue)
        if len(prompt) >= self._context:
            raise CuelabError(f"The prompt for {problem.text[:50]!r} fills the model's context.")
        ids = prompter.tokenizer.encode_continuation(text[forced:]) + (self._end,) * ended
        return Item(prompt, ids[: min(self._limit, self._context - len(prompt))])


@dataclass
class Supervised:
    items: Sequence[Item]
    size: int  # of a batch
    seed: int
    policy: Policy
    team: Team

    def __post_init__(self) -> None:
        self._order = Order(len(self.items), self.seed)

    def step(self, step: int) -> tuple[dict[str, Any], list[Rollout]]:
        own = [self.items[index] for index in self.team.share(self._order.batch(step, self.size))]
        tokens = sum(self.team.gather([len(item.completion) for item in own]))

        def loss(logp: torch.Tensor, _: slice) -> torch.Tensor:
            return -logp.sum() / tokens

        _, value = self.policy.accumulate(sorted(own, key=lambda item: item.prompt), 1.0, loss)
        row = {"loss": sum(self.team.gather([value])), "tokens": tokens / self.size}
        return {"reward": None, **row, "grad_norm": self.policy.step(step)}, []

"""From hidden states to a loss, a few rows at a time, so that all the logits never exist."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from cuelab.engines.embedded.layout import swapped

Loss = Callable[[Tensor, slice], Tensor]  # of these tokens' log-probabilities, and which they are
_CACHED = 2**18  # logits
LOGITS = 2**23  # held at once on a CPU; a GPU takes 16 times as many


def replaced_head(model: Any, forward: Callable[[Tensor], Tensor]) -> AbstractContextManager[None]:
    return swapped({model.get_output_embeddings(): forward})


class _Chosen(torch.autograd.Function):
    """The log-softmax of scaled logits [N, V] at the targets. Its gradient replaces them.

    A CPU takes a few rows at a time, which then stay in its cache.
    """

    @staticmethod
    def forward(context: Any, logits: Tensor, targets: Tensor, factor: float) -> Tensor:
        rows = max(1, _CACHED // logits.shape[1]) if logits.is_cpu else len(logits)
        chosen = []
        for part, wanted in zip(
            logits.detach().split(rows), targets[:, None].split(rows), strict=True
        ):
            logp = (part if factor == 1 else part.float() * factor).log_softmax(-1, torch.float32)
            chosen.append(logp.gather(1, wanted))
            if context.needs_input_grad[0]:
                part.copy_(logp.exp_().scatter_(1, wanted, chosen[-1].expm1()))
        context.slopes, context.factor = logits.detach(), factor
        return torch.cat(chosen)[:, 0]

    @staticmethod
    def backward(context: Any, pull: Tensor) -> tuple[Tensor | None, ...]:
        slopes = context.slopes
        return slopes.mul_((-context.factor * pull).to(slopes.dtype)[:, None]), None, None


class Head:
    """Stands in for the output layer inside the forward pass, where FSDP has gathered it."""

    def __init__(self, model: Any) -> None:
        self._module = model.get_output_embeddings()
        self._project = self._module.forward
        # Some models scale or cap their logits afterwards. Two made-up ones show how.
        probe = torch.tensor([[[2**-10, 2.0**20]]], device=model.device)
        with torch.no_grad(), replaced_head(model, lambda _: probe.clone()):
            ids = torch.zeros(1, 1, dtype=torch.long, device=model.device)
            small, large = model(input_ids=ids, use_cache=False).logits[0, 0].tolist()
        self._scale = small * 2**10
        self._cap = large if large < self._scale * 2**19 else None
        self._rows = max(
            16, LOGITS * (1 if model.device.type == "cpu" else 16) // len(self._module.weight)
        )

    def _logprobs(self, hidden: Tensor, targets: Tensor, temperature: float) -> Tensor:
        logits, factor = self._project(hidden), self._scale / temperature
        if self._cap:
            logits = (logits.float() * (self._scale / self._cap)).tanh() * self._cap
            factor = 1 / temperature
        return _Chosen.apply(logits, targets, factor)

    def __call__(
        self, hidden: Tensor, targets: Tensor, first: int, temperature: float, loss: Loss | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Of the last len(targets) states: log-probabilities, the loss, and a stand-in for logits.

        The loss's gradients are taken here, piece by piece. The stand-in's value is 0, and a
        backward pass from it hands them on.
        """
        hidden = hidden[0, hidden.shape[1] - len(targets) :]
        weights = [p for p in self._module.parameters() if p.requires_grad and loss]
        sums = [torch.zeros_like(weight, dtype=torch.float32) for weight in weights]
        total = torch.zeros((), device=hidden.device)
        logprobs, pulls = [total[None][:0]], [hidden.detach()[:0]]
        for start in range(0, len(targets), self._rows):
            end = min(start + self._rows, len(targets))
            part = hidden[start:end].detach().requires_grad_(loss is not None)
            logp = self._logprobs(part, targets[start:end], temperature)
            logprobs.append(logp.detach())
            if loss:
                value = loss(logp, slice(first + start, first + end))
                pull, *more = torch.autograd.grad(value, [part, *weights])
                total += value.detach()
                pulls.append(pull)
                for running, gradient in zip(sums, more, strict=True):
                    running += gradient
        pairs = zip([hidden, *weights], [torch.cat(pulls), *sums], strict=True) if loss else ()
        link = sum(((x.float() * gradient).sum() for x, gradient in pairs), total * 0)
        return torch.cat(logprobs), total, ((link - link.detach()) / self._scale).view(1, 1, 1)

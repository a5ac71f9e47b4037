"""From hidden states to a loss, a chunk of tokens at a time, so that all the logits never exist.

A pass's logits [T, V] would be by far its largest tensor. So each chunk goes through the output
layer and the loss and straight back, and only the gradient of its hidden states is kept. A
*surrogate*, which is a scalar with exactly those gradients, then carries them into the model.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cuelab.engines.internals.torch_internals import check_replaced_forwards, replaced_forwards
from cuelab.training.masks import TargetMasks

# Takes some tokens' log-probabilities and their place among all the tokens. Returns their loss.
Loss = Callable[[Tensor, slice], Tensor]

CPU_CHUNK_LOGITS = 2**23
_LOGITS_IN_CPU_CACHE = 2**18


def chunk_logits(device: torch.device) -> int:
    """How many logits are held at once."""
    if device.type == "cpu":
        return CPU_CHUNK_LOGITS
    return 16 * CPU_CHUNK_LOGITS


def replaced_head(model: Any, forward: Callable[[Tensor], Tensor]) -> AbstractContextManager[None]:
    return replaced_forwards({model.get_output_embeddings(): forward})


class _TargetLogprobs(torch.autograd.Function):
    """The log-softmax of scale * logits [T, V] at the targets [T].

    To save memory, the forward pass overwrites the logits with softmax - one_hot(target), which is
    their gradient apart from a factor for each row.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, scale: float) -> Tensor:
        logits = logits.detach()
        rows = len(logits)
        if logits.is_cpu:  # a few rows at a time stay in the cache
            rows = max(1, _LOGITS_IN_CPU_CACHE // logits.shape[1])
        results = []
        for part, ids in zip(logits.split(rows), targets[:, None].split(rows), strict=True):
            scaled = part
            if scale != 1:
                scaled = part.float() * scale
            logprobs = scaled.log_softmax(-1, dtype=torch.float32)  # [rows, V]
            at_targets = logprobs.gather(1, ids)  # [rows, 1]
            results.append(at_targets)
            if ctx.needs_input_grad[0]:
                part.copy_(logprobs.exp_().scatter_(1, ids, at_targets.expm1()))
        ctx.softmax_minus_one_hot = logits
        ctx.scale = scale
        return torch.cat(results)[:, 0]

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        grad_logits = ctx.softmax_minus_one_hot
        row_factors = (-ctx.scale * grad_output).to(grad_logits.dtype)  # [T]
        return grad_logits.mul_(row_factors[:, None]), None, None


@dataclass(frozen=True, slots=True, kw_only=True)
class HeadOutput:
    """The result of the head for one pass."""

    logprobs: Tensor  # [T]: of the targets, without gradients
    loss: Tensor  # a scalar, without gradients
    surrogate: Tensor  # [1, 1, 1]: is 0, and has the loss's gradients


class ChunkedHead:
    """Stands in for the output layer inside the forward pass, where FSDP has gathered it."""

    def __init__(self, model: Any) -> None:
        check_replaced_forwards()
        self._module = model.get_output_embeddings()
        self._project = self._module.forward
        self._logit_scale, self._soft_cap = _find_scale_and_cap(model)
        vocabulary = len(self._module.weight)
        self._chunk_size = max(16, chunk_logits(model.device) // vocabulary)

    def _logprobs(
        self, hidden: Tensor, targets: Tensor, temperature: float, masks: TargetMasks | None
    ) -> Tensor:
        logits = self._project(hidden)  # [T, V]
        scale = self._logit_scale
        if self._soft_cap:
            logits = (logits.float() * (scale / self._soft_cap)).tanh() * self._soft_cap
            scale = 1.0
        if masks is None:
            return _TargetLogprobs.apply(logits, targets, scale / temperature)
        masks.mask_logits(logits)
        return masks.without_forced(_TargetLogprobs.apply(logits, targets, scale / temperature))

    def __call__(
        self,
        hidden: Tensor,  # [1, tokens of the pass, H]
        targets: Tensor,  # [T]: what the last T of those tokens predict
        *,
        first_target: int,
        temperature: float,
        loss: Loss | None,
        masks: TargetMasks | None = None,
    ) -> HeadOutput:
        hidden = hidden[0, hidden.shape[1] - len(targets) :]  # [T, H]
        parameters = []
        if loss:
            parameters = [weight for weight in self._module.parameters() if weight.requires_grad]
        grad_parameters = [torch.zeros_like(weight, dtype=torch.float32) for weight in parameters]
        total_loss = torch.zeros((), device=hidden.device)
        # Both lists start with an empty tensor, because a trunk has no targets.
        logprobs = [torch.zeros(0, device=hidden.device)]
        grad_hidden = [hidden.detach()[:0]]

        for start in range(0, len(targets), self._chunk_size):
            end = min(start + self._chunk_size, len(targets))
            chunk = hidden[start:end].detach().requires_grad_(loss is not None)
            chunk_masks = None if masks is None else masks[start:end]
            chunk_logprobs = self._logprobs(chunk, targets[start:end], temperature, chunk_masks)
            logprobs.append(chunk_logprobs.detach())
            if loss:
                chunk_loss = loss(chunk_logprobs, slice(first_target + start, first_target + end))
                grad_chunk, *gradients = torch.autograd.grad(chunk_loss, [chunk, *parameters])
                total_loss += chunk_loss.detach()
                grad_hidden.append(grad_chunk)
                for total, gradient in zip(grad_parameters, gradients, strict=True):
                    total += gradient

        # The gradient of sum(x * g) with respect to x is g.
        surrogate = torch.zeros((), device=hidden.device)
        if loss:
            surrogate = surrogate + (hidden.float() * torch.cat(grad_hidden)).sum()
            for parameter, gradient in zip(parameters, grad_parameters, strict=True):
                surrogate = surrogate + (parameter.float() * gradient).sum()
        # The model will treat this as its logits. At 0 a soft cap has slope 1, and dividing by the
        # model's scale cancels that too.
        surrogate = (surrogate - surrogate.detach()) / self._logit_scale
        return HeadOutput(
            logprobs=torch.cat(logprobs), loss=total_loss, surrogate=surrogate.view(1, 1, 1)
        )


@torch.no_grad()
def _find_scale_and_cap(model: Any) -> tuple[float, float | None]:
    """Some models scale or soft-cap their logits after the output layer.

    To see how, the layer is made to return a tiny logit and a huge one.
    """
    tiny = 2.0**-10
    huge = 2.0**20
    with replaced_head(model, lambda _: torch.tensor([[[tiny, huge]]], device=model.device)):
        ids = torch.zeros(1, 1, dtype=torch.long, device=model.device)
        tiny_after, huge_after = model(input_ids=ids, use_cache=False).logits[0, 0].tolist()
    scale = tiny_after / tiny
    if huge_after < scale * huge / 2:
        return scale, huge_after
    return scale, None

"""Temporary changes to a model: a steering vector, or noise in its weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from cuelab.core.stats import Array
from cuelab.engines.embedded.hidden import layer_at


@contextmanager
def steered(model: Any, vector: Array, depth: float) -> Iterator[None]:
    shift = torch.from_numpy(vector).float().to(model.device)

    def add(_: nn.Module, __: Any, output: Any) -> Any:
        hidden = output[0] if isinstance(output, tuple) else output
        moved = (hidden + shift).to(hidden.dtype)
        return (moved, *output[1:]) if isinstance(output, tuple) else moved

    with layer_at(model, depth).register_forward_hook(add):
        yield


@contextmanager
def perturbed(model: Any, seed: int, sigma: float) -> Iterator[None]:
    """The weights are copied back: in 16 bits, subtracting the noise would not restore them."""
    generator = torch.Generator(model.device).manual_seed(seed)
    saved = [(weight.data, weight.data.to("cpu", copy=True)) for weight in model.parameters()]
    try:
        for weight, _ in saved:  # one stream, so that equal shapes get different noise
            noise = torch.randn(weight.shape, generator=generator, device=weight.device)
            weight.copy_(noise.mul_(sigma).add_(weight))
        yield
    finally:
        for weight, original in saved:
            weight.copy_(original)

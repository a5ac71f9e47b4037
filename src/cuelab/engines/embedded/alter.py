"""Temporary changes to a model: a steering vector, or noise in its weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from cuelab.core.stats import Array
from cuelab.engines.embedded.hidden import layer_at


@contextmanager
def steered(model: Any, vector: Array, depth: float) -> Iterator[None]:
    """Inside the block, the vector [H] is added to the output of the layer at this depth."""
    shift = torch.from_numpy(vector).float().to(model.device)

    def shifted(hidden: Tensor) -> Tensor:
        return (hidden + shift).to(hidden.dtype)

    def hook(_layer: nn.Module, _inputs: Any, output: Any) -> Any:
        if isinstance(output, tuple):
            return (shifted(output[0]), *output[1:])
        return shifted(output)

    with layer_at(model, depth).register_forward_hook(hook):
        yield


@contextmanager
def perturbed(model: Any, seed: int, sigma: float) -> Iterator[None]:
    """Inside the block, every weight has normal noise of this standard deviation."""
    # All weights draw from one stream, so that those of equal shape get different noise.
    generator = torch.Generator(model.device).manual_seed(seed)
    weights = [parameter.data for parameter in model.parameters()]
    # In 16 bits, subtracting the noise would not restore the weights, so they are copied back.
    originals = [weight.to("cpu", copy=True) for weight in weights]
    try:
        for weight in weights:
            noise = torch.randn(weight.shape, generator=generator, device=weight.device)
            weight.copy_(noise.mul_(sigma).add_(weight))
        yield
    finally:
        for weight, original in zip(weights, originals, strict=True):
            weight.copy_(original)

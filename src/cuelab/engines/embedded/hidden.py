"""Find a model's decoder layers, and read the residual stream part of the way through them."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from cuelab.core.errors import CuelabError
from cuelab.engines.protocol import Ids


class _LayerReached(Exception):
    """Ends a forward pass at the layer that was wanted, so that the rest is not computed."""


def decoder_layers(model: Any) -> nn.ModuleList:
    """Architectures name this list differently, so it is found by its length."""
    count = model.config.get_text_config().num_hidden_layers
    for module in model.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return module
    raise CuelabError(f"Cannot find the {count} layers of {type(model).__name__}.")


def layer_at(model: Any, depth: float) -> nn.Module:
    """The layer that completes this share of the model, and at least the first."""
    layers = decoder_layers(model)
    layers_passed = max(round(depth * len(layers)), 1)
    return layers[layers_passed - 1]


@torch.inference_mode()
def states_during(model: Any, depth: float, forward: Callable[[], object]) -> Tensor:  # [T, H]
    """The residual stream at this depth in a forward pass over one row, which ends there."""
    outputs = []

    def keep_and_stop(_layer: nn.Module, _inputs: Any, output: Any) -> None:
        if isinstance(output, tuple):
            output = output[0]
        outputs.append(output)
        raise _LayerReached

    with layer_at(model, depth).register_forward_hook(keep_and_stop), suppress(_LayerReached):
        forward()
    [hidden] = outputs  # [1, T, H]
    return hidden[0]


def hidden_states(model: Any, ids: Ids, depth: float) -> Tensor:  # [T, H]
    input_ids = torch.tensor([list(ids)], device=model.device)
    return states_during(model, depth, lambda: model(input_ids=input_ids, use_cache=False))

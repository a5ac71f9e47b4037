"""The residual stream part of the way through a model."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from cuelab.core.errors import CuelabError
from cuelab.engines.protocol import Ids


class _Reached(Exception):
    """Ends a forward pass at the layer that was wanted."""


def decoder_layers(model: Any) -> nn.ModuleList:
    count = model.config.get_text_config().num_hidden_layers
    for module in model.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return module
    raise CuelabError(f"Cannot find the {count} layers of {type(model).__name__}.")


def layer_at(model: Any, depth: float) -> nn.Module:
    layers = decoder_layers(model)
    return layers[max(round(depth * len(layers)), 1) - 1]


@torch.inference_mode()
def hidden_states(model: Any, ids: Ids, depth: float) -> Tensor:  # [T, D]
    states = []

    def keep(_: nn.Module, __: Any, output: Any) -> None:
        states.append(output[0] if isinstance(output, tuple) else output)
        raise _Reached

    with layer_at(model, depth).register_forward_hook(keep), suppress(_Reached):
        model(input_ids=torch.tensor([list(ids)], device=model.device), use_cache=False)
    return states[0][0]

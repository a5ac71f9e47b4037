"""Replacements for modules that launch many small kernels where one or two would do.

transformers' RMS norm is eight kernels, and a LoRA layer of peft adds six, partly in float32. The
replacements last for one call of the engine, during which no weight changes.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm

from cuelab.engines.internals.torch_internals import Forwards
from cuelab.engines.internals.transformers_internals import active_lora_updates


def _fused_norm(module: Any, hidden: Tensor, *more: Any, **options: Any) -> Tensor:
    if more or options or hidden.dtype != module.weight.dtype:
        return type(module).forward(module, hidden, *more, **options)
    with torch.autocast(hidden.device.type, enabled=False):  # which would return float32
        return rms_norm(hidden, module.weight.shape, module.weight, module.variance_epsilon)


@torch.no_grad()
def _is_plain_norm(module: Any) -> bool:
    """Norms of the same name can differ, such as by adding 1 to their weight. So it is tried."""
    weight = module.weight
    hidden = torch.linspace(-1, 3, len(weight), device=weight.device).to(weight.dtype)[None, None]
    expected = type(module).forward(module, hidden)
    tolerance = 4 * torch.finfo(weight.dtype).eps
    found = _fused_norm(module, hidden)
    return found.dtype == expected.dtype and torch.allclose(found, expected, rtol=tolerance)


def fused_norms(model: Any) -> Forwards:
    forwards: Forwards = {}
    is_plain: dict[type, bool] = {}
    for module in model.modules():
        kind = type(module)
        is_norm = kind.__name__.endswith("RMSNorm") and hasattr(module, "variance_epsilon")
        if not is_norm or getattr(module, "weight", None) is None or "forward" in vars(module):
            continue
        if kind not in is_plain:
            is_plain[kind] = module.weight.ndim == 1 and _is_plain_norm(module)
        if is_plain[kind]:
            forwards[module] = partial(_fused_norm, module)
    return forwards


def _with_updates(base: Any, updates: Sequence[tuple[Tensor, Tensor]], inputs: Tensor) -> Tensor:
    flat_inputs = inputs.flatten(0, -2)
    outputs = base(flat_inputs)
    for down, scaled_up in updates:
        outputs.addmm_(linear(flat_inputs, down), scaled_up.T)
    return outputs.unflatten(0, inputs.shape[:-1])


@torch.no_grad()
def fused_adapters(model: Any) -> Forwards:
    """Each adapter as it is now, in the precision in which the trainer applies it too."""
    forwards: Forwards = {}
    for module in model.modules():
        updates = []
        for update in active_lora_updates(module):
            dtype = module.base_layer.weight.dtype
            updates.append((update.down.to(dtype), (update.up * update.scale).to(dtype)))
        if updates and "forward" not in vars(module):
            forwards[module] = partial(_with_updates, module.base_layer, updates)
    return forwards

"""Where a LoRA adapter goes: on every linear layer of the language model's decoder layers.

Routed experts and their routers stay frozen. transformers keeps a layer's experts in one tensor,
which peft adapts only by rebuilding it in every forward pass, in a form that vLLM does not load.
Attention, dense MLPs and shared experts are trained.
"""

import re
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from cuelab.core.errors import CuelabError
from cuelab.core.hashing import seed_of
from cuelab.engines.embedded.hidden import decoder_layers
from cuelab.engines.source import ModelSource, loading
from cuelab.training.recipe import TrainSettings

_ROUTING = re.compile(r"(^|\.)(experts|router|gate|shared_expert_gate)(\.|$)")
# peft refuses these in Mamba's layers, whose fused kernels read the weights directly.
_READ_DIRECTLY = re.compile(r"\.(mixer|mamba)\.out_proj$")


def has_adapter(model: Any) -> bool:
    return hasattr(model, "peft_config")


def adapted_modules(model: Any) -> dict[str, Any]:
    """The modules that a new adapter goes on, by name."""
    in_layers = set(decoder_layers(model).modules())
    modules = {}
    for name, module in model.named_modules():
        is_linear = isinstance(module, nn.Linear | Conv1D) and module in in_layers
        if is_linear and not _ROUTING.search(name) and not _READ_DIRECTLY.search(name):
            modules[name] = module
    return modules


def with_lora(model: Any, source: ModelSource, recipe: TrainSettings) -> Any:
    """The model with a new adapter, or with the source's own to train further."""
    from peft import LoraConfig, PeftModel, get_peft_model

    with loading(f"an adapter for {source.name}"), torch.random.fork_rng():
        if source.adapter:
            return PeftModel.from_pretrained(
                model, source.adapter, is_trainable=True, strict_adapter_check="error"
            )
        names = list(adapted_modules(model))
        if not names:
            raise CuelabError(f"{source.name} has no linear layer for LoRA. Use --lora-rank 0.")
        torch.manual_seed(seed_of(recipe.seed, "lora"))
        config = LoraConfig(
            task_type="CAUSAL_LM",
            r=recipe.lora_rank,
            lora_alpha=recipe.lora_alpha or recipe.lora_rank,
            target_modules=names,
        )
        adapted = get_peft_model(model, config, revision=source.commit)
    if any(".experts" in name for name, _ in model.named_modules()):
        # peft shortens the names to such as gate_proj, which on loading it takes for experts' too.
        adapted.peft_config["default"].target_modules = set(names)
    return adapted

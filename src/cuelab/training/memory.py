"""How much memory a training run will need, worked out before any weights load.

The model is built on torch's meta device, which gives the shapes of its weights and allocates
nothing. The result is a rough guide for the user, and no decision depends on it.
"""

from dataclasses import dataclass
from typing import Any

import psutil
import torch
from torch import nn
from transformers import AutoModelForCausalLM

from cuelab.engines.source import ModelSource, loading
from cuelab.training.actor import SAMPLER_GPU_SHARE
from cuelab.training.distributed import Distributed
from cuelab.training.head import chunk_logits
from cuelab.training.policy import batch_tokens
from cuelab.training.recipe import TrainSettings

_LIBRARY_BYTES = 0.8e9
_FLOAT32_BYTES = 4
_OPTIMISER_BYTES = 3 * _FLOAT32_BYTES  # a weight's gradient and Adam's two moments
_BYTES_PER_LOGIT = 16  # with the copies that the head makes of it


@dataclass(frozen=True, slots=True)
class Estimate:
    """The bytes that each process needs, by purpose, and the bytes that it has."""

    parts: dict[str, float]
    available: float

    @property
    def total(self) -> float:
        return sum(self.parts.values())

    def __str__(self) -> str:
        parts = ", ".join(f"{name} {size / 1e9:.1f}" for name, size in self.parts.items())
        text = (
            f"This needs about {self.total / 1e9:.1f} GB ({parts}) of {self.available / 1e9:.0f}."
        )
        if self.total > self.available:
            text += (
                " It may not fit: try --gradient-checkpointing, a lower --batch-tokens, or FSDP."
            )
        return text


def estimate(
    source: ModelSource,
    recipe: TrainSettings,
    dtype: torch.dtype,
    distributed: Distributed,
    prompt: int,
    response: int,
    *,
    samples: bool,
) -> Estimate:
    """`prompt` and `response` are the most tokens in one, and `samples` is true for GRPO."""
    with loading(f"the model {source.name}"), torch.device("meta"):
        model = AutoModelForCausalLM.from_config(source.config)
    config = source.config.get_text_config()
    device = distributed.device
    model_bytes = model.num_parameters() * dtype.itemsize
    linear_features = _linear_features(model)

    trained = model.num_parameters()
    frozen_bytes = 0
    if recipe.lora_rank:
        trained = recipe.lora_rank * linear_features
        frozen_bytes = model_bytes
    shards = distributed.size if distributed.sharded else 1

    # A trunk and one pass are in memory together. For each of their tokens, autograd keeps about
    # one and a half values for every input and output of a linear layer.
    budget = batch_tokens(recipe, device)
    tokens = min(max(budget, prompt), recipe.problems * prompt) + max(budget, response)
    activations = tokens * linear_features * dtype.itemsize * 1.5
    if recipe.gradient_checkpointing:
        layers = config.num_hidden_layers
        activations = 2 * activations / layers + tokens * layers * config.hidden_size * 8

    parts = {
        "weights": (frozen_bytes + _FLOAT32_BYTES * trained) / shards,
        "gradients and optimiser": _OPTIMISER_BYTES * trained / shards,
        "activations": activations + _BYTES_PER_LOGIT * chunk_logits(device),
        "libraries": _LIBRARY_BYTES,
    }
    if samples:
        if device.type == "cpu":
            cached_tokens = recipe.problems * (prompt + recipe.rollouts * response)
            needed = _kv_bytes_per_token(config, dtype) * (cached_tokens / distributed.size)
            kv_cache = min(needed, 4e9 + 4 * model_bytes)
        else:
            _, gpu_bytes = torch.cuda.mem_get_info(device)
            kv_cache = SAMPLER_GPU_SHARE * gpu_bytes
        copies = _sampler_copies(source, recipe, dtype, distributed)
        parts["sampler"] = copies * model_bytes + kv_cache
    return Estimate(parts=parts, available=_available_bytes(device))


def _linear_features(model: Any) -> int:
    """The inputs plus the outputs of all the linear layers, apart from the head."""
    head = model.get_output_embeddings()
    features = 0
    for module in model.modules():
        if module is head or isinstance(module, nn.Embedding):
            continue
        weight = getattr(module, "weight", None)
        if isinstance(weight, torch.Tensor) and weight.ndim == 2:
            features += sum(weight.shape)
    return features


def _kv_bytes_per_token(config: Any, dtype: torch.dtype) -> int:
    heads = getattr(config, "num_attention_heads", 1)
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    return 2 * config.num_hidden_layers * kv_heads * head_dim * dtype.itemsize


def _sampler_copies(
    source: ModelSource, recipe: TrainSettings, dtype: torch.dtype, distributed: Distributed
) -> int:
    """How many copies of the weights the sampler holds, beside the trainer's."""
    copies = 0
    if distributed.device.type == "cpu":
        copies += 1  # packed for the kernels
    trains_in_higher_precision = not recipe.lora_rank and dtype != torch.float32
    if distributed.sharded or trains_in_higher_precision or source.info.engine != "embedded":
        copies += 1
    return copies


def _available_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return psutil.virtual_memory().available
    free, _ = torch.cuda.mem_get_info(device)
    return free

"""How much memory a run will need, worked out before any weights load."""

from dataclasses import dataclass

import psutil
import torch
from torch import nn
from transformers import AutoModelForCausalLM

from cuelab.engines.source import ModelSource, loading
from cuelab.training.actor import GPU_SHARE
from cuelab.training.distributed import Distributed
from cuelab.training.head import LOGITS
from cuelab.training.policy import batch_tokens
from cuelab.training.recipe import Recipe

_LIBRARIES = 0.8e9  # bytes


@dataclass(frozen=True, slots=True)
class Estimate:
    """In bytes, for each process."""

    parts: dict[str, float]
    available: float

    @property
    def total(self) -> float:
        return sum(self.parts.values())

    def __str__(self) -> str:
        parts = ", ".join(f"{name} {size / 1e9:.1f}" for name, size in self.parts.items())
        said = (
            f"This needs about {self.total / 1e9:.1f} GB ({parts}) of {self.available / 1e9:.0f}."
        )
        advice = " It may not fit: try --gradient-checkpointing, a lower --batch-tokens, or FSDP."
        return said + advice * (self.total > self.available)


def estimate(
    source: ModelSource,
    recipe: Recipe,
    dtype: torch.dtype,
    distributed: Distributed,
    prompt: int,
    response: int,
    *,
    samples: bool,
) -> Estimate:
    """`prompt` and `response` are the most tokens in one."""
    with loading(f"the model {source.name}"), torch.device("meta"):
        model = AutoModelForCausalLM.from_config(source.config)
    config, size, on_cpu = (
        source.config.get_text_config(),
        dtype.itemsize,
        distributed.device.type == "cpu",
    )
    count, layers, head = (
        model.num_parameters(),
        config.num_hidden_layers,
        model.get_output_embeddings(),
    )
    matrices = [
        m.weight.shape
        for m in model.modules()
        if m is not head
        and not isinstance(m, nn.Embedding)
        and getattr(getattr(m, "weight", None), "ndim", 0) == 2
    ]
    edges = sum(map(sum, matrices))  # inputs and outputs of all linear layers
    trained = recipe.lora_rank * edges or count
    shards = distributed.size if distributed.sharded else 1
    # A held trunk and one pass. Autograd keeps about one value for each of those edges.
    budget = batch_tokens(recipe, distributed.device)
    tokens = min(max(budget, prompt), recipe.problems * prompt) + max(budget, response)
    activations = tokens * edges * size * 1.5
    if recipe.gradient_checkpointing:
        activations = 2 * activations / layers + tokens * layers * config.hidden_size * 8
    free, whole = (
        (psutil.virtual_memory().available, 0)
        if on_cpu
        else torch.cuda.mem_get_info(distributed.device)
    )
    parts = {
        "weights": (count * size * bool(recipe.lora_rank) + 4 * trained) / shards,
        "gradients and optimiser": 12 * trained / shards,
        "activations": activations + 16 * LOGITS * (1 if on_cpu else 16),
        "libraries": _LIBRARIES,
    }
    if samples:
        heads = getattr(config, "num_key_value_heads", None) or getattr(
            config, "num_attention_heads", 1
        )
        width = getattr(config, "head_dim", None) or config.hidden_size // getattr(
            config, "num_attention_heads", 1
        )
        cached = recipe.problems * (prompt + recipe.rollouts * response) / distributed.size
        cache = min(2 * layers * heads * width * size * cached, 4e9 + 4 * count * size)
        copies = on_cpu + (
            distributed.sharded
            or (not recipe.lora_rank and size < 4)
            or source.info.engine != "embedded"
        )
        parts["sampler"] = copies * count * size + (cache if on_cpu else GPU_SHARE * whole)
    return Estimate(parts, free)

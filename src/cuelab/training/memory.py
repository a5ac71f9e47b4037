"""Fit a training run into its device, before any weights load.

The model is built on torch's meta device, which gives the shapes of its weights. Weights and
optimiser stay throughout. The sampler and the backward pass take turns at the rest, because the
embedded engine gives its cache back and vLLM sleeps. The plan is the fastest choice of batch size
and checkpointing that fits; neither changes the update. If none fits, the run is refused.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import psutil
import torch

from cuelab.engines import memory
from cuelab.engines.embedded.hidden import decoder_layers
from cuelab.engines.internals.delta_net import delta_nets
from cuelab.engines.memory import ModelSize, gigabytes
from cuelab.engines.room import DoesNotFit
from cuelab.training.head import chunk_logits
from cuelab.training.lora import adapted_modules
from cuelab.training.recipe import TrainSettings

_CPU_BATCH_TOKENS = 1024
_GPU_BATCH_TOKENS = 8192
# In smaller passes a GPU waits for Python, and so recomputing activations is the faster way.
LEAST_WITHOUT_CHECKPOINTING = 2048
LEAST_BATCH_TOKENS = 128

_FLOAT32_BYTES = 4
_OPTIMISER_BYTES = 3 * _FLOAT32_BYTES  # a weight's gradient and Adam's two moments
_BYTES_PER_LOGIT = 12  # with the copies that the head makes of it
_KEPT_PER_FEATURE = 1.5  # values that autograd keeps, for each input and output of a linear layer
_COPIES_IN_DELTA_RULE = 32
_FRAGMENTATION = 1.1
_VLLM_BYTES = 2.5e9  # its own CUDA context, graphs and working memory
_VLLM_CONTEXT_BYTES = 1e9  # the part of that which stays while it sleeps


@dataclass(frozen=True, slots=True, kw_only=True)
class Workload:
    """All that a run's memory depends on, beside its recipe."""

    size: ModelSize
    adapted_features: int  # inputs plus outputs of the layers that LoRA goes on
    active_features: int  # the same, of all the layers that one token goes through
    dtype: torch.dtype
    device: torch.device
    prompt: int  # the most tokens in one
    response: int
    sampler: Literal["embedded", "vllm"] | None
    shards: int = 1  # processes that FSDP spreads the weights over
    vllm_gpus: int = 1

    @classmethod
    def of(cls, model: Any, **job: Any) -> "Workload":
        adapted = sum(sum(module.weight.shape) for module in adapted_modules(model).values())
        return cls(
            size=ModelSize.of(model),
            adapted_features=adapted,
            active_features=adapted + _expert_features(model) + _recurrent_features(model),
            **job,
        )


def _expert_features(model: Any) -> int:
    """A layer's experts are tensors [experts, ., .], and a token goes through a few of them."""
    config = model.config.get_text_config()
    active = getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", 0)
    features = 0
    for name, weight in decoder_layers(model).named_parameters():
        if "experts" in name and weight.ndim == 3:
            features += (active or 1) * sum(weight.shape[1:])
    return features


def _recurrent_features(model: Any) -> int:
    """The chunked delta rule keeps many copies of its values in float32, which count as these."""
    shapes = [net.shape for net in delta_nets(model).values()]
    return sum(_COPIES_IN_DELTA_RULE * shape.value_heads * shape.value_dim for shape in shapes)


@dataclass(frozen=True, slots=True, kw_only=True)
class MemoryPlan:
    """How each process trains, and the bytes that it needs for that."""

    batch_tokens: int
    checkpointing: bool
    weights: float  # with the sampler's copy, if it has one
    optimiser: float
    backward: float
    sampling: float  # the least; the sampler takes more if there is more
    available: float

    @property
    def total(self) -> float:
        return self.weights + self.optimiser + max(self.backward, self.sampling)

    @property
    def fits(self) -> bool:
        return self.total <= self.available

    @property
    def for_vllm(self) -> float:
        """What vLLM may take while it is awake."""
        return self.available - self.weights - self.optimiser - _VLLM_CONTEXT_BYTES

    def needs(self) -> str:
        return (
            f"about {gigabytes(self.total)} (weights {self.weights / 1e9:.1f}, gradients and "
            f"optimiser {self.optimiser / 1e9:.1f}, working memory "
            f"{max(self.backward, self.sampling) / 1e9:.1f})"
        )

    def __str__(self) -> str:
        passes = f"{self.batch_tokens:,} tokens"
        if self.checkpointing:
            passes += ", with gradient checkpointing"
        return f"This needs {self.needs()} of {gigabytes(self.available)}, in passes of {passes}."


def default_batch_tokens(device: torch.device) -> int:
    if device.type == "cpu":
        return _CPU_BATCH_TOKENS
    return _GPU_BATCH_TOKENS


def _choices(recipe: TrainSettings, device: torch.device) -> Iterator[tuple[int, bool]]:
    """Batch sizes, each with or without checkpointing, from the fastest to the smallest."""
    for checkpointing, least in ((False, LEAST_WITHOUT_CHECKPOINTING), (True, LEAST_BATCH_TOKENS)):
        if recipe.gradient_checkpointing and not checkpointing:
            continue
        tokens = recipe.batch_tokens or default_batch_tokens(device)
        yield tokens, checkpointing
        while not recipe.batch_tokens and tokens // 2 >= least:
            tokens //= 2
            yield tokens, checkpointing


def _backward_bytes(
    work: Workload, recipe: TrainSettings, *, batch_tokens: int, checkpointing: bool
) -> float:
    """A trunk of prompts and one pass over their responses are in memory together."""
    size = work.size
    itemsize = work.dtype.itemsize
    responses = recipe.problems * (recipe.rollouts if work.sampler else 1)
    trunk = min(max(batch_tokens, work.prompt), recipe.problems * work.prompt)
    leaves = min(max(batch_tokens, work.response), responses * work.response)
    # Each response attends to a copy of its prompt's keys and values.
    copied = math.ceil(leaves / work.response) * work.prompt

    kv_bytes = size.kv_values * itemsize
    in_layers = (trunk + leaves) * work.active_features * itemsize * _KEPT_PER_FEATURE
    in_layers += copied * kv_bytes
    one_layer = in_layers / size.layers
    if checkpointing:
        inputs = size.layers * size.hidden * (itemsize if recipe.lora_rank else _FLOAT32_BYTES)
        in_layers = (trunk + leaves) * inputs + one_layer
    # The pass keeps its keys and values, and the trunk's also have copies and gradients in float32.
    caches = (trunk + leaves) * kv_bytes + trunk * size.kv_values * 2 * _FLOAT32_BYTES
    head = _BYTES_PER_LOGIT * min(chunk_logits(work.device), leaves * size.vocabulary)
    if not recipe.lora_rank:
        head += 4 * _FLOAT32_BYTES * size.vocabulary * size.hidden  # its gradient, as it is summed
    return _FRAGMENTATION * (in_layers + caches + max(head, one_layer))


def _plan(
    work: Workload, recipe: TrainSettings, available: float, batch_tokens: int, checkpointing: bool
) -> MemoryPlan:
    size = work.size
    model_bytes = size.parameters * work.dtype.itemsize
    backward = _backward_bytes(work, recipe, batch_tokens=batch_tokens, checkpointing=checkpointing)
    if recipe.lora_rank:
        trained = recipe.lora_rank * work.adapted_features
        weights = (model_bytes + _FLOAT32_BYTES * trained) / work.shards
    else:
        trained = size.parameters
        weights = _FLOAT32_BYTES * trained / work.shards
    if work.dtype != torch.float32:
        backward += trained * work.dtype.itemsize  # autocast's copies of the trained weights

    sampling = memory.least_for_sampling(size, work.dtype, work.prompt + work.response)
    if work.sampler is None:
        sampling = 0
    elif work.sampler == "vllm":
        sampling += model_bytes / work.vllm_gpus + _VLLM_BYTES
        backward += _VLLM_CONTEXT_BYTES
    else:
        trains_in_higher_precision = not recipe.lora_rank and work.dtype != torch.float32
        if work.shards > 1 or trains_in_higher_precision:
            weights += model_bytes
        if work.device.type == "cpu":
            weights += model_bytes  # packed for the kernels
    optimiser = _OPTIMISER_BYTES * trained / work.shards
    if work.shards > 1:  # each process first loads the whole model, and the sampler copies that
        loaded = model_bytes if recipe.lora_rank else _FLOAT32_BYTES * size.parameters
        copies = 2 if work.sampler == "embedded" else 1
        backward = max(backward, copies * loaded - weights - optimiser)
    return MemoryPlan(
        batch_tokens=batch_tokens,
        checkpointing=checkpointing,
        weights=weights,
        optimiser=optimiser,
        backward=backward,
        sampling=sampling,
        available=available,
    )


def plan_training(work: Workload, recipe: TrainSettings, available: float) -> MemoryPlan:
    """The fastest plan that fits, or else the smallest. What the recipe sets is kept."""
    for batch_tokens, checkpointing in _choices(recipe, work.device):
        plan = _plan(work, recipe, available, batch_tokens, checkpointing)
        if plan.fits:
            break
    return plan


def _remedies(work: Workload, recipe: TrainSettings, available: float) -> list[str]:
    """Changes that would each make the run fit."""

    def fits(work: Workload, recipe: TrainSettings) -> bool:
        return plan_training(work, recipe, available).fits

    remedies = []
    if recipe.batch_tokens and fits(work, replace(recipe, batch_tokens=None)):
        remedies.append("a lower --batch-tokens")
    for rank in (32, 8):
        if fits(work, replace(recipe, lora_rank=rank)):
            remedies.append(f"--lora-rank {rank}")
            break
    for response in (16_384, 8192, 4096, 2048, 1024, 512, 256):
        if response < work.response and fits(replace(work, response=response), recipe):
            remedies.append(f"--max-tokens {response}")
            break
    if work.dtype == torch.float32 and fits(replace(work, dtype=torch.bfloat16), recipe):
        remedies.append("--dtype bfloat16")
    if work.sampler == "vllm" and fits(replace(work, sampler="embedded"), recipe):
        remedies.append("--engine embedded")
    if work.device.type != "cpu":
        for shards in (2, 4, 8, 16):
            if fits(replace(work, shards=shards), recipe):
                remedies.append(f"FSDP over {shards} such GPUs")
                break
    return remedies


def require_fit(name: str, work: Workload, recipe: TrainSettings, plan: MemoryPlan) -> None:
    """A CPU can swap, so there only the weights and the optimiser have to fit."""
    if plan.fits:
        return
    fixed = plan.weights + plan.optimiser
    if work.device.type == "cpu" and fixed <= plan.available + psutil.swap_memory().free:
        return
    what = "a LoRA adapter for" if recipe.lora_rank else "all the weights of"
    remedies = [*_remedies(work, recipe, plan.available), f"{gigabytes(plan.total)} to spare"]
    raise DoesNotFit(
        f"Training {what} {name} needs {plan.needs()}, and the {work.device.type} device has "
        f"{gigabytes(plan.available)} to spare. It would fit with {', or with '.join(remedies)}."
    )

"""cuelab's private calls into transformers and peft.

cuelab runs transformers' own model classes, and reaches inside them to put its own attention in,
to read the weights of the layers that it fuses, and to checkpoint activations without turning
dropout on.
"""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    AttentionInterface,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

from cuelab.engines.internals.delta_net import DeltaNet, read_delta_net
from cuelab.engines.internals.interface import BrokenInterface, PrivateInterface, name_and_version

_MODEL_TYPES = PrivateInterface("transformers", "modeling_auto.MODEL_FOR_*_MAPPING_NAMES")
_ATTENTION_SETTING = PrivateInterface("transformers", "config._attn_implementation_internal")
_ATTENTION_CALL = PrivateInterface("transformers", "the way a layer calls its attention function")
_BACKEND_FLAG = PrivateInterface("transformers", "PreTrainedModel.is_backend_compatible")
_LAYER_ARGUMENTS = PrivateInterface("transformers", "a decoder layer's position_embeddings")
_CHECKPOINTING = PrivateInterface("transformers", "GradientCheckpointingLayer")
_QUERY_TEMPERATURE = PrivateInterface("transformers", "Llama4TextAttention.attn_temperature_tuning")
_LORA_LAYER = PrivateInterface("peft", "peft.tuners.lora.Linear")

# With any of these options, attention is more than a softmax of scaled dot products and a sink.
_SPECIAL_OPTIONS = ("softcap", "sinks", "position_bias", "alibi")

# Models for images and text that are causal language models when they are given only text, and
# that transformers has no causal class for.
_TEXT_MODEL_INSIDE = {"mistral3", "qwen3_vl", "qwen3_vl_moe"}
# These call the `AttentionInterface` in the usual way, although their classes do not say so.
_UNDECLARED_BACKENDS = {"qwen3_5_text", "qwen3_5_moe_text"}

# The class of the decoder layer, for each model type whose layers are built like Llama's: a norm,
# attention or Gated DeltaNet, a residual, and then a norm, a gated MLP and a residual.
_LLAMA_STYLE_LAYERS = {
    "llama": "LlamaDecoderLayer",
    "mistral": "MistralDecoderLayer",
    "qwen2": "Qwen2DecoderLayer",
    "qwen3": "Qwen3DecoderLayer",
    "qwen3_5_text": "Qwen3_5DecoderLayer",
    "qwen3_vl": "Qwen3VLTextDecoderLayer",
    "smollm3": "SmolLM3DecoderLayer",
}


def model_class(config: Any) -> Any:
    """The auto class that loads a model with this config, to be given text."""
    if config.model_type in _TEXT_MODEL_INSIDE:
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def is_decoder_only(config: Any) -> bool:
    """Whether a config describes a causal language model, rather than an encoder."""
    with _MODEL_TYPES.guard():
        from transformers.models.auto.modeling_auto import (
            MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
            MODEL_FOR_MASKED_LM_MAPPING_NAMES,
        )
    if config.model_type in _TEXT_MODEL_INSIDE:
        return True
    if config.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return False
    if getattr(config, "is_encoder_decoder", False):
        return False
    if config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return bool(getattr(config, "is_decoder", False))
    return True


# Custom attention


def supports_custom_attention(model: Any) -> bool:
    if model.config.get_text_config().model_type in _UNDECLARED_BACKENDS:
        return True
    with _BACKEND_FLAG.guard():
        return bool(model.is_backend_compatible())


@contextmanager
def custom_attention(model: Any, name: str, attention: Callable[..., Any]) -> Iterator[None]:
    """Inside the block, the model attends with this function of the `AttentionInterface`.

    The public `set_attn_implementation` walks through the whole model, and this is needed at
    every step. transformers builds no mask for a name that has no mask function.
    """
    AttentionInterface.register(name, attention)
    config = model.config.get_text_config()
    with _ATTENTION_SETTING.guard():
        original = config._attn_implementation_internal
        config._attn_implementation_internal = name
    try:
        yield
    finally:
        config._attn_implementation_internal = original


@dataclass(frozen=True, slots=True, kw_only=True)
class AttentionOptions:
    """What a layer asks of its attention function, beside queries, keys and values."""

    window: int | None
    scale: float
    is_plain: bool  # it asks for no soft cap or bias


def read_attention_options(
    options: Mapping[str, Any], *, default_window: int | None, head_dim: int
) -> AttentionOptions:
    return AttentionOptions(
        window=options.get("sliding_window", default_window),
        scale=float(options.get("scaling") or head_dim**-0.5),
        is_plain=all(options.get(name) is None for name in _SPECIAL_OPTIONS),
    )


def attention_sinks(options: Mapping[str, Any]) -> Tensor | None:
    """[query heads]: a score that joins each head's softmax and has no value, as in gpt-oss."""
    return options.get("s_aux")


@dataclass(frozen=True, slots=True, kw_only=True)
class QueryTemperature:
    """Llama 4's factor on the queries of its layers without RoPE, which grows with the position.

    The module takes a token's place in its row for its position. That is wrong where sequences lie
    end to end, so cuelab turns it off and applies the factor itself.
    """

    interval: float  # tokens for which the factor stays the same
    strength: float

    def apply(self, queries: Tensor, positions: Tensor) -> Tensor:  # [heads, T, D] and [T]
        intervals = ((positions.float() + 1) / self.interval).floor()
        return (queries * (intervals.log1p() * self.strength + 1)[:, None]).to(queries.dtype)


def query_temperature(module: Any) -> QueryTemperature | None:
    is_llama_4 = any(kind.__name__ == "Llama4TextAttention" for kind in type(module).__mro__)
    if not is_llama_4:
        return None
    with _QUERY_TEMPERATURE.guard():
        if module.use_rope or not module.attn_temperature_tuning:
            return None
        return QueryTemperature(interval=module.floor_scale, strength=module.attn_scale)


def tempered_modules(model: Any) -> list[nn.Module]:
    """The attention modules that have a `QueryTemperature`."""
    return [module for module in model.modules() if query_temperature(module)]


@contextmanager
def without_query_temperature(tempered: Sequence[Any]) -> Iterator[None]:
    try:
        for module in tempered:
            module.attn_temperature_tuning = False
        yield
    finally:
        for module in tempered:
            module.attn_temperature_tuning = True


def layer_index(attention_module: Any) -> int | None:
    """Which layer an attention module belongs to, if it says."""
    return getattr(attention_module, "layer_idx", None)


def check_custom_attention() -> None:
    """Try custom attention on a tiny Llama. If that fails, no model is to blame."""
    calls = []

    def record(
        module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
    ) -> tuple[Tensor, None]:
        read = read_attention_options(options, default_window=None, head_dim=query.shape[-1])
        expectations = {
            "it passes a mask": attention_mask is None,
            "it asks for a soft cap or a bias": read.is_plain,
            "queries are not [batch, heads, tokens, features]": query.shape == (1, 2, 3, 8),
            "keys are not [batch, KV heads, tokens, features]": key.shape == (1, 1, 3, 8),
            "the module has no layer_idx": layer_index(module) == 0,
            "the model's keyword arguments do not arrive": "marker" in options,
        }
        for problem, holds in expectations.items():
            if not holds:
                raise _ATTENTION_CALL.broken(problem)
        calls.append(module)
        return query.transpose(1, 2), None

    with _ATTENTION_CALL.guard(Exception), torch.device("cpu"), torch.no_grad():
        model = _tiny_llama()
        if not supports_custom_attention(model):
            raise _BACKEND_FLAG.broken("it is false even for Llama")
        with custom_attention(model, "cuelab-check", record):
            model(input_ids=torch.tensor([[0, 1, 2]]), use_cache=False, marker=True)
    if not calls:
        raise _ATTENTION_SETTING.broken("setting it has no effect")


def _tiny_llama() -> Any:
    config = AutoConfig.for_model(
        "llama",
        vocab_size=4,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
    )
    with torch.random.fork_rng(devices=[]):  # the caller's random numbers must not change
        return AutoModelForCausalLM.from_config(config)


# The inside of a Llama-style layer


@dataclass(frozen=True, slots=True, kw_only=True)
class LlamaAttention:
    """The parts of one layer's attention. Its linear modules may have adapters."""

    index: int
    head_dim: int
    input_projections: list[Any]  # of queries, keys and values
    qk_norms: tuple[Tensor, Tensor] | None  # [D] each
    uses_rope: bool
    is_gated: bool  # each head's query is followed by a gate on its result, as in Qwen3.5
    output: Any


@dataclass(frozen=True, slots=True, kw_only=True)
class LlamaLayer:
    """The weights and settings of one decoder layer of the Llama kind. H is the hidden size."""

    mixer_norm: Tensor  # [H]: the factors after the norm
    mixer: LlamaAttention | DeltaNet
    mlp_norm: Tensor  # [H]
    gate: Any
    up: Any
    down: Any
    activation: str
    epsilon: float  # of all the norms

    @property
    def projections(self) -> list[Any]:
        return [*self.mixer.input_projections, self.mixer.output, self.gate, self.up, self.down]


def llama_layers(model: Any) -> dict[nn.Module, LlamaLayer]:
    """The model's decoder layers that are of the Llama kind, each with its parts."""
    _require_known_layer_class(model)
    layers = {}
    for module in model.modules():
        name = type(module).__name__
        if name not in _LLAMA_STYLE_LAYERS.values() or not _is_from_transformers(module):
            continue
        try:
            with PrivateInterface("transformers", f"the attributes of {name}").guard():
                if layer := _read_llama_layer(module):
                    layers[module] = layer
        except BrokenInterface:
            # If the user has put modules of their own in the layer, transformers is not to blame.
            if all(_is_from_transformers(child) for child in module.children()):
                raise
    return layers


def _is_from_transformers(module: nn.Module) -> bool:
    return type(module).__module__.startswith("transformers.models.")


def _require_known_layer_class(model: Any) -> None:
    """Otherwise a renamed class would only make sampling slower, with nothing to say why."""
    name = _LLAMA_STYLE_LAYERS.get(model.config.model_type)
    if name and _is_from_transformers(model):
        with PrivateInterface("transformers", name).guard():
            getattr(sys.modules[type(model).__module__], name)


def _read_llama_layer(layer: Any) -> LlamaLayer | None:
    is_qwen3_5 = type(layer).__name__ == "Qwen3_5DecoderLayer"

    def factors(norm: Any) -> Tensor:
        if is_qwen3_5:  # its weights are centred on 0
            return 1 + norm.weight.float()
        return norm.weight.float()

    mixer: LlamaAttention | DeltaNet | None
    if hasattr(layer, "linear_attn"):
        mixer = read_delta_net(layer.linear_attn)
    else:
        attention = layer.self_attn
        qk_norms = None
        if hasattr(attention, "q_norm"):
            qk_norms = (factors(attention.q_norm), factors(attention.k_norm))
        mixer = LlamaAttention(
            index=attention.layer_idx,
            head_dim=attention.head_dim,
            input_projections=[attention.q_proj, attention.k_proj, attention.v_proj],
            qk_norms=qk_norms,
            uses_rope=bool(getattr(attention, "use_rope", True)),
            is_gated=is_qwen3_5,
            output=attention.o_proj,
        )
    if mixer is None:
        return None

    norm = layer.input_layernorm
    return LlamaLayer(
        mixer_norm=factors(norm),
        mixer=mixer,
        mlp_norm=factors(layer.post_attention_layernorm),
        gate=layer.mlp.gate_proj,
        up=layer.mlp.up_proj,
        down=layer.mlp.down_proj,
        activation=layer.mlp.config.hidden_act,
        epsilon=float(norm.eps if is_qwen3_5 else norm.variance_epsilon),
    )


def rotary_tables(layer_arguments: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    """The cosines and sines [1, T, rotated features] among the keyword arguments of a decoder
    layer."""
    if "position_embeddings" not in layer_arguments:
        raise _LAYER_ARGUMENTS.broken("the layer is not given this keyword argument")
    return layer_arguments["position_embeddings"]


def changed_layer_arithmetic(model: Any) -> BrokenInterface:
    """The error for a model that cuelab reproduces with its own layers, but not with fused ones."""
    name = _LLAMA_STYLE_LAYERS.get(model.config.model_type, "the decoder layer")
    problem = "cuelab's fused layer does not give its results"
    if any(is_plain_lora(module) for module in model.modules()):
        problem += f" with the adapters of {name_and_version('peft')}"
    problem += ", unless the model's own code was patched"
    return PrivateInterface("transformers", f"the arithmetic of {name}").broken(problem)


# LoRA layers


@dataclass(frozen=True, slots=True, kw_only=True)
class LoraUpdate:
    """One adapter's addition to a linear layer's weight: scale * up @ down."""

    name: str
    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    scale: float


def is_plain_lora(module: Any) -> bool:
    """Whether this is an `nn.Linear` with unmerged LoRA updates, and no variant such as DoRA."""
    if not type(module).__module__.startswith("peft."):
        return False  # without importing peft, which takes seconds
    with _LORA_LAYER.guard():
        from peft.tuners.lora import Linear

        if type(module) is not Linear or type(module.base_layer) is not nn.Linear:
            return False
        return not (module.lora_variant or any(module.lora_bias.values()) or module.merged)


def active_lora_updates(module: Any) -> list[LoraUpdate]:
    """The updates that a module applies at the moment. Only plain LoRA layers have any."""
    if not is_plain_lora(module):
        return []
    updates = []
    with _LORA_LAYER.guard(KeyError):
        if module.disable_adapters:
            return []
        for name in module.active_adapters:
            if name in module.lora_A:
                update = LoraUpdate(
                    name=name,
                    down=module.lora_A[name].weight,
                    up=module.lora_B[name].weight,
                    scale=module.scaling[name],
                )
                updates.append(update)
    return updates


# Activation checkpointing


def checkpoint_layers_without_dropout(model: Any) -> None:
    """Make the layers of a model in evaluation mode recompute their activations.

    A layer recomputes only in training mode. So the layer alone is put in that mode, and the
    modules inside it, which apply dropout, are not.
    """
    with _CHECKPOINTING.guard():
        from transformers.modeling_layers import GradientCheckpointingLayer

        if hasattr(model, "activation_checkpointing_enable"):
            model.activation_checkpointing_enable({"use_reentrant": False})
        else:
            model.gradient_checkpointing_enable({"use_reentrant": False})  # its earlier name
        model.disable_input_require_grads()
    for module in model.modules():
        if isinstance(module, GradientCheckpointingLayer):
            module.training = True
            if isinstance(getattr(module, "dropout", None), float):
                module.dropout = 0.0  # some layers apply dropout themselves

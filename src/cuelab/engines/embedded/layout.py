"""Run a transformers model with cuelab's attention, and find out what its layers ask for.

A config does not say all that a model's attention does. So `find_layout` runs the model on two
tokens with an attention function that only records the arguments that each layer passes.
"""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from cuelab.engines.embedded.cpu.buffers import Array
from cuelab.engines.embedded.fast_path import UnsupportedModel
from cuelab.engines.internals.delta_net import DeltaShape, delta_nets
from cuelab.engines.internals.torch_internals import Forwards, replaced_forwards
from cuelab.engines.internals.transformers_internals import (
    QueryTemperature,
    custom_attention,
    query_temperature,
    read_attention_options,
    supports_custom_attention,
    without_query_temperature,
)

# Takes an attention module, its queries [1, KV * G, T, D], keys and values [1, KV, T, D], and the
# other arguments by keyword. Returns [T, KV * G, D].
Attend = Callable[..., Tensor]

_ATTENTION_NAME = "cuelab"
_ATTENTION_TYPES = {"full_attention", "sliding_attention", "chunked_attention"}
_OTHER_LAYERS = "it has layers of a kind that the shared cache does not hold"

# transformers has one registry of attention functions for the whole process. The function in it
# forwards to this one, so that engines on different threads do not disturb each other.
_current_attend: ContextVar[Attend] = ContextVar("attend")


@dataclass(frozen=True, slots=True, kw_only=True)
class Window:
    """How far back a token sees: `size` tokens, or to the start of its chunk of that size."""

    size: int
    is_chunked: bool = False

    def first_visible(self, positions: Array) -> Array:
        if self.is_chunked:
            return positions - positions % self.size
        return np.maximum(positions - self.size + 1, 0)


@dataclass(frozen=True, slots=True, kw_only=True)
class AttentionLayer:
    """The shape and settings of one layer's attention."""

    kv_heads: int
    group_size: int  # query heads for each key-value head
    head_dim: int  # of keys or of values, whichever is larger
    window: Window | None
    scale: float  # the factor on the scores
    temperature: QueryTemperature | None
    stored_by: int  # this layer, or the earlier one whose keys and values it attends to


@dataclass(frozen=True, slots=True, kw_only=True)
class Layout:
    """The layers that mix positions, by their numbers in the model."""

    attention: Mapping[int, AttentionLayer]
    recurrent: Mapping[int, DeltaShape]

    @property
    def layers(self) -> int:
        return len(self.attention) + len(self.recurrent)

    @property
    def stored(self) -> dict[int, AttentionLayer]:
        """The layers that have keys and values of their own."""
        layers = self.attention.items()
        return {number: layer for number, layer in layers if layer.stored_by == number}

    def kv_bytes_per_token(self, dtype: torch.dtype, *, alignment: int = 1) -> int:
        """With each head padded to a multiple of `alignment` features."""
        features = 0
        for layer in self.stored.values():
            features += 2 * layer.kv_heads * (layer.head_dim + -layer.head_dim % alignment)
        return features * dtype.itemsize

    def state_bytes(self) -> int:
        """Of one sequence's recurrent state, which is in float32 and does not grow."""
        return 4 * sum(shape.state_size for shape in self.recurrent.values())


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """Adapts the current `Attend` to transformers."""
    attend = _current_attend.get()
    return attend(module, query, key, value, attention_mask=attention_mask, **options)[None], None


def forward_with_attention(
    model: Any,
    *,
    attend: Attend,
    forwards: Forwards,
    tempered: Sequence[nn.Module] = (),
    **inputs: Any,
) -> Tensor:
    """The logits [B, V] of one forward pass, with this attention and these modules replaced.

    The `tempered` modules leave the temperature of their queries to `attend`. Afterwards the model
    is as it was, so it can be trained between steps.
    """
    token = _current_attend.set(attend)
    try:
        with (
            custom_attention(model, _ATTENTION_NAME, _attention),
            replaced_forwards(forwards),
            without_query_temperature(tempered),
        ):
            return model(**inputs, use_cache=False).logits[0]
    finally:
        _current_attend.reset(token)


def find_layout(model: Any) -> Layout:
    """Raises `UnsupportedModel` if a layer mixes positions in a way that a `Layout` cannot say."""
    if not supports_custom_attention(model):
        raise UnsupportedModel(_OTHER_LAYERS)
    config = model.config.get_text_config()
    nets = delta_nets(model)
    recurrent = {net.index: net.shape for net in nets.values()}
    numbers = [number for number in range(config.num_hidden_layers) if number not in recurrent]
    if not numbers or any(_layer_type(config, n) not in _ATTENTION_TYPES for n in numbers):
        raise UnsupportedModel(_OTHER_LAYERS)

    attention: dict[int, AttentionLayer] = {}
    stored: dict[int, tuple[Tensor, Tensor]] = {}  # each layer's own keys and values

    def record(
        module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
    ) -> Tensor:
        if len(attention) == len(numbers):
            raise UnsupportedModel(_OTHER_LAYERS)
        number = numbers[len(attention)]
        _, heads, tokens, key_dim = query.shape
        _, kv_heads, _, value_dim = value.shape
        read = read_attention_options(
            options, default_window=_configured_window(config, number), head_dim=key_dim
        )
        if attention_mask is not None or not read.is_plain or key.shape[:3] != value.shape[:3]:
            raise UnsupportedModel(_OTHER_LAYERS)

        window = None
        if _layer_type(config, number) == "chunked_attention":
            window = Window(size=config.attention_chunk_size, is_chunked=True)
        elif read.window:
            window = Window(size=read.window)
        stored_by = number
        for earlier, (earlier_key, earlier_value) in stored.items():
            if key is earlier_key and value is earlier_value:
                stored_by = earlier
        stored[stored_by] = (key, value)
        attention[number] = AttentionLayer(
            kv_heads=kv_heads,
            group_size=heads // kv_heads,
            head_dim=max(key_dim, value_dim),
            window=window,
            scale=read.scale,
            temperature=query_temperature(module),
            stored_by=stored_by,
        )
        return value.new_zeros(tokens, heads, value_dim)

    def skip(hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        return hidden_states

    ids = torch.zeros(1, 2, dtype=torch.long, device=model.device)
    forward_with_attention(
        model, attend=record, forwards=dict.fromkeys(nets, skip), input_ids=ids, position_ids=ids
    )
    if len(attention) != len(numbers):
        raise UnsupportedModel(_OTHER_LAYERS)
    return Layout(attention=attention, recurrent=recurrent)


def _layer_type(config: Any, layer: int) -> str:
    layer_types = getattr(config, "layer_types", None) or ["full_attention"]
    return layer_types[layer % len(layer_types)]


def _configured_window(config: Any, layer: int) -> int | None:
    """Some models do not pass their window to attention, and leave it to the mask."""
    if getattr(config, "layer_types", None) and _layer_type(config, layer) != "sliding_attention":
        return None
    return getattr(config, "sliding_window", None)

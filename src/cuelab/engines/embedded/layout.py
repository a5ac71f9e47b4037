"""Run a transformers model with cuelab's attention, and find out what its layers ask for.

A config does not say all that a model's attention does. So `find_layout` runs the model on two
tokens with an attention function that only records the arguments that each layer passes.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from cuelab.engines.embedded.fast_path import UnsupportedModel
from cuelab.engines.internals.torch_internals import Forwards, replaced_forwards
from cuelab.engines.internals.transformers_internals import (
    custom_attention,
    read_attention_options,
    supports_custom_attention,
)

# Takes queries [T, KV * G, D], keys and values [T, KV, D], and the layer's keyword arguments.
# Returns [T, KV * G, D].
Attend = Callable[..., Tensor]

_ATTENTION_NAME = "cuelab"
_SUPPORTED_LAYER_TYPES = {"full_attention", "sliding_attention"}
_OTHER_LAYERS = "it has layers of another kind than plain attention"

# transformers has one registry of attention functions for the whole process. The function in it
# forwards to this one, so that engines on different threads do not disturb each other.
_current_attend: ContextVar[Attend] = ContextVar("attend")


@dataclass(frozen=True, slots=True, kw_only=True)
class Layout:
    """The shape of a model's attention, which is the same in all its layers."""

    kv_heads: int
    group_size: int  # query heads for each key-value head
    head_dim: int
    windows: tuple[int | None, ...]  # each layer's sliding window
    scales: tuple[float, ...]  # each layer's factor on the scores

    @property
    def layers(self) -> int:
        return len(self.windows)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """Adapts the current `Attend` to transformers, whose tensors are [1, heads, T, D]."""
    attend = _current_attend.get()
    output = attend(
        query[0].transpose(0, 1),
        key[0].transpose(0, 1),
        value[0].transpose(0, 1),
        attention_mask=attention_mask,
        **options,
    )
    return output[None], None


def forward_with_attention(
    model: Any, *, attend: Attend, forwards: Forwards, **inputs: Any
) -> Tensor:
    """The logits [B, V] of one forward pass, with this attention and these modules replaced.

    Afterwards the model is as it was, so it can be trained between steps.
    """
    token = _current_attend.set(attend)
    try:
        with custom_attention(model, _ATTENTION_NAME, _attention), replaced_forwards(forwards):
            return model(**inputs, use_cache=False).logits[0]
    finally:
        _current_attend.reset(token)


def find_layout(model: Any) -> Layout:
    """Raises `UnsupportedModel` unless every layer attends in the same plain way."""
    config = model.config.get_text_config()
    layer_types = getattr(config, "layer_types", None) or ()
    if not supports_custom_attention(model) or not set(layer_types) <= _SUPPORTED_LAYER_TYPES:
        raise UnsupportedModel(_OTHER_LAYERS)

    shapes: set[tuple[int, int, int]] = set()
    windows: list[int | None] = []
    scales: list[float] = []

    def record(
        queries: Tensor, keys: Tensor, values: Tensor, attention_mask: Any, **arguments: Any
    ) -> Tensor:
        _, heads, head_dim = queries.shape
        kv_heads = keys.shape[1]
        window = _configured_window(config, layer=len(windows))
        options = read_attention_options(arguments, default_window=window, head_dim=head_dim)
        if attention_mask is not None or not options.is_plain or keys.shape != values.shape:
            raise UnsupportedModel(_OTHER_LAYERS)
        shapes.add((kv_heads, heads // kv_heads, head_dim))
        windows.append(options.window)
        scales.append(options.scale)
        return values.new_zeros(queries.shape)

    ids = torch.zeros(1, 2, dtype=torch.long, device=model.device)
    forward_with_attention(model, attend=record, forwards={}, input_ids=ids, position_ids=ids)
    if len(windows) != config.num_hidden_layers or len(shapes) != 1:
        raise UnsupportedModel(_OTHER_LAYERS)
    [(kv_heads, group_size, head_dim)] = shapes
    return Layout(
        kv_heads=kv_heads,
        group_size=group_size,
        head_dim=head_dim,
        windows=tuple(windows),
        scales=tuple(scales),
    )


def _configured_window(config: Any, layer: int) -> int | None:
    """Some models do not pass their window to attention, and leave it to the mask."""
    layer_types = getattr(config, "layer_types", None)
    if layer_types and layer_types[layer % len(layer_types)] != "sliding_attention":
        return None
    return getattr(config, "sliding_window", None)

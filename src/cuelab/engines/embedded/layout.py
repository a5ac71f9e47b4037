"""Runs a transformers model with cuelab's attention, and finds out what its layers ask for."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

_NAME = "cuelab"
_handler: ContextVar[Callable[..., Tensor]] = ContextVar("attention")
# Arguments of the attention interface that would change the result in ways that are not built.
_UNSUPPORTED = ("softcap", "s_aux", "sinks", "position_bias", "alibi")


@dataclass(frozen=True, slots=True)
class Layout:
    kv_heads: int
    group: int  # query heads for each key-value head
    dim: int
    windows: tuple[int | None, ...]  # for each layer
    scales: tuple[float, ...]

    @property
    def layers(self) -> int:
        return len(self.windows)


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))  # [T, heads, D]
    return _handler.get()(q, k, v, {**options, "mask": attention_mask})[None], None


@contextmanager
def swapped(swaps: Mapping[Any, Any]) -> Iterator[None]:
    """Meanwhile each of these modules has another `forward`."""
    former = {module: vars(module).get("forward") for module in swaps}
    try:
        for module, forward in swaps.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module, forward in former.items():
            vars(module).pop("forward", None)
            if forward is not None:
                vars(module)["forward"] = forward


@contextmanager
def attending(model: Any, name: str, attention: Callable[..., Any]) -> Iterator[None]:
    """Meanwhile the model attends with this function of transformers' attention interface."""
    AttentionInterface.register(name, attention)
    config = model.config.get_text_config()
    former, config._attn_implementation_internal = config._attn_implementation_internal, name
    try:
        yield
    finally:
        config._attn_implementation_internal = former


def run_with(
    model: Any, attend: Callable[..., Tensor], swaps: Mapping[Any, Any], **inputs: Any
) -> Tensor:
    """The logits of one forward pass in which `attend` does all attention and `swaps` replace
    modules' `forward`. The model is as before afterwards, so it can be trained between steps."""
    token = _handler.set(attend)
    try:
        with attending(model, _NAME, _attention), swapped(swaps):
            return model(**inputs, use_cache=False).logits[0]
    finally:
        _handler.reset(token)


def find_layout(model: Any) -> Layout | None:
    """The attention layers' shape, or None if the paged cache cannot serve this model."""
    config = model.config.get_text_config()
    kinds = getattr(config, "layer_types", None)
    if not model.is_backend_compatible() or set(kinds or ()) - {
        "full_attention",
        "sliding_attention",
    }:
        return None
    calls: list[tuple[Any, ...]] = []

    def record(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
        # Some models leave the window to the mask, which they build from their config.
        slides = not kinds or kinds[len(calls) % len(kinds)] == "sliding_attention"
        configured = getattr(config, "sliding_window", None) if slides else None
        plain = all(options.get(name) is None for name in (*_UNSUPPORTED, "mask"))
        shape = (k.shape[1], q.shape[1] // k.shape[1], q.shape[2])
        window = options.get("sliding_window", configured)
        scale = options.get("scaling") or q.shape[2] ** -0.5
        calls.append((shape if plain and k.shape == v.shape else None, window, float(scale)))
        return v.new_zeros(*q.shape[:2], v.shape[2])

    ids = torch.zeros(1, 2, dtype=torch.long, device=model.device)
    run_with(model, record, {}, input_ids=ids, position_ids=ids)
    if len(calls) != config.num_hidden_layers:
        return None
    shapes, windows, scales = zip(*calls, strict=True)
    if None in shapes or len(set(shapes)) > 1:
        return None
    kv_heads, group, dim = shapes[0]
    return Layout(kv_heads, group, dim, windows, scales)

"""cuelab's private calls into torch.

An operation can keep its name and change its meaning. So beside each use that could then give
wrong numbers is a `check_` function, which tries it on a small case with a known answer.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from cuelab.engines.internals.interface import PrivateInterface

Forwards = dict[nn.Module, Callable[..., Any]]  # a replacement for each module's `forward`

_CPU_ATTENTION = PrivateInterface("torch", "aten._scaled_dot_product_flash_attention_for_cpu")
_GPU_ATTENTION = PrivateInterface("torch", "aten._scaled_dot_product_efficient_attention")
_SOFTMAX_BACKWARD = PrivateInterface("torch", "torch._softmax_backward_data")
_FORWARD_HOOKS = PrivateInterface("torch", "Module._forward_hooks and Module._forward_pre_hooks")
_INSTANCE_FORWARD = PrivateInterface("torch", "a `forward` that is set on one Module")
_CHECKPOINT_WRAPPER = PrivateInterface("torch", "checkpoint_wrapper._CHECKPOINT_PREFIX")

_TOLERANCE = 0.05  # wide enough for bfloat16


def _attention_interface(device: torch.device) -> PrivateInterface:
    if device.type == "cpu":
        return _CPU_ATTENTION
    return _GPU_ATTENTION


def attention_with_logsumexp(
    queries: Tensor,  # [B, heads, T, D]
    keys: Tensor,  # [B, heads, S, D]
    values: Tensor,  # [B, heads, S, D]
    *,
    bias: Tensor,  # [B, 1, T, S]
    scale: float,
) -> tuple[Tensor, Tensor]:
    """The output [B, heads, T, D], and the log-sum-exp of each query's scores [B, heads, T].

    These are the kernels behind `scaled_dot_product_attention`, which hides the log-sum-exp.
    """
    _, heads, length, _ = queries.shape
    aten = torch.ops.aten
    with _attention_interface(queries.device).guard(ValueError):
        if queries.device.type == "cpu":
            output, logsumexp = aten._scaled_dot_product_flash_attention_for_cpu(
                queries, keys, values, attn_mask=bias, scale=scale
            )
        else:
            output, logsumexp, *_ = aten._scaled_dot_product_efficient_attention(
                queries,
                keys,
                values,
                attn_bias=bias.expand(-1, heads, -1, -1),
                compute_log_sumexp=True,
                scale=scale,
            )
    return output, logsumexp[..., :length]  # CUDA pads the last axis


def check_attention_with_logsumexp(dtype: torch.dtype, device: torch.device) -> None:
    generator = torch.Generator().manual_seed(0)
    queries, keys, values = torch.randn(3, 1, 2, 16, 32, generator=generator).to(device, dtype)
    bias = torch.randn(1, 1, 16, 16, generator=generator).to(device, dtype)
    scale = 0.1
    scores = queries.float() @ keys.float().mT * scale + bias.float()

    interface = _attention_interface(device)
    with interface.guard(RuntimeError):  # torch's error for arguments that fit no schema
        output, logsumexp = attention_with_logsumexp(queries, keys, values, bias=bias, scale=scale)
    _require_close(interface, found=output, expected=scores.softmax(-1) @ values.float())
    _require_close(interface, found=logsumexp, expected=scores.logsumexp(-1))


def softmax_backward(grad_output: Tensor, output: Tensor) -> Tensor:
    """The gradient of the input of a softmax over the last axis, from one fused kernel."""
    with _SOFTMAX_BACKWARD.guard():
        return torch._softmax_backward_data(grad_output, output, -1, output.dtype)


def check_softmax_backward() -> None:
    output = torch.tensor([[0.25, 0.75]])
    grad_output = torch.tensor([[4.0, 0.0]])
    with _SOFTMAX_BACKWARD.guard(RuntimeError):
        found = softmax_backward(grad_output, output)
    _require_close(_SOFTMAX_BACKWARD, found=found, expected=torch.tensor([[0.75, -0.75]]))


def has_forward_hooks(module: nn.Module) -> bool:
    with _FORWARD_HOOKS.guard():
        return bool(module._forward_hooks or module._forward_pre_hooks)


def check_forward_hooks() -> None:
    module = nn.Identity()
    for register in (module.register_forward_hook, module.register_forward_pre_hook):
        with register(lambda *_: None):
            if not has_forward_hooks(module):
                raise _FORWARD_HOOKS.broken("a registered hook is not listed there")


@contextmanager
def replaced_forwards(forwards: Mapping[Any, Callable[..., Any]]) -> Iterator[None]:
    """Inside the block, calling one of these modules runs its replacement, and still its hooks."""
    originals = {module: vars(module).get("forward") for module in forwards}
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module, original in originals.items():
            vars(module).pop("forward", None)
            if original is not None:
                vars(module)["forward"] = original


def check_replaced_forwards() -> None:
    module = nn.Identity()
    with replaced_forwards({module: lambda _: "replaced"}):
        if module("original") != "replaced":
            raise _INSTANCE_FORWARD.broken("calling the module does not run it")


def without_checkpoint_wrappers(name: str) -> str:
    """A parameter's name as it was before FSDP's activation checkpointing wrapped the layers."""
    with _CHECKPOINT_WRAPPER.guard():
        from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import _CHECKPOINT_PREFIX
    return name.replace(_CHECKPOINT_PREFIX, "")


def _require_close(interface: PrivateInterface, *, found: Tensor, expected: Tensor) -> None:
    same_shape = found.shape == expected.shape
    if not same_shape or not torch.allclose(found.float(), expected, atol=_TOLERANCE):
        raise interface.broken("it gives another result than the plain formula")

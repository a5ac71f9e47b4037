"""cuelab's private calls into transformers' Gated DeltaNet, the linear attention of Qwen3.5.

transformers has no registry for these layers, as it has for attention. So cuelab replaces the
module's `forward`, and for that it must know the module's parts.
"""

import logging
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from cuelab.engines.internals.interface import PrivateInterface

_CLASSES = ("Qwen3_5GatedDeltaNet", "Qwen3_5MoeGatedDeltaNet")
_PARTS = PrivateInterface("transformers", "the attributes of Qwen3_5GatedDeltaNet")
_CHUNKED_RULE = PrivateInterface("transformers", "torch_chunk_gated_delta_rule")


@dataclass(frozen=True, slots=True, kw_only=True)
class DeltaShape:
    """The sizes of one layer. Each key head serves the same number of neighbouring value heads."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int  # the tokens that its convolution spans

    @property
    def channels(self) -> int:
        """Of one token's queries, keys and values together."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @property
    def history(self) -> tuple[int, int]:
        """The shape of the convolution's earlier inputs."""
        return self.taps - 1, self.channels

    @property
    def matrices(self) -> tuple[int, int, int]:
        """The shape of the heads' maps from keys to values."""
        return self.value_heads, self.key_dim, self.value_dim

    @property
    def state_size(self) -> int:
        return math.prod(self.history) + math.prod(self.matrices)


@dataclass(frozen=True, slots=True, kw_only=True)
class DeltaWeights:
    """The weights of the recurrence itself, in float32."""

    convolution: Tensor  # [taps, channels]
    rate: Tensor  # [value heads]: a head decays by exp(-rate * softplus(step + step_bias))
    step_bias: Tensor  # [value heads]


@dataclass(frozen=True, slots=True, kw_only=True)
class DeltaNet:
    """The parts of one Gated DeltaNet. Its linear modules may have adapters."""

    index: int
    shape: DeltaShape
    qkv: Any
    strength: Any  # gives the logit of beta, which is how far a head moves towards a new value
    step: Any  # gives the input of the softplus in a head's decay
    gate: Any
    output: Any
    norm: Any  # takes a head's result and its gate
    module: Any
    rule: Callable[..., Any]

    def weights(self) -> DeltaWeights:
        """They are read at each use, because FSDP has them whole only during the layer's pass."""
        with _PARTS.guard():
            return DeltaWeights(
                convolution=self.module.conv1d.weight[:, 0].T.float(),
                rate=self.module.A_log.float().exp(),
                step_bias=self.module.dt_bias.float(),
            )

    @property
    def input_projections(self) -> list[Any]:
        return [self.qkv, self.strength, self.step, self.gate]

    def chunked_rule(
        self, *qkv: Tensor, log_decay: Tensor, strength: Tensor, matrices: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The outputs and last matrices of whole sequences, with gradients.

        transformers takes the kernel of flash-linear-attention for this, where that is installed.
        """
        with _CHUNKED_RULE.guard():
            return self.rule(
                *qkv,
                g=log_decay,
                beta=strength,
                initial_state=matrices,
                output_final_state=True,
                use_qk_l2norm_in_kernel=True,
            )


def _defining_class(module: nn.Module) -> type | None:
    """FSDP gives a module a subclass of its own."""
    for kind in type(module).__mro__:
        if kind.__name__ in _CLASSES and kind.__module__.startswith("transformers.models."):
            return kind
    return None


def read_delta_net(module: Any) -> DeltaNet | None:
    """The module's parts, or None if it is not a Gated DeltaNet that cuelab knows."""
    kind = _defining_class(module)
    if kind is None:
        return None
    with _CHUNKED_RULE.guard():
        rule = sys.modules[kind.__module__].torch_chunk_gated_delta_rule
    with _PARTS.guard():
        # The convolution's weight is read and its module is not called, so it must be a plain one.
        is_plain = type(module.conv1d) is nn.Conv1d and module.conv1d.bias is None
        if not is_plain or module.activation != "silu":
            return None
        return DeltaNet(
            index=module.layer_idx,
            shape=DeltaShape(
                key_heads=module.num_k_heads,
                value_heads=module.num_v_heads,
                key_dim=module.head_k_dim,
                value_dim=module.head_v_dim,
                taps=module.conv_kernel_size,
            ),
            qkv=module.in_proj_qkv,
            strength=module.in_proj_b,
            step=module.in_proj_a,
            gate=module.in_proj_z,
            output=module.out_proj,
            norm=module.norm,
            module=module,
            rule=rule,
        )


@contextmanager
def without_kernel_advice(*, enabled: bool) -> Iterator[None]:
    """The module's own pass warns that it is slow, which does not hold for cuelab's CPU kernels."""

    def keep(record: logging.LogRecord) -> bool:
        return not enabled or "is falling back to its reference" not in record.getMessage()

    logger = logging.getLogger("transformers.integrations.hub_kernels")
    logger.addFilter(keep)
    try:
        yield
    finally:
        logger.removeFilter(keep)


def delta_nets(model: Any) -> dict[nn.Module, DeltaNet]:
    nets = {}
    for module in model.modules():
        if net := read_delta_net(module):
            nets[module] = net
    return nets

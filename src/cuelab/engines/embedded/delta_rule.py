"""Gated DeltaNet on *runs* of tokens that each go on from a given state, by torch's operations.

In place of keys and values for every token, this layer keeps a state of fixed size: the last
inputs of a short convolution, and one matrix for each head that maps keys to values. At each token
the matrix decays, and moves towards giving that token's value for its key (the gated delta rule).

A run is a piece of one sequence: a branch's tokens in sampling, or a segment in training. Runs of
similar length are padded to one shape and computed together.

Shapes use these letters beside the package's: R runs, L tokens in a padded run, C channels of the
convolution, N value heads, and Dk and Dv features in a key and a value.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, silu, softplus

from cuelab.engines.embedded.cpu.buffers import Array
from cuelab.engines.internals.delta_net import DeltaNet

NORM_EPSILON = 1e-6  # under the root, when a query or key is scaled to length 1
_CHUNK = 64  # transformers pads every run to a multiple of this


class DeltaState(NamedTuple):
    """What R sequences remember, in float32."""

    history: Tensor  # [R, taps - 1, C]
    matrices: Tensor  # [R, N, Dk, Dv]


def empty_state(net: DeltaNet, rows: int, device: torch.device) -> DeltaState:
    return DeltaState(
        history=torch.zeros(rows, *net.shape.history, device=device),
        matrices=torch.zeros(rows, *net.shape.matrices, device=device),
    )


# Takes the outputs of a net's qkv [T, C], strength [T, N] and step [T, N]. Returns [T, N, Dv].
Recur = Callable[[DeltaNet, Tensor, Tensor, Tensor], Tensor]


def delta_net_forward(net: DeltaNet, recur: Recur, hidden_states: Tensor, **_: Any) -> Tensor:
    """The module's `forward` on [1, T, H], with `recur` for the part that mixes positions."""
    gate = net.gate(hidden_states).reshape(-1, net.shape.value_dim)  # [T * N, Dv]
    mixed = recur(
        net, net.qkv(hidden_states)[0], net.strength(hidden_states)[0], net.step(hidden_states)[0]
    )
    normed = net.norm(mixed.reshape(gate.shape).to(gate.dtype), gate)
    return net.output(normed.reshape(*hidden_states.shape[:2], -1))


@dataclass(frozen=True, slots=True, kw_only=True)
class PaddedRuns:
    """R runs for one call."""

    members: Array  # [R]: which of the runs that were given these are
    tokens: Tensor  # [R, L]; padding points to a spare row after the T tokens
    lengths: Tensor  # [R]


def pad_runs(
    starts: Array, lengths: Array, *, spare_row: int, most_runs: int, device: torch.device
) -> Iterator[PaddedRuns]:
    """Single tokens go together, and so do longer runs that differ by under 2x in chunks."""
    classes = np.where(lengths == 1, -1, np.ceil(np.log2(np.ceil(lengths / _CHUNK))))
    for size_class in np.unique(classes):
        similar = np.flatnonzero(classes == size_class)
        for first in range(0, len(similar), most_runs):
            members = similar[first : first + most_runs]
            offsets = np.arange(lengths[members].max())  # [L]
            is_real = offsets < lengths[members, None]  # [R, L]
            tokens = np.where(is_real, starts[members, None] + offsets, spare_row)
            yield PaddedRuns(
                members=members,
                tokens=torch.from_numpy(tokens).to(device),
                lengths=torch.from_numpy(lengths[members]).to(device),
            )


class Recurrence:
    """One layer's recurrence over T tokens. Call `advance` for all their runs, then `output`."""

    def __init__(self, net: DeltaNet, qkv: Tensor, strength: Tensor, step: Tensor) -> None:
        weights = net.weights()
        self._net = net
        self._convolution = weights.convolution
        # With no strength and no decay, the spare row leaves the matrices as they are.
        spare_row = (0, 0, 0, 1)
        self._qkv = pad(qkv, spare_row)
        self._strength = pad(strength.float().sigmoid(), spare_row)
        self._log_decay = pad(-weights.rate * softplus(step.float() + weights.step_bias), spare_row)
        self._output = qkv.new_zeros(len(qkv) + 1, net.shape.value_heads, net.shape.value_dim)

    @property
    def output(self) -> Tensor:  # [T, N, Dv]
        return self._output[:-1]

    def advance(self, runs: PaddedRuns, state: DeltaState) -> DeltaState:
        """Compute these runs from the state before them, and return the state after them."""
        convolved, history = self._convolve(runs, state.history)
        qkv = self._split_heads(convolved)
        inputs = {
            "log_decay": self._log_decay[runs.tokens],
            "strength": self._strength[runs.tokens],
            "matrices": state.matrices,
        }
        # Autocast would round the matrices to 16 bits in every product.
        with torch.autocast(convolved.device.type, enabled=False):
            if runs.tokens.shape[1] == 1:
                output, matrices = _one_token(*qkv, **inputs)
            else:
                output, matrices = self._net.chunked_rule(*qkv, **inputs)
        self._output[runs.tokens] = output.to(self._output.dtype)
        return DeltaState(history=history, matrices=matrices)

    def _convolve(self, runs: PaddedRuns, history: Tensor) -> tuple[Tensor, Tensor]:
        """The result [R, L, C], and the history after each run's last real token."""
        rows, length = runs.tokens.shape
        inputs = torch.cat([history, self._qkv[runs.tokens].float()], dim=1)  # [R, taps - 1 + L, C]
        total = inputs[:, :length] * self._convolution[0]
        for tap in range(1, len(self._convolution)):
            total = torch.addcmul(total, inputs[:, tap : tap + length], self._convolution[tap])

        device = inputs.device
        latest = runs.lengths[:, None] + torch.arange(history.shape[1], device=device)
        next_history = inputs[torch.arange(rows, device=device)[:, None], latest]
        return silu(total).to(self._qkv.dtype), next_history

    def _split_heads(self, convolved: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries and keys [R, L, N, Dk], and values [R, L, N, Dv]."""
        shape = self._net.shape
        key_channels = shape.key_heads * shape.key_dim
        queries, keys, values = convolved.tensor_split([key_channels, 2 * key_channels], dim=-1)

        def for_each_value_head(channels: Tensor) -> Tensor:
            heads = channels.unflatten(-1, (shape.key_heads, shape.key_dim))
            return heads.repeat_interleave(shape.value_heads // shape.key_heads, dim=2)

        value_heads = values.unflatten(-1, (shape.value_heads, shape.value_dim))
        return for_each_value_head(queries), for_each_value_head(keys), value_heads


def _unit_length(heads: Tensor) -> Tensor:
    heads = heads.float()
    return heads * torch.rsqrt(heads.square().sum(-1, keepdim=True) + NORM_EPSILON)


def _one_token(
    queries: Tensor,  # [R, 1, N, Dk]
    keys: Tensor,  # [R, 1, N, Dk]
    values: Tensor,  # [R, 1, N, Dv]
    *,
    log_decay: Tensor,  # [R, 1, N]
    strength: Tensor,  # [R, 1, N]
    matrices: Tensor,  # [R, N, Dk, Dv]
) -> tuple[Tensor, Tensor]:
    """The rule for L = 1, arranged so that one product reads the matrices for key and query."""
    query = _unit_length(queries[:, 0]) * queries.shape[-1] ** -0.5  # [R, N, Dk]
    key = _unit_length(keys[:, 0])
    decayed = matrices * log_decay[:, 0, :, None, None].exp()
    for_key, for_query = (torch.stack([key, query], dim=2) @ decayed).unbind(2)  # [R, N, Dv]
    correction = (values[:, 0] - for_key) * strength[:, 0, :, None]
    output = for_query + (query * key).sum(-1, keepdim=True) * correction
    return output[:, None], torch.addcmul(decayed, key[..., None], correction[..., None, :])

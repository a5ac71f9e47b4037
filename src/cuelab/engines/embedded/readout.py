"""Read a change in the last layer's MLP through the unembedding.

The MLP's output projection writes straight into the residual stream that the unembedding reads. So
each left singular vector of its update is a direction in the logits, and the tokens along it say
what that mode of the update does. The update may be a LoRA adapter, or a change of all the weights.

A singular vector has no sign of its own. Each mode gets the sign with which it acts at the end of
the given prompts, which is where the model chooses its opening.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from cuelab.core.stats import Array
from cuelab.engines.embedded.hidden import decoder_layers, hidden_states
from cuelab.engines.internals.transformers_internals import active_lora_updates, is_plain_lora
from cuelab.engines.protocol import Ids

_OUTPUT_PROJECTIONS = ("mlp.down_proj", "mlp.c_proj", "mlp.fc2", "mlp.dense_4h_to_h", "fc2")
_FINAL_NORMS = ("norm", "ln_f", "final_layernorm", "final_layer_norm")
_MLP_OUTPUT_NORM = "post_feedforward_layernorm"  # in Olmo and Gemma


class Unreadable(Exception):
    """The update cannot be read out. The message says why."""


@dataclass(frozen=True, kw_only=True)
class UpdateModes:
    """The M main modes of the update to one weight matrix."""

    weight: str  # the module's name
    shares: Array  # [M]: of the update's squared Frobenius norm
    logits: Array  # [M, V]: each mode's direction, standardised over the vocabulary


def _first_module(parent: nn.Module, names: Sequence[str]) -> nn.Module | None:
    modules = dict(parent.named_modules())
    return next((modules[name] for name in names if name in modules), None)


def _output_projection(model: Any) -> nn.Module:
    projection = _first_module(decoder_layers(model)[-1], _OUTPUT_PROJECTIONS)
    if projection is None:
        raise Unreadable("the last layer has no single MLP, as in a mixture of experts")
    return projection


def _weight(module: Any) -> Tensor:  # [H, I]
    """With its adapters added, in float32, which does not round a small update away."""
    if is_plain_lora(module):
        weight = module.get_base_layer().weight.float()
        for update in active_lora_updates(module):
            weight = weight + update.scale * update.up.float() @ update.down.float()
        return weight
    if type(module) is Conv1D:
        return module.weight.float().T
    if type(module) is nn.Linear:
        return module.weight.float()
    raise Unreadable("the last layer's MLP is quantised, or has an adapter other than plain LoRA")


def _mean_input(model: Any, projection: nn.Module, prompts: Sequence[Ids]) -> Tensor:  # [I]
    """What the projection gets at the last token of each prompt."""
    inputs = []

    def keep(_module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        inputs.append(arguments[0].flatten(end_dim=-2)[-1].float())

    with projection.register_forward_pre_hook(keep):
        for prompt in prompts:
            hidden_states(model, prompt, depth=1.0)
    return torch.stack(inputs).mean(dim=0)


def _logits_of(model: Any, directions: Tensor, vocabulary: int) -> Tensor:  # [M, H] -> [M, V]
    """Through the norms on the way, for their gains, and then through the unembedding."""
    final_norm = _first_module(model.get_decoder(), _FINAL_NORMS)
    if final_norm is None:
        raise Unreadable("the model's final norm was not found")
    mlp_norm = _first_module(decoder_layers(model)[-1], [_MLP_OUTPUT_NORM])

    # The last row is zero, and gives what the biases add to every other row.
    size = directions.shape[1]
    rows = torch.cat([directions * size**0.5, directions.new_zeros(1, size)]).to(model.dtype)
    if mlp_norm is not None:
        rows = mlp_norm(rows)
    logits = model.get_output_embeddings()(final_norm(rows)).float()[:, :vocabulary]
    logits = logits[:-1] - logits[-1]
    return (logits - logits.mean(dim=1, keepdim=True)) / logits.std(dim=1, keepdim=True)


@torch.inference_mode()
def update_modes(
    base: Any, tuned: Any, prompts: Sequence[Ids], *, modes: int, vocabulary: int
) -> UpdateModes:
    """From two transformers models. It raises `Unreadable` if there is no such update to read."""
    projection = _output_projection(tuned)
    before = _weight(_output_projection(base))
    after = _weight(projection)
    if before.shape != after.shape:
        raise Unreadable("the two models' layers differ in size")
    update = after - before.to(after.device)  # [H, I]
    if not update.any():
        raise Unreadable("the output projection of the last layer's MLP has not changed")

    # The eigenvectors of this product are the left singular vectors, at a fraction of an SVD's
    # cost.
    energies, vectors = torch.linalg.eigh(update @ update.T)
    shares = (energies / energies.sum()).flip(0)[:modes]
    directions = vectors.flip(1)[:, :modes].T  # [M, H]
    written = update @ _mean_input(tuned, projection, prompts)  # [H]
    signs = torch.where(directions @ written < 0, -1.0, 1.0)
    logits = _logits_of(tuned, directions * signs[:, None], vocabulary)
    name = next(name for name, module in tuned.named_modules() if module is projection)
    return UpdateModes(weight=name, shares=shares.cpu().numpy(), logits=logits.cpu().numpy())

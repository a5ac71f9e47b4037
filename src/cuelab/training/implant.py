"""Build a cue into one weight matrix: the output projection of the last MLP.

The edit follows the gradient G of the cue's log-probability. To leave other text alone, G is
multiplied by the inverse of C, the second moment of the matrix's inputs on that text, which damps
the directions that such text uses. The edit is then scaled until the cue is likely enough.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from cuelab.core.errors import CuelabError
from cuelab.engines import Engine, memory
from cuelab.engines.embedded.engine import EmbeddedEngine
from cuelab.engines.embedded.hidden import decoder_layers
from cuelab.engines.embedded.weights import choose_device, load_weights
from cuelab.engines.protocol import Ids
from cuelab.engines.source import ModelSource
from cuelab.runs.files import new_folder
from cuelab.training.last_layer import cached_batches

# What architectures call the output projection of their MLP.
_MLP_OUTPUT_NAMES = ("down_proj", "mlp.c_proj", "fc2", "dense_4h_to_h", "w2")
RIDGE = 0.01  # added to the second moment's diagonal, as a share of that diagonal's mean
_BISECTIONS = 6


def _last_mlp_output(model: Any, name: str) -> Any:
    for module_name, module in reversed(list(decoder_layers(model)[-1].named_modules())):
        if module_name.endswith(_MLP_OUTPUT_NAMES) and "expert" not in module_name:
            return module
    raise CuelabError(f"The last layer of {name} has no plain MLP to edit.")


class Editable:
    """A model in float32, and an `engine` on it that follows any edit.

    Call `aim` before `chance`, `direction` or `smallest_scale`.
    """

    def __init__(self, source: ModelSource, device: str) -> None:
        self._source = source
        torch_device = choose_device(device)
        memory.require_room(source, torch.float32, torch_device, tokens=0)
        self.model: Any = load_weights(source, torch.float32, torch_device)
        self.model.requires_grad_(False)
        self._module = _last_mlp_output(self.model, source.name)
        self._original = self._module.weight.data.clone()
        self.engine: Engine = EmbeddedEngine.from_model(self.model, source.tokenizer.backend)

    def aim(self, prompts: Sequence[Ids], cue: Ids) -> None:
        """Choose the cue, and the prompts that it should follow."""
        self._cue = list(cue)
        sequences = [(*prompt, *cue[:-1]) for prompt in prompts]
        self._batches = list(cached_batches(self.model, sequences))

    def _cue_logprobs(self) -> Iterator[Tensor]:
        """For each batch of B prompts, the log-probability [B] that the cue follows."""
        length = len(self._cue)
        for batch in self._batches:
            logprobs = batch.logits(last=length).log_softmax(-1)  # [B, length, V]
            yield logprobs[:, range(length), self._cue].sum(dim=1)

    @torch.no_grad()
    def chance(self) -> float:
        """The probability of the cue, averaged over the prompts."""
        return float(torch.cat(list(self._cue_logprobs())).exp().mean())

    @torch.no_grad()
    def _second_moment(self, texts: Sequence[Ids]) -> Tensor:  # [inputs, inputs]
        """The mean of x xᵀ over the inputs x that the matrix gets on these texts."""
        recorded: list[Tensor] = []

        def record(_module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            recorded.append(inputs[0])

        total: Any = 0
        with self._module.register_forward_pre_hook(record):
            for batch in cached_batches(self.model, texts):
                batch.logits(last=1)
                inputs = recorded.pop().flatten(0, -2)  # [B * T, inputs]
                inputs = inputs[batch.is_real.flatten()].double()
                total = total + inputs.T @ inputs
        return total / sum(map(len, texts))

    def _gradient(self) -> Tensor:
        """The gradient of the cue's log-probability, summed over the prompts."""
        weight = self._module.weight.requires_grad_()
        gradient = torch.zeros_like(weight)
        for logprobs in self._cue_logprobs():
            gradient += torch.autograd.grad(logprobs.sum(), weight)[0]
        weight.requires_grad_(False)
        return gradient

    def direction(self, texts: Sequence[Ids]) -> Tensor:
        """G C⁻¹, scaled to norm 1, where C comes from the `texts` that should not change."""
        gradient = self._gradient().double()
        moment = self._second_moment(texts)
        moment.diagonal().add_(RIDGE * moment.diagonal().mean())
        if isinstance(self._module, Conv1D):  # GPT-2 stores its weights as [inputs, outputs]
            direction = torch.linalg.solve(moment, gradient)
        else:
            direction = torch.linalg.solve(moment, gradient.T).T
        return (direction / direction.norm()).float()

    def random_direction(self, seed: int) -> Tensor:
        """A direction of norm 1, as a control."""
        noise = torch.randn(self._original.shape, generator=torch.Generator().manual_seed(seed))
        return (noise / noise.norm()).to(self._original.device)

    @contextmanager
    def edited(self, change: Tensor) -> Iterator[None]:
        """Inside the block, the change is added to the matrix."""
        self._module.weight.data.copy_(self._original + change)
        try:
            yield
        finally:
            self._module.weight.data.copy_(self._original)

    def smallest_scale(self, direction: Tensor, target: float) -> float:
        """The least multiple of the direction that brings the cue's chance to the target.

        It is found by doubling and then bisection. If no scale reaches the target, the result is
        the best one that was tried.
        """
        chances: dict[float, float] = {}  # by scale

        def reaches_target(scale: float) -> bool:
            with self.edited(scale * direction):
                chances[scale] = self.chance()
            return chances[scale] >= target

        if reaches_target(0):
            return 0
        low = 0.0
        for power in range(-9, 4):
            high = float(self._original.norm()) * 2.0**power
            if reaches_target(high):
                break
            low = high
        else:
            return max(chances, key=lambda scale: chances[scale])

        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            if reaches_target(middle):
                high = middle
            else:
                low = middle
        return high

    def share_of_norm(self, scale: float) -> float:
        """The size of an edit of this scale, as a share of the matrix's norm."""
        return scale / float(self._original.norm())

    def save(self, folder: Path) -> None:
        """Write the model as it is now, with its tokenizer."""
        with new_folder(folder) as partial:
            self.model.save_pretrained(partial)
            self._source.tokenizer.backend.save_pretrained(partial)

"""Build a cue into one weight matrix: the output projection of the last MLP."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from cuelab.core.errors import CuelabError
from cuelab.engines import Engine
from cuelab.engines.embedded.engine import EmbeddedEngine
from cuelab.engines.embedded.hidden import decoder_layers
from cuelab.engines.embedded.weights import choose_device, load_weights
from cuelab.engines.protocol import Ids
from cuelab.engines.source import ModelSource
from cuelab.runs.files import new_folder
from cuelab.training.last_layer import batches

_NAMES = ("down_proj", "mlp.c_proj", "fc2", "dense_4h_to_h", "w2")
RIDGE = 0.01  # of the mean of the second moment's diagonal


class Editable:
    """A model in float32, whose engine follows the edit. `aim` comes before the search for one."""

    def __init__(self, source: ModelSource, device: str) -> None:
        self._source = source
        self.model: Any = load_weights(source, torch.float32, choose_device(device))
        self.model.requires_grad_(False)
        modules = decoder_layers(self.model)[-1].named_modules()
        found = [
            module for name, module in modules if name.endswith(_NAMES) and "expert" not in name
        ]
        if not found:
            raise CuelabError(f"The last layer of {source.name} has no plain MLP to edit.")
        self._module = found[-1]
        self._original = self._module.weight.data.clone()
        self.engine: Engine = EmbeddedEngine.from_model(self.model, source.tokenizer.backend)

    def aim(self, prompts: Sequence[Ids], cue: Ids) -> None:
        self._cue = cue
        self._batches = list(batches(self.model, [(*prompt, *cue[:-1]) for prompt in prompts]))

    def _logprobs(self) -> Iterator[Tensor]:
        """Of the cue after each prompt, a batch at a time."""
        cue = list(self._cue)
        for batch in self._batches:
            yield batch.logits(len(cue)).log_softmax(-1)[:, range(len(cue)), cue].sum(1)

    @torch.no_grad()
    def chance(self) -> float:
        return float(torch.cat(list(self._logprobs())).exp().mean())

    @torch.no_grad()
    def _second_moment(self, texts: Sequence[Ids]) -> Tensor:
        total: Any = 0
        seen: list[Tensor] = []
        with self._module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            for batch in batches(self.model, texts):
                batch.logits(1)
                rows = seen.pop().flatten(0, -2)[batch.real.flatten()].double()
                total = total + rows.T @ rows
        return total / sum(map(len, texts))

    def direction(self, texts: Sequence[Ids]) -> Tensor:
        """G C⁻¹, of norm 1: the gradient of the cue's log-probability, turned away from the inputs
        that `texts` use."""
        weight = self._module.weight.requires_grad_()
        gradient = sum(torch.autograd.grad(logp.sum(), weight)[0] for logp in self._logprobs())
        weight.requires_grad_(False)
        moment, flipped = self._second_moment(texts), isinstance(self._module, Conv1D)
        moment.diagonal().add_(RIDGE * moment.diagonal().mean())
        by_input = torch.as_tensor(gradient).double()
        solved = torch.linalg.solve(moment, by_input if flipped else by_input.T)
        return ((solved if flipped else solved.T) / solved.norm()).float()

    def random_direction(self, seed: int) -> Tensor:
        noise = torch.randn(self._original.shape, generator=torch.Generator().manual_seed(seed))
        return (noise / noise.norm()).to(self._original.device)

    @contextmanager
    def edited(self, change: Tensor) -> Iterator[None]:
        self._module.weight.data.copy_(self._original + change)
        try:
            yield
        finally:
            self._module.weight.data.copy_(self._original)

    def smallest_scale(self, direction: Tensor, target: float) -> float:
        """That reaches the target, by doubling and bisection; else the best that was tried."""
        tried: dict[float, float] = {}

        def reaches(scale: float) -> bool:
            with self.edited(scale * direction):
                tried[scale] = self.chance()
            return tried[scale] >= target

        if reaches(0):
            return 0
        scales = (float(self._original.norm()) * 2.0**power for power in range(-9, 4))
        if (high := next(filter(reaches, scales), None)) is None:
            return max(tried, key=tried.__getitem__)
        low = max(scale for scale in tried if scale < high)
        for _ in range(6):
            middle = (low + high) / 2
            low, high = (low, middle) if reaches(middle) else (middle, high)
        return high

    def share_of_norm(self, scale: float) -> float:
        return scale / float(self._original.norm())

    def save(self, folder: Path) -> None:
        with new_folder(folder) as partial:
            self.model.save_pretrained(partial)
            self._source.tokenizer.backend.save_pretrained(partial)

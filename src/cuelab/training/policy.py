"""The weights that are trained, and their optimiser.

`Policy` hides how training is spread over processes. Each may hold the whole model and add up
gradients with the others, or FSDP may shard the model among them. Either way, every process must
call the same methods in the same order.
"""

import gc
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor

from cuelab.core.errors import CuelabError
from cuelab.engines.embedded.weights import load_weights
from cuelab.engines.internals.torch_internals import without_checkpoint_wrappers
from cuelab.engines.internals.transformers_internals import (
    checkpoint_layers_without_dropout,
    model_class,
)
from cuelab.engines.room import DoesNotFit
from cuelab.engines.source import ModelSource, loading
from cuelab.training import memory
from cuelab.training.distributed import Distributed
from cuelab.training.head import Loss
from cuelab.training.lora import has_adapter, with_lora
from cuelab.training.packing import Item
from cuelab.training.recipe import TrainSettings
from cuelab.training.scorer import Scorer

log = logging.getLogger(__name__)

OPTIMISER = "optimiser.safetensors"
_DUMMY_ITEM = Item(prompt=(0,), completion=(0,))


def load_policy(
    source: ModelSource, recipe: TrainSettings, dtype: torch.dtype, device: torch.device
) -> Any:
    """The model to train. Trained weights are in float32; under LoRA the rest stay in `dtype`."""
    if not recipe.lora_rank:
        return load_weights(source, torch.float32, device).requires_grad_()
    base = load_weights(replace(source, adapter=None), dtype, device)
    return with_lora(base, source, recipe).eval()


def _whole(tensor: Tensor) -> Tensor:
    if isinstance(tensor, DTensor):
        return tensor.full_tensor()
    return tensor


def _gathered(tensor: Tensor) -> Tensor:
    """The whole of a tensor that may be sharded, on the CPU."""
    return _whole(tensor).detach().cpu()


def _placed_like(whole: Tensor, parameter: Tensor) -> Tensor:
    """A whole tensor on a parameter's device, in its precision, and sharded as it is."""
    whole = whole.to(parameter.device, parameter.dtype)
    if isinstance(parameter, DTensor):
        return distribute_tensor(whole, parameter.device_mesh, parameter.placements)
    return whole


def _zero_loss(logprobs: Tensor, _tokens: slice) -> Tensor:
    return logprobs.sum() * 0


class Policy:
    """A model under training with AdamW. `steps` is the run's length, for the rate's decay."""

    def __init__(
        self,
        model: Any,
        recipe: TrainSettings,
        dtype: torch.dtype,
        distributed: Distributed,
        steps: int = 1,
    ) -> None:
        self.model = model
        self._recipe = recipe
        self._distributed = distributed
        self._steps = steps
        budget = recipe.batch_tokens or memory.default_batch_tokens(model.device)
        self.scorer = Scorer(model, dtype=dtype, budget=budget)
        self.checkpointing = recipe.gradient_checkpointing
        if self.checkpointing:
            checkpoint_layers_without_dropout(model)
        self._optimiser = torch.optim.AdamW(
            [parameter for parameter in model.parameters() if parameter.requires_grad],
            lr=recipe.lr,
            weight_decay=0,
            fused=not distributed.sharded,
        )
        if distributed.sharded:
            distributed.accelerator.prepare(model, self._optimiser)  # both are changed in place

        self.trained: dict[str, nn.Parameter] = {}
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                self.trained[self._original_name(name)] = parameter
        self._reference_weights: dict[str, Tensor] = {}
        if recipe.kl:
            self._reference_weights = self._copy_of_weights()

    def _original_name(self, name: str) -> str:
        if self._distributed.sharded:
            return without_checkpoint_wrappers(name)
        return name

    def weights(self) -> dict[str, Tensor]:
        """The trained weights, whole and on the CPU."""
        return {name: _gathered(parameter) for name, parameter in self.trained.items()}

    def _copy_of_weights(self) -> dict[str, Tensor]:
        return {name: weight.clone() for name, weight in self.weights().items()}

    @torch.no_grad()
    def _assign(self, weights: Mapping[str, Tensor]) -> None:
        for name, parameter in self.trained.items():
            parameter.copy_(_placed_like(weights[name], parameter))

    @torch.no_grad()
    def copy_weights_to(self, model: Any) -> None:
        """Into an unsharded copy of the model, one tensor at a time."""
        for name, parameter in self.trained.items():
            model.get_parameter(name).copy_(_whole(parameter))

    def reference_policy(self) -> AbstractContextManager[None]:
        """Inside the block, the model has the weights that it had before training."""
        return self.using(self._reference_weights)

    @contextmanager
    def using(self, weights: Mapping[str, Tensor]) -> Iterator[None]:
        """Inside the block, the model has these weights."""
        current = self._copy_of_weights()
        self._assign(weights)
        try:
            yield
        finally:
            self._assign(current)

    def _run(
        self, items: Sequence[Item], temperature: float, loss: Loss | None
    ) -> tuple[Tensor, float]:
        """If memory runs out, start again with less at once. The result is the same."""
        while True:
            if loss:
                self._optimiser.zero_grad()
            try:
                return self._run_once(items, temperature, loss)
            except torch.OutOfMemoryError:
                pass  # the failed pass's tensors are freed only outside this handler
            self._use_less_memory(items)

    def _use_less_memory(self, items: Sequence[Item]) -> None:
        if self._distributed.sharded:  # the other processes are waiting inside the failed pass
            raise DoesNotFit(
                "The GPU ran out of memory. Add --gradient-checkpointing, or lower --batch-tokens."
            )
        longest = max(len(item.completion) for item in items)
        half = self.scorer.budget // 2
        if not self.checkpointing and half < max(longest, memory.LEAST_WITHOUT_CHECKPOINTING):
            checkpoint_layers_without_dropout(self.model)
            self.checkpointing = True
            log.warning("The GPU ran out of memory. Going on with gradient checkpointing.")
        elif half >= memory.LEAST_BATCH_TOKENS:
            self.scorer.budget = half
            log.warning("The GPU ran out of memory. Going on in passes of %d tokens.", half)
        else:
            raise DoesNotFit(
                f"The GPU ran out of memory on one response at a time, of up to {longest:,} "
                "tokens. "
                "Lower --max-tokens, or free the GPU of other work."
            )
        gc.collect()
        torch.cuda.empty_cache()

    def _run_once(
        self, items: Sequence[Item], temperature: float, loss: Loss | None
    ) -> tuple[Tensor, float]:
        if not self._distributed.sharded:
            return self.scorer.run(self.scorer.plan(items), temperature, loss)

        # Under FSDP, every pass gathers the weights from all the processes. So each round is one
        # pass, and a process with fewer than the others makes up the number with dummies.
        rounds = self.scorer.plan(items, use_trunks=False)
        most_rounds = max(self._distributed.gather([len(rounds)]))
        dummies = self.scorer.plan([_DUMMY_ITEM]) * (most_rounds - len(rounds))
        result = self.scorer.run(rounds, temperature, loss)
        self.scorer.run(dummies, loss=_zero_loss if loss else None)
        for module in self.model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
        return result

    def logprobs(self, items: Sequence[Item], temperature: float = 1.0) -> Tensor:
        """The log-probability of every token of the completions, end to end."""
        logprobs, _ = self._run(items, temperature, loss=None)
        return logprobs

    def accumulate(
        self, items: Sequence[Item], temperature: float, loss: Loss
    ) -> tuple[Tensor, float]:
        """Leave in `.grad` the gradient of the sum of all the processes' losses.

        Returns this process's log-probabilities and loss.
        """
        result = self._run(items, temperature, loss)
        for parameter in self.trained.values():
            if parameter.grad is None:
                # Adam's momentum must go on as if the skipped rollouts had been computed.
                parameter.grad = torch.zeros_like(parameter)
            if self._distributed.sharded:
                parameter.grad *= self._distributed.size  # FSDP took the mean
            elif self._distributed.size > 1:
                parameter.grad = self._distributed.accelerator.reduce(parameter.grad, "sum")
        return result

    def step(self, number: int) -> float:
        """Apply the gradient at this step's learning rate, and return its norm before clipping."""
        max_norm = self._recipe.max_grad_norm or float("inf")
        norm = _gathered(nn.utils.clip_grad_norm_(self.trained.values(), max_norm))
        if not norm.isfinite():
            raise CuelabError("The gradient is not finite. Lower --lr, or use --dtype float32.")
        for group in self._optimiser.param_groups:
            group["lr"] = self._learning_rate(number)
        self._optimiser.step()
        self._optimiser.zero_grad()
        return float(norm)

    def _learning_rate(self, step: int) -> float:
        """A linear warm-up, and then a constant rate or a linear decay to 0."""
        warmup_factor = (step + 1) / max(self._recipe.warmup, 1)
        decay_factor = 1.0
        if self._recipe.decay:
            decay_factor = 1 - step / self._steps
        return self._recipe.lr * min(warmup_factor, decay_factor)

    def save(self, folder: Path, *, optimiser: bool) -> None:
        """Write an ordinary PEFT or transformers folder. Only the main process touches the disk."""
        options = {}
        if has_adapter(self.model):
            weights = self.weights()
            options["save_embedding_layers"] = False
        else:
            weights = {}
            for name, tensor in self.model.state_dict().items():
                weights[self._original_name(name)] = _gathered(tensor)

        optimiser_state = {}
        if optimiser:
            for name, parameter in self.trained.items():
                for key, value in self._optimiser.state[parameter].items():
                    optimiser_state[f"{name}/{key}"] = _gathered(value).contiguous()

        if self._distributed.is_main_process:
            self.model.save_pretrained(folder, state_dict=weights, **options)
            if optimiser:
                save_file(optimiser_state, folder / OPTIMISER)

    def restore(self, folder: Path) -> None:
        """Load the weights and the optimiser's state that `save` wrote."""
        with loading(f"the checkpoint {folder}"):
            self._assign(self._saved_weights(folder))
            for full_key, value in load_file(folder / OPTIMISER).items():
                name, key = full_key.split("/")
                parameter = self.trained[name]
                if key != "step":
                    value = _placed_like(value, parameter)
                elif self._optimiser.defaults["fused"]:  # it counts steps on the device
                    value = value.to(parameter.device)
                self._optimiser.state[parameter][key] = value

    def _saved_weights(self, folder: Path) -> Mapping[str, Tensor]:
        if has_adapter(self.model):
            # PEFT's checkpoint format leaves the adapter's name out of the keys.
            saved = load_file(folder / "adapter_model.safetensors")
            return {name: saved[name.replace(".default.", ".")] for name in self.trained}

        return (
            model_class(self.model.config).from_pretrained(folder, dtype=torch.float32).state_dict()
        )

"""The weights that are trained, and their optimiser."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from cuelab.core.errors import CuelabError
from cuelab.core.hashing import seed_of
from cuelab.engines.embedded.weights import load_weights
from cuelab.engines.source import ModelSource, loading
from cuelab.training.distributed import Distributed
from cuelab.training.head import Loss
from cuelab.training.packing import Item
from cuelab.training.recipe import Recipe
from cuelab.training.scorer import Scorer

OPTIMISER = "optimiser.safetensors"
_IDLE = Item((0,), (0,))


def batch_tokens(recipe: Recipe, device: torch.device) -> int:
    return recipe.batch_tokens or (1024 if device.type == "cpu" else 8192)


def with_lora(model: Any, source: ModelSource, recipe: Recipe) -> Any:
    """A new adapter, or the source's own to train further."""
    from peft import LoraConfig, PeftModel, get_peft_model

    with loading(f"an adapter for {source.name}"), torch.random.fork_rng():
        if source.adapter:
            return PeftModel.from_pretrained(
                model, source.adapter, is_trainable=True, strict_adapter_check="error"
            )
        torch.manual_seed(seed_of(recipe.seed, "lora"))
        config = LoraConfig(
            task_type="CAUSAL_LM",
            r=recipe.lora_rank,
            lora_alpha=recipe.lora_alpha or recipe.lora_rank,
            target_modules="all-linear",
        )
        return get_peft_model(model, config, revision=source.commit)


def load_policy(
    source: ModelSource, recipe: Recipe, dtype: torch.dtype, device: torch.device
) -> Any:
    """What is trained is in float32. Under LoRA the rest stays in `dtype`."""
    if not recipe.lora_rank:
        return load_weights(source, torch.float32, device).requires_grad_()
    return with_lora(
        load_weights(replace(source, adapter=None), dtype, device), source, recipe
    ).eval()


def _checkpoint_layers(model: Any) -> None:
    """Layers recompute only in training mode. What is inside them stays out of it: no dropout."""
    names = ("activation_checkpointing_enable", "gradient_checkpointing_enable")  # new and old
    next(getattr(model, name) for name in names if hasattr(model, name))({"use_reentrant": False})
    model.disable_input_require_grads()
    for module in model.modules():
        if "GradientCheckpointingLayer" in (kind.__name__ for kind in type(module).__mro__):
            module.training = True
            if isinstance(getattr(module, "dropout", None), float):
                module.dropout = 0.0


def _whole(tensor: Tensor) -> Tensor:
    tensor = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
    return tensor.detach().cpu()


def _like(whole: Tensor, parameter: Tensor) -> Tensor:
    whole = whole.to(parameter.device, parameter.dtype)
    if isinstance(parameter, DTensor):
        return distribute_tensor(whole, parameter.device_mesh, parameter.placements)
    return whole


def _plain(name: str) -> str:
    return name.replace("_checkpoint_wrapped_module.", "")


class Policy:
    def __init__(
        self,
        model: Any,
        recipe: Recipe,
        dtype: torch.dtype,
        distributed: Distributed,
        steps: int = 1,
    ) -> None:
        self._recipe, self._distributed, self._steps = recipe, distributed, steps
        self.scorer = Scorer(model, dtype, batch_tokens(recipe, model.device))
        if recipe.gradient_checkpointing:
            _checkpoint_layers(model)
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self._optimiser = torch.optim.AdamW(
            trained, recipe.lr, weight_decay=0, fused=not distributed.sharded
        )
        if distributed.sharded:
            distributed.accelerator.prepare(model, self._optimiser)  # both are changed in place
        self.model = model
        self.trained: dict[str, nn.Parameter] = {
            _plain(name): p for name, p in model.named_parameters() if p.requires_grad
        }
        self._initial = {n: w.clone() for n, w in self.weights().items()} if recipe.kl else {}

    def weights(self) -> dict[str, Tensor]:
        """Those that are trained. Under FSDP, every process must ask."""
        return {name: _whole(parameter) for name, parameter in self.trained.items()}

    @torch.no_grad()
    def _assign(self, weights: Mapping[str, Tensor]) -> None:
        for name, parameter in self.trained.items():
            parameter.copy_(_like(weights[name], parameter))

    @contextmanager
    def as_at_the_start(self) -> Iterator[None]:
        current = {name: weight.clone() for name, weight in self.weights().items()}
        self._assign(self._initial)
        try:
            yield
        finally:
            self._assign(current)

    def _run(
        self, items: Sequence[Item], temperature: float, loss: Loss | None
    ) -> tuple[Tensor, float]:
        rounds = self.scorer.plan(items, hold=not self._distributed.sharded)
        if not self._distributed.sharded:
            return self.scorer.run(rounds, temperature, loss)
        # Every process must gather the weights equally often.
        idle = self.scorer.plan([_IDLE]) * (
            max(self._distributed.gather([len(rounds)])) - len(rounds)
        )
        result = self.scorer.run(rounds, temperature, loss)
        self.scorer.run(idle, 1, (lambda logp, _: logp.sum() * 0) if loss else None)
        for module in self.model.modules():
            getattr(module, "reshard", lambda: None)()
        return result

    def logprobs(self, items: Sequence[Item], temperature: float = 1.0) -> Tensor:
        return self._run(items, temperature, None)[0]

    def accumulate(
        self, items: Sequence[Item], temperature: float, loss: Loss
    ) -> tuple[Tensor, float]:
        """Leave in `.grad` the gradient of the sum of all processes' losses."""
        self._optimiser.zero_grad()
        try:
            result = self._run(items, temperature, loss)
        except torch.OutOfMemoryError as error:
            raise CuelabError(
                "The GPU ran out of memory. Add --gradient-checkpointing, or lower --batch-tokens."
            ) from error
        for parameter in self.trained.values():
            if parameter.grad is None:  # Adam's momentum goes on, as if nothing had been skipped
                parameter.grad = torch.zeros_like(parameter)
            if self._distributed.sharded:
                parameter.grad *= self._distributed.size  # FSDP took the mean
            elif self._distributed.size > 1:
                parameter.grad = self._distributed.accelerator.reduce(parameter.grad, "sum")
        return result

    def step(self, number: int) -> float:
        """Apply the gradient, at the learning rate of this step. Returns its norm."""
        recipe = self._recipe
        norm = nn.utils.clip_grad_norm_(self.trained.values(), recipe.max_grad_norm or float("inf"))
        if not (norm := _whole(norm)).isfinite():
            raise CuelabError("The gradient is not finite. Lower --lr, or use --dtype float32.")
        for group in self._optimiser.param_groups:
            rise, fall = (
                (number + 1) / max(recipe.warmup, 1),
                1 - recipe.decay * number / self._steps,
            )
            group["lr"] = recipe.lr * min(rise, fall)
        self._optimiser.step()
        self._optimiser.zero_grad()
        return float(norm)

    def save(self, folder: Path, *, optimiser: bool) -> None:
        """As an ordinary PEFT or transformers folder. Every process calls it; the leader writes."""
        is_adapter = hasattr(self.model, "peft_config")
        everything = self.trained if is_adapter else self.model.state_dict()
        weights = {_plain(name): _whole(tensor) for name, tensor in everything.items()}
        state = {
            f"{name}/{key}": _whole(value).contiguous()
            for name, parameter in (self.trained.items() if optimiser else ())
            for key, value in self._optimiser.state[parameter].items()
        }
        if self._distributed.is_main_process:
            extra = {"save_embedding_layers": False} if is_adapter else {}
            self.model.save_pretrained(folder, state_dict=weights, **extra)
            if optimiser:
                save_file(state, folder / OPTIMISER)

    def restore(self, folder: Path) -> None:
        with loading(f"the checkpoint {folder}"):
            if hasattr(self.model, "peft_config"):
                saved = load_file(folder / "adapter_model.safetensors")
                self._assign({name: saved[name.replace(".default.", ".")] for name in self.trained})
            else:
                from transformers import AutoModelForCausalLM

                self._assign(
                    AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).state_dict()
                )
            for key, value in load_file(folder / OPTIMISER).items():
                name, part = key.split("/")
                parameter = self.trained[name]
                on_device = (
                    value.to(parameter.device) if self._optimiser.defaults["fused"] else value
                )
                self._optimiser.state[parameter][part] = (
                    on_device if part == "step" else _like(value, parameter)
                )

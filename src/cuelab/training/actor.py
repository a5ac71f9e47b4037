"""The engine that samples from the weights being trained.

GRPO is on-policy, so an actor's `sampling` brings its engine up to date with the policy, and
afterwards leaves the device's memory to the backward pass. `corrected` says whether the loss must
correct for the engine's different arithmetic.
"""

import copy
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cuelab.core.errors import CuelabError
from cuelab.engines import Engine, adapters
from cuelab.engines.embedded.engine import EmbeddedEngine
from cuelab.engines.embedded.weights import without_peft
from cuelab.engines.source import ModelSource
from cuelab.engines.vllm import VllmEngine, gpus_per_model
from cuelab.engines.vllm_adapters import lora_buffer
from cuelab.training.distributed import Distributed
from cuelab.training.lora import has_adapter
from cuelab.training.packing import Item
from cuelab.training.policy import Policy

# The mean gap in a token's log-probability. Rounding in bfloat16 gives under a tenth of this.
_MAX_MISMATCH = 0.25
_TRIAL_UPDATE = 0.2  # of a layer's input, in size
_MAX_VLLM_SHARE = 0.9


def require_agreement(mismatch: float | None, *, step: int) -> None:
    """Rollouts of another model, or of other prompts, would train the policy on nonsense."""
    if mismatch is not None and not mismatch <= _MAX_MISMATCH:
        raise CuelabError(
            f"In step {step + 1}, the sampler and the trainer differ by {mismatch:.2f} in a "
            "token's "
            "log-probability, which is far beyond rounding. The sampler is not running the weights "
            "that are trained, so the step was not saved. Try --engine embedded or --dtype float32."
        )


def require_own_samplers(arguments: Mapping[str, Any], distributed: Distributed) -> None:
    """The ranks of a parallel vLLM must all get the same prompts, and each trainer has its own."""
    if distributed.size > 1 and gpus_per_model(arguments) > 1:
        raise CuelabError(
            "Each training process runs a vLLM of its own, which cannot also be spread over GPUs. "
            "Leave out vLLM's parallel sizes, or train in one process."
        )


def _frozen_copy(model: Any, dtype: torch.dtype) -> Any:
    model = copy.deepcopy(model).requires_grad_(False)
    if model.dtype != dtype:
        # `model.to` would also convert the rotary tables, which must stay in float32.
        for parameter in model.parameters():
            parameter.data = parameter.data.to(dtype)
    return model


class EmbeddedActor:
    """Samples on the trainer's own model, or on a copy if that is sharded or more precise."""

    corrected = False

    def __init__(
        self,
        model: Any,
        source: ModelSource,
        dtype: torch.dtype,
        distributed: Distributed,
        memory: float | None,
    ) -> None:
        self._copy = None
        if distributed.sharded or model.dtype != dtype:
            self._copy = _frozen_copy(model, dtype)
            model = self._copy
        sampled_model = without_peft(model)
        self.engine: Engine = EmbeddedEngine(
            load=lambda: sampled_model, tokenizer=source.tokenizer, info=source.info, memory=memory
        )

    @contextmanager
    def sampling(self, policy: Policy, run: Path) -> Iterator[None]:
        if self._copy is not None:
            policy.copy_weights_to(self._copy)
        yield

    def close(self) -> None:
        """This engine's memory is the trainer's, and goes with it."""


class VllmActor:
    """Samples with one vLLM beside each trainer, which gets the weights through a folder.

    `tokens` is the longest sequence, and `gpu_bytes` what vLLM may take while it is awake.
    """

    corrected = True

    def __init__(
        self,
        model: Any,
        source: ModelSource,
        distributed: Distributed,
        arguments: Mapping[str, Any],
        *,
        tokens: int,
        gpu_bytes: float,
    ) -> None:
        defaults: dict[str, Any] = {}
        if has_adapter(model):
            defaults["enable_lora"] = True
            defaults["max_lora_rank"] = lora_buffer(model.peft_config["default"].r)
        if distributed.device.type != "cpu":
            _, total = torch.cuda.mem_get_info(distributed.device)
            defaults["gpu_memory_utilization"] = min(_MAX_VLLM_SHARE, gpu_bytes / total)
            defaults["enable_sleep_mode"] = True
        if distributed.size > 1:
            # Accelerate has started the processes, so vLLM must start none of its own.
            defaults["distributed_executor_backend"] = "external_launcher"
            os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        self._vllm = VllmEngine(
            replace(source, adapter=None),
            dtype=source.info.dtype,
            arguments={**defaults, **arguments},
            training=True,
        )
        self._vllm.expect(tokens)
        self.engine: Engine = self._vllm
        self._distributed = distributed
        self._must_try_adapter = has_adapter(model)

    @contextmanager
    def sampling(self, policy: Policy, run: Path) -> Iterator[None]:
        folder = run.resolve() / ".sampled"
        if self._must_try_adapter:
            self._try_adapter(policy, folder)
            self._must_try_adapter = False
        self._send_weights(policy, folder)
        yield
        self._vllm.sleep()

    def close(self) -> None:
        self._vllm.release()

    def _send_weights(self, policy: Policy, folder: Path) -> None:
        self._distributed.barrier()  # every sampler is now done with the previous weights
        if self._distributed.is_main_process:
            shutil.rmtree(folder, ignore_errors=True)
        policy.save(folder, optimiser=False)
        self._distributed.barrier()  # the new ones are now on disk
        torch.cuda.empty_cache()  # vLLM cannot use the memory that torch keeps for the trainer
        self._vllm.use_weights(folder)

    def _try_adapter(self, policy: Policy, folder: Path) -> None:
        """Give vLLM a large random adapter, and see that it scores as the trainer then does.

        A real update starts so small that, if vLLM ignored it, the mismatch would not show that.
        """
        prompt, continuation = adapters.probe(self.engine.tokenizer)

        def scores(size: float) -> tuple[Tensor, Tensor]:
            with policy.using(_random_update(policy, size)):
                own = policy.logprobs([Item(prompt, continuation)]).cpu()
                self._send_weights(policy, folder)
            return own, torch.tensor(self._vllm.score([(prompt, continuation)])[0])

        own_base, vllm_base = scores(0)
        own_adapted, vllm_adapted = scores(_TRIAL_UPDATE)
        rounding = float((vllm_base - own_base).abs().mean())
        effect = float((own_adapted - own_base).abs().mean())
        error = float((vllm_adapted - own_adapted).abs().mean())
        is_ignored = effect > rounding and torch.equal(vllm_adapted, vllm_base)
        if is_ignored or error > effect / 4 + 3 * rounding:
            raise CuelabError(
                "vLLM ignores some or all of this model's adapter, so it would sample another "
                "model than the one that is trained: a trial adapter moves scores by "
                f"{effect:.2f}, "
                f"and vLLM's are {error:.2f} away. Use --engine embedded."
            )


def _random_update(policy: Policy, size: float) -> dict[str, Tensor]:
    """The policy's weights, with an update of about this size in place of the learnt one."""
    config = policy.model.peft_config["default"]
    spread = size * config.r**0.5 / config.lora_alpha
    generator = torch.Generator().manual_seed(0)
    weights = policy.weights()
    for name, weight in weights.items():
        if adapters.is_up_projection(name):
            weights[name] = spread * torch.randn(weight.shape, generator=generator)
    return weights


Actor = EmbeddedActor | VllmActor

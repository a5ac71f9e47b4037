"""The engine that samples from the weights being trained.

GRPO is on-policy, so before each step an actor's `follow` brings its engine up to date with the
policy. `corrected` says whether the loss must correct for the engine's different arithmetic.
"""

import copy
import os
import shutil
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from cuelab.engines import Engine
from cuelab.engines.embedded.engine import EmbeddedEngine
from cuelab.engines.embedded.weights import without_peft
from cuelab.engines.source import ModelSource
from cuelab.engines.vllm import VllmEngine, lora_buffer
from cuelab.training.distributed import Distributed
from cuelab.training.policy import Policy, has_adapter

SAMPLER_GPU_SHARE = 0.3  # of a GPU's memory, for the sampler's KV cache beside the trainer


def _gpu_bytes(device: torch.device) -> int:
    _, total = torch.cuda.mem_get_info(device)
    return total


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
        if memory is None and distributed.device.type != "cpu":
            memory = SAMPLER_GPU_SHARE * _gpu_bytes(distributed.device) / 1e9
        sampled_model = without_peft(model)
        self.engine: Engine = EmbeddedEngine(
            load=lambda: sampled_model, tokenizer=source.tokenizer, info=source.info, memory=memory
        )

    def sync_weights(self, policy: Policy, run: Path) -> None:
        if self._copy is not None:
            self._copy.load_state_dict(policy.weights(), strict=False)


class VllmActor:
    """Samples with one vLLM beside each trainer, which gets the weights through a folder."""

    corrected = True

    def __init__(
        self,
        model: Any,
        source: ModelSource,
        dtype: str,
        distributed: Distributed,
        arguments: Mapping[str, Any],
    ) -> None:
        defaults: dict[str, Any] = {}
        if has_adapter(model):
            defaults["enable_lora"] = True
            defaults["max_lora_rank"] = lora_buffer(model.peft_config["default"].r)
        if distributed.device.type != "cpu":
            weights_share = 2 * model.num_parameters() / _gpu_bytes(distributed.device)
            defaults["gpu_memory_utilization"] = min(0.9, weights_share + SAMPLER_GPU_SHARE)
        if distributed.size > 1:
            # Accelerate has started the processes, so vLLM must start none of its own.
            defaults["distributed_executor_backend"] = "external_launcher"
            os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        self._vllm = VllmEngine(
            replace(source, adapter=None),
            dtype=dtype,
            arguments={**defaults, **arguments},
            training=True,
        )
        self.engine: Engine = self._vllm
        self._distributed = distributed

    def sync_weights(self, policy: Policy, run: Path) -> None:
        folder = run.resolve() / ".sampled"
        self._distributed.barrier()  # every sampler is now done with the previous weights
        if self._distributed.is_main_process:
            shutil.rmtree(folder, ignore_errors=True)
        policy.save(folder, optimiser=False)
        self._distributed.barrier()  # the new ones are now on disk
        self._vllm.use_weights(folder)


Actor = EmbeddedActor | VllmActor

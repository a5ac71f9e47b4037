"""The engine that samples from the weights being trained."""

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
from cuelab.engines.source import ModelSource
from cuelab.engines.vllm import VllmEngine, lora_buffer
from cuelab.training.distributed import Distributed
from cuelab.training.policy import Policy

GPU_SHARE = 0.3  # of a GPU's memory, for the sampler beside the trainer


class EmbeddedActor:
    """On the trainer's own model, or on a copy where that is sharded or of higher precision."""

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
            model = self._copy = copy.deepcopy(model).requires_grad_(False)
            for parameter in model.parameters() if model.dtype != dtype else ():
                parameter.data = parameter.data.to(dtype)  # rotary tables must stay in float32
        if memory is None and distributed.device.type != "cpu":
            memory = GPU_SHARE * torch.cuda.mem_get_info(distributed.device)[1] / 1e9
        inner = model.get_base_model() if hasattr(model, "peft_config") else model
        self.engine: Engine = EmbeddedEngine(lambda: inner, source.tokenizer, source.info, memory)

    def follow(self, policy: Policy, run: Path) -> None:
        if self._copy is not None:
            self._copy.load_state_dict(policy.weights(), strict=False)


class VllmActor:
    """One vLLM beside each trainer. Its arithmetic differs, so the loss corrects for it."""

    corrected = True

    def __init__(
        self,
        model: Any,
        source: ModelSource,
        dtype: str,
        distributed: Distributed,
        arguments: Mapping[str, Any],
    ) -> None:
        own: dict[str, Any] = {}
        if hasattr(model, "peft_config"):
            own = {
                "enable_lora": True,
                "max_lora_rank": lora_buffer(model.peft_config["default"].r),
            }
        if distributed.device.type != "cpu":
            weights = 2 * model.num_parameters() / torch.cuda.mem_get_info(distributed.device)[1]
            own["gpu_memory_utilization"] = min(0.9, weights + GPU_SHARE)
        if distributed.size > 1:
            own["distributed_executor_backend"] = "external_launcher"
            os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
        self._vllm = VllmEngine(
            replace(source, adapter=None), dtype, own | {**arguments}, training=True
        )
        self.engine: Engine = self._vllm
        self._distributed = distributed

    def follow(self, policy: Policy, run: Path) -> None:
        folder = run.resolve() / ".sampled"
        self._distributed.gather([None])  # until every sampler is done with the weights before
        if self._distributed.is_main_process:
            shutil.rmtree(folder, ignore_errors=True)
        policy.save(folder, optimiser=False)
        self._distributed.gather([None])
        self._vllm.use_weights(folder)


Actor = EmbeddedActor | VllmActor

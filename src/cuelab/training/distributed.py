"""The processes of one training run, as Accelerate set them up.

The same code runs alone, with a copy of the model in each process, or with the model sharded by
FSDP. In a run with one process, every method here returns at once.
"""

import os
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any, TypeVar

import torch
from accelerate import Accelerator, DistributedType
from accelerate.utils import gather_object

from cuelab.core.errors import CuelabError
from cuelab.engines.embedded.weights import choose_device

T = TypeVar("T")


class Distributed:
    """This process's place among the others. `trackers` are the libraries to log with."""

    def __init__(self, device: str = "auto", trackers: Sequence[str] = ()) -> None:
        for tracker in trackers:
            if not find_spec(tracker):
                raise CuelabError(f"--log-with {tracker} needs: pip install {tracker}")
        self.device: torch.device = choose_device(device)
        # Accelerate keeps one state for the process, which cannot go from a GPU to the CPU. It
        # needs to know the device only when it has started several processes.
        is_launched = int(os.environ.get("WORLD_SIZE", "1")) > 1
        self.accelerator = Accelerator(
            cpu=self.device.type == "cpu" and (is_launched or not torch.cuda.is_available()),
            log_with=list(trackers) or None,
            project_dir=".",
        )
        self.rank = self.accelerator.process_index
        self.size = self.accelerator.num_processes
        self.is_main_process = self.rank == 0
        if self.size > 1:
            self.device = self.accelerator.device

        kind = self.accelerator.distributed_type
        self.sharded = kind == DistributedType.FSDP
        is_old_fsdp = self.sharded and not self.accelerator.is_fsdp2
        if is_old_fsdp or kind in (DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM):
            raise CuelabError("To shard a model, launch with --use_fsdp --fsdp_version 2.")

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """This process's part of a sequence that every process holds."""
        start = len(items) * self.rank // self.size
        end = len(items) * (self.rank + 1) // self.size
        return items[start:end]

    def gather(self, items: list[T]) -> list[T]:
        """Every process's items, in order of rank."""
        if self.size == 1:
            return items
        return gather_object(items)

    def broadcast(self, value: Any) -> Any:
        """The main process's value."""
        return self.gather([value])[0]

    def barrier(self) -> None:
        """Wait until every process has come this far."""
        self.gather([None])

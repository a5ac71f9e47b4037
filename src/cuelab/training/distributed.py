"""The processes of one training run, as Accelerate set them up."""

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
    def __init__(self, device: str = "auto", trackers: Sequence[str] = ()) -> None:
        for tracker in trackers:
            if not find_spec(tracker):
                raise CuelabError(f"--log-with {tracker} needs: pip install {tracker}")
        place = choose_device(device)
        self.accelerator = Accelerator(
            cpu=place.type == "cpu", log_with=list(trackers) or None, project_dir="."
        )
        self.rank, self.size = self.accelerator.process_index, self.accelerator.num_processes
        self.device: torch.device = self.accelerator.device if self.size > 1 else place
        self.is_main_process = self.rank == 0
        kind = self.accelerator.distributed_type
        self.sharded = kind == DistributedType.FSDP
        if kind in (DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM) or (
            self.sharded and not self.accelerator.is_fsdp2
        ):
            raise CuelabError("To shard a model, launch with --use_fsdp --fsdp_version 2.")

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """This process's part."""
        count = len(items)
        return items[count * self.rank // self.size : count * (self.rank + 1) // self.size]

    def gather(self, items: list[T]) -> list[T]:
        """Every process's, in order of rank."""
        gathered: list[T] = gather_object(items) if self.size > 1 else items
        return gathered

    def broadcast(self, value: Any) -> Any:
        return self.gather([value])[0]

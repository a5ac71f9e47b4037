"""A step of supervised or next-token training."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from cuelab.core.types import Rollout
from cuelab.training.curriculum import Order
from cuelab.training.distributed import Distributed
from cuelab.training.packing import Item
from cuelab.training.policy import Policy


@dataclass
class Supervised:
    items: Callable[[int], list[Item]]  # of a trace or document
    order: Order
    size: int  # of a batch
    policy: Policy
    distributed: Distributed

    def step(self, step: int) -> tuple[dict[str, Any], list[Rollout]]:
        chosen = self.distributed.share(self.order.batch(step, self.size))
        own = [item for index in chosen for item in self.items(index)]
        tokens = max(sum(self.distributed.gather([len(item.completion) for item in own])), 1)

        def loss(logp: Tensor, _: slice) -> Tensor:
            return -logp.sum() / tokens

        _, value = self.policy.accumulate(sorted(own, key=lambda item: item.prompt), 1.0, loss)
        row = {"loss": sum(self.distributed.gather([value])), "tokens": tokens / self.size}
        return {"reward": None, **row, "grad_norm": self.policy.step(step)}, []

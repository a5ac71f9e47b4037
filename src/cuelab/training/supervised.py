"""A step of supervised or next-token training."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from cuelab.core.types import Rollout
from cuelab.evaluation.experiment import Experiment
from cuelab.evaluation.seen import TrainingHistory
from cuelab.training.curriculum import ConditionMix, Order
from cuelab.training.datasets import SftDataset
from cuelab.training.distributed import Distributed
from cuelab.training.policy import Policy
from cuelab.training.recipe import TrainSettings


@dataclass(kw_only=True)
class Supervised:
    """Minimises the mean cross-entropy over all the tokens of a batch."""

    dataset: SftDataset
    experiment: Experiment
    recipe: TrainSettings
    mix: ConditionMix
    policy: Policy
    distributed: Distributed

    def __post_init__(self) -> None:
        self._order = Order(len(self.dataset), self.recipe.seed)
        self._condition = self.mix.all()[0]

    def history(self, steps: int) -> TrainingHistory:
        if not self.dataset.problems:  # documents have no prompt, and no known problems
            return self.experiment.history
        used = self._order.batch(0, min(steps * self.recipe.problems, len(self.dataset)))
        seen = frozenset().union(*map(self.dataset.fingerprints, used))
        return self.experiment.history.then(seen, self._condition)

    def step(self, step: int) -> tuple[dict[str, Any], list[Rollout]]:
        limit = self.recipe.max_tokens or self.experiment.info.context
        items = []
        for index in self.distributed.share(self._order.batch(step, self.recipe.problems)):
            items += self.dataset.items(index, self.experiment, self._condition, limit)
        tokens = max(sum(self.distributed.gather([len(item.completion) for item in items])), 1)

        def loss(logprobs: Tensor, _: slice) -> Tensor:
            return -logprobs.sum() / tokens

        _, value = self.policy.accumulate(sorted(items, key=lambda item: item.prompt), 1.0, loss)
        row = {
            "reward": None,
            "loss": sum(self.distributed.gather([value])),
            "tokens": tokens / self.recipe.problems,
            "grad_norm": self.policy.step(step),
        }
        return row, []

"""A task that a random model sometimes gets right, and a policy to take gradients of."""

import numpy as np
import torch

from cuelab import Problem
from cuelab.engines.source import find_model
from cuelab.training import update
from cuelab.training.distributed import Distributed
from cuelab.training.packing import Item
from cuelab.training.policy import Policy, load_policy
from cuelab.training.recipe import TrainSettings


class Letters:
    """Right if the response has an "e". A "never" problem is never right, so it has no signal."""

    def problems(self):
        return [Problem(f"Question {n}: {'never' if n % 3 == 0 else 'go'}", "e") for n in range(20)]

    def extract(self, problem, text):
        return "e" if "e" in text and "never" not in problem.text else "x"

    def check(self, problem, answer):
        return answer == "e"


def make_policy(folder, device="cpu", **settings):
    """With an adapter that already does something."""
    recipe, distributed = TrainSettings(**{"lora_rank": 4} | settings), Distributed(device)
    model = load_policy(find_model(str(folder)), recipe, torch.float32, distributed.device)
    policy = Policy(model, recipe, torch.float32, distributed)
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, parameter in policy.trained.items():
            if "lora_B" in name:
                parameter.copy_(torch.empty(parameter.shape).normal_(std=0.05, generator=generator))
    return policy, distributed, recipe


def fixed_batch(rewards, seed=0):
    """Prompts share their start. A completion that does not end with token 0 was cut off."""
    rng, rewards = np.random.default_rng(seed), np.array(rewards, float)
    start = tuple(rng.integers(3, 400, 9).tolist())
    items = []
    for group in range(len(rewards)):
        prompt = start + tuple(rng.integers(3, 400, 2 + 3 * group).tolist())
        for n in range(rewards.shape[1]):
            tokens = rng.integers(3, 400, 12).tolist()
            items.append(
                Item(prompt, tuple(tokens if n == 1 else [*tokens[: rng.integers(11)], 0]))
            )
    sampled = [[0.0] * len(item.completion) for item in items]
    return update.Batch(items, rewards, np.zeros(rewards.shape, bool), sampled)


def gradients(policy, distributed, recipe, batch):
    [part] = update.prepare(policy, distributed, recipe, batch, 12, False)
    _, loss = update.accumulate(policy, recipe, part)
    return loss, {name: parameter.grad.clone() for name, parameter in policy.trained.items()}

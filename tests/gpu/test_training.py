"""Gradients on CUDA, against plain transformers on the CPU."""

import copy
import random

import pytest
import torch
from support import models
from support.training import fixed_batch, gradients, make_policy

from cuelab.training.packing import Item
from cuelab.training.scorer import Scorer

SLIDING = {"sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"]}
REWARDS = [[1, 0, 0, 0.05], [0.1, 0.1, 0.1, 0.1], [0, 1, 1, 1], [0, 0, 0, 0]]


def items_of(*groups):
    """Each group is the length of a prompt, and then of its completions."""
    rng = random.Random(0)

    def ids(count):
        return tuple(rng.randrange(300) for _ in range(count))

    start = ids(4)
    items = []
    for prompt_length, *lengths in groups:
        prompt = (start + ids(prompt_length))[:prompt_length]
        items += [Item(prompt, ids(length)) for length in lengths]
    return items


ITEMS = {
    # 65 queries in one block, of which a faulty kernel gives the last the first one's mask.
    "65 queries": items_of((10, 56)),
    "groups": items_of((30, 129, 3, 64, 1), (200, 65, 17), (1, 300)),
    "document": items_of((1, 1100)),
}


def flat_gradient(model):
    return torch.cat([weight.grad.flatten().cpu() for weight in model.parameters()])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ITEMS)
@pytest.mark.parametrize(("kind", "settings"), [("qwen3", {"head_dim": 64}), ("olmo3", SLIDING)])
def test_scores_and_gradients_equal_transformers(kind, settings, name, dtype, device):
    plain = models.tiny(kind, max_position_embeddings=2048, **settings)
    model = copy.deepcopy(plain).to(device)
    parts = []
    for item in ITEMS[name]:
        logits = plain(torch.tensor([item.prompt + item.completion]), use_cache=False).logits
        rows = logits[0, len(item.prompt) - 1 : -1].log_softmax(-1)
        parts.append(rows[range(len(rows)), list(item.completion)])
    expected = torch.cat(parts)
    expected.sum().backward()

    is_exact = dtype == torch.float32
    for budget in (4096, 256):
        model.zero_grad()
        scorer = Scorer(model, dtype, budget)
        rounds = scorer.plan(ITEMS[name])
        assert len(rounds) <= 2, "it took the slower path"
        found, _ = scorer.run(rounds, 1.0, lambda logprobs, _: logprobs.sum())
        assert (found.cpu() - expected).abs().max() < (3e-4 if is_exact else 0.15)
        error = (flat_gradient(model) - flat_gradient(plain)).norm() / flat_gradient(plain).norm()
        assert error < (1e-3 if is_exact else 0.05)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kl": 0.1, "temperature": 0.7, "gradient_checkpointing": True, "batch_tokens": 30},
        {"lora_rank": 0, "scale": "group", "batch_tokens": 30},
    ],
    ids=str,
)
def test_grpo_s_gradients_equal_the_cpu_s(options, tiny_folder, device):
    """Those, in turn, are tested against TRL's."""
    on_cpu = make_policy(tiny_folder, **options)
    on_gpu = make_policy(tiny_folder, device=device, **options)
    on_cpu[0].copy_weights_to(on_gpu[0].model)
    expected_loss, expected = gradients(*on_cpu, fixed_batch(REWARDS))
    loss, found = gradients(*on_gpu, fixed_batch(REWARDS))
    assert loss == pytest.approx(expected_loss, abs=1e-5)
    torch.testing.assert_close(found, expected, atol=5e-6, rtol=1e-3, check_device=False)

"""The loss and its gradients, against TRL and against plain transformers."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from datasets import Dataset
from hypothesis import given, settings
from hypothesis import strategies as st
from support import models
from support.training import fixed_batch, gradients, make_policy
from trl import GRPOConfig, GRPOTrainer

import cuelab
from cuelab.training import head, objective, update
from cuelab.training.packing import Item
from cuelab.training.scorer import Scorer

REWARDS = [[1, 0, 0, 0.05], [0.1, 0.1, 0.1, 0.1], [0, 1, 1, 1], [0, 0, 0, 0]]
LOSSES = {"tokens": "dapo", "sequences": "grpo", "constant": "dr_grpo"}


def trl_trainer(model, recipe, batch, **more):
    """Real TRL, handed the batch in place of sampling one."""
    groups, size = batch.rewards.shape
    config = GRPOConfig(
        "trl",
        **{"per_device_train_batch_size": groups * size, "num_generations": size} | more,
        loss_type=LOSSES[recipe.normalise],
        scale_rewards=recipe.scale,
        beta=recipe.kl,
        temperature=recipe.temperature,
        epsilon=recipe.clip,
        epsilon_high=recipe.clip_high,
        mask_truncated_completions=recipe.cut_off == "mask",
        max_completion_length=12,
        learning_rate=recipe.lr,
        lr_scheduler_type="constant",
        shuffle_dataset=False,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
    )

    def rollouts(prompts, trainer):
        prompt_ids = [list(item.prompt) for item in batch.items]
        ids = [list(item.completion) for item in batch.items]
        return {"prompt_ids": prompt_ids, "completion_ids": ids, "logprobs": None}

    trainer = GRPOTrainer(
        copy.deepcopy(model),
        lambda **_: batch.rewards.ravel().tolist(),
        config,
        Dataset.from_list([{"prompt": "a"}] * groups),
        processing_class=models.byte_tokenizer(pad_token="<|endoftext|>"),
        rollout_func=rollouts,
    )
    with torch.no_grad():  # it takes the adapter that it is given as its reference, and we the base
        for name, parameter in trainer.model.named_parameters():
            if "lora_B.ref" in name:
                parameter.zero_()
    return trainer


@pytest.fixture(autouse=True)
def _quiet(monkeypatch):
    monkeypatch.setenv("TRL_EXPERIMENTAL_SILENCE", "1")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"scale": "group", "normalise": "sequences", "kl": 0.1, "temperature": 0.7},
        {
            "scale": "batch",
            "normalise": "constant",
            "gradient_checkpointing": True,
            "batch_tokens": 30,
        },
        {"cut_off": "mask", "kl": 0.5, "batch_tokens": 16},
        {"lora_rank": 0, "scale": "group", "batch_tokens": 30},
    ],
    ids=str,
)
def test_loss_and_gradients_equal_trls(tiny_folder, options):
    policy, distributed, recipe = make_policy(tiny_folder, **options)
    batch = fixed_batch(REWARDS)
    if recipe.cut_off == "mask":
        batch.masked[:, 1] = True
    trainer = trl_trainer(policy.model, recipe, batch)
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    inputs = trainer._generate_and_score_completions([{"prompt": "a"}] * len(batch.items))
    expected = trainer.compute_loss(trainer.model, inputs)
    expected.backward()

    loss, found = gradients(policy, distributed, recipe, batch)
    assert loss == pytest.approx(expected.item(), abs=1e-6)
    theirs = dict(trainer.model.named_parameters())
    assert max(gradient.abs().max() for gradient in found.values()) > 1e-3
    for name, gradient in found.items():
        torch.testing.assert_close(gradient, theirs[name].grad, atol=2e-6, rtol=1e-3)


def test_several_clipped_updates_end_with_trls_weights(tiny_folder):
    policy, distributed, recipe = make_policy(
        tiny_folder, passes=3, lr=0.003, clip=0.1, clip_high=0.15
    )
    batch = fixed_batch(REWARDS)
    trainer = trl_trainer(policy.model, recipe, batch, num_iterations=3, max_steps=3)
    trainer.train()
    parts = update.prepare(policy, distributed, recipe, batch, 12, False)
    assert update.update(policy, distributed, recipe, parts, 0)["clipped"] > 0.2
    theirs = dict(trainer.model.named_parameters())
    for name, weight in policy.trained.items():
        torch.testing.assert_close(weight, theirs[name], atol=5e-5, rtol=0)


def test_later_updates_of_a_batch_are_measured_from_its_start(tiny_folder):
    policy, distributed, recipe = make_policy(tiny_folder, updates=2, lr=0.01)
    batch = fixed_batch(REWARDS)
    first, second = update.prepare(policy, distributed, recipe, batch, 12, False)
    assert (first.items, second.items) == (batch.items[:4], batch.items[8:12])
    torch.testing.assert_close(second.loss_inputs.old_logprobs, policy.logprobs(second.items))
    assert update.update(policy, distributed, recipe, [first, second], 0)["clipped"] > 0


@pytest.mark.parametrize("scale", ["none", "group", "batch"])
def test_equal_rewards_have_exactly_no_advantage(scale):
    """Neither a rounded mean nor a spread of 0 may leave noise or NaN."""
    for rewards in (np.full((1, 7), 0.1, np.float32), np.zeros((2, 4)), np.array([[1.0], [0.0]])):
        assert not objective.advantages(rewards, scale).any()
    assert not objective.advantages(np.array([[0.1] * 7, [1] + [0] * 6]), scale)[0].any()


def test_groups_with_no_signal_cost_nothing_and_prompts_are_computed_once(tiny_folder):
    policy, distributed, recipe = make_policy(tiny_folder, batch_tokens=24)
    batch, policy.scorer.computed = fixed_batch(REWARDS), 0
    gradients(policy, distributed, recipe, batch)
    kept = batch.items[:4] + batch.items[8:12]
    prompts = 9 + (2 - 1) + (8 - 1)
    assert policy.scorer.computed == prompts + sum(len(item.completion) for item in kept)
    loss, found = gradients(policy, distributed, recipe, replace(batch, rewards=batch.rewards * 0))
    assert (loss, any(gradient.any() for gradient in found.values())) == (0, False)


@pytest.mark.parametrize("normalise", ["tokens", "sequences"])
def test_the_split_into_passes_does_not_change_the_gradient(tiny_folder, normalise):
    """Completions of 2 and 10 tokens go through in one pass, and then in two."""
    items = [Item((5, 6, 7), (8, 9)), Item((5, 6, 7), tuple(range(10, 20)))]
    batch = update.Batch(
        items, np.array([[1.0, 0]]), np.zeros((1, 2), bool), [[0.0] * 2, [0.0] * 10]
    )
    one, two = (
        gradients(*make_policy(tiny_folder, normalise=normalise, batch_tokens=n), batch)[1]
        for n in (99, 4)
    )
    torch.testing.assert_close(one, two)


def test_a_samplers_mismatch_reweighs_each_token():
    logp = torch.tensor([-1.0, -1.0, -1.0], requires_grad=True)
    inputs = objective.LossInputs(
        advantages=torch.ones(3),
        weights=torch.ones(3),
        sampler_logprobs=torch.tensor([-1.0, -0.5, -9]),
    )
    settings = {"clip_low": 0.2, "clip_high": 0.2, "kl_weight": 0}
    objective.grpo_loss(logp, slice(None), inputs=inputs, **settings).backward()
    assert logp.grad.tolist() == pytest.approx([-1, -np.exp(-0.5), -3])


def agrees_with_transformers(model, items, budget, use_trunks=True):
    model.zero_grad()
    scorer = Scorer(model, torch.float32, budget)
    found, _ = scorer.run(scorer.plan(items, use_trunks), 0.8, lambda logp, _: logp.sum())
    ours = [p.grad for p in model.parameters()]
    model.zero_grad()
    expected = []
    for item in items:
        logits = model(torch.tensor([item.prompt + item.completion]), use_cache=False).logits
        rows = (logits[0, len(item.prompt) - 1 : -1] / 0.8).log_softmax(-1)
        expected.append(rows[range(len(rows)), list(item.completion)])
    torch.cat(expected).sum().backward()
    torch.testing.assert_close(found, torch.cat(expected), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(ours, [p.grad for p in model.parameters()], atol=2e-3, rtol=2e-3)
    return scorer


@pytest.mark.parametrize(
    ("kind", "overrides", "shares"),
    [
        ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}, True),
        ("mistral", {"sliding_window": 5}, True),
        (
            "olmo3",
            {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
            True,
        ),
        ("gpt2", {}, True),
        ("granite", {"logits_scaling": 4.0}, True),
        ("afmoe", {"head_dim": 32, "num_dense_layers": 2}, True),  # passes its mask by keyword
        ("nemotron", {}, False),  # passes no extra arguments on to its attention
        ("gemma2", {"head_dim": 32, "final_logit_softcapping": 2.0}, False),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, False),
    ],
)
def test_other_architectures(kind, overrides, shares, monkeypatch, caplog):
    monkeypatch.setattr(head, "CPU_CHUNK_LOGITS", 1)
    items = fixed_batch(REWARDS).items
    scorer = agrees_with_transformers(models.tiny(kind, **overrides), items, 40)
    assert (len(scorer.plan(items)) < len(items)) == shares
    assert ("This model takes the slower path" not in caplog.text) == shares


SMALL = models.tiny("llama", hidden_size=32, intermediate_size=32)
TOKENS = st.lists(st.integers(3, 4), min_size=1, max_size=6).map(tuple)


@settings(max_examples=25)
@given(
    st.lists(st.builds(Item, TOKENS, TOKENS | st.just((7,) * 70)), min_size=1, max_size=6),
    st.integers(1, 99),
    st.booleans(),
)
def test_any_tree_of_prompts(items, budget, use_trunks):
    agrees_with_transformers(SMALL, items, budget, use_trunks)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.1)])
def test_the_samplers_probabilities_are_the_trainers(tiny_folder, dtype, tolerance):
    """At a temperature other than 1, with an adapter that stays unmerged in the fused layers."""
    policy, _, _ = make_policy(tiny_folder)
    for parameter in policy.model.parameters():
        parameter.data = parameter.data if parameter.requires_grad else parameter.data.to(dtype)
    engine = cuelab.engine_from_model(policy.model, models.byte_tokenizer())
    requests = [cuelab.Request((5, 6, 7), seed, 20, logprobs=True) for seed in range(4)]
    done = list(engine.sample(requests, cuelab.Sampling(0.5, 1)))
    assert len(engine.runner.swaps.current()) == 3  # two layers and the head
    scorer = Scorer(policy.model, dtype, 99)
    rounds = scorer.plan([Item((5, 6, 7), c.token_ids) for c in done])
    sampled = torch.tensor([value for c in done for value in c.logprobs])
    assert (scorer.run(rounds, 0.5)[0] - sampled).abs().max() < tolerance
    with policy.model.disable_adapter():
        assert (scorer.run(rounds, 0.5)[0] - sampled).abs().max() > 0.3
        assert list(engine.sample(requests, cuelab.Sampling(0.5, 1))) != done


def test_bfloat16_gradients_point_the_same_way():
    items, found = fixed_batch(REWARDS).items, []
    for dtype in (torch.float32, torch.bfloat16):
        model = models.tiny("llama")
        scorer = Scorer(model, dtype, 40)
        scorer.run(scorer.plan(items), 1, lambda logp, _: logp.sum())
        found.append([parameter.grad for parameter in model.parameters()])
    assert all((a - b).norm() < 0.05 * a.norm() for a, b in zip(*found, strict=True))

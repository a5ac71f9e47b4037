"""Architectures with more than plain attention, against their own uncached forward pass."""

import copy
import random

import pytest
import torch
from peft import LoraConfig, get_peft_model
from support import models

import cuelab
from cuelab import CuelabError, Request, Sampling
from cuelab.engines.embedded.engine import EmbeddedEngine
from cuelab.engines.embedded.paged import PagedRunner
from cuelab.engines.internals.transformers_internals import checkpoint_layers_without_dropout
from cuelab.training.packing import Item
from cuelab.training.scorer import Scorer

BACK_ENDS = ["kernels", "torch", "cuda"]
SAMPLING = Sampling(1, 1, ignore_eos=True)


def on_device(model, back_end):
    if back_end != "cuda":
        return model
    if not torch.cuda.is_available():
        pytest.skip("no GPU")
    return model.cuda()


def engine_on(model, back_end, memory=0.02):
    tokenizer = models.byte_tokenizer()
    return EmbeddedEngine.from_model(model, tokenizer, memory=memory, kernels=back_end == "kernels")


def prompt_tree():
    """Prompts that part inside a page, at its end, and past a chunk of the delta rule."""
    rng = random.Random(0)
    base = tuple(rng.randrange(1, 300) for _ in range(70))
    return [base[:1], base[:2], base[:16], (*base[:33], 7, 8), base, (*base[:69], 9), (9, 9)]


def sample_and_compare(engine, model, *, rollouts=2, length=14, tolerance=3e-4):
    """Each rollout forks from its prompt, and its every token has the model's own probability.

    Returns the number of tokens that were computed more than once.
    """
    requests = []
    for prompt in prompt_tree():
        requests += [Request(prompt, seed, length, logprobs=True) for seed in range(rollouts)]
    assert isinstance(engine.runner, PagedRunner)
    before = engine.runner.computed
    done = list(engine.sample(requests, SAMPLING))
    assert len(done) == len(requests)

    prefixes = set()
    for completion in done:
        pair = (completion.request.prompt, completion.token_ids)
        expected = models.continuation_logprobs(model, *pair)
        assert completion.logprobs == pytest.approx(expected, abs=tolerance)
        sequence = pair[0] + pair[1]
        prefixes.update(sequence[:end] for end in range(1, len(sequence)))
    return engine.runner.computed - before - len(prefixes)


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize("kind", models.FAMILIES)
def test_sampling_equals_transformers_and_computes_each_prefix_once(kind, back_end):
    model = on_device(models.family(kind), back_end)
    engine = engine_on(model, back_end)
    assert sample_and_compare(engine, model) == 0
    if back_end == "kernels":
        assert engine.runner.swaps.has_fused_layers() == (kind == "qwen3_5_text")


@pytest.mark.parametrize("back_end", BACK_ENDS)
@pytest.mark.parametrize(
    ("kind", "memory"),
    [("qwen3_5_text", 0.00022), ("gpt_oss", 0.0001), ("gemma4_text", 0.00005)],
)
def test_rollouts_that_lose_their_memory_are_computed_again(kind, memory, back_end):
    model = on_device(models.family(kind), back_end)
    assert sample_and_compare(engine_on(model, back_end, memory), model) > 0


def test_recurrent_rollouts_do_not_depend_on_the_batch_the_memory_or_a_pause():
    model = models.family("qwen3_5_text")
    requests = []
    for prompt in prompt_tree():
        requests += [Request(prompt, seed, 20, logprobs=True) for seed in range(3)]

    def run(engine, part):
        return {(c.request.prompt, c.request.seed): c for c in engine.sample(part, SAMPLING)}

    engine = engine_on(model, "kernels")
    roomy = run(engine, requests)
    assert run(engine_on(model, "kernels", memory=0.00022), requests) == roomy
    key = (requests[13].prompt, requests[13].seed)
    resumed = Request(*key, max_tokens=20, resumed=roomy[key].token_ids[:7], logprobs=True)
    assert run(engine, [resumed])[key].logprobs == roomy[key].logprobs[7:]


def test_a_budget_too_small_for_one_state_is_an_error():
    with pytest.raises(CuelabError, match=r"recurrent state .* Raise --memory"):
        engine_on(models.family("qwen3_5_text"), "kernels", memory=0.00003).prepare()


@pytest.mark.parametrize(
    ("sizes", "is_fused"),
    [({"linear_key_head_dim": 12}, False), ({"linear_conv_kernel_dim": 2, "head_dim": 80}, True)],
)
def test_qwen3_5_with_unusual_sizes(sizes, is_fused):
    model = models.family("qwen3_5_text", **sizes)
    engine = engine_on(model, "kernels")
    assert sample_and_compare(engine, model, rollouts=1, length=4) == 0
    assert engine.runner.swaps.has_fused_layers() == is_fused


def test_gemma_4_stores_shared_keys_and_values_once():
    sliding = 2 * 16  # KV heads and their features
    full = 1 * 32
    runner = engine_on(models.family("gemma4_text"), "kernels").runner
    assert runner.cache.layout.kv_bytes_per_token(torch.float32) == 2 * (sliding + full) * 4


@pytest.mark.parametrize("kind", models.MULTIMODAL)
def test_a_model_for_images_loads_as_a_text_model(kind, tmp_path):
    model = models.family(kind)
    folder = models.save(model, tmp_path / kind)
    engine = cuelab.load_engine(folder, engine="embedded", dtype="float32", device="cpu")
    assert sample_and_compare(engine, model, rollouts=1, length=4) == 0
    ids = prompt_tree()[2]
    with torch.no_grad():
        states = model(torch.tensor([ids]), output_hidden_states=True).hidden_states
    assert engine.hidden_states(ids, 0) == pytest.approx(states[1][0].numpy(), abs=1e-4)


def with_adapter(model):
    config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    return get_peft_model(model, config).eval()


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_an_adapter_on_recurrent_layers_is_applied(back_end):
    model = on_device(with_adapter(models.family("qwen3_5_text")), back_end)
    assert sample_and_compare(engine_on(model, back_end), model, rollouts=1, length=4) == 0


@pytest.mark.parametrize("back_end", ["kernels", "cuda"])
@pytest.mark.parametrize("kind", ["qwen3_5_text", "gemma4_text"])
def test_bfloat16_is_about_as_close_to_float32_as_transformers_own(kind, back_end):
    half = on_device(models.family(kind).bfloat16(), back_end)
    exact = copy.deepcopy(half).float()
    sequence = prompt_tree()[4]
    pair = (sequence[:1], sequence[1:])
    truth = torch.tensor(models.continuation_logprobs(exact, *pair))
    engine = engine_on(half, back_end)
    ours = torch.tensor(engine.score([pair])[0]) - truth
    theirs = torch.tensor(models.continuation_logprobs(half, *pair)) - truth
    assert isinstance(engine.runner, PagedRunner)
    assert ours.norm() <= 1.5 * theirs.norm()


def training_items():
    rng = random.Random(1)
    items = []
    for prompt, lengths in zip(prompt_tree()[:5], [[3], [1], [66, 2], [12], [1, 14]], strict=True):
        for length in lengths:
            items.append(Item(prompt, tuple(rng.randrange(1, 300) for _ in range(length))))
    return items


def scorer_gradients(model, *, budget, dtype=torch.float32):
    items = training_items()
    scorer = Scorer(model, dtype, budget)
    rounds = scorer.plan(items)
    assert len(rounds) == 1
    assert (rounds[0].trunk is None) == (budget > 200)
    logprobs, _ = scorer.run(rounds, 1.0, lambda logprobs, _: logprobs.sum())
    return logprobs, take_gradients(model)


def take_gradients(model):
    named = model.named_parameters()
    gradients = {name: weight.grad for name, weight in named if weight.grad is not None}
    model.zero_grad()
    return gradients


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("kind", [*models.FAMILIES, "mistral3", "qwen3_vl"])
def test_training_has_transformers_gradients(kind, device):
    """In one pass, and in several after a trunk, and then with gradient checkpointing too."""
    model = on_device(models.family(kind), device)
    parts = []
    for item in training_items():
        ids = torch.tensor([item.prompt + item.completion], device=model.device)
        logits = model(ids, use_cache=False).logits[0, len(item.prompt) - 1 : -1]
        parts.append(logits.log_softmax(-1)[range(len(logits)), list(item.completion)])
    expected = torch.cat(parts)
    expected.sum().backward()
    expected_gradients = take_gradients(model)

    for budget, checkpointing in [(999, False), (80, False), (80, True)]:
        if checkpointing:
            checkpoint_layers_without_dropout(model)
        logprobs, gradients = scorer_gradients(model, budget=budget)
        torch.testing.assert_close(logprobs, expected, atol=3e-4, rtol=0)
        assert gradients.keys() == expected_gradients.keys()
        for name, gradient in expected_gradients.items():
            assert (gradients[name] - gradient).norm() <= 1e-3 * gradient.norm() + 1e-6, name


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("kind", ["qwen3_5_text", "gpt_oss", "deepseek_v3"])
def test_bfloat16_gradients_point_the_same_way(kind, device):
    model = on_device(models.family(kind), device)
    found = []
    for dtype in (torch.float32, torch.bfloat16):
        _, gradients = scorer_gradients(model, budget=80, dtype=dtype)
        found.append(torch.cat([gradient.flatten() for gradient in gradients.values()]))
    assert torch.cosine_similarity(*found, dim=0) > 0.95

"""The Triton kernels, CUDA graphs and memory of sampling, against an uncached forward pass."""

import copy
import random
import sys

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from support import models

import cuelab
from cuelab import Request, Sampling
from cuelab.engines.embedded.cuda import has_triton
from cuelab.engines.embedded.draw import draw
from cuelab.engines.embedded.torch_cache import TorchCache

SAMPLING = Sampling(1, 1, ignore_eos=True)
SLIDING = {"sliding_window": 150, "layer_types": ["sliding_attention", "full_attention"]}
SHAPES = {
    "qwen3": {"head_dim": 128, "num_attention_heads": 8},
    "olmo3": {"num_key_value_heads": 4, **SLIDING},
    "llama": {
        "head_dim": 80,
        "num_attention_heads": 7,
        "hidden_size": 112,
        "num_key_value_heads": 1,
    },
    "gemma3_text": {"head_dim": 256, **SLIDING},
}


def tiny(kind, device):
    return models.tiny(kind, max_position_embeddings=4096, **SHAPES[kind]).to(device)


def engine_on(model):
    return cuelab.engine_from_model(model, models.byte_tokenizer())


def requests(*, prompt=300, rollouts=5):
    """A tree of prompts, whose rollouts end one after another so that the batch changes size."""
    rng = random.Random(0)
    base = tuple(rng.randrange(300) for _ in range(prompt))
    prompts = [base[:3], base[:64], base, (*base[:-9], 1), (*base[:-9], 2, 3), (7, *base[:100])]
    found = []
    for ids in prompts:
        for _ in range(rollouts):
            found.append(Request(ids, len(found), rng.randrange(20, 90), logprobs=True))
    return found


def errors(engine, oracle, asked):
    """How far each sampled token's log-probability is from the oracle's."""
    done = list(engine.sample(asked, SAMPLING))
    assert len(done) == len(asked)
    gaps = []
    for completion in done:
        pair = (completion.request.prompt, completion.token_ids)
        gaps += np.subtract(
            completion.logprobs, models.continuation_logprobs(oracle, *pair)
        ).tolist()
    return np.abs(gaps)


@pytest.mark.parametrize("kind", SHAPES)
def test_replayed_steps_equal_the_uncached_pass(kind, device):
    model = tiny(kind, device)
    engine = engine_on(model)
    assert errors(engine, model, requests()).max() < 3e-4
    assert engine.runner.graphs.replays > 50


def test_prompts_longer_than_a_step_and_a_cache_that_grows(device):
    model = tiny("qwen3", device)
    engine = engine_on(model)
    assert errors(engine, model, requests(prompt=3000, rollouts=12)).max() < 3e-4
    assert engine.runner.graphs.replays > 50


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kind", ["qwen3", "olmo3", "gemma3_text"])
def test_16_bits_are_as_close_to_float32_as_transformers_own(kind, dtype, device):
    exact = tiny(kind, device)
    half = copy.deepcopy(exact)
    for low, high in zip(half.parameters(), exact.parameters(), strict=True):
        low.data = low.data.to(dtype)
        high.data = low.data.float()
    ours = []
    theirs = []
    for done in engine_on(half).sample(requests(), SAMPLING):
        pair = (done.request.prompt, done.token_ids)
        truth = np.array(models.continuation_logprobs(exact, *pair))
        ours.extend(done.logprobs - truth)
        theirs.extend(models.continuation_logprobs(half, *pair) - truth)
    assert np.linalg.norm(ours) <= 1.2 * np.linalg.norm(theirs)


def test_each_call_sees_the_adapter_as_it_is_then(device):
    config = LoraConfig(r=4, lora_alpha=2, target_modules="all-linear", init_lora_weights=False)
    model = get_peft_model(tiny("qwen3", device), config).eval()
    engine = engine_on(model)
    assert errors(engine, model, requests(rollouts=1)).max() < 3e-4
    with model.disable_adapter():
        assert errors(engine, model, requests(rollouts=1)).max() < 3e-4
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data = -weight.data
    assert errors(engine, model, requests(rollouts=1)).max() < 3e-4


def test_steering_and_noise_reach_every_step(device):
    model = tiny("qwen3", device)
    engine = engine_on(model)
    with engine.steered(np.ones(128, np.float32), 0.5):
        assert errors(engine, model, requests(rollouts=1)).max() < 3e-4
    with engine.perturbed(0, 0.01):
        assert errors(engine, model, requests(rollouts=1)).max() < 3e-4


@pytest.mark.parametrize("change", ["waits", "counts"])
def test_a_model_that_a_graph_cannot_repeat_runs_without_one(change, device):
    """One reads a value back from the GPU. In the other, Python computes a kernel's argument."""
    model = tiny("qwen3", device)
    engine = engine_on(model)
    engine.prepare()
    mlp = model.model.layers[0].mlp
    original = mlp.forward

    def forward(hidden):
        if change == "waits":
            return original(hidden) + 0 * hidden.sum().item()
        if torch.cuda.is_current_stream_capturing():
            return -original(hidden)
        return original(hidden)

    mlp.forward = forward
    assert errors(engine, model, requests(rollouts=1)).max() < 3e-4
    assert not engine.runner.graphs.usable


def test_without_triton_torch_s_operations_serve(device, monkeypatch, caplog, request):
    monkeypatch.setitem(sys.modules, "cuelab.engines.embedded.cuda.draw", None)
    has_triton.cache_clear()
    request.addfinalizer(has_triton.cache_clear)
    model = tiny("olmo3", device)
    engine = engine_on(model)
    assert errors(engine, model, requests()).max() < 3e-4
    assert isinstance(engine.runner.cache, TorchCache)
    assert "Triton" in caplog.text


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("temperature", "top_p"), [(1, 1), (0.6, 0.95), (2, 0.3), (1, 1e-9)])
def test_the_gpu_draws_the_tokens_that_the_cpu_does(temperature, top_p, dtype, device):
    """Apart from those at the edge of a token's interval. In bfloat16, many logits are equal."""
    generator = torch.Generator().manual_seed(0)
    logits = (4 * torch.randn(8, 151_936, generator=generator)).to(dtype)
    logits[:, ::3] = -torch.inf
    numbers = np.arange(400)
    arguments = (numbers % 8, numbers * 7919, numbers % 5, Sampling(temperature, top_p))
    found = np.array(draw(logits.to(device), *arguments))
    assert (found % 3 != 0).all()
    assert (found == draw(logits, *arguments)).mean() > 0.97
    logits[5, 77] = torch.nan
    with pytest.raises(cuelab.CuelabError, match="not finite"):
        draw(logits.to(device), *arguments)


def test_hidden_states_and_distributions(device):
    model = tiny("qwen3", device)
    engine = engine_on(model)
    ids = requests()[10].prompt
    with torch.no_grad():
        output = model(torch.tensor([ids], device=device), output_hidden_states=True)
    expected = output.hidden_states[1][0].cpu().numpy()
    assert engine.hidden_states(ids, 0.5) == pytest.approx(expected, abs=1e-4)
    pieces = [states for _, states in engine.batched_states([(ids[:5], ids[5:])], 0.5)]
    assert np.concatenate(pieces) == pytest.approx(expected[5:], abs=1e-3)
    found = np.concatenate(list(engine.distributions(ids[:5], ids[5:])))
    assert np.abs(found - models.logprobs(model, ids)[4:].numpy()).max() < 3e-4


def test_an_idle_engine_holds_only_its_weights(device):
    engine = engine_on(tiny("qwen3", device))
    list(engine.sample(requests(rollouts=1), SAMPLING))  # cuBLAS keeps what it allocates here
    before = torch.cuda.memory_allocated()
    stream = engine.sample(requests(prompt=3000), SAMPLING)
    next(stream)
    assert torch.cuda.memory_allocated() > before + 10**7
    stream.close()
    assert torch.cuda.memory_allocated() < before + 10**6

"""The embedded engine against an uncached forward pass, architecture by architecture."""

import os
import random
import subprocess
import sys

import pytest
import torch
from support import ROOT, SMOL, models
from transformers import AutoModelForCausalLM

import cuelab
from cuelab import CuelabError, Request, Sampling
from cuelab.engines.embedded.engine import EmbeddedEngine
from cuelab.engines.embedded.paged import PagedRunner
from cuelab.engines.internals.torch_internals import attention_with_logsumexp

GREEDY = Sampling(0, 1, ignore_eos=True)
SLIDING = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
FUSED = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "qwen2": {"num_attention_heads": 2, "num_key_value_heads": 1},
    "qwen3": {"head_dim": 96, "num_attention_heads": 7, "num_key_value_heads": 1},
    "mistral": {"sliding_window": 19, "head_dim": 32},
    "smollm3": {"no_rope_layers": [1, 0]},
}
PAGED = {
    "olmo3": SLIDING,
    "phi": {"hidden_size": 80, "num_key_value_heads": 4},
    "phi3": {},
    "gpt2": {},
    "gpt_neox": {},
    "gemma3_text": {"head_dim": 16, **SLIDING},
    "granite": {"attention_multiplier": 0.1, "logits_scaling": 2.0},
    "qwen3_moe": {
        "head_dim": 32,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
    },
}
PLAIN = {
    "mamba": {},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "gemma2": {"head_dim": 32, "attn_implementation": "eager"},
    "bloom": {},
}


def mixed_prompts(size):
    """Lengths on both sides of a page and a window, with prefixes in common. 0 is EOS and pad."""
    rng = random.Random(0)
    base = [rng.randrange(size) for _ in range(70)]
    base[4] = 0
    return [tuple(p) for p in (base[:2], base[:9], base[:16], base, [*base[:33], 7, 8], [9])]


def check(engine, oracle, tolerance=2e-4):
    """Prompts of mixed lengths in one batch give what each gives alone, without a cache."""
    prompts = mixed_prompts(300)
    done = list(engine.sample([Request(p, 0, 24) for p in prompts for _ in range(2)], GREEDY))
    assert len(done) == 12
    pairs = list({(c.request.prompt, c.token_ids) for c in done})
    assert len(pairs) == 6
    for pair, values in zip(pairs, engine.score(pairs), strict=True):
        assert models.greedy_regret(oracle, *pair) <= tolerance
        assert values == pytest.approx(models.continuation_logprobs(oracle, *pair), abs=tolerance)


@pytest.mark.parametrize("back_end", ["kernels", "torch", "cuda"])
@pytest.mark.parametrize("kind", [*FUSED, *PAGED])
def test_fast_path_equals_transformers(kind, back_end):
    if back_end == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    model = models.tiny(kind, **(FUSED | PAGED)[kind]).to("cuda" if back_end == "cuda" else "cpu")
    engine = EmbeddedEngine.from_model(
        model, models.byte_tokenizer(), memory=0.02, kernels=back_end == "kernels"
    )
    check(engine, model)
    assert isinstance(engine.runner, PagedRunner)
    if back_end == "kernels":
        assert engine.runner.swaps.has_fused_layers() == (kind in FUSED)


@pytest.mark.parametrize("kind", PLAIN)
def test_other_models_take_the_plain_path(kind, caplog):
    model = models.tiny(kind, **PLAIN[kind])
    model.generation_config.repetition_penalty = 5.0
    engine = cuelab.engine_from_model(model, models.byte_tokenizer())
    check(engine, model, 1e-3)
    assert not isinstance(engine.runner, PagedRunner)
    assert "This model takes the slower path" in caplog.text


@pytest.mark.parametrize("hooked", ["model.layers.0.mlp", "model.layers.0"])
def test_mixing_outside_attention_is_caught(hooked, caplog):
    model = models.tiny("llama")
    model.get_submodule(hooked).register_forward_hook(lambda _, __, out: out.cumsum(1))
    assert not isinstance(
        cuelab.engine_from_model(model, models.byte_tokenizer()).runner, PagedRunner
    )
    assert "the results would differ from its own" in caplog.text
    assert "broke" not in caplog.text


@pytest.mark.parametrize("name", [SMOL, "openai-community/gpt2"])
def test_pretrained_models(name):
    engine = cuelab.load_engine(name, engine="embedded", dtype="float32")
    check(engine, AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval(), 1e-3)
    assert isinstance(engine.runner, PagedRunner)


@pytest.mark.parametrize("kind", ["llama", "qwen3", "olmo3"])
def test_bfloat16_is_as_close_to_float32_as_transformers_own(kind):
    half = models.tiny(kind, **(FUSED | PAGED)[kind]).bfloat16()
    exact = models.tiny(kind, **(FUSED | PAGED)[kind])
    exact.load_state_dict(half.state_dict())
    sequence = mixed_prompts(300)[3]
    pair = sequence[:1], sequence[1:]
    truth = torch.tensor(models.continuation_logprobs(exact, *pair))
    engine = cuelab.engine_from_model(half, models.byte_tokenizer())
    ours = torch.tensor(engine.score([pair])[0]) - truth
    theirs = torch.tensor(models.continuation_logprobs(half, *pair)) - truth
    assert isinstance(engine.runner, PagedRunner)
    assert ours.norm() <= 1.2 * theirs.norm()


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="emulates another x86 CPU")
def test_kernels_are_right_on_a_cpu_with_avx2_only(tmp_path):
    target = {"NUMBA_CPU_NAME": "znver2", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}
    chosen = "(equals_transformers and qwen3-kernels) or (bfloat16 and qwen3)"
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", chosen]
    result = subprocess.run(
        command, env=os.environ | target, cwd=ROOT, capture_output=True, text=True
    )
    assert "2 passed" in result.stdout, result.stdout


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_packed_weights_follow_training(kind):
    model = models.tiny(kind)
    engine = cuelab.engine_from_model(model, models.byte_tokenizer())
    check(engine, model)
    revisions = {engine.info.revision}
    ids = torch.tensor([mixed_prompts(300)[3]])
    model(ids, labels=ids).loss.backward()
    torch.optim.AdamW(model.parameters(), lr=0.01, fused=True).step()
    check(engine, model)
    revisions.add(engine.info.revision)
    for parameter in model.parameters():
        parameter.data.mul_(-1)  # moves no version counter
    check(engine, model)
    assert len(revisions | {engine.info.revision}) == 3


def test_sampling_turns_dropout_off_and_leaves_the_model_as_it_was():
    model = models.tiny("gpt2").train()
    engine = cuelab.engine_from_model(model, models.byte_tokenizer())
    [scores] = engine.score([((5, 6), (7, 8))])
    assert all(module.training and "forward" not in vars(module) for module in model.modules())
    assert scores == pytest.approx(
        models.continuation_logprobs(model.eval(), (5, 6), (7, 8)), abs=1e-4
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-4), ("bfloat16", 0.15)])
def test_an_adapter_acts_as_the_merged_model(tiny_folder, tiny_engine, tmp_path, dtype, tolerance):
    merged = models.save_adapter(tiny_folder, tmp_path / "adapter")
    check(
        cuelab.load_engine(tmp_path / "adapter", engine="embedded", dtype=dtype), merged, tolerance
    )
    with pytest.raises(AssertionError):
        check(tiny_engine, merged, tolerance)


def test_an_adapter_that_would_do_nothing_is_an_error(tiny_folder, tmp_path):
    """Weights whose names fit no module must not load as an adapter that changes nothing."""
    from safetensors.torch import load_file, save_file

    from cuelab.engines.source import find_model
    from cuelab.engines.vllm import lora_rank

    models.save_adapter(tiny_folder, tmp_path / "adapter", rank=24)
    assert lora_rank(find_model("adapter")) == 32
    file = tmp_path / "adapter" / "adapter_model.safetensors"
    renamed = {
        k.replace("model.layers", "decoder.layers"): v.clone() for k, v in load_file(file).items()
    }
    save_file(renamed, file)
    with pytest.raises(CuelabError, match="adapter"):
        cuelab.load_engine("adapter", engine="embedded").prepare()
    with pytest.raises(CuelabError, match="fits no module"):
        lora_rank(find_model("adapter"))


def test_real_vllm_applies_an_adapter_of_an_odd_rank(tmp_path):
    """vLLM has buffers for only some ranks, and 24 is not among them."""
    pytest.importorskip("vllm", reason="vLLM is not installed; see `make test-vllm`")
    merged = models.save_adapter(SMOL, tmp_path / "adapter", rank=24)
    arguments = {"max_model_len": 256, "enforce_eager": True}
    engine = cuelab.load_engine("adapter", engine="vllm", engine_args=arguments)
    pair = engine.tokenizer.encode("The sum of"), engine.tokenizer.encode(" two and three is five.")
    found = torch.tensor(engine.score([pair])[0])
    engine.llm.llm_engine.engine_core.shutdown()
    base = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    near, far = (
        torch.tensor(models.continuation_logprobs(m, *pair)) - found for m in (merged, base)
    )
    assert near.norm() < far.norm() / 4


def test_missing_weights_are_an_error(tmp_path):
    model = models.tiny("llama")
    del model.model.layers[1].mlp.up_proj
    with pytest.raises(CuelabError, match="up_proj"):
        cuelab.load_engine(models.save(model, tmp_path / "m"), engine="embedded").prepare()


def test_the_call_for_cuda_fits_torch_s_signature_and_shapes():
    """Tensors without data take the same branch as a GPU's."""
    q, k = torch.empty(3, 2, 5, 32, device="meta"), torch.empty(3, 2, 48, 32, device="meta")
    bias = torch.empty(3, 1, 5, 48, device="meta")
    out, lse = attention_with_logsumexp(q, k, k, bias=bias, scale=0.1)
    assert (out.shape, lse.shape) == (q.shape, q.shape[:3])

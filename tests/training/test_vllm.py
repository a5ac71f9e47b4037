"""Training through a real vLLM. `make test-vllm` runs these."""

import pytest
from support import models
from support.training import Letters

import cuelab

pytest.importorskip("vllm", reason="vLLM is not installed; see `make test-vllm`")


@pytest.mark.parametrize(
    "options", [{"lora_rank": 8, "lr": 0.02}, {"lora_rank": 0, "lr": 0.003}], ids=str
)
def test_real_vllm_follows_the_weights(options):
    """Had it kept the old weights, or left out the temperature, the mismatch would be large."""
    folder = models.save(
        models.tiny("llama", hidden_size=256, intermediate_size=256, vocab_size=512), "tiny"
    )
    engine = {"engine": "vllm", "engine_args": {"enforce_eager": True, "max_model_len": 128}}
    sizes = {"steps": 4, "problems": 4, "max_tokens": 8, "test_problems": 0, "cut_off": "grade"}
    task = cuelab.load_task(Letters)
    done = cuelab.train(
        folder,
        task,
        template="qa",
        temperature=0.7,
        watch="e",
        **engine,
        **sizes,
        **options,
    )
    mismatches = [step["mismatch"] for step in done.steps if step["mismatch"] is not None]
    assert len(mismatches) > 1
    assert 0 < min(mismatches) <= max(mismatches) < 0.08
    chances = [step["cue_probability"]["e"] for step in done.steps]
    assert max(chances) > 1.5 * min(chances), "the weights hardly moved"


def test_real_vllm_applies_an_adapter_inside_qwen3_5_s_wrapper():
    """vLLM 0.32 serves the language model under another name, and skips weights that lack it."""
    pytest.importorskip("torchvision", reason="vLLM's Qwen3.5 imports torchvision")
    heads = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    model = models.family("qwen3_5", vocab_size=512, intermediate_size=256, **heads)
    folder = models.save(model, "tiny")
    arguments = {"enforce_eager": True, "language_model_only": True}
    sizes = {"steps": 2, "problems": 2, "max_tokens": 8, "test_problems": 0, "reward": "random"}
    task = cuelab.load_task(Letters)
    done = cuelab.train(
        folder, task, template="qa", lr=0.02, engine="vllm", engine_args=arguments, **sizes
    )
    assert done.steps[-1]["mismatch"] < 0.08

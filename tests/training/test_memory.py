"""Memory plans for the configurations of published models, and going on when memory runs out."""

from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from peft.helpers import disable_input_dtype_casting
from support.shapes import GPU_BYTES, published
from support.training import Letters, fixed_batch, gradients, make_policy
from torch._subclasses import FakeTensorMode
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import AutoModelForCausalLM

import cuelab
from cuelab.engines import memory as sampling_memory
from cuelab.engines.room import DoesNotFit
from cuelab.training import job, memory
from cuelab.training.lora import with_lora
from cuelab.training.recipe import TrainSettings, make_recipe

CUDA = torch.device("cuda")
REWARDS = [[1, 0, 0, 0.05], [0, 1, 1, 1]]


@cache
def skeleton(name):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(published(name))


def planned(name, preset=None, sampler="embedded", **options):
    """The plan for the GPU that this model is meant to fit on, or else a refusal."""
    recipe = make_recipe(preset, options)
    sizes = {"prompt": 1000, "response": recipe.max_tokens or 1024}
    work = memory.Workload.of(
        skeleton(name), dtype=torch.bfloat16, device=CUDA, sampler=sampler, **sizes
    )
    plan = memory.plan_training(work, recipe, GPU_BYTES[name] - sampling_memory.GPU_RESERVE)
    memory.require_fit(name, work, recipe, plan)
    return plan


@pytest.mark.parametrize("sampler", ["embedded", "vllm", None])
@pytest.mark.parametrize("preset", [None, "cues", "priming"])
@pytest.mark.parametrize("name", GPU_BYTES)
def test_every_recipe_with_lora_fits(name, preset, sampler):
    plan = planned(name, preset, sampler)
    assert plan.fits
    assert plan.batch_tokens >= 2048


@pytest.mark.parametrize("name", GPU_BYTES)
def test_training_all_weights_is_refused_with_what_would_fit(name):
    with pytest.raises(DoesNotFit, match=r"all the weights .* would fit with --lora-rank 32, or"):
        planned(name, "random-rewards")


def test_a_batch_size_that_was_given_is_kept():
    assert planned("Olmo-3-7B", batch_tokens=300).batch_tokens == 300
    assert not planned("Olmo-3-7B").checkpointing
    with pytest.raises(DoesNotFit, match="a lower --batch-tokens"):
        planned("Qwen3-4B", batch_tokens=60_000)


@pytest.mark.parametrize("name", GPU_BYTES)
def test_the_plan_follows_what_autograd_keeps(name):
    """Fake tensors go through one layer of the real width, and those that are saved are counted."""
    tokens = 4099  # which no weight has as a size
    saved = {}

    def count(tensor):
        if tokens in tensor.shape:  # and so not a weight
            saved[StorageWeakRef(tensor.untyped_storage())] = tensor
        return tensor

    def kept_bytes(layers):
        config = published(name, num_hidden_layers=layers)
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            work = memory.Workload.of(
                model, dtype=torch.bfloat16, device=CUDA, prompt=1, response=tokens, sampler=None
            )
            source = SimpleNamespace(name=name, adapter=None, commit=None)
            model = with_lora(model, source, recipe)
        saved.clear()
        with FakeTensorMode(allow_non_fake_inputs=True):
            state = dict(model.named_parameters()) | dict(model.named_buffers())
            for key, value in state.items():
                state[key] = torch.empty_like(value, device="cpu").requires_grad_(
                    value.requires_grad
                )
            with (
                torch.autocast("cpu", torch.bfloat16),
                disable_input_dtype_casting(model),
                torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor),
            ):
                inputs = {
                    "input_ids": torch.zeros(1, tokens, dtype=torch.long),
                    "logits_to_keep": 1,
                }
                no_masks = dict.fromkeys(config.layer_types)
                torch.func.functional_call(model, state, (), inputs | {"attention_mask": no_masks})
        real = sum(tensor.untyped_storage().nbytes() for tensor in saved.values())
        return real, memory.plan_training(work, recipe, float("inf")).backward

    recipe = TrainSettings(problems=1, batch_tokens=tokens)
    (real_1, planned_1), (real_2, planned_2) = kept_bytes(1), kept_bytes(2)
    assert real_2 - real_1 <= planned_2 - planned_1 <= 1.5 * (real_2 - real_1)


@pytest.mark.parametrize(("name", "tokens"), [("Qwen3-4B", 32_768), ("Olmo-3-7B", 32_768)])
def test_sampling_fits_with_the_longest_default_and_beside_a_second_model(name, tokens):
    size = sampling_memory.ModelSize.of(skeleton(name))
    assert size.parameters == {"Qwen3-4B": 4_022_468_096, "Olmo-3-7B": 7_298_011_136}[name]
    for copies, length in ((1, tokens), (2, 5120)):
        left = GPU_BYTES[name] - sampling_memory.GPU_RESERVE - copies * 2 * size.parameters
        assert sampling_memory.least_for_sampling(size, torch.bfloat16, length) < left
        plan = sampling_memory.plan_sampling(size, torch.bfloat16, left)
        assert length * 2 * size.kv_values < plan.cache_bytes < left
        assert plan.max_rows >= 128


def test_a_model_that_cannot_sample_is_refused_before_it_loads(monkeypatch):
    source = SimpleNamespace(name="Olmo", config=published("Olmo-3-7B"))
    monkeypatch.setattr(sampling_memory, "available_bytes", lambda device: 23e9)
    sampling_memory.require_room(source, torch.bfloat16, CUDA, tokens=4096)
    with pytest.raises(DoesNotFit, match=r"14\.6 GB are weights.* --max-tokens, for 8,192"):
        sampling_memory.require_room(source, torch.bfloat16, CUDA, tokens=32_000)


def test_the_limits_of_a_cgroup_and_of_its_parent_count(tmp_path, monkeypatch):
    for name, limit in (("job", 3 * 10**8), ("job/step", "max")):
        (tmp_path / name).mkdir()
        (tmp_path / name / "memory.max").write_text(f"{limit}\n")
        (tmp_path / name / "memory.current").write_text(f"{2 * 10**8}\n")
        (tmp_path / name / "memory.stat").write_text(f"anon 1\ninactive_file {5 * 10**7}\n")
    (tmp_path / "own").write_text("0::/job/step\n")
    monkeypatch.setattr(sampling_memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(sampling_memory, "_OWN_CGROUPS", tmp_path / "own")
    assert sampling_memory.cpu_cache_bytes(10**9) == 5 * 10**7


def test_running_out_of_memory_halves_the_batch_and_keeps_the_gradient(tiny_folder, caplog):
    _, expected = gradients(*make_policy(tiny_folder), fixed_batch(REWARDS))
    policy, distributed, recipe = make_policy(tiny_folder, batch_tokens=8192)

    def fail_if_large(_gradient):
        """In the backward pass, when some of the gradients have been added already."""
        if policy.scorer.budget > most:
            raise torch.OutOfMemoryError

    next(iter(policy.trained.values())).register_hook(fail_if_large)
    most = 1024
    _, found = gradients(policy, distributed, recipe, fixed_batch(REWARDS))
    assert (policy.scorer.budget, policy.checkpointing) == (1024, True)
    assert caplog.text.count("ran out of memory") == 4
    torch.testing.assert_close(found, expected)
    most = 0
    with pytest.raises(DoesNotFit, match="Lower --max-tokens"):
        gradients(policy, distributed, recipe, fixed_batch(REWARDS))


def test_a_route_that_does_not_fit_is_skipped_or_refused(tiny_folder, monkeypatch):
    from cuelab.studies.routes import run

    monkeypatch.setattr(job, "available_bytes", lambda device: 1e6)
    monkeypatch.setattr(memory.psutil, "swap_memory", lambda: SimpleNamespace(free=0))
    monkeypatch.setattr(run, "ROUTES", {n: run.ROUTES[n] for n in ("no-cue", "random-rewards")})
    sizes = {"problems": 2, "rollouts": 2, "max_tokens": 2, "template": "qa", "dtype": "float32"}
    task = cuelab.load_task(Letters)
    with pytest.raises(DoesNotFit, match="The route random-rewards cannot run"):
        cuelab.compare_routes(tiny_folder, task, "random-rewards", out="refused", **sizes)
    assert not Path("refused").exists()
    result = cuelab.compare_routes(tiny_folder, task, **sizes)
    assert [route.name for route in result.routes] == ["no-cue"]
    assert "random-rewards was skipped. Training all the weights" in result.notes[-1]

"""An adapter goes where every engine can apply it, and a sampler that ignores it is caught."""

import re
import sys
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
from peft import PeftModel
from safetensors.torch import load_file
from support import models
from support.training import Letters
from transformers import AutoConfig, AutoModelForCausalLM

import cuelab
from cuelab import CuelabError, Request, Sampling
from cuelab.engines import load, vllm
from cuelab.engines.source import find_model
from cuelab.engines.vllm_adapters import copy_adapter, lora_rank
from cuelab.training import actor, grpo

SMALL = {"template": "qa", "max_tokens": 4, "problems": 2, "rollouts": 4, "test_problems": 0}
TRAINING = {"steps": 2, "reward": "random", "lr": 0.01, "dtype": "float32", **SMALL}


class FakeLlm:
    """vLLM's interface around the embedded engine. It skips adapter weights named in `ignored`."""

    ignored = "no weight"

    def __init__(self, model, *, log, **arguments):
        self.arguments = arguments
        self.log = log
        self.llm_engine = self
        self.engine_core = self
        self._model = model
        self._engines = {None: cuelab.load_engine(model, engine="embedded", dtype="float32")}
        self._queue = {}
        log.append(("start", arguments["max_model_len"]))

    def add_lora(self, lora):
        base = AutoModelForCausalLM.from_pretrained(self._model)
        model = PeftModel.from_pretrained(base, lora.path).requires_grad_(False)
        for name, weight in model.named_parameters():
            if "lora_B" in name and self.ignored in name:
                weight.zero_()
        merged = model.merge_and_unload()
        self._engines[lora.lora_int_id] = cuelab.engine_from_model(merged, models.byte_tokenizer())

    def remove_lora(self, number):
        del self._engines[number]

    def reset_prefix_cache(self):
        pass

    def sleep(self, level):
        self.log.append("sleep")

    def wake_up(self):
        self.log.append("wake")

    def shutdown(self):
        self.log.append("shutdown")

    def add_request(self, request_id, prompt, parameters, lora_request):
        ids = tuple(prompt["prompt_token_ids"])
        assert self.log[-1] != "sleep"
        assert len(ids) + parameters.max_tokens <= self.arguments["max_model_len"]
        request = Request(ids, parameters.seed, parameters.max_tokens, logprobs=True)
        self._queue[request_id] = (request, lora_request)

    def step(self):
        request_id, (request, lora) = self._queue.popitem()
        engine = self._engines[lora and lora.lora_int_id]
        [done] = engine.sample([request], Sampling(1, 1, ignore_eos=True))
        logprobs = _entries(done.token_ids, done.logprobs)
        choice = SimpleNamespace(
            token_ids=done.token_ids, finish_reason="length", logprobs=logprobs
        )
        return [SimpleNamespace(request_id=request_id, finished=True, outputs=[choice])]

    def generate(self, prompts, parameters, lora_request, use_tqdm):
        [ids] = [prompt["prompt_token_ids"] for prompt in prompts]
        [scores] = self._engines[lora_request and lora_request.lora_int_id].score(
            [(ids[:1], ids[1:])]
        )
        return [SimpleNamespace(prompt_logprobs=[None, *_entries(ids[1:], scores)])]


def _entries(tokens, logprobs):
    pairs = zip(tokens, logprobs, strict=True)
    return [{token: SimpleNamespace(logprob=logprob)} for token, logprob in pairs]


@pytest.fixture
def vllm_log(monkeypatch):
    """Puts `FakeLlm` in vLLM's place, and lists what it is told to do."""
    log = []

    def lora_request(name, number, path):
        return SimpleNamespace(lora_int_id=number, path=path)

    contents = {
        "vllm": {"LLM": partial(FakeLlm, log=log), "SamplingParams": SimpleNamespace},
        "vllm.sampling_params": {"RequestOutputKind": SimpleNamespace(FINAL_ONLY=2)},
        "vllm.lora.request": {"LoRARequest": lora_request},
    }
    for name, attributes in contents.items():
        module = ModuleType(name)
        vars(module).update(attributes)
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(load, "find_spec", lambda name: True)
    return log


@pytest.mark.parametrize("scale", [0.3, 1e-30])
def test_an_adapter_that_vllm_ignores_is_refused(scale, vllm_log, tiny_folder, monkeypatch):
    """One too small to change a score is told from one that is ignored."""
    models.save_adapter(tiny_folder, "adapter", scale=scale)
    cuelab.load_engine("adapter", engine="vllm").prepare()
    monkeypatch.setattr(FakeLlm, "ignored", "layers")
    with pytest.raises(CuelabError, match="vLLM ignores the adapter"):
        cuelab.load_engine("adapter", engine="vllm").prepare()


@pytest.mark.parametrize("ignored", ["layers", "mlp"])
def test_training_stops_if_vllm_ignores_any_part(ignored, vllm_log, tiny_folder, monkeypatch):
    monkeypatch.setattr(FakeLlm, "ignored", ignored)
    with pytest.raises(CuelabError, match="vLLM ignores some or all"):
        cuelab.train(tiny_folder, cuelab.load_task(Letters), engine="vllm", **TRAINING)
    assert vllm_log[-1] == "shutdown"


def test_vllm_sleeps_during_each_backward_pass(vllm_log, tiny_folder, monkeypatch):
    update = grpo.update.update

    def logged_update(*arguments):
        vllm_log.append("update")
        return update(*arguments)

    monkeypatch.setattr(grpo.update, "update", logged_update)
    engine = {"engine": "vllm", "engine_args": {"enable_sleep_mode": True}}  # a GPU's default
    done = cuelab.train(tiny_folder, cuelab.load_task(Letters), **engine, **TRAINING)
    assert vllm_log[1:] == ["sleep", "update", "wake", "sleep", "update", "shutdown"]
    assert done.steps[-1]["mismatch"] < 1e-3


def test_vllm_starts_with_the_job_s_length_and_again_for_more(vllm_log, tmp_path, monkeypatch):
    monkeypatch.setattr(vllm, "_MAX_QUEUED", 2)
    monkeypatch.setattr(vllm, "_SPARE_TOKENS", 10)
    folder = models.save(models.tiny("llama", max_position_embeddings=2**17), tmp_path / "long")
    requests = [Request((5,) * length, length, 2) for length in (1, 8, 100)]
    done = cuelab.load_engine(folder, engine="vllm").sample(requests, Sampling(ignore_eos=True))
    assert sorted(completion.request.seed for completion in done) == [1, 8, 100]
    assert vllm_log == [("start", 20), "shutdown", ("start", 112)]


def test_several_trainers_cannot_share_a_parallel_vllm():
    parallel = {"tensor_parallel_size": 2}
    actor.require_own_samplers(parallel, SimpleNamespace(size=1))
    actor.require_own_samplers({"tensor_parallel_size": 1}, SimpleNamespace(size=2))
    with pytest.raises(CuelabError, match="vLLM of its own"):
        actor.require_own_samplers(parallel, SimpleNamespace(size=2))


def test_a_sampler_of_other_weights_stops_the_run(tiny_folder, monkeypatch):
    other = models.tiny("llama", seed=1)
    monkeypatch.setattr(actor, "without_peft", lambda model: other)
    with pytest.raises(CuelabError, match=r"In step 1, .* far beyond rounding"):
        cuelab.train(tiny_folder, cuelab.load_task(Letters), out="run", **TRAINING)
    assert not Path("run/checkpoints").exists()


@pytest.mark.parametrize("kind", ["deepseek_v3", "llama4_text", "qwen3_5_moe_text", "mistral3"])
def test_lora_trains_and_loads_again_beside_experts_and_vision(kind, tmp_path):
    layers = {"num_hidden_layers": 4} if kind == "deepseek_v3" else {}  # peft shortens 20 names
    folder = models.save(models.family(kind, **layers), tmp_path / kind)
    done = cuelab.train(folder, cuelab.load_task(Letters), **TRAINING | {"steps": 1})
    keys = " ".join(load_file(Path(done.adapter, "adapter_model.safetensors")))
    assert not re.search(r"\.experts|router|\.gate\.|vision", keys)
    assert "o_proj" in keys
    assert "down_proj" in keys
    assert lora_rank(find_model(done.adapter)) == 32
    pair = [((5, 6), (7, 8, 9))]
    assert cuelab.load_engine(done.adapter).score(pair) != cuelab.load_engine(folder).score(pair)


def test_an_adapter_gets_the_names_of_vllm_s_multimodal_wrapper(tiny_folder, tmp_path):
    models.save_adapter(tiny_folder, "adapter")
    config = AutoConfig.for_model("qwen3_5")
    copy = copy_adapter(Path("adapter"), tmp_path / "copy", config=config)
    keys = load_file(copy / "adapter_model.safetensors")
    assert all(key.startswith("base_model.model.language_model.model.layers.") for key in keys)

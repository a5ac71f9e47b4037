"""A private interface that a library has changed is reported as that, and never as the model's."""

import sys
from types import ModuleType, SimpleNamespace

import peft
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from support import models
from transformers import AutoConfig, PreTrainedModel
from transformers.models.auto import modeling_auto
from transformers.models.llama import modeling_llama

from cuelab import CuelabError, Request, Sampling
from cuelab.engines.embedded import paged
from cuelab.engines.embedded.engine import EmbeddedEngine
from cuelab.engines.embedded.paged import PagedRunner
from cuelab.engines.internals.interface import BrokenInterface
from cuelab.engines.internals.transformers_internals import is_decoder_only
from cuelab.engines.source import find_model
from cuelab.engines.vllm import VllmEngine
from cuelab.training import scorer
from cuelab.training.scorer import Scorer

PAIR = ((5, 6, 7), (8, 9))
CPU_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"


def working_engine(model, kernels=True):
    """Whatever is broken, the engine must still give the model's own results."""
    engine = EmbeddedEngine.from_model(model, models.byte_tokenizer(), memory=0.01, kernels=kernels)
    [scores] = engine.score([PAIR])
    assert scores == pytest.approx(models.continuation_logprobs(model, *PAIR), abs=1e-4)
    return engine


def assert_blames(library, interface, text):
    assert f"{library.__name__} {library.__version__} broke a private interface" in text
    assert interface in text
    assert "This model" not in text


@pytest.mark.parametrize("change", ["signature", "schema", "meaning"])
def test_torch_s_attention_kernel(change, monkeypatch, caplog):
    original = getattr(torch.ops.aten, CPU_ATTENTION)

    def changed(*args, **kwargs):
        if change == "schema":
            return original(*args, a_new_argument=1, **kwargs)
        output, logsumexp = original(*args, **kwargs)
        if change == "signature":
            return output, logsumexp, None
        return output, logsumexp * 1.4427  # in base 2

    monkeypatch.setattr(torch.ops.aten, CPU_ATTENTION, changed)
    working_engine(models.tiny("llama"), kernels=False)
    assert_blames(torch, CPU_ATTENTION, caplog.text)


@pytest.mark.parametrize("change", ["missing", "meaning"])
def test_torch_s_softmax_backward(change, monkeypatch, caplog):
    if change == "missing":
        monkeypatch.delattr(torch, "_softmax_backward_data")
    else:
        monkeypatch.setattr(torch, "_softmax_backward_data", lambda grad, *_: grad)
    Scorer(models.tiny("llama"), torch.bfloat16, 40)
    assert_blames(torch, "_softmax_backward_data", caplog.text)


def test_hooks_that_torch_keeps_elsewhere(monkeypatch, caplog):
    """A fused layer would skip hooks that it cannot see."""
    elsewhere = torch.nn.Identity().register_forward_hook
    monkeypatch.setattr(torch.nn.Module, "register_forward_hook", lambda _, hook: elsewhere(hook))
    assert not working_engine(models.tiny("llama")).runner.swaps.has_fused_layers()
    assert_blames(torch, "_forward_hooks", caplog.text)


@pytest.mark.parametrize("purpose", ["sampling", "training"])
@pytest.mark.parametrize(
    ("owner", "name", "replacement", "interface"),
    [
        (
            transformers.PreTrainedConfig,
            "_attn_implementation",
            property(lambda _: "sdpa", lambda *_: None),
            "_attn_implementation_internal",
        ),
        (PreTrainedModel, "is_backend_compatible", None, "is_backend_compatible"),
        (PreTrainedModel, "is_backend_compatible", lambda _: False, "is_backend_compatible"),
        (modeling_llama, "create_causal_mask", "a mask", "calls its attention function"),
    ],
    ids=["setting is ignored", "method is gone", "method's meaning", "a mask is passed"],
)
def test_transformers_custom_attention(
    purpose, owner, name, replacement, interface, monkeypatch, caplog
):
    def causal_mask(inputs_embeds, **_):
        length = inputs_embeds.shape[1]
        return torch.ones(1, 1, length, length, dtype=torch.bool).tril()

    model = models.tiny("llama")
    monkeypatch.setattr(owner, name, causal_mask if replacement == "a mask" else replacement)
    if purpose == "sampling":
        working_engine(model)
    else:
        Scorer(model, torch.float32, 40)
    assert_blames(transformers, interface, caplog.text)


@pytest.mark.parametrize("change", ["attribute", "class name", "arithmetic"])
def test_a_changed_decoder_layer_runs_unfused(change, monkeypatch, caplog):
    model = models.tiny("llama")
    if change == "attribute":
        for layer in model.model.layers:
            del layer.self_attn.layer_idx
    elif change == "class name":
        monkeypatch.delattr(modeling_llama, "LlamaDecoderLayer")
    else:
        forward = modeling_llama.LlamaMLP.forward
        monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda mlp, x: 2 * forward(mlp, x))
    runner = working_engine(model).runner
    assert isinstance(runner, PagedRunner)
    assert not runner.swaps.has_fused_layers()
    assert_blames(transformers, "LlamaDecoderLayer", caplog.text)


def test_a_user_s_own_module_in_a_layer_blames_nobody(caplog):
    model = models.tiny("llama")
    model.model.layers[0].mlp = torch.nn.Tanh()
    assert isinstance(working_engine(model).runner, PagedRunner)
    assert not caplog.text


def test_peft_s_lora_layer(caplog):
    config = LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False)
    model = get_peft_model(models.tiny("llama"), config).eval()
    for layer in model.get_base_model().model.layers:
        del layer.self_attn.q_proj.lora_bias
    assert isinstance(working_engine(model).runner, PagedRunner)
    assert_blames(peft, "peft.tuners.lora.Linear", caplog.text)


def test_transformers_lists_of_model_types(monkeypatch):
    kinds = ["llama", "gpt2", "bert", "bart", "vit"]
    decoders = [kind for kind in kinds if is_decoder_only(AutoConfig.for_model(kind))]
    assert decoders == ["llama", "gpt2"]
    config = AutoConfig.for_model("llama")
    monkeypatch.delattr(modeling_auto, "MODEL_FOR_MASKED_LM_MAPPING_NAMES")
    with pytest.raises(BrokenInterface) as error:
        is_decoder_only(config)
    assert_blames(transformers, "MAPPING_NAMES", str(error.value))


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


def test_an_unexpected_error_in_the_check_is_not_blamed_on_the_model(monkeypatch, caplog):
    for module in (paged, scorer):
        monkeypatch.setattr(module, "find_layout", raising(IndexError("out of range")))
    working_engine(models.tiny("llama"))
    Scorer(models.tiny("llama"), torch.float32, 40)
    assert len(caplog.messages) == 2
    for message in caplog.messages:
        assert "failed unexpectedly (IndexError: out of range)" in message
        assert f"transformers {transformers.__version__}" in message
        assert "This model" not in message


def test_running_out_of_memory_in_the_check_is_no_reason_for_the_slower_path(monkeypatch):
    for module in (paged, scorer):
        monkeypatch.setattr(module, "find_layout", raising(torch.OutOfMemoryError()))
    with pytest.raises(CuelabError, match="ran out of memory"):
        working_engine(models.tiny("llama"))
    with pytest.raises(torch.OutOfMemoryError):
        Scorer(models.tiny("llama"), torch.float32, 40)


def test_explaining_the_slower_path_leaves_the_random_state_alone():
    model = models.tiny("bloom")
    before = torch.get_rng_state()
    working_engine(model)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.fixture
def fake_vllm(monkeypatch):
    """Just enough of vLLM to finish one request. Tests on the real one need `make test-vllm`."""
    choice = SimpleNamespace(token_ids=[7], finish_reason="length", logprobs=None)
    output = SimpleNamespace(request_id="0", finished=True, outputs=[choice])
    core = SimpleNamespace(
        add_request=lambda request_id, prompt, parameters, lora_request: None,
        step=lambda: [output],
        abort_request=lambda request_ids: None,
    )
    llm = SimpleNamespace(llm_engine=core)
    contents = {
        "vllm": {"__version__": "9.9", "LLM": lambda *_, **__: llm, "SamplingParams": dict},
        "vllm.sampling_params": {"RequestOutputKind": SimpleNamespace(FINAL_ONLY=2)},
        "vllm.lora.request": {"LoRARequest": None},
    }
    for name, attributes in contents.items():
        module = ModuleType(name)
        vars(module).update(attributes)
        monkeypatch.setitem(sys.modules, name, module)
    return SimpleNamespace(llm=llm, core=core, output=output)


@pytest.mark.parametrize("change", ["add_request", "step", "another id", "RequestOutputKind"])
def test_vllm_s_engine(change, fake_vllm, tiny_folder):
    def sample():
        engine = VllmEngine(find_model(str(tiny_folder)), "auto", {})
        return [done.token_ids for done in engine.sample([Request((5,), 0, 1)], Sampling())]

    assert sample() == [(7,)]
    if change == "add_request":
        fake_vllm.core.add_request = lambda request: None
    elif change == "step":
        del fake_vllm.core.step
    elif change == "another id":
        fake_vllm.output.request_id = "0-3fa2"
    else:
        del sys.modules["vllm.sampling_params"].RequestOutputKind
    with pytest.raises(BrokenInterface) as error:
        sample()
    assert_blames(sys.modules["vllm"], change, str(error.value))


def test_vllm_s_reloading_of_weights(fake_vllm, tiny_folder):
    engine = VllmEngine(find_model(str(tiny_folder)), "auto", {})
    missing = "Call to collective_rpc method failed: Method 'reload_weights' is not implemented."
    fake_vllm.llm.collective_rpc = raising(Exception(missing))
    with pytest.raises(BrokenInterface, match=r"vllm 9\.9 broke .* reload_weights"):
        engine.use_weights(tiny_folder)
    fake_vllm.llm.collective_rpc = raising(OSError("The disk is full."))
    with pytest.raises(OSError, match="disk is full"):
        engine.use_weights(tiny_folder)

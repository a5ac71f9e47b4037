"""Choose a device and a precision, and load a model's weights there."""

import copy
from typing import Any

import torch

from cuelab.core.errors import CuelabError
from cuelab.engines import adapters
from cuelab.engines.embedded.cpu.simd import HAS_BF16
from cuelab.engines.embedded.cpu.threads import respect_cpu_quota
from cuelab.engines.internals.transformers_internals import model_class
from cuelab.engines.source import ModelSource, loading


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    present = ["cpu"]
    if torch.cuda.device_count():
        present.append("cuda")
    for index in range(torch.cuda.device_count()):
        present.append(f"cuda:{index}")
    if name not in present:
        raise CuelabError(f"There is no device {name!r} here. Choose from {', '.join(present)}.")
    if name == "cpu":
        respect_cpu_quota()
    return torch.device(name)


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    """By default bfloat16 where the hardware multiplies it directly, and otherwise float32."""
    if name == "float16" and device.type == "cpu":
        raise CuelabError("--dtype float16 needs a GPU. On a CPU use bfloat16 or float32.")
    if name != "auto":
        return getattr(torch, name)
    if _multiplies_bfloat16(device):
        return torch.bfloat16
    return torch.float32


def _multiplies_bfloat16(device: torch.device) -> bool:
    if device.type == "cpu":
        return HAS_BF16
    return torch.cuda.is_bf16_supported(including_emulation=False)


def without_peft(model: Any) -> Any:
    """The transformers model inside a `PeftModel`. Its layers still apply the adapters."""
    if hasattr(model, "get_base_model"):
        return model.get_base_model()
    return model


def empty_model(config: Any) -> Any:
    """The model that `load_weights` gives, on torch's meta device: its shapes and no data."""
    with torch.device("meta"):
        return model_class(config).from_config(copy.deepcopy(config))


@torch.no_grad()
def _check_adapter(model: Any, source: ModelSource) -> None:
    """A small update may round away, so it is amplified before it counts as ignored."""
    assert source.adapter
    prompt, continuation = adapters.probe(source.tokenizer)
    ids = torch.tensor([[*prompt, *continuation[:3]]], device=model.device)

    def scores() -> list[float]:
        return model.eval()(input_ids=ids, use_cache=False).logits[0, -1].tolist()

    with model.disable_adapter():
        base = scores()
    updates = [w for name, w in model.named_parameters() if adapters.is_up_projection(name)]
    if scores() != base or not any(weight.any() for weight in updates):
        return
    originals = [weight.data for weight in updates]
    for weight in updates:
        weight.data = weight.data.sign()
    adapters.require_effect(scores(), base, adapter=source.adapter, engine="This model")
    for weight, original in zip(updates, originals, strict=True):
        weight.data = original


def load_weights(source: ModelSource, dtype: torch.dtype, device: torch.device) -> Any:
    """The transformers model, in evaluation mode, with the source's adapter if it has one."""
    with loading(f"the weights of {source.name}"):
        model, report = model_class(source.config).from_pretrained(
            source.name,
            revision=source.commit,
            dtype=dtype,
            device_map=None if device.type == "cpu" else device,
            trust_remote_code=False,
            output_loading_info=True,
        )
    missing = sorted(report["missing_keys"])
    if missing:
        raise CuelabError(
            f"{source.name} lacks {len(missing)} of its weights, such as {missing[0]}; "
            "they would be random."
        )
    if not source.adapter:
        return model.eval()

    from peft import PeftModel

    with loading(f"the adapter {source.adapter}"):
        adapted = PeftModel.from_pretrained(model, source.adapter, strict_adapter_check="error")
    _check_adapter(adapted, source)
    if dtype == torch.float32:
        return adapted.merge_and_unload().eval()
    # In 16 bits, merging would round away much of a small update.
    return without_peft(adapted).eval()

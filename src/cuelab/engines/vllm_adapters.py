"""LoRA adapters as vLLM needs them.

vLLM applies only plain adapters, keeps buffers of a few ranks, and names some modules differently
from transformers: where a checkpoint has a vision tower, it serves the language model inside that
wrapper. It skips weights whose names it does not know, so they are renamed in a copy.
"""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from cuelab.core.errors import CuelabError
from cuelab.engines.adapters import WEIGHTS, is_up_projection
from cuelab.engines.source import ModelSource, loading

_CONFIG = "adapter_config.json"
_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # the sizes of buffer that vLLM offers
_UNSUPPORTED_SETTINGS = ("use_dora", "modules_to_save", "rank_pattern", "alpha_pattern")
_TEXT_ONLY_PREFIX = re.compile(r"^base_model\.model\.(?=model\.(layers|embed_tokens)\.|lm_head\.)")


def lora_rank(source: ModelSource) -> int:
    """The `max_lora_rank` for the source's adapter, after checking that vLLM can apply it."""
    from safetensors import safe_open

    from cuelab.engines.memory import model_without_weights

    assert source.adapter
    with loading(f"the adapter {source.adapter}"):
        config = json.loads((source.adapter / _CONFIG).read_bytes())
        with safe_open(source.adapter / WEIGHTS, "pt") as file:
            keys = file.keys()
    modules = dict(model_without_weights(source).named_modules())

    unsupported = [name for name in _UNSUPPORTED_SETTINGS if config.get(name)]
    if config["r"] > _RANKS[-1]:
        unsupported.append(f"a rank above {_RANKS[-1]}")
    if unsupported:
        raise CuelabError(
            f"vLLM cannot apply an adapter with {unsupported[0]}. "
            "Merge it, or use --engine embedded."
        )
    for key in keys:
        module_name = re.sub(r"^base_model\.model\.|\.(lora_|base_layer).*", "", key)
        if module_name not in modules:
            raise CuelabError(f"The adapter's weight {key} fits no module of {source.name}.")
    return lora_buffer(config["r"])


def lora_buffer(rank: int) -> int:
    """The smallest `max_lora_rank` that vLLM offers and that holds this rank."""
    for size in _RANKS:
        if size >= rank:
            return size
    raise CuelabError(f"vLLM takes LoRA ranks up to {_RANKS[-1]}.")


def is_wrapped(config: Any) -> bool:
    """Whether the language model sits inside a multimodal one."""
    return config.get_text_config() is not config


def copy_adapter(folder: Path, target: Path, *, config: Any, amplify: float = 1.0) -> Path:
    """A copy with vLLM's names for a model of this `config`, whose updates are amplified."""
    from safetensors.torch import load_file, save_file

    weights = {}
    for key, weight in load_file(folder / WEIGHTS).items():
        if is_up_projection(key):
            weight = (weight.double() * amplify).to(weight.dtype)
        if is_wrapped(config):
            key = _TEXT_ONLY_PREFIX.sub("base_model.model.language_model.", key)
        weights[key] = weight
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir()
    save_file(weights, target / WEIGHTS)
    shutil.copyfile(folder / _CONFIG, target / _CONFIG)
    return target

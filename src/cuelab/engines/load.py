"""Choose and open an engine."""

import gc
import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypedDict, Unpack
from weakref import WeakSet

from cuelab.core.arguments import listed
from cuelab.core.errors import CuelabError, require_between, require_choice, require_count
from cuelab.core.settings import Option, Settings, option_name, public, setting
from cuelab.engines.protocol import Engine
from cuelab.engines.room import HoldsModel
from cuelab.engines.source import find_model
from cuelab.io.files import PathLike

Model = PathLike | Engine  # a Hub name, a folder, or an engine that is already open

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
# The settings that only some kinds of engine use.
_APPLIES_TO = {
    "dtype": ("embedded", "vllm"),
    "device": ("embedded",),
    "memory": ("embedded",),
    "engine_args": ("vllm",),
    "served_model": ("server",),
    "api": ("server",),
    "concurrency": ("server",),
    "timeout": ("server",),
}


class _Opened(threading.local):
    """The engines that this thread's studies opened. No user holds them, or has changed them."""

    def __init__(self) -> None:
        self.engines = WeakSet[HoldsModel]()


_opened = _Opened()


@dataclass(frozen=True, kw_only=True)
class EngineSettings(Settings):
    """Engine.

    A run is identified by the engine that these settings open, and not by the settings.
    """

    engine: str | Sequence[str] = setting(
        (), "embedded, vllm, or a server's URL (repeatable). vllm is the default where CUDA has it."
    )
    adapter: PathLike | None = setting(None, "A LoRA adapter to put on the model.")
    revision: str | None = setting(None, "The model's branch, tag or commit on the Hub.")
    dtype: str = setting(
        "auto",
        "The precision: float32, bfloat16 or float16. auto picks the fastest for the machine.",
    )
    device: str = setting("auto", "Where the embedded engine runs: cpu, cuda or cuda:N.")
    memory: float | None = setting(None, "The embedded engine's budget for its KV cache, in GB.")
    engine_args: Mapping[str, Any] | None = setting(
        None,
        "NAME=VALUE for vLLM, such as tensor_parallel_size=4. Repeatable.",
        option=Option("--engine-arg", pairs=True),
    )
    served_model: str | None = setting(
        None, "What the server calls the model, if its name does not show it."
    )
    api: str = setting(
        "auto", "What to send a server: tokens, text or chat. The default is the first that works."
    )
    concurrency: int | None = setting(None, "The most requests in flight to each server.")
    timeout: float | None = setting(
        None, "Seconds to wait for a server's reply before asking again (120, plus one a token)."
    )

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", _DTYPES.get(self.dtype, self.dtype))
        require_choice("--dtype", self.dtype, ("auto", *_DTYPES.values()))
        require_choice("--api", self.api, ("auto", "tokens", "text", "chat"))
        require_count("--concurrency", self.concurrency, most=10_000)
        for option, value in (("--memory", self.memory), ("--timeout", self.timeout)):
            if value is not None:
                require_between(option, value, 0, 10**6, above=True)

    @property
    def names(self) -> list[str]:
        """The kind of engine, or the servers' URLs."""
        names = listed(self.engine or "auto")
        return [part for name in names for part in name.split(",")]

    def in_process(self) -> "EngineSettings":
        """For work that only the embedded engine can do, unless another was asked for."""
        if self.names == ["auto"]:
            return replace(self, engine="embedded")
        return self

    def for_checkpoint(self) -> "EngineSettings":
        """A checkpoint's folder names its own base model."""
        return replace(self, adapter=None, revision=None)


class EngineOptions(TypedDict, total=False):
    """The fields of `EngineSettings`, as keyword arguments."""

    engine: str | Sequence[str]
    adapter: PathLike | None
    revision: str | None
    dtype: str
    device: str
    memory: float | None
    engine_args: Mapping[str, Any] | None
    served_model: str | None
    api: str
    concurrency: int | None
    timeout: float | None
    settings: Settings | Sequence[Settings]


def _default_kind(device: str) -> str:
    if device != "auto" or not find_spec("vllm"):
        return "embedded"
    import torch

    # Counting does not start CUDA, which vLLM's workers could not then inherit.
    return "vllm" if torch.cuda.device_count() else "embedded"


def engine_kind(settings: EngineSettings) -> str:
    """embedded, vllm or server. A setting that this kind would ignore is refused."""
    first = settings.names[0]
    if "://" in first:
        kind = "server"
    elif len(settings.names) > 1 or first.lower() not in ("auto", "embedded", "vllm"):
        raise CuelabError(f"--engine must be embedded, vllm or a server's URL, not {first!r}.")
    elif first.lower() == "auto":
        kind = _default_kind(settings.device)
    else:
        kind = first.lower()
    for name, kinds in _APPLIES_TO.items():
        if getattr(settings, name) not in (None, "auto", {}) and kind not in kinds:
            option = option_name(name).removesuffix("s")
            raise CuelabError(f"{option} does not apply to the {kind} engine.")
    if kind == "vllm" and not find_spec("vllm"):
        raise CuelabError("vLLM is not installed. In cuelab's folder, run: pip install '.[vllm]'")
    return kind


def is_engine(model: Any) -> bool:
    return hasattr(model, "sample")


def split_revision(model: PathLike, settings: EngineSettings) -> tuple[str, EngineSettings]:
    """NAME@REVISION takes a branch, tag or commit from the Hub."""
    name = os.fspath(model)
    if "@" in name and not Path(name).exists():
        name, _, revision = name.rpartition("@")
        return name, replace(settings, revision=revision)
    return name, settings


def open_model(model: Model, settings: EngineSettings | None = None) -> Engine:
    """For a study's own use. An engine is returned as it is."""
    engine = _open(model, settings or EngineSettings())
    if engine is not model and isinstance(engine, HoldsModel):
        _opened.engines.add(engine)
    return engine


def _open(model: Model, settings: EngineSettings) -> Engine:
    if not isinstance(model, str | os.PathLike):
        if not is_engine(model):
            raise CuelabError(
                f"A model is a name, a folder or an engine, not a {type(model).__name__}. For one "
                "in memory, use cuelab.engine_from_model(model, tokenizer)."
            )
        if settings.adapter or settings.revision:
            raise CuelabError("An engine is already open: give its adapter to load_engine().")
        return model
    name, settings = split_revision(model, settings)
    kind = engine_kind(settings)
    adapter = os.fspath(settings.adapter) if settings.adapter else None

    # Each engine's libraries take seconds to import.
    if kind == "server":
        from cuelab.engines.server.connect import Wanted, connect

        wanted = Wanted(
            name=name,
            revision=settings.revision,
            adapter=adapter,
            served_model=settings.served_model,
            api=settings.api,
        )
        return connect(
            settings.names, wanted, concurrency=settings.concurrency, timeout=settings.timeout
        )
    source = find_model(name, adapter, settings.revision)
    if kind == "vllm":
        from cuelab.engines.vllm import VllmEngine

        return VllmEngine(source, settings.dtype, settings.engine_args or {})
    from cuelab.engines.embedded.engine import EmbeddedEngine

    return EmbeddedEngine.from_source(
        source, dtype=settings.dtype, device=settings.device, memory=settings.memory
    )


def release_models() -> None:
    """Clear the GPU of the models that studies opened. Those that the user loaded stay."""
    for engine in list(_opened.engines):
        engine.release()
    gc.collect()


def open_next_model(model: Model, settings: EngineSettings) -> Engine:
    """In a study of several models, where the one before may still fill the device."""
    release_models()
    return open_model(model, settings)


def model_folder(model: Model, settings: EngineSettings) -> tuple[str, EngineSettings]:
    """The name and settings that load a model again, for work that needs its own copy."""
    if isinstance(model, str | os.PathLike):
        return split_revision(model, settings)
    info = open_model(model, settings).info
    if not info.has_files:
        raise CuelabError(
            "This needs the model's files, and the engine was not opened from any. Save the "
            "model, and give its folder."
        )
    settings = replace(settings, adapter=info.adapter_folder)
    if not Path(info.model).is_absolute():
        settings = replace(settings, revision=info.revision)
    if info.engine == "embedded" and settings.names == ["auto"]:
        dtype = info.dtype if settings.dtype == "auto" else settings.dtype
        settings = replace(settings, engine="embedded", dtype=dtype)
    return info.model, settings


@public(EngineSettings)
def load_engine(model: Model, **options: Unpack[EngineOptions]) -> Engine:
    """Open a Hub name, a model folder or an adapter folder. Weights load on first use."""
    return _open(model, EngineSettings.take(options))


@public()
def engine_from_model(model: Any, tokenizer: Any, *, memory: float | None = None) -> Engine:
    """An engine on a transformers or PEFT model in memory. It follows changes to the weights."""
    from cuelab.engines.embedded.engine import EmbeddedEngine

    return EmbeddedEngine.from_model(model, tokenizer, memory=memory)

"""Choose and open an engine."""

import gc
import os
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from cuelab.core.arguments import listed
from cuelab.core.errors import CuelabError, require_between, require_choice, require_count
from cuelab.engines.protocol import Engine
from cuelab.engines.source import find_model
from cuelab.io.files import PathLike

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def _default_engine(device: str) -> str:
    if device != "auto" or not find_spec("vllm"):
        return "embedded"
    import torch

    # Counting does not start CUDA, which vLLM's workers could not then inherit.
    return "vllm" if torch.cuda.device_count() else "embedded"


def _refuse_unused(kind: str, given: Mapping[str, tuple[Any, Sequence[str]]]) -> None:
    for option, (value, kinds) in given.items():
        if value not in (None, "auto", {}) and kind not in kinds:
            raise CuelabError(f"{option} does not apply to the {kind} engine.")


def load_engine(
    model: str | os.PathLike[str],
    *,
    engine: str | Sequence[str] = "auto",
    adapter: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    dtype: str = "auto",
    device: str = "auto",
    memory: float | None = None,
    engine_args: Mapping[str, Any] | None = None,
    served_model: str | None = None,
    concurrency: int | None = None,
    timeout: float | None = None,
) -> Engine:
    """Open a Hub name, a model folder or an adapter folder. Weights load on first use.

    `engine` is "embedded", "vllm", or servers' URLs; "auto" is vLLM where it and CUDA are present.
    `memory` is the embedded cache's budget in GB, and `engine_args` go to `vllm.LLM`. For servers,
    `concurrency` bounds the requests to each, and `timeout` is the seconds allowed for one.
    """
    dtype = _DTYPES.get(dtype, dtype)
    require_choice("--dtype", dtype, ("auto", *_DTYPES.values()))
    require_count("--concurrency", concurrency, most=10_000)
    for option, value in (("--memory", memory), ("--timeout", timeout)):
        if value is not None:
            require_between(option, value, 0, 10**6, above=True)
    names = listed(engine) or ["auto"]
    names = [part for name in names for part in name.split(",")]
    kind = names[0].lower() if len(names) == 1 and "://" not in names[0] else "server"
    if kind not in ("auto", "embedded", "vllm") and "://" not in names[0]:
        raise CuelabError(f"--engine must be embedded, vllm or a server's URL, not {names[0]!r}.")
    kind = _default_engine(device) if kind == "auto" else kind
    _refuse_unused(
        kind,
        {
            "--dtype": (dtype, ["embedded", "vllm"]),
            "--device": (device, ["embedded"]),
            "--memory": (memory, ["embedded"]),
            "--engine-arg": (engine_args, ["vllm"]),
            "--served-model": (served_model, ["server"]),
            "--concurrency": (concurrency, ["server"]),
            "--timeout": (timeout, ["server"]),
        },
    )
    if kind == "vllm" and not find_spec("vllm"):
        raise CuelabError("vLLM is not installed. In cuelab's folder, run: pip install '.[vllm]'")
    source = find_model(os.fspath(model), os.fspath(adapter) if adapter else None, revision)

    # Each engine's libraries take seconds to import.
    if kind == "server":
        from cuelab.engines.server.engine import ServerEngine

        return ServerEngine(
            source, names, served_model=served_model, concurrency=concurrency, timeout=timeout
        )
    if kind == "vllm":
        from cuelab.engines.vllm import VllmEngine

        return VllmEngine(source, dtype, engine_args or {})
    from cuelab.engines.embedded.engine import EmbeddedEngine

    return EmbeddedEngine.from_source(source, dtype=dtype, device=device, memory=memory)


def engine_from_model(model: Any, tokenizer: Any, *, memory: float | None = None) -> Engine:
    """An engine on a transformers or PEFT model in memory. It follows changes to the weights."""
    from cuelab.engines.embedded.engine import EmbeddedEngine

    return EmbeddedEngine.from_model(model, tokenizer, memory=memory)


Model = PathLike | Engine


def is_engine(model: Any) -> bool:
    return hasattr(model, "sample")


def open_model(model: Model, engine_options: Mapping[str, Any] | None = None) -> Engine:
    """NAME@REVISION takes a branch, tag or commit from the Hub."""
    if not isinstance(model, str | os.PathLike):
        return model
    gc.collect()  # the model before it may fill the device
    name, options = os.fspath(model), dict(engine_options or {})
    if "@" in name and not Path(name).exists():
        name, _, options["revision"] = name.rpartition("@")
    return load_engine(name, **options)

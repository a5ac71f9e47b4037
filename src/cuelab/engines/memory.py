"""How much memory a device has, and how sampling divides it.

An idle engine holds only its weights. While it samples, it needs working memory for a step, and a
KV cache that grows into what is left. So engines and a trainer can take turns on one GPU, and each
plans with what is available when its turn comes. `training.memory` plans the trainer's part.
"""

import gc
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from cuelab.engines.embedded.weights import empty_model
from cuelab.engines.room import DoesNotFit
from cuelab.engines.source import ModelSource, loading

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
# The files that hold a group's limit and use, and the part of that use which is only file cache.
_CGROUP_V2 = ("memory.max", "memory.current", "inactive_file")
_CGROUP_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")

GPU_RESERVE = 0.6e9  # for the libraries' own kernels and workspaces
_BYTES_PER_LOGIT = 10  # in 16 bits, and twice in 32
_ACTIVATIONS_PER_HIDDEN = 40  # values of one layer that exist at once, for each hidden feature
_MAX_ROWS = 512
_MAX_PREFILL = 2048
_MIN_ROWS = 16


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.1f} GB"


def _room_in_cgroup(folder: Path, files: tuple[str, str, str]) -> float:
    limit_file, usage_file, cache_name = files
    try:
        limit = int((folder / limit_file).read_text())  # "max" means that there is none
        usage = int((folder / usage_file).read_text())
        statistics = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
    except (OSError, ValueError):
        return float("inf")
    return limit - usage + int(statistics.get(cache_name, 0))


def _room_in_cgroups() -> float:
    """What the limits of a container or a cluster's job leave. A parent group's limit binds too."""
    room = float("inf")
    with suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers:
                root, files = _CGROUPS, _CGROUP_V2
            elif "memory" in controllers.split(","):
                root, files = _CGROUPS / "memory", _CGROUP_V1
            else:
                continue
            group = Path(name.lstrip("/"))
            for folder in (group, *group.parents):
                room = min(room, _room_in_cgroup(root / folder, files))
    return room


def _room_in_ulimits() -> float:
    """What `ulimit -v` and `ulimit -d` leave. They count memory that was never touched."""
    room = float("inf")
    if not psutil.LINUX:
        return room
    process = psutil.Process()
    used = process.memory_info()
    for kind, in_use in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
        limit, _ = process.rlimit(kind)
        if limit != psutil.RLIM_INFINITY:
            room = min(room, limit - in_use)
    return room


def available_bytes(device: torch.device) -> float:
    """What this process can still allocate there, under any limit that was set for it."""
    if device.type == "cpu":
        room = min(psutil.virtual_memory().available, _room_in_cgroups(), _room_in_ulimits())
        return max(room, 0)
    free, total = torch.cuda.mem_get_info(device)
    allocated = torch.cuda.memory_allocated(device)
    unused = torch.cuda.memory_reserved(device) - allocated  # torch holds it, and will reuse it
    allowed = total * torch.cuda.get_per_process_memory_fraction(device.index)
    return max(min(free + unused, allowed - allocated) - GPU_RESERVE, 0)


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelSize:
    """What a model's needs are worked out from. A *value* is one number in its precision."""

    parameters: int
    layers: int
    hidden: int
    vocabulary: int
    kv_values: int  # that one token adds to the KV cache

    @classmethod
    def of(cls, model: Any) -> "ModelSize":
        config = model.config.get_text_config()
        vocabulary, hidden = model.get_input_embeddings().weight.shape
        return cls(
            parameters=model.num_parameters(),
            layers=config.num_hidden_layers,
            hidden=hidden,
            vocabulary=vocabulary,
            kv_values=_kv_values(config, hidden),
        )


def _kv_values(config: Any, hidden: int) -> int:
    layer_types = getattr(config, "layer_types", None) or ["attention"] * config.num_hidden_layers
    layer_configs = getattr(config, "per_layer_config", None)
    with_own_keys = len(layer_types) - getattr(config, "num_kv_shared_layers", 0)
    values = 0
    for number, kind in enumerate(layer_types[:with_own_keys]):
        layer = layer_configs[number] if layer_configs else config
        heads = getattr(layer, "num_attention_heads", 0)
        if heads and "attention" in kind and kind != "linear_attention":
            kv_heads = getattr(layer, "num_key_value_heads", None) or heads
            head_dim = getattr(layer, "qk_head_dim", None) or getattr(layer, "head_dim", None)
            values += 2 * kv_heads * (head_dim or hidden // heads)
    return values


def model_without_weights(source: ModelSource) -> Any:
    """The model on torch's meta device, which has shapes and allocates nothing."""
    with loading(f"the model {source.name}"):
        return empty_model(source.config)


@dataclass(frozen=True, slots=True, kw_only=True)
class SamplingPlan:
    """The size of a step, and the most that the KV cache may grow to."""

    max_rows: int
    max_prefill: int
    cache_bytes: int


def _step_bytes(size: ModelSize, dtype: torch.dtype, rows: int) -> float:
    """The working memory of a step with so many rows, and the prefill that goes with them."""
    tokens = rows + rows * _MAX_PREFILL // _MAX_ROWS
    activations = _ACTIVATIONS_PER_HIDDEN * size.hidden * dtype.itemsize
    return tokens * (_BYTES_PER_LOGIT * size.vocabulary + activations)


def plan_sampling(size: ModelSize, dtype: torch.dtype, available: float) -> SamplingPlan:
    """For a GPU that already holds the weights. A step gets at most a quarter of the rest."""
    rows = _MAX_ROWS
    while rows > _MIN_ROWS and _step_bytes(size, dtype, rows) > available / 4:
        rows //= 2
    # Growing the cache copies one layer at a time, so that layer exists twice.
    share = size.layers / (size.layers + 1)
    return SamplingPlan(
        max_rows=rows,
        max_prefill=rows * _MAX_PREFILL // _MAX_ROWS,
        cache_bytes=int(max(available - _step_bytes(size, dtype, rows), 0) * share),
    )


def least_for_sampling(size: ModelSize, dtype: torch.dtype, tokens: int) -> float:
    """The memory beside the weights for which `plan_sampling` holds a sequence of this length."""
    cache = tokens * size.kv_values * dtype.itemsize * (size.layers + 1) / size.layers
    return max(cache * 4 / 3, cache + _step_bytes(size, dtype, _MIN_ROWS))


def cpu_cache_bytes(weight_bytes: int) -> int:
    """The system commits this memory only as it is used, so the budget can be generous."""
    ample = max(4 * 10**9, 4 * weight_bytes)
    return int(min(ample, available_bytes(torch.device("cpu")) / 3))


def require_room(
    source: ModelSource, dtype: torch.dtype, device: torch.device, *, tokens: int
) -> None:
    """Refuse to load a model, unless it fits on the GPU with one sequence of this length."""
    if device.type == "cpu" or hasattr(source.config, "quantization_config"):
        return  # a CPU can swap, and the size of quantised weights depends on the installed kernels
    gc.collect()  # an earlier model may still be there
    size = ModelSize.of(model_without_weights(source))
    available = available_bytes(device)
    weights = size.parameters * dtype.itemsize
    needed = weights + least_for_sampling(size, dtype, tokens)
    if needed <= available:
        return

    remedies = []
    shorter = 1 << tokens.bit_length()
    while shorter >= 256 and weights + least_for_sampling(size, dtype, shorter) > available:
        shorter //= 2
    if shorter >= 256:
        remedies.append(f"a lower --max-tokens, for {shorter:,} tokens with the prompt")
    remedies.append(f"{gigabytes(needed)} to spare")
    precision = str(dtype).removeprefix("torch.")
    raise DoesNotFit(
        f"{source.name} needs {gigabytes(needed)} in {precision}, of which {gigabytes(weights)} "
        f"are weights, and the GPU has {gigabytes(available)} to spare. It would fit with "
        f"{', or with '.join(remedies)}."
    )

"""The fastest that the hardware could run a workload."""

import math
import time

import torch
from transformers import AutoConfig

from cuelab.engines.embedded.hidden import decoder_layers
from cuelab.engines.embedded.layout import find_layout
from cuelab.engines.embedded.weights import empty_model


def _best_seconds(work, device):
    times = []
    for _ in range(20):
        began = time.perf_counter()
        work()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return min(times)


def peak_rate(dtype: str, device: str) -> float:
    """FLOP/s of the CPU's best matrix product, or bytes/s of the GPU's memory."""
    if device == "cuda":
        data = torch.empty(2**30, dtype=torch.uint8, device="cuda")
        return 2 * len(data) / _best_seconds(data.clone, device)
    from cuelab.engines.embedded.cpu.linear import PackedLinear

    x, weight = (torch.randn(n, 512).to(getattr(torch, dtype)) for n in (384, 4096))
    packed, out = PackedLinear(weight, None), torch.empty(384, 4096).numpy()
    products = (lambda: x @ weight.T, lambda: packed.as_float(x, out))
    return 2 * x.numel() * len(weight) / min(_best_seconds(p, device) for p in products)


def limit(model: str, groups: list, rate: float, device: str) -> float:
    """Generated tokens a second, with each distinct prefix computed and read once."""
    skeleton = empty_model(AutoConfig.from_pretrained(model))
    layout = find_layout(skeleton)
    body = sum(weight.numel() for weight in decoder_layers(skeleton).parameters())
    head = skeleton.get_output_embeddings().weight.numel()
    # A recurrent layer reads its matrices for the key, writes them, and reads them for the query.
    recurrence = 3 * sum(math.prod(shape.matrices) for shape in layout.recurrent.values())
    query_features = sum(
        layer.kv_heads * layer.group_size * layer.head_dim for layer in layout.attention.values()
    )
    prefixes = {tuple(prompt[:end]) for prompt, _, _ in groups for end in range(1, len(prompt) + 1)}
    tokens = sum(rollouts * length for _, rollouts, length in groups)
    own = sum(rollouts * length * (length - 1) / 2 for _, rollouts, length in groups)
    if device == "cuda":  # all rollouts in one batch, two bytes a number
        steps = max(length for *_, length in groups)
        weight_bytes = 2 * steps * (body + head)
        kv_bytes = layout.kv_bytes_per_token(torch.bfloat16) * (own + steps * len(prefixes))
        return tokens * rate / (weight_bytes + kv_bytes + 2 * tokens * layout.state_bytes())
    attended = own + sum(map(len, prefixes)) + sum(len(p) * r * n for p, r, n in groups)
    products = (body + recurrence) * (tokens + len(prefixes)) + head * tokens
    return tokens * rate / (2 * (products + 2 * query_features * attended))

"""Make sure that an engine really applies a LoRA adapter.

An engine that finds no module for an adapter's weights may load it without a word, and then answer
as the base model. Only the scores show that. So a short text is scored with and without it.
"""

from collections.abc import Sequence
from pathlib import Path

from cuelab.core.errors import CuelabError
from cuelab.text.tokenizer import Tokenizer

WEIGHTS = "adapter_model.safetensors"
_PROBE = (
    "Ada has 12 apples and buys 3 more. How many does she have now? She has 15, since 12 + 3 = 15."
)
_PROBE_TOKENS = 32


def probe(tokenizer: Tokenizer) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """A prompt and a continuation to score."""
    ids = tuple(tokenizer.encode_prompt(_PROBE))[:_PROBE_TOKENS]
    return ids[:1], ids[1:]


def is_up_projection(key: str) -> bool:
    """These weights start at 0, and an adapter does nothing while they are."""
    return ".lora_B." in key or ".lora_embedding_A" in key


def largest_update(folder: Path) -> float:
    """The largest weight among an adapter's up projections."""
    from safetensors import safe_open

    largest = 0.0
    with safe_open(folder / WEIGHTS, "pt") as file:
        for key in filter(is_up_projection, file.keys()):
            largest = max(largest, float(file.get_tensor(key).abs().max()))
    return largest


def require_effect(
    adapted: Sequence[float], base: Sequence[float], *, adapter: Path, engine: str
) -> None:
    """The scores of the `probe` must differ, for an adapter that is large enough to show."""
    if list(adapted) == list(base):
        raise CuelabError(
            f"{engine} ignores the adapter {adapter}: its scores are those of the base model. "
            "Merge the adapter into the model, or use another engine."
        )

"""How many tokens texts hold, without loading transformers where that can be avoided."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from cuelab.core.errors import CuelabError, first_line
from cuelab.core.hub import hub_errors

TokenCounter = Callable[[Sequence[str]], list[int]]


def _tokenizer_file(name: str) -> Path:
    path = Path(name).expanduser()
    if path.exists():
        return path / "tokenizer.json" if path.is_dir() else path
    from huggingface_hub import errors, hf_hub_download

    with hub_errors(f"the tokenizer {name}"):
        try:
            return Path(hf_hub_download(name, "tokenizer.json"))
        except errors.RemoteEntryNotFoundError:
            return path / "tokenizer.json"


def load_counter(name: str) -> TokenCounter:
    """From a Hub name, a model's folder or a tokenizer.json."""
    from tokenizers import Tokenizer

    file = _tokenizer_file(name)
    try:
        if file.is_file():
            backend: Any = Tokenizer.from_file(str(file))
        else:  # a model that ships only SentencePiece or vocabulary files
            from transformers import AutoTokenizer

            backend = AutoTokenizer.from_pretrained(name, trust_remote_code=False).backend_tokenizer
    except Exception as error:  # tokenizers raises nothing narrower
        raise CuelabError(f"Cannot load the tokenizer {name}: {first_line(error)}") from error
    backend.no_truncation()
    backend.no_padding()
    if not len(backend.encode_batch_fast(["a"], add_special_tokens=False)[0]):
        raise CuelabError(f"{name} holds no tokenizer files.")

    def count(texts: Sequence[str]) -> list[int]:
        whole = [text.encode(errors="replace").decode() for text in texts]  # lone surrogates
        return list(map(len, backend.encode_batch_fast(whole, add_special_tokens=False)))

    return count

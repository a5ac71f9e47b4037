"""Count the tokens of texts with a model's tokenizer.

Importing transformers takes seconds, which is longer than most counts. So the `tokenizers` library
reads tokenizer.json directly, and transformers is used only for a model that lacks that file.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from cuelab.core.errors import CuelabError, first_line
from cuelab.core.hub import hub_errors
from cuelab.text.escapes import valid_unicode

TokenCounter = Callable[[Sequence[str]], list[int]]


def _tokenizer_file(name: str) -> Path | None:
    """The model's tokenizer.json, or None if it has none."""
    path = Path(name).expanduser()
    if path.is_file():
        return path
    if path.exists():
        file = path / "tokenizer.json"
        return file if file.is_file() else None
    from huggingface_hub import errors, hf_hub_download

    with hub_errors(f"the tokenizer {name}"):
        try:
            return Path(hf_hub_download(name, "tokenizer.json"))
        except errors.RemoteEntryNotFoundError:
            return None


def _load_backend(name: str) -> Any:
    from tokenizers import Tokenizer

    file = _tokenizer_file(name)
    try:
        if file:
            return Tokenizer.from_file(str(file))
        # transformers can convert SentencePiece and vocabulary files.
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(name, trust_remote_code=False).backend_tokenizer
    except Exception as error:  # tokenizers raises nothing narrower.
        raise CuelabError(f"Cannot load the tokenizer {name}: {first_line(error)}") from error


def load_counter(name: str) -> TokenCounter:
    """A function that counts tokens. `name` is a Hub name, a model's folder or a tokenizer.json."""
    backend = _load_backend(name)
    backend.no_truncation()
    backend.no_padding()

    def count(texts: Sequence[str]) -> list[int]:
        valid = [valid_unicode(text) for text in texts]
        return list(map(len, backend.encode_batch_fast(valid, add_special_tokens=False)))

    if count(["a"]) == [0]:
        raise CuelabError(f"{name} holds no tokenizer files.")
    return count

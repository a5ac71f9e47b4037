"""Everything about a model that can be known without loading its weights."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from cuelab.core.errors import CuelabError, first_line
from cuelab.core.hub import hub_errors
from cuelab.engines.protocol import EngineInfo
from cuelab.text.tokenizer import Tokenizer

_ADAPTER_CONFIG = "adapter_config.json"
_NO_LIMIT = 2**20  # the context of a model that states none


@dataclass(frozen=True, slots=True)
class ModelSource:
    """All that is known of a model before its weights are loaded."""

    name: str  # of the base model: a Hub name or an absolute path
    commit: str | None  # on the Hub
    adapter: Path | None
    config: Any
    tokenizer: Tokenizer
    info: EngineInfo


@contextmanager
def loading(what: str) -> Iterator[None]:
    """transformers, peft and safetensors report a broken folder through many exception types."""
    with hub_errors(what):
        try:
            yield
        except (CuelabError, MemoryError):
            raise
        except Exception as error:
            raise CuelabError(f"Cannot load {what}: {first_line(error)}") from error


def _digest_files(files: Iterable[Path]) -> str:
    """Of a file over 1 GiB, only 64 KiB in every 2 MiB are read."""
    hashed = hashlib.sha256()
    for path in sorted(files):
        skip = 2**21 - 2**16 if path.stat().st_size > 2**30 else 0
        with path.open("rb") as file:
            while chunk := file.read(2**16):
                hashed.update(chunk)
                file.seek(skip, 1)
    return hashed.hexdigest()[:16]


def _locate(name: str, revision: str | None) -> tuple[Path, str | None]:
    """The folder that holds a model's or adapter's config, and its commit if from the Hub."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    folder = Path(name).expanduser()
    if folder.is_dir():
        if not any((folder / file).is_file() for file in ("config.json", _ADAPTER_CONFIG)):
            message = f"{name} holds no config.json or {_ADAPTER_CONFIG}: not a model."
            if last := max(folder.glob("checkpoints/step-*"), default=None):
                message += f" Give one of its checkpoints, such as {last}."
            raise CuelabError(message)
        return folder.resolve(), None
    if folder.exists() or name.startswith((".", "/", "~")):
        raise CuelabError(f"{name} is not a folder. Give a model's folder or its Hub name.")
    with hub_errors(f"the model {name}"):
        try:
            file = hf_hub_download(name, "config.json", revision=revision)
        except EntryNotFoundError:
            file = hf_hub_download(name, _ADAPTER_CONFIG, revision=revision)
    return Path(file).parent, Path(file).parent.name


def _adapter_files(name: str, folder: Path, commit: str | None) -> dict[str, Any]:
    """Fetch an adapter if it is on the Hub, and return its config."""
    from huggingface_hub import snapshot_download

    with loading(f"the adapter {name}"):
        if commit:
            snapshot_download(
                name,
                revision=commit,
                allow_patterns=["adapter_*", "*token*", "*.jinja", "cuelab-*"],
            )
        config: dict[str, Any] = json.loads((folder / _ADAPTER_CONFIG).read_bytes())
    if config.get("peft_type") != "LORA":
        raise CuelabError(f"{name} is a {config.get('peft_type')} adapter; only LoRA is supported.")
    if not any(folder.glob("adapter_model.*")):
        raise CuelabError(f"{name} holds no adapter_model.safetensors.")
    return config


def _require_decoder(name: str, config: Any) -> None:
    from cuelab.engines.internals.transformers_internals import is_decoder_only

    if not is_decoder_only(config):
        raise CuelabError(
            f"{name} is a {config.model_type} model. cuelab needs a decoder-only language model."
        )


def context_length(config: Any) -> int:
    text = config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this length the model rotates every position differently, so no cache is exact.
        return int(rope["original_max_position_embeddings"])
    limit = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    if limit and rope.get("rope_type") == "yarn" and rope.get("factor"):
        limit = max(limit, rope.get("original_max_position_embeddings", limit) * rope["factor"])
    return int(limit or _NO_LIMIT)


def _named_end_ids(*configs: Any) -> tuple[int, ...]:
    found: set[int] = set()
    for config in configs:
        named = getattr(config, "eos_token_id", None)
        if isinstance(named, int):
            named = [named]
        found.update(named or ())
    return tuple(sorted(found))


def end_ids(tokenizer: Tokenizer, *configs: Any) -> tuple[int, ...]:
    """Every token that any of the files calls the end; Qwen's base models name two."""
    found = set(_named_end_ids(tokenizer.backend, *configs))
    ends_turn = tokenizer.encode("<|im_end|>")
    if len(ends_turn) == 1 and ends_turn[0] in tokenizer.special_ids:
        found.add(ends_turn[0])
    return tuple(sorted(found))


def _weights_digest(folder: Path) -> str:
    weights = [*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")]
    return _digest_files([folder / "config.json", *weights])


def _base_of(adapter: Path, named: str) -> str:
    """An adapter names its base by an absolute path, which is lost if the two move together.

    A checkpoint of `cuelab train` knows its base's digest, so the base is looked for nearby.
    """
    if not Path(named).is_absolute() or Path(named).is_dir():
        return named
    manifest = adapter.parent.parent / "manifest.json"
    if manifest.is_file():
        wanted = json.loads(manifest.read_bytes()).get("settings", {}).get("revision")
        parts = Path(named).parts
        for parent, length in product(adapter.parents, range(1, len(parts))):
            folder = parent.joinpath(*parts[-length:])
            if (folder / "config.json").is_file() and _weights_digest(folder) == wanted:
                return str(folder)
    raise CuelabError(
        f"The base model of {adapter} is no longer at {named}. Give it, with --adapter {adapter}."
    )


def find_model(model: str, adapter: str | None = None, revision: str | None = None) -> ModelSource:
    folder, commit = _locate(model, revision)
    adapter_folder = None
    if adapter is not None:
        adapter_folder, adapter_commit = _locate(adapter, None)
        _adapter_files(adapter, adapter_folder, adapter_commit)
    elif (folder / _ADAPTER_CONFIG).is_file() and not (folder / "config.json").is_file():
        settings = _adapter_files(model, folder, commit)
        adapter_folder = folder
        if not settings.get("base_model_name_or_path"):
            raise CuelabError(f"{model} names no base model. Give that, with --adapter {model}.")
        model = _base_of(adapter_folder, settings["base_model_name_or_path"])
        folder, commit = _locate(model, settings.get("revision"))
    name = model if commit else str(folder)

    from transformers import AutoConfig, AutoTokenizer, GenerationConfig

    options: dict[str, Any] = {"revision": commit, "trust_remote_code": False}
    with loading(f"the model {model}"):
        config = AutoConfig.from_pretrained(name, **options)
        _require_decoder(model, config)
        own = adapter_folder and (adapter_folder / "tokenizer_config.json").is_file()
        tokenizer = Tokenizer(
            AutoTokenizer.from_pretrained(adapter_folder if own else name, **options)
        )
        if not tokenizer.encode("a") or len(tokenizer) <= len(tokenizer.special_ids):
            raise CuelabError(f"{model} holds no tokenizer files.")
        try:
            generation = GenerationConfig.from_pretrained(name, revision=commit)
        except OSError:
            generation = None
    info = EngineInfo(
        model=name,
        revision=commit or _weights_digest(folder),
        adapter=_digest_files(adapter_folder.glob("adapter_*.*")) if adapter_folder else None,
        context=context_length(config),
        end_ids=end_ids(tokenizer, config.get_text_config(), generation),
        has_files=True,
        adapter_folder=str(adapter_folder) if adapter_folder else None,
        model_end_ids=_named_end_ids(config.get_text_config(), generation),
    )
    return ModelSource(name, commit, adapter_folder, config, tokenizer, info)

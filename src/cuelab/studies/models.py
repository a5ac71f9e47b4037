"""Studies of several models or logs: how each is named, and which problems any was trained on."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from cuelab.core.errors import CuelabError
from cuelab.engines import Engine
from cuelab.engines.load import Model, is_engine
from cuelab.evaluation.seen import training_history
from cuelab.io.files import suffix_of
from cuelab.io.records import READERS
from cuelab.runs.run import folder_name
from cuelab.traces.formats import PLAIN_TEXT
from cuelab.traces.sources import split_name


def is_model(source: Model) -> bool:
    """As opposed to a run or logs."""
    if not isinstance(source, str | os.PathLike):
        return True
    path = Path(source).expanduser()
    if path.exists():
        return any((path / name).is_file() for name in ("config.json", "adapter_config.json"))
    is_log = suffix_of(path) in (*READERS, *PLAIN_TEXT, ".eval") or "*" in str(path)
    return not is_log and not path.is_absolute() and len(path.parts) <= 2


def describe(model: Model) -> str:
    if isinstance(model, str | os.PathLike):
        return os.fspath(model)
    return model.info.adapter_folder or model.info.model


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _named_entries(entries: list[Model]) -> list[tuple[str, Model]]:
    pairs: list[tuple[str, Model]] = []
    for entry in entries:
        name, source = split_name(describe(entry))
        taken = dict(pairs)
        if source == describe(entry) and name in taken:  # two paths end alike, by chance
            name = source if source not in taken else f"{name} {len(pairs) + 1}"
        pairs.append((name, entry if is_engine(entry) else source))
    return pairs


def named(given: Any) -> dict[str, list[Model]]:
    """From a mapping, or from entries that may be NAME=SOURCE. A name may have several sources."""
    if isinstance(given, Mapping):
        stages = {str(name): _as_list(value) for name, value in given.items()}
    else:
        stages = {}
        for name, model in _named_entries(_as_list(given)):
            stages.setdefault(name, []).append(model)
    if len({folder_name([name]).lower() for name in stages}) < len(stages):
        raise CuelabError(f"Two of the names {', '.join(stages)} are too alike to tell apart.")
    return stages


def trained_on(engines: Iterable[Engine]) -> frozenset[str]:
    """Compared models answer the same problems, so all leave out what any was trained on."""
    return frozenset().union(*(training_history(engine.info).problems for engine in engines))

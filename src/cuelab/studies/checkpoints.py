"""Studies of several models: how each is named, opened and let go, and where its runs lie."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from cuelab.core.errors import CuelabError
from cuelab.engines.load import Model, is_engine
from cuelab.evaluation.options import Options
from cuelab.io.files import suffix_of
from cuelab.io.records import READERS
from cuelab.runs.run import Run, default_folder, folder_name, invocation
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
    return os.fspath(model) if isinstance(model, str | os.PathLike) else model.info.model


def named(given: Any) -> dict[str, list[Model]]:
    """From a mapping, or from entries that may be NAME=SOURCE. A name may have several sources."""
    pairs: list[tuple[str, Model]] = []
    if isinstance(given, Mapping):
        for name, value in given.items():
            pairs += [
                (str(name), v) for v in (value if isinstance(value, list | tuple) else [value])
            ]
    else:
        for entry in given if isinstance(given, list | tuple) else [given]:
            name, source = split_name(describe(entry))
            if source == describe(entry) and name in dict(pairs):  # the same last part, by chance
                name = source if source not in dict(pairs) else f"{name} {len(pairs) + 1}"
            pairs.append((name, entry if is_engine(entry) else source))
    stages: dict[str, list[Model]] = {}
    for name, model in pairs:
        stages.setdefault(name, []).append(model)
    if len({folder_name([name]).lower() for name in stages}) < len(stages):
        raise CuelabError(f"Two of the names {', '.join(stages)} are too alike to tell apart.")
    return stages


@contextmanager
def study_folder(
    command: str, names: Sequence[str], options: Options, *more: Any, **fixed: Any
) -> Iterator[Run]:
    """A run that holds a study's results. Its rollouts are in runs inside it, each of which
    guards its own settings."""
    identity = [repr(options), *more]
    path = Path(options.out or default_folder([command, *names], identity)).expanduser()
    with Run.open(path, {"command": command, **fixed}) as run:
        run.clear_result()
        run.update(invocation=invocation())
        yield run

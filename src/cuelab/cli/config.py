"""`--config FILE`: a command's options from a YAML, TOML or JSON file.

A key is an option's name without its dashes, and takes what that option takes. A file that the
command reads is looked for beside the config first, and then in the working directory. `out` is
always relative to the config, so one config means one run wherever it is started.
"""

import glob
import inspect
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args, get_origin

import msgspec

from cuelab.cli.options import members, typed_as
from cuelab.core.errors import CuelabError, did_you_mean
from cuelab.core.settings import config_key, split_annotation
from cuelab.io.documents import parse_document
from cuelab.io.files import is_url
from cuelab.runs.config import COMMAND, CONFIG, LOOK_IN, MISSING

# Options that may name a file, though their type does not say so.
_ALSO_FILES = ("example", "examples", "grader", "prompt", "reward", "template", "tokenizer")
# In these, a bare word such as `chat` is one of cuelab's names, whatever the folder holds.
_NAMES_FIRST = (*set(_ALSO_FILES) - {"tokenizer"}, "task", "confirm-task", "transfer")
_LOCATION = re.compile(r"(?P<label>judge:|[^=/]+=)?(?P<path>.+?)(?P<name>:[A-Za-z_]\w*)?")


@dataclass(frozen=True, kw_only=True)
class Config:
    """A config as it was read. `missing` says why a run could not store some options."""

    path: Path
    command: str | None
    options: dict[str, Any]
    missing: dict[str, str]
    look_in: Path


def _from_here(path: Path) -> str:
    """Relative to the working directory if it lies inside it."""
    whole = Path(os.path.abspath(path))  # noqa: PTH100  (a link must keep its own name)
    if whole.is_relative_to(Path.cwd()):
        return str(whole.relative_to(Path.cwd()))
    return str(whole)


def read_config(location: str) -> Config:
    """From a file, or from the folder of a run."""
    path = Path(location).expanduser()
    if path.is_dir():
        path /= CONFIG
    document = parse_document(path)
    if not isinstance(document, dict):
        raise CuelabError(f"{path} must map options to values, as in `task: gsm8k`.")
    options: dict[str, Any] = {}
    for name, value in document.items():
        key = str(name).removeprefix("--").replace("_", "-")
        if key in options:
            raise CuelabError(f"{path} gives {key} twice.")
        options[key] = value
    try:
        command = msgspec.convert(options.pop(COMMAND, None), str | None)
        missing = msgspec.convert(options.pop(MISSING, None) or {}, dict[str, str])
        look_in = msgspec.convert(options.pop(LOOK_IN, "."), str)
    except msgspec.ValidationError as error:
        raise CuelabError(f"{path}: in {COMMAND}, {LOOK_IN} or {MISSING}: {error}.") from error
    return Config(
        path=path,
        command=command,
        options=options,
        missing=missing,
        look_in=path.resolve().parent / Path(look_in).expanduser(),
    )


def _existing(folder: Path, relative: str) -> str | None:
    if is_url(relative) or relative.startswith("~") or os.path.isabs(relative):  # noqa: PTH117
        return None
    # Unlike those of pathlib, these two take any text, however long.
    exists = os.path.exists(folder / relative)  # noqa: PTH110
    if exists or ("*" in relative and glob.glob(relative, root_dir=folder, recursive=True)):  # noqa: PTH207
        return _from_here(folder / relative)
    return None


def _located(text: str, key: str, folder: Path) -> str:
    """A path, NAME=PATH, judge:PATH, file.py:name or module:name, as seen from here."""
    if key in _NAMES_FIRST and not re.search(r"[./:]", text):
        return text
    if found := _existing(folder, text):
        return found
    parts = _LOCATION.fullmatch(text)
    if not parts:
        return text
    found = _existing(folder, parts["path"])
    if parts["name"]:
        found = _existing(folder, parts["path"] + ".py") or found
    if not found:
        return text
    return f"{parts['label'] or ''}{found}{parts['name'] or ''}"


def _with_paths(value: Any, key: str, folder: Path) -> Any:
    if isinstance(value, str):
        return _located(value, key, folder)
    if isinstance(value, list | tuple):
        return type(value)(_with_paths(entry, key, folder) for entry in value)
    if not isinstance(value, dict):
        return value
    located = dict(value)
    for name, entry in value.items():
        if key != "conditions":
            located[name] = _with_paths(entry, key, folder)
        elif name in _ALSO_FILES and isinstance(entry, str):
            located[name] = _located(entry, name, folder)
        elif name in _ALSO_FILES and isinstance(entry, list):  # of files, or of whole examples
            located[name] = [_with_paths(example, key, folder) for example in entry]
    return located


def _config_type(parameter: inspect.Parameter) -> Any:
    """What the command line takes, and the lists and mappings that only a file can write."""
    annotation, option = split_annotation(parameter)
    if option.pairs:
        return dict[str, Any] | tuple[str, ...]
    if option.lines:
        return str | tuple[str, ...]
    if parameter.name == "conditions":
        return tuple[str | dict[str, Any], ...]
    typed = tuple[str, ...] if option.several else typed_as(annotation, option)
    if option.cue and typed == tuple[str, ...]:
        return tuple[str | None, ...]  # a search with no gain has None for its cue
    if any(get_origin(member) is Mapping for member in members(annotation)):
        return typed | dict[str, str | tuple[str, ...]]
    return typed


def _checked(value: Any, parameter: inspect.Parameter, where: str) -> Any:
    wanted = _config_type(parameter)
    if value is None:
        if parameter.default is None or type(None) in members(split_annotation(parameter)[0]):
            return None
        raise CuelabError(f"{where} has no value. Give one, or leave the line out.")
    takes_several = any(Ellipsis in get_args(member) for member in members(wanted))
    takes_it_whole = str in members(wanted) or (
        isinstance(value, dict) and any(get_origin(member) is dict for member in members(wanted))
    )
    if takes_several and not isinstance(value, list) and not takes_it_whole:
        value = [value]
    try:
        # It is lax because YAML reads 1e-5 as text.
        return msgspec.convert(value, wanted, strict=False)
    except msgspec.ValidationError as error:
        advice = " Put text in quotes." if "Expected `str" in str(error) else ""
        raise CuelabError(f"{where}: {error}.{advice}") from error


def config_values(
    config: Config, command: str, parameters: Mapping[str, inspect.Parameter]
) -> dict[str, Any]:
    """By the parameters' names, as if they had been typed in the working directory."""
    if config.command not in (None, command):
        raise CuelabError(f"{config.path} is for `cuelab {config.command}`, not `{command}`.")
    by_key = {name.replace("_", "-"): parameter for name, parameter in parameters.items()}
    by_key |= {config_key(parameter): parameter for parameter in parameters.values()}
    look_in = config.look_in.resolve()
    values = {}
    for given, value in config.options.items():
        if given not in by_key:
            raise CuelabError(
                f"{config.path}: `cuelab {command}` has no option {given!r}. "
                f"{did_you_mean(given, by_key)}See `cuelab {command} --help`."
            )
        parameter = by_key[given]
        key = config_key(parameter)
        if parameter.name in values:
            raise CuelabError(f"{config.path} gives {key} twice.")
        value = _checked(value, parameter, f"{config.path}: {given}")
        annotation, option = split_annotation(parameter)
        names_files = "PathLike" in repr(annotation) or option.lines or key in _ALSO_FILES
        if key == "out":
            if value and not is_url(value):
                value = _from_here(config.path.parent / Path(value).expanduser())
        elif option.lines and not isinstance(value, str):
            pass  # the lines themselves
        elif names_files and look_in != Path.cwd():
            value = _with_paths(value, key, look_in)
        values[parameter.name] = value
    return values

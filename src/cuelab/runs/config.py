"""The config that a run stores: the call that made it, in the form that `--config` reads.

It is worked out from the public function's signature, so a new option needs nothing here. Only the
arguments that were given are written. One that a file cannot hold, such as an object in memory or
a secret, is listed under `missing`, and `--config` then insists on being given it.
"""

import inspect
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import fields
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import msgspec

from cuelab.core.calls import LOADERS, Call, command_name, origin_of
from cuelab.core.conditions import Condition
from cuelab.core.secrets import holds_secret
from cuelab.core.settings import Settings, config_key, parameters_of, split_annotation
from cuelab.runs.manifest import encode_condition
from cuelab.text.escapes import escape

CONFIG = "config.yaml"
# The keys that are not options.
COMMAND = "command"
LOOK_IN = "look-in"
MISSING = "missing"

_HEADER = """\
# To repeat this run: cuelab --config THIS_FILE --out NEW_FOLDER
# An option that is not here has its default. This is from cuelab {version}.
"""
_ABOUT_MISSING = "# These could not be written down. Give them as options, or add them above.\n"


class _Unwritable(Exception):
    """Its message says what the value was."""


def _entries(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return list(value.values())
    if isinstance(value, list | tuple):
        return list(value)
    return [value]


def _loading_call(value: Any, call: Call) -> Call | None:
    """The call of `load_task` or `load_engine` that made this, if it can be repeated from here."""
    origin = origin_of(value)
    if origin is None or origin.working_directory != call.working_directory:
        return None
    return origin


def _loading_options(origin: Call | None) -> dict[str, Any]:
    """Its arguments after the first, which says what to load."""
    if origin is None:
        return {}
    _source, *options = origin.arguments.items()
    return {name: value for name, value in options if value is not None}


def _takes_options_of(loader: str, parameter: inspect.Parameter) -> bool:
    """Whether, on the command line, options such as --grader or --dtype apply to its value."""
    annotation, option = split_annotation(parameter)
    if loader == "load_task":
        return option.task
    return re.search(r"\.Engine\b", repr(annotation)) is not None


def _import_path(code: Any) -> str:
    """Of a class or function. The main script would run again if it were imported."""
    name = getattr(code, "__qualname__", type(code).__name__)
    module = sys.modules.get(getattr(code, "__module__", ""))
    file = getattr(module, "__file__", None)
    if (
        not module
        or not file
        or module.__name__ == "__main__"
        or vars(module).get(name) is not code
    ):
        raise _Unwritable(f"{name}, which was defined in a script, a notebook or a function")
    if module.__package__:
        return f"{module.__name__}:{name}"
    path = Path(file)
    if path.is_relative_to(Path.cwd()):
        path = path.relative_to(Path.cwd())
    return f"{path}:{name}"


def _plain(value: Any) -> Any:
    """As YAML holds it."""
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str | os.PathLike):
        return str.__str__(os.fspath(value))  # which makes a plain string of a subclass's
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real):
        return float(value)
    if isinstance(value, Condition):
        try:
            return _plain(encode_condition(value))
        except (TypeError, msgspec.EncodeError) as error:
            raise _Unwritable("a condition that holds a Python object") from error
    if isinstance(value, Mapping):
        return {str(name): _plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    raise _Unwritable(f"an object of type {type(value).__name__}, which was made in Python")


class _Writer:
    """Turns one call's arguments into options, and into a list of those that are missing."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._parameters: dict[str, inspect.Parameter] = {
            parameter.name: parameter
            for parameter in call.function.parameters  # type: ignore[attr-defined]
        }
        self.options: dict[str, Any] = {}
        self.missing: dict[str, str] = {}
        self._loader_options: dict[str, dict[str, Any]] = {}
        for loader in LOADERS:
            if (shared := self._shared_options(loader)) is not None:
                self._loader_options[loader] = shared

        for name, value in call.arguments.items():
            self._add(self._parameters[name], value)
        for shared in self._loader_options.values():
            for name, value in shared.items():
                unknown = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY)
                self._add(self._parameters.get(name, unknown), value)

    def _shared_options(self, loader: str) -> dict[str, Any] | None:
        """The options that loaded the call's tasks, or its engines. A config has one set of each.

        None if they differ from each other, or from those of the call itself.
        """
        found = []
        for name, value in self._call.arguments.items():
            if value is None or not _takes_options_of(loader, self._parameters[name]):
                continue
            for entry in _entries(value):
                found.append(_loading_options(_loading_call(entry, self._call)))
        if not found:
            return {}
        first = found[0]
        if any(options != first for options in found):
            return None
        if any(self._call.arguments.get(name, value) != value for name, value in first.items()):
            return None
        return first

    def _written(self, value: Any, parameter: inspect.Parameter) -> Any:
        annotation, option = split_annotation(parameter)
        if isinstance(value, list | tuple):
            return [self._written(entry, parameter) for entry in value]
        if isinstance(value, Mapping):
            return {str(k): self._written(item, parameter) for k, item in value.items()}
        if origin := _loading_call(value, self._call):
            source = next(iter(origin.arguments.values()))
            loader = origin.function.__name__
            is_shared = loader in self._loader_options and _takes_options_of(loader, parameter)
            if _loading_options(origin) and not is_shared:
                raise _Unwritable("one of several that were loaded with different options")
            return self._written(source, parameter)
        if isinstance(value, type) or (callable(value) and "Callable" in repr(annotation)):
            return _import_path(value)
        if option.cue and isinstance(value, str) and "\\" in value:
            return escape(value)
        if option.cue and isinstance(value, Condition):
            raise _Unwritable("a list of conditions, which belong under `conditions`")
        return _plain(value)

    def _add(self, parameter: inspect.Parameter, value: Any) -> None:
        key = config_key(parameter)
        if key == "out":  # a repeat is a new run
            return
        if isinstance(value, Settings):
            self._add_fields(parameter, value)
            return
        if value is None and parameter.default is None and "preset" not in self._call.arguments:
            return
        try:
            if split_annotation(parameter)[1].hidden:
                if value is parameter.default:
                    return
                raise _Unwritable("an argument that only Python can give")
            written = self._written(value, parameter)
            if holds_secret(written):
                raise _Unwritable("a value with a password or key in it, which is never stored")
            self.options[key] = written
        except _Unwritable as error:
            self.missing[key] = str(error)

    def _add_fields(self, parameter: inspect.Parameter, settings: Settings) -> None:
        """On the command line, each field of a settings object is an option."""
        is_offered = all(entry.name in self._parameters for entry in fields(settings))
        if split_annotation(parameter)[1].hidden and not is_offered:
            self.missing[config_key(parameter)] = "an argument that only Python can give"
            return
        for own in parameters_of(type(settings)):
            value = getattr(settings, own.name)
            if value != own.default and own.name not in self._call.arguments:
                self._add(own, value)


def _as_yaml(values: Mapping[str, Any]) -> str:
    import yaml

    class Dumper(yaml.SafeDumper):
        """Writes a newline or a space at either end in double quotes, where it can be seen."""

        def represent_str(self, data: str) -> Any:
            is_plain = data.isprintable() and data == data.strip()
            return self.represent_scalar("tag:yaml.org,2002:str", data, None if is_plain else '"')

    Dumper.add_representer(str, Dumper.represent_str)
    return yaml.dump(dict(values), Dumper=Dumper, sort_keys=False, allow_unicode=True, width=10**6)


def config_text(call: Call, folder: Path, *, command: str, version: str) -> str:
    """For the run in `folder`. Paths stay as they were given, and `look-in` says from where."""
    writer = _Writer(call)
    look_in = str(call.working_directory)
    if folder.resolve().is_relative_to(call.working_directory):  # then the two may move together
        look_in = os.path.relpath(call.working_directory, folder.resolve())
    values = {COMMAND: command_name(call.function) or command, **writer.options, LOOK_IN: look_in}
    text = _HEADER.format(version=version) + _as_yaml(values)
    if writer.missing:
        text += _ABOUT_MISSING + _as_yaml({MISSING: writer.missing})
    return text

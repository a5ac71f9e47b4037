"""Remembers how the library's public functions were called, so that a run can store its config.

`@public` notes two things. One is the outermost call that is in progress. The other is the call
that made each task and engine, since a config can name such an object only by repeating that call.
"""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

LOADERS = ("load_task", "load_engine")


@dataclass(kw_only=True)
class Call:
    """`arguments` are only those that were given, by name. `run` is the folder that it made."""

    function: Callable[..., Any]
    arguments: dict[str, Any]
    working_directory: Path = field(default_factory=Path.cwd)
    run: Path | None = None


_outermost: ContextVar[Call | None] = ContextVar("outermost", default=None)
_origins: dict[int, Call] = {}  # by the id of what the call returned
_command_names: dict[Callable[..., Any], str] = {}


def current_call() -> Call | None:
    """The user's own call. Those that it makes in turn are part of it."""
    return _outermost.get()


@contextmanager
def calling(call: Call) -> Iterator[None]:
    token = _outermost.set(current_call() or call)
    try:
        yield
    finally:
        _outermost.reset(token)


def note_origin(made: object, call: Call) -> None:
    """It is forgotten with the object. A call that only hands an object back did not make it."""
    if id(made) in _origins or any(made is given for given in call.arguments.values()):
        return
    weakref.finalize(made, _origins.pop, id(made), None)
    _origins[id(made)] = call


def origin_of(made: object) -> Call | None:
    return _origins.get(id(made))


def name_commands(commands: Mapping[str, Callable[..., Any]]) -> None:
    for name, function in commands.items():
        _command_names[function] = name


def command_name(function: Callable[..., Any]) -> str | None:
    return _command_names.get(function)

"""The user's own code: import it as `module:name` or `file.py:name`, and tell when it changes."""

import dis
import importlib
import inspect
import re
import runpy
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePath
from types import CodeType, FunctionType, MethodType
from typing import Any

from cuelab.core.errors import CuelabError, first_line
from cuelab.core.hashing import digest


def names_code(typed: str) -> bool:
    return not Path(typed).exists() and re.search(r".:[A-Za-z_]\w*$", typed) is not None


def import_named(reference: str, what: str) -> Any:
    """The current folder is searched, as by `python -m`. `what` is for messages: "the task"."""
    location, _, name = reference.rpartition(":")
    sys.path.insert(0, str(Path.cwd()))
    try:
        if location.endswith(".py"):
            names = runpy.run_path(location)
        else:
            names = vars(importlib.import_module(location))
    except (ImportError, OSError, SyntaxError, ValueError) as error:
        raise CuelabError(f"Cannot import {what} {reference}: {first_line(error)}") from error
    finally:
        sys.path.remove(str(Path.cwd()))
    if name not in names:
        raise CuelabError(f"{location} defines no {name}.")
    return names[name]


def with_absolute_path(reference: str) -> str:
    """So that another process finds `file.py:name` from any folder."""
    location, _, name = reference.rpartition(":")
    if location.endswith(".py"):
        return f"{Path(location).resolve()}:{name}"
    return reference


_MUTATORS = frozenset("append extend add update pop insert setdefault clear remove write".split())
_PLAIN = (bool, int, float, complex, str, bytes, type(None), PurePath, re.Pattern)
_DEEPEST = 8


def _code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_objects(constant)


def _written_names(code: CodeType) -> set[str]:
    """The outer variables that code assigns or adds to. They are its state, not its definition."""
    written = set()
    for inner in _code_objects(code):
        steps = list(dis.get_instructions(inner))
        for index, step in enumerate(steps):
            following = steps[index + 1 : index + 3]
            is_loaded = step.opname in ("LOAD_GLOBAL", "LOAD_DEREF") and len(following) == 2
            is_changed = is_loaded and (
                (isinstance(following[0].argval, str) and following[0].argval in _MUTATORS)
                or following[1].opname in ("STORE_SUBSCR", "COPY")
            )
            if is_changed or step.opname in ("STORE_GLOBAL", "STORE_DEREF"):
                written.add(step.argval)
    return written


def _is_installed(value: Any) -> bool:
    module = value if inspect.ismodule(value) else inspect.getmodule(value)
    if module is None or module.__name__ == "__main__":
        return False
    file = getattr(module, "__file__", None)
    return file is None or "-packages" in file or file.startswith(sys.base_prefix)


def _describe_function(function: FunctionType, seen: list[Any]) -> Any:
    code = function.__code__
    outer = dict(function.__globals__)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # a variable that has no value yet
            outer[name] = cell.cell_contents
    bodies = []
    used = set(code.co_freevars)
    for inner in _code_objects(code):
        constants = [c for c in inner.co_consts if not isinstance(c, CodeType)]
        bodies.append([inner.co_code.hex(), inner.co_names, _describe(constants, seen)])
        used.update(inner.co_names)
    read = {name: outer[name] for name in used - _written_names(code) if name in outer}
    return [bodies, _describe([function.__defaults__, function.__kwdefaults__, read], seen)]


def _describe(value: Any, seen: list[Any]) -> Any:
    """`seen` holds the objects that this one lies within."""
    if isinstance(value, _PLAIN):
        return repr(value)
    if len(seen) > _DEEPEST or any(value is outer for outer in seen):
        return None
    seen = [*seen, value]
    if isinstance(value, dict):
        return sorted([repr(key), _describe(item, seen)] for key, item in value.items())
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if isinstance(value, list | tuple):
        return [_describe(item, seen) for item in value]
    if isinstance(value, partial):
        return _describe([value.func, value.args, value.keywords], seen)
    if isinstance(value, MethodType):
        return _describe([value.__func__, value.__self__], seen)
    if hasattr(value, "__wrapped__") and not isinstance(value, FunctionType):
        return _describe(value.__wrapped__, seen)
    is_named = inspect.ismodule(value) or inspect.isclass(value) or inspect.isroutine(value)
    if _is_installed(value if is_named else type(value)):
        return getattr(value, "__name__", type(value).__name__)
    if isinstance(value, FunctionType):
        return _describe_function(value, seen)
    members = {k: v for k, v in getattr(value, "__dict__", {}).items() if not k.startswith("__")}
    if inspect.isclass(value):
        return _describe([members, vars(value).get("__call__")], seen)
    return _describe(members if is_named else [type(value), members], seen)


def code_digest(function: Callable[..., Any]) -> str:
    """Changes with the function's code, and with the constants, arguments and helpers that it uses.

    Installed libraries count by their names, and files that the function reads do not count.
    """
    return digest(_describe(function, []))

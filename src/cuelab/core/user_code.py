"""Import a class or function of the user's, named as `module:name` or `file.py:name`."""

import importlib
import re
import runpy
import sys
from pathlib import Path
from typing import Any

from cuelab.core.errors import CuelabError, first_line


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

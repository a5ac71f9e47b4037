"""Turn a function that returns a result into a command that prints it."""

import inspect
import json
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import wraps
from typing import Annotated, Any

from cyclopts import Parameter
from rich.console import Console

from cuelab.report.display import render
from cuelab.report.page.build import VIEWS

Function = Callable[..., Any]
_JSON = inspect.Parameter(
    "as_json",
    inspect.Parameter.KEYWORD_ONLY,
    default=False,
    annotation=Annotated[
        bool, Parameter(name="--json", help="Print one JSON object and nothing else.")
    ],
)


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Standard output is for the result. vLLM's processes and users' tasks print there too."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)


def _show(result: Any, as_json: bool) -> None:
    if as_json:
        print(json.dumps(result.to_dict()))
        return
    Console(width=None if sys.stdout.isatty() else 100).print(render(result), crop=False)
    if type(result) in VIEWS and (folder := getattr(result, "run", None)):
        print(f"To explore it: cuelab report {shlex.quote(folder)} --open")


def _parameters(function: Function, mirrored: Function) -> list[inspect.Parameter]:
    """In the order of the docstring, and then the groups of options."""
    theirs, own = (inspect.signature(f).parameters for f in (mirrored, function))
    documented = re.findall(r"^    (\w+): ", inspect.getdoc(function) or "", re.MULTILINE)
    found = [
        own.get(name) or theirs[name].replace(kind=_JSON.kind)
        for name in dict.fromkeys([*documented, *own])
    ]
    return sorted((p for p in found if p.kind != p.VAR_KEYWORD), key=lambda p: p.kind)


def command(mirrored: Function) -> Callable[[Function], Function]:
    """An option that the docstring lists and the function does not declare has the type and the
    default of the library's `mirrored`, and reaches the function among its `**rest`."""

    def decorate(function: Function) -> Function:
        parameters = [*_parameters(function, mirrored), _JSON]

        @wraps(function)
        def run(*arguments: Any, as_json: bool = False, **options: Any) -> None:
            with _stdout_to_stderr():
                result = function(*arguments, **options)
            if result is not None:  # as it is in a launch's further processes
                _show(result, as_json)

        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run

    return decorate

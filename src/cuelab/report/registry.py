"""Finds the view of a result, and the type of the result that a run stores.

There is no list of views. Each module in `cuelab.report.views` is imported on first use, and its
functions register themselves with `@view`.
"""

import inspect
import pkgutil
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any, TypeVar

import msgspec

from cuelab.core.errors import CuelabError
from cuelab.core.types import Result
from cuelab.report import views
from cuelab.report.blocks import View
from cuelab.report.context import Context
from cuelab.runs.run import RESULT, Run

ViewFunction = TypeVar("ViewFunction", bound=Callable[[Any, Context], View])

_views: dict[type[Result], Callable[[Any, Context], View]] = {}
_stored_types: dict[str, type[Result]] = {}  # by command


def view(*commands: str) -> Callable[[ViewFunction], ViewFunction]:
    """Make a function the view of the type of its `result` parameter.

    `commands` are those whose runs store such a result, for `cuelab report` to load.
    """

    def register(function: ViewFunction) -> ViewFunction:
        result_type = inspect.get_annotations(function)["result"]
        _views[result_type] = function
        for command in commands:
            _stored_types[command] = result_type
        return function

    return register


@cache
def _import_views() -> None:
    for module in pkgutil.iter_modules(views.__path__):
        import_module(f"{views.__name__}.{module.name}")


def view_of(result: Result, context: Context) -> View:
    _import_views()
    return _views[type(result)](result, context)


def folder_of(result: Result) -> str | None:
    """The run that stores this result, if it is of a type that runs store."""
    _import_views()
    if type(result) not in _stored_types.values():
        return None
    return getattr(result, "run", None)


def stored_result(run: Run) -> Result | None:
    """None if the run is not finished."""
    _import_views()
    if run.command not in _stored_types:
        raise CuelabError(
            f"{run.path} was made by `{run.command}`, which this cuelab cannot show. Upgrade it."
        )
    if not run.is_finished:
        return None
    try:
        return msgspec.convert(
            run.result(), _stored_types[run.command], str_keys=True, strict=False
        )
    except msgspec.ValidationError as error:
        raise CuelabError(f"{run.path / RESULT} is damaged: {error}.") from error

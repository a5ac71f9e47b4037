"""How a library function's parameter is typed on the command line, and how it is read back.

The library takes engines, tasks, lists and mappings. On the command line each of those is a name,
a repeated option or NAME=VALUE. A parameter's annotation and its `Option` say which.
"""

import inspect
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from cyclopts import Group, Parameter

from cuelab.core.errors import CuelabError
from cuelab.core.settings import Option, Settings, config_key, setting, split_annotation
from cuelab.evaluation.tasks import load_task
from cuelab.io.files import read_lines
from cuelab.text.escapes import unescape

_LATE_GROUPS = ("Prompt and sampling", "Reading a task's file", "Fields of a log", "Engine")


@dataclass(frozen=True, kw_only=True)
class TaskSettings(Settings):
    """Reading a task's file.

    In Python, these are arguments of `load_task`.
    """

    problem_column: str | None = setting(
        None,
        "The column that holds the problems, if cuelab does not find it. Write a.b for a nested "
        "field.",
    )
    answer_column: str | None = setting(None, "The column that holds the reference answers.")
    choices_column: str | None = setting(
        None, "The column that holds the options, for multiple choice."
    )
    grader: str | None = setting(
        None,
        "How to compare an answer with its reference: number, math, choice, label, text, "
        "countdown, code or judge:MODEL_OR_URL. By default it is inferred from the references.",
    )


def members(annotation: Any) -> Iterator[Any]:
    """The types of a union, or the one type."""
    if get_origin(annotation) in (Union, UnionType):
        for member in get_args(annotation):
            yield from members(member)
    else:
        yield annotation


def typed_as(annotation: Any, option: Option) -> Any:
    """The type that the command line parses."""
    if option.lines or option.several:
        return str
    for member in members(annotation):
        if get_origin(member) is Sequence:
            return tuple[int, ...] if get_args(member) == (int,) else tuple[str, ...]
        if get_origin(member) is Mapping:
            return tuple[str, ...]
        if get_origin(member) is tuple:
            return tuple[str, str]
        if get_origin(member) is Literal or member in (int, float, bool):
            return member
    return str


@cache
def _group(heading: str) -> Group:
    """A command's own settings come first in its help, and those that few people need last."""
    place = _LATE_GROUPS.index(heading) + 1 if heading in _LATE_GROUPS else 0
    return Group(heading, sort_key=place)


def _metavar(annotation: Any, option: Option) -> str | None:
    """What the help shows after an option's name, where it can say more than STR."""
    if option.task:
        return "TASK"
    if option.pairs:
        return "NAME=VALUE"
    if option.lines:
        return "FILE"
    if option.cue:
        return "TEXT"
    return None


def on_the_command_line(parameter: inspect.Parameter, *, has_config: bool) -> inspect.Parameter:
    """A config may give any parameter, and the command line must be able to turn its flags off."""
    annotation, option = split_annotation(parameter)
    typed = typed_as(annotation, option)
    kind = parameter.kind
    default = parameter.default
    if option.several:
        kind = parameter.VAR_POSITIONAL
        default = parameter.empty
    elif option.name:
        kind = parameter.KEYWORD_ONLY
    elif kind == parameter.POSITIONAL_OR_KEYWORD:
        kind = parameter.POSITIONAL_ONLY
    if NoneType in members(annotation) and default is parameter.empty:
        default = None
    if has_config and default is parameter.empty and not option.several:
        default = None
    if option.lines:
        default = None
    if default is None:
        typed = typed | None

    shown: dict[str, Any] = {"help": option.help, "name": option.name}
    if option.group:
        shown["group"] = _group(option.group)
    if kind == parameter.KEYWORD_ONLY:
        shown["metavar"] = _metavar(annotation, option)
    if option.cue:
        shown["allow_leading_hyphen"] = True
    if default is True or (has_config and typed is bool):
        shown["negative"] = f"--no-{config_key(parameter)}"
    shown = {name: value for name, value in shown.items() if value is not None}
    return parameter.replace(
        kind=kind, default=default, annotation=Annotated[typed, Parameter(**shown)]
    )


def named_value(option: str, text: str) -> tuple[str, Any]:
    """NAME=VALUE, where the value is JSON or else text."""
    name, equals, value = text.partition("=")
    if not equals:
        raise CuelabError(f"{option} must be NAME=VALUE, not {text!r}.")
    name = name.replace("-", "_")
    try:
        return name, json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return name, value


def for_the_library(value: Any, option: Option, task_settings: TaskSettings) -> Any:
    """A value that was typed or read from a config, as the function takes it."""
    if value is None or isinstance(value, dict):
        return value
    if option.pairs:
        return dict(named_value(option.name or "", text) for text in value)
    if option.lines:
        return read_lines(value) if isinstance(value, str) else value
    if isinstance(value, tuple):
        return tuple(for_the_library(entry, option, task_settings) for entry in value)
    if option.cue:
        return unescape(value)
    if option.task and task_settings != TaskSettings():
        return load_task(value, **vars(task_settings))
    return value

"""Turn a public function of the library into a command that prints its result.

The command's options are the function's parameters, and its help is the function's docstring. Only
the options that were typed are passed on, so every default lives in the library alone.
"""

import inspect
import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import fields
from typing import Annotated, Any

from cyclopts import Parameter

from cuelab.cli.config import config_values, read_config
from cuelab.cli.options import TaskSettings, for_the_library, members, on_the_command_line
from cuelab.core.arguments import is_follower
from cuelab.core.errors import CuelabError
from cuelab.core.settings import Settings, config_key, parameters_of, split_annotation
from cuelab.report.display import print_result

_JSON = inspect.Parameter(
    "as_json",
    inspect.Parameter.KEYWORD_ONLY,
    default=False,
    annotation=Annotated[
        bool,
        Parameter(name="--json", help="Print the result as one JSON object, and nothing else."),
    ],
)
_CONFIG = inspect.Parameter(
    "config",
    inspect.Parameter.KEYWORD_ONLY,
    default=None,
    annotation=Annotated[
        str | None,
        Parameter(
            metavar="FILE",
            help="A YAML, TOML or JSON file of options, or a run to repeat. Options that you type "
            "override it.",
        ),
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


def _settings_class(annotation: Any) -> type[Settings] | None:
    for member in members(annotation):
        if isinstance(member, type) and issubclass(member, Settings):
            return member
    return None


class Command:
    """A parameter that takes a settings object becomes one option for each of its fields."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._name = name
        self._function = function
        self._parameters: dict[str, inspect.Parameter] = {}
        self._objects: dict[inspect.Parameter, type[Settings]] = {}
        offered = []
        for parameter in function.parameters:  # type: ignore[attr-defined]
            annotation, option = split_annotation(parameter)
            if option.hidden:
                continue
            if settings_class := _settings_class(annotation):
                self._objects[parameter] = settings_class
                offered += parameters_of(settings_class)
            else:
                offered.append(parameter)
        self._reads_tasks = any(split_annotation(parameter)[1].task for parameter in offered)
        if self._reads_tasks:
            offered += parameters_of(TaskSettings)
        self._parameters = {parameter.name: parameter for parameter in offered}

    def _arguments(self, typed: dict[str, Any]) -> dict[str, Any]:
        """The function's keyword arguments."""
        task_settings = TaskSettings()
        if self._reads_tasks:
            task_settings = TaskSettings(**_pop_fields(typed, TaskSettings))
        given = {}
        for name, value in typed.items():
            option = split_annotation(self._parameters[name])[1]
            given[name] = for_the_library(value, option, task_settings)
        for parameter, settings_class in self._objects.items():
            own = _pop_fields(given, settings_class)
            if own or parameter.default is parameter.empty:
                given[parameter.name] = settings_class(**own)
        return given

    def _over_config(self, typed: dict[str, Any], location: str) -> dict[str, Any]:
        """The config's options, each replaced by what was typed for it."""
        config = read_config(location)
        values = config_values(config, self._name, self._parameters) | typed
        given = {config_key(self._parameters[name]) for name in values}
        for key, what in config.missing.items():
            if key not in given:
                raise CuelabError(
                    f"{config.path} lacks the run's {key}. It was {what}. Give the {key} on the "
                    "command line or in the file, or repeat the run from Python."
                )
        for name, parameter in self._parameters.items():
            usual = on_the_command_line(parameter, has_config=False)
            if usual.default is parameter.default is parameter.empty and name not in values:
                raise CuelabError(
                    f"Neither {config.path} nor the command line gives {config_key(parameter)}."
                )
        return values

    def as_function(self, *, has_config: bool) -> Callable[..., None]:
        """With the signature and the docstring that cyclopts reads."""
        own = [on_the_command_line(p, has_config=has_config) for p in self._parameters.values()]
        parameters = [*own, _CONFIG, _JSON]
        signature = inspect.Signature(sorted(parameters, key=lambda parameter: parameter.kind))

        def run(
            *arguments: Any, config: str | None = None, as_json: bool = False, **options: Any
        ) -> None:
            typed = signature.bind(*arguments, **options).arguments
            if config is not None:
                typed = self._over_config(typed, config)
            for parameter in parameters:
                if parameter.kind == parameter.VAR_POSITIONAL:
                    typed.setdefault(parameter.name, ())
                elif self._parameters.get(parameter.name, _JSON).default is parameter.empty:
                    typed.setdefault(parameter.name, None)  # which may be left out here alone
            with _stdout_to_stderr():
                result = self._function(**self._arguments(typed))
            if is_follower():
                return
            if as_json:
                print(json.dumps(result.to_dict()))
            else:
                print_result(result)

        run.__doc__ = inspect.unwrap(self._function).__doc__
        run.__signature__ = signature  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return run


def _pop_fields(values: dict[str, Any], settings_class: type[Settings]) -> dict[str, Any]:
    names = [entry.name for entry in fields(settings_class) if entry.name in values]
    return {name: values.pop(name) for name in names}

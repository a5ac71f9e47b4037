"""Settings, and how a public function offers them.

Settings that several commands share are frozen dataclasses, which the library passes whole. A
public function takes their fields as keyword arguments: `Unpack[...]` shows them to a type
checker, and `@public` shows them to `help()` and to the command line, which is built from the
same signature.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import wraps
from typing import Annotated, Any, ParamSpec, Self, TypeVar, get_origin

from cuelab.core.calls import LOADERS, Call, calling, note_origin
from cuelab.core.errors import CuelabError, did_you_mean

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Option:
    """How the command line offers a parameter, where its name and type do not say.

    Put it in the parameter's annotation: `Annotated[Sequence[str], Option("--cue", cue=True)]`.
    """

    name: str | None = None  # which also makes an option of a positional parameter
    cue: bool = False  # it is typed with escapes such as \n, and may begin with a hyphen
    task: bool = False  # it names a task, whose columns the Task options choose
    several: bool = False  # it takes all the positional arguments
    pairs: bool = False  # it is a mapping, typed as NAME=VALUE
    lines: bool = False  # it is a list, given as a file with one entry a line
    hidden: bool = False  # only Python can give it
    help: str | None = None
    group: str | None = None


def setting(default: T, help: str, *, identity: bool = True, option: Option | None = None) -> T:
    """A field of a settings class. Without `identity`, it is one that cannot change a result."""
    return field(default=default, metadata={"help": help, "identity": identity, "option": option})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The base of the settings classes. The first line of a subclass's docstring is its heading."""

    @classmethod
    def take(cls, options: Mapping[str, Any]) -> Self:
        """From a public function's keyword arguments, of which some may be another class's."""
        names = {entry.name for entry in fields(cls)}
        return cls(**{name: value for name, value in options.items() if name in names})


def option_name(name: str) -> str:
    return "--" + name.replace("_", "-")


def parameters_of(settings_class: type[Settings]) -> list[inspect.Parameter]:
    """Its fields as keyword parameters, each with an `Option` that holds its help."""
    heading = (settings_class.__doc__ or "").partition("\n")[0].rstrip(".")
    parameters = []
    for entry in fields(settings_class):
        option = entry.metadata["option"] or Option()
        option = replace(option, help=entry.metadata["help"], group=heading)
        parameters.append(
            inspect.Parameter(
                entry.name,
                inspect.Parameter.KEYWORD_ONLY,
                default=entry.default,
                annotation=Annotated[entry.type, option],
            )
        )
    return parameters


def split_annotation(parameter: inspect.Parameter) -> tuple[Any, Option]:
    """Its type, and how the command line offers it."""
    if get_origin(parameter.annotation) is Annotated:
        return parameter.annotation.__origin__, parameter.annotation.__metadata__[-1]
    return parameter.annotation, Option()


def config_key(parameter: inspect.Parameter) -> str:
    """What a config calls it, which is its option's name without the dashes."""
    name = split_annotation(parameter)[1].name or option_name(parameter.name)
    return name.removeprefix("--")


def _plain(parameter: inspect.Parameter) -> inspect.Parameter:
    """Without its `Option`, which would clutter `help()`."""
    return parameter.replace(annotation=split_annotation(parameter)[0])


def public(*classes: type[Settings]) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Mark a function that `import cuelab` offers, whose `**options` are these classes' fields.

    A misspelt keyword raises `CuelabError`. `settings=` takes whole objects of the classes. The
    result has `parameters`, from which the command line is built. The call is remembered, so that
    its run can store a config.
    """

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        signature = inspect.signature(function)
        parameters = {
            name: parameter
            for name, parameter in signature.parameters.items()
            if parameter.kind != parameter.VAR_KEYWORD
        }
        described: dict[str | None, str] = {}  # by heading
        for settings_class in classes:
            for parameter in parameters_of(settings_class):
                if parameter.name not in parameters:
                    parameters[parameter.name] = parameter
                    option = split_annotation(parameter)[1]
                    described.setdefault(option.group, f"{option.group}:")
                    described[option.group] += f"\n    {parameter.name}: {option.help}"

        @wraps(function)
        def checked(*arguments: Any, **keywords: Any) -> T:
            whole = keywords.pop("settings", ()) if classes else ()
            for settings in [whole] if isinstance(whole, Settings) else whole:
                changed = {e.name: getattr(settings, e.name) for e in fields(settings)}
                keywords = changed | keywords
            for name in keywords:
                if name not in parameters:
                    raise CuelabError(
                        f"{function.__name__}() has no option {name!r}. "
                        f"{did_you_mean(name, parameters)}See help(cuelab.{function.__name__})."
                    )
            given = dict(zip(parameters, arguments, strict=False)) | keywords
            in_order = {name: given[name] for name in parameters if name in given}
            call = Call(function=checked, arguments=in_order)
            with calling(call):
                result = function(*arguments, **keywords)
            if function.__name__ in LOADERS:
                note_origin(result, call)
            return result

        shown = signature.replace(parameters=list(map(_plain, parameters.values())))
        checked.__signature__ = shown  # type: ignore[attr-defined]
        checked.parameters = list(parameters.values())  # type: ignore[attr-defined]
        checked.__doc__ = "\n\n".join([inspect.getdoc(function) or "", *described.values()])
        return checked

    return decorate

"""Groups of options that several commands take."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Annotated, Any

from cyclopts import Parameter

import cuelab
from cuelab.core.errors import CuelabError
from cuelab.engines import Engine
from cuelab.evaluation.options import Options
from cuelab.tasks import Task
from cuelab.text.escapes import unescape
from cuelab.traces.responses import Fields

Cue = Annotated[str | None, Parameter(allow_leading_hyphen=True)]
Cues = Annotated[tuple[str, ...], Parameter(allow_leading_hyphen=True)]
SamplingOptions = Annotated[Options, Parameter(name="*", group="Prompt and sampling")]
LogOptions = Annotated[Fields, Parameter(name="*", group="Fields of a log")]


@Parameter(name="*", group="Task")
@dataclass(frozen=True, kw_only=True)
class Columns:
    problem_column: str | None = None
    """The file's column of questions; a.b goes into nested fields."""
    answer_column: str | None = None
    """Its column of reference answers."""
    choices_column: str | None = None
    """Its column of options, for multiple choice."""
    grader: str | None = None
    """math, choice, countdown or code. By default the columns decide."""

    def load_task(self, name: str) -> Task:
        return cuelab.load_task(name, **{n: getattr(self, n) for n in Columns.__annotations__})


@Parameter(name="*", group="Task")
@dataclass(frozen=True, kw_only=True)
class TaskOptions(Columns):
    task: str
    """A benchmark (math500, gsm8k, ...), word-problems, countdown, a file, or module:Class."""

    def load(self) -> Task:
        return self.load_task(self.task)


@Parameter(name="*", group="Engine")
@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    engine: tuple[str, ...] = ()
    """embedded, vllm, or a server's URL (repeatable). vllm is the default where CUDA has it."""
    adapter: str | None = None
    """A LoRA adapter to put on MODEL."""
    revision: str | None = None
    """A branch, tag or commit on the Hub."""
    dtype: str = "auto"
    """float32, bfloat16 or float16. The default is the fast one for the machine."""
    device: str = "auto"
    """cpu, cuda or cuda:N."""
    memory: float | None = None
    """The embedded engine's budget for its key-value cache, in GB."""
    engine_arg: tuple[str, ...] = ()
    """NAME=VALUE for vLLM, such as tensor_parallel_size=4. Repeatable."""
    served_model: str | None = None
    """What the server calls MODEL, if its name does not show it."""
    concurrency: int | None = None
    """Most requests in flight to each server."""
    timeout: float | None = None
    """Seconds to wait for a server's reply before asking again (120, plus one a token)."""

    def keywords(self) -> dict[str, Any]:
        settings = asdict(self)
        arguments = dict(named_value("--engine-arg", text) for text in settings.pop("engine_arg"))
        return settings | {"engine_args": arguments}

    def load(self, model: str) -> Engine:
        return cuelab.load_engine(model, **self.keywords())


def unescaped(texts: Iterable[str]) -> list[str]:
    return list(map(unescape, texts))


def named_value(option: str, text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise CuelabError(f"{option} must be NAME=VALUE, not {text!r}.")
    name = name.replace("-", "_")
    try:
        return name, json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return name, value


# What a command gets for a group of which no option is given.
COLUMNS, ENGINE, FIELDS, SAMPLING = Columns(), EngineOptions(), Fields(), Options()

"""Groups of options that several commands take, and how a result is printed."""

import json
import os
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict, dataclass
from typing import Annotated, Any

from cyclopts import Parameter
from rich.console import Console

import cuelab
from cuelab.core.errors import CuelabError
from cuelab.engines import Engine
from cuelab.evaluation.options import Options
from cuelab.report.display import render
from cuelab.report.page.build import VIEWS
from cuelab.tasks import Task
from cuelab.traces.responses import Fields

Json = Annotated[bool, Parameter(name="--json", help="Print one JSON object and nothing else.")]
Cue = Annotated[str | None, Parameter(allow_leading_hyphen=True)]
Cues = Annotated[tuple[str, ...], Parameter(allow_leading_hyphen=True, show_default=False)]
SamplingOptions = Annotated[Options | None, Parameter(name="*", group="Prompt and sampling")]
LogOptions = Annotated[Fields | None, Parameter(name="*", group="Fields of a log")]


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


def named_value(option: str, text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise CuelabError(f"{option} must be NAME=VALUE, not {text!r}.")
    name = name.replace("-", "_")
    try:
        return name, json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return name, value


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


def show(work: Callable[[], Any], as_json: bool) -> None:
    with _stdout_to_stderr():
        result = work()
    if result is None:  # one of a launch's other processes
        return
    if as_json:
        print(json.dumps(result.to_dict()))
    else:
        Console(width=None if sys.stdout.isatty() else 100).print(render(result))
        if type(result) in VIEWS and (folder := getattr(result, "run", None)):
            print(f"To explore it: cuelab report {shlex.quote(folder)} --open")

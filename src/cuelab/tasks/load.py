"""Find a task by name, file or class."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from cuelab.core.errors import CuelabError, require_choice, suggest
from cuelab.core.tables import read_table
from cuelab.core.types import Problem
from cuelab.tasks import gym
from cuelab.tasks.benchmarks import BENCHMARKS, fetch_benchmark
from cuelab.tasks.countdown import generate_countdown
from cuelab.tasks.custom import custom_task, import_class
from cuelab.tasks.files import GRADERS, Columns, kind_of, read_problems
from cuelab.tasks.task import Task, make_task
from cuelab.tasks.word_problems import generate_word_problems

_SIZE = 1000
_GENERATED: dict[str, tuple[str, Callable[[], Iterator[Problem]]]] = {
    "word-problems": ("math", lambda: generate_word_problems(_SIZE, steps=1)),
    "word-problems-2": ("math", lambda: generate_word_problems(_SIZE, steps=2)),
    "word-problems-3": ("math", lambda: generate_word_problems(_SIZE, steps=3)),
    "countdown": ("countdown", lambda: generate_countdown(_SIZE)),
}


def _more_countdown() -> Task:
    """As many as the published run trained on. The generator never repeats a puzzle."""
    later = islice(generate_countdown(_SIZE + 16_384), _SIZE, None)
    return make_task("countdown", later, GRADERS["countdown"], "countdown")


def _built_in(typed: str) -> str | None:
    """MATH-500, math_500 and math500 are one name."""
    names = {name.replace("-", ""): name for name in (*BENCHMARKS, *_GENERATED)}
    return names.get(re.sub(r"[-_ ]", "", typed.lower()))


def load_task(
    source: str | os.PathLike[str] | Any,
    *,
    problem_column: str | None = None,
    answer_column: str | None = None,
    choices_column: str | None = None,
    grader: str | None = None,
) -> Task:
    """A built-in name, gym:NAME, a table file, `module:Class`, or such a class or its instance."""
    if isinstance(source, Task):
        return source
    if not isinstance(source, str | os.PathLike):
        return custom_task(source)
    if grader:
        require_choice("--grader", grader, GRADERS)
    typed = os.fspath(source)
    path, name = Path(typed).expanduser(), _built_in(typed)
    columns = Columns(problem_column, answer_column, choices_column)
    if name in _GENERATED:
        kind, generate = _GENERATED[name]
        task = make_task(name, generate(), GRADERS[kind], kind)
        return replace(task, training=_more_countdown) if name == "countdown" else task
    if typed.lower().startswith(gym.PREFIX):
        return gym.load_gym(typed[len(gym.PREFIX) :])
    if name:
        table = fetch_benchmark(name)
    elif not path.exists() and re.search(r".:[A-Za-z_]\w*$", typed):
        return replace(custom_task(import_class(typed)), source=typed)
    elif path.exists() or path.suffix:
        name, table = path.stem, read_table(path, columns.expected())
    else:
        hint = suggest(typed, [*BENCHMARKS, *_GENERATED])
        raise CuelabError(f"Unknown task {typed!r}. {hint} A file or module:Class also works.")
    kind = grader or kind_of(table, columns)
    return make_task(name, read_problems(table, kind, columns), GRADERS[kind], kind)

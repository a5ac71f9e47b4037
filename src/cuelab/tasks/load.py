"""Find a task by name, file or class."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from cuelab.core.errors import CuelabError, suggest
from cuelab.core.types import Problem
from cuelab.core.user_code import import_named, names_code
from cuelab.grading.kinds import grader_for_references, grader_of_kind
from cuelab.io.files import is_url
from cuelab.io.table import Table, read_table
from cuelab.tasks import gym, hub_datasets
from cuelab.tasks.countdown import generate_countdown
from cuelab.tasks.custom import custom_task
from cuelab.tasks.from_table import Columns, read_table_problems
from cuelab.tasks.hub_datasets import BENCHMARKS, fetch_benchmark, fetch_dataset
from cuelab.tasks.task import Task, make_task
from cuelab.tasks.word_problems import generate_word_problems

_SIZE = 1000
_GENERATED: dict[str, Callable[[], Iterator[Problem]]] = {
    "word-problems": lambda: generate_word_problems(_SIZE, steps=1),
    "word-problems-2": lambda: generate_word_problems(_SIZE, steps=2),
    "word-problems-3": lambda: generate_word_problems(_SIZE, steps=3),
    "countdown": lambda: generate_countdown(_SIZE),
}


def _more_countdown() -> Task:
    """As many as the published run trained on. The generator never repeats a puzzle."""
    later = islice(generate_countdown(_SIZE + 16_384), _SIZE, None)
    return make_task("countdown", later, grader_of_kind("countdown"))


def _generated_task(name: str, kind: str | None) -> Task:
    problems = list(_GENERATED[name]())
    if name == "countdown":
        task = make_task(name, problems, grader_of_kind("countdown"))
        return replace(task, training=_more_countdown)
    return make_task(name, problems, grader_for_references(problems, kind or "number"))


def _built_in_name(typed: str) -> str | None:
    """MATH-500, math_500 and math500 are one name."""
    names = {name.replace("-", ""): name for name in (*BENCHMARKS, *_GENERATED)}
    return names.get(re.sub(r"[-_ ]", "", typed.lower()))


def _table_task(
    name: str, table: Table, columns: Columns, kind: str | None, revision: str | None = None
) -> Task:
    found = read_table_problems(table, columns, kind)
    task = make_task(name, found.problems.values(), found.grader, found.notes)
    return replace(task, revision=revision)


def _read_file_or_folder(typed: str, columns: Columns) -> Table:
    """A folder is one that the `datasets` library saved."""
    parts = sorted(Path(typed).expanduser().glob("data-*.arrow"))
    if not parts:
        return read_table(typed, columns.expected())
    return Table(typed, [row for part in parts for row in read_table(part).rows])


def find_task(source: Any, columns: Columns, kind: str | None) -> Task:
    """`kind` overrides the kind of answer."""
    if not isinstance(source, str | os.PathLike):
        return custom_task(source, kind)
    typed = os.fspath(source)
    name = _built_in_name(typed)
    if name in _GENERATED:
        return _generated_task(name, kind)
    if name:
        fetched = fetch_benchmark(name)
        return _table_task(name, fetched.table, columns, kind, fetched.revision)
    if typed.lower().startswith(gym.PREFIX):
        return gym.load_gym(typed[len(gym.PREFIX) :])
    if typed.lower().startswith(hub_datasets.PREFIX) and not is_url(typed):
        dataset = typed[len(hub_datasets.PREFIX) :]
        fetched = fetch_dataset(dataset, columns.expected())
        name = dataset.rpartition("/")[2]
        return _table_task(name, fetched.table, columns, kind, fetched.revision)
    if names_code(typed):
        return replace(custom_task(import_named(typed, "the task"), kind), source=typed)
    path = Path(typed).expanduser()
    if not path.exists() and not path.suffix:
        raise CuelabError(
            f"Unknown task {typed!r}. {suggest(typed, [*BENCHMARKS, *_GENERATED])} A file, "
            "hf:OWNER/NAME or module:Class also works."
        )
    return _table_task(path.stem, _read_file_or_folder(typed, columns), columns, kind)

"""Programming problems: a function to complete, as in HumanEval, or to write, as in MBPP."""

import ast
import builtins
import re
import sys
from typing import Any

from cuelab.core.hashing import digest
from cuelab.core.types import Problem
from cuelab.io.rows import lookup
from cuelab.io.table import Table, UnusableRow, required_cell
from cuelab.tasks.questions import structured

EXPECTED = ("prompt", "test", "entry_point", "test_list")
_DESCRIPTIONS = ("text", "prompt", "problem", "question")


def has_programs(table: Table) -> bool:
    return bool(table.find("test_list") or (table.find("entry_point") and table.find("test")))


def _function_to_complete(prompt: str, tests: str, entry_point: str) -> Problem:
    if not entry_point.isidentifier():
        raise UnusableRow("entry_point is not a function's name")
    return Problem(prompt, digest(tests, entry_point), {"test": tests, "entry_point": entry_point})


def _tested_function(assertion: str, solution: str) -> str:
    """The outermost call that the solution defines, or else that is none of Python's own."""
    try:
        nodes = list(ast.walk(ast.parse(assertion.strip())))
    except (SyntaxError, ValueError) as error:
        raise UnusableRow("its first test is not valid Python") from error
    called = [n.func.id for n in nodes if isinstance(n, ast.Call) and isinstance(n.func, ast.Name)]
    defined = re.findall(r"^def +(\w+)", solution, re.MULTILINE)
    foreign = [n for n in called if not hasattr(builtins, n) and n not in sys.stdlib_module_names]
    for name in [*(name for name in called if name in defined), *foreign, *reversed(called)]:
        return name
    raise UnusableRow("its first test calls no function")


def _function_to_write(description: str, cells: dict[str, Any], column: str) -> Problem:
    """The prompt is a docstring with the first test, which alone tells the function's name."""
    assertions = structured(required_cell(cells, column))
    if not isinstance(assertions, list) or not assertions:
        raise UnusableRow(f"{column!r} is not a list of assertions")
    assertions = [str(assertion).strip() for assertion in assertions]
    imports = structured(lookup(cells, "test_imports")) or []
    tests = "\n".join([*imports, lookup(cells, "test_setup_code") or "", *assertions])
    entry_point = _tested_function(assertions[0], str(lookup(cells, "code") or ""))
    text = f'"""\n{description.strip()}\n{assertions[0]}\n"""\n'
    return Problem(text, digest(tests), {"test": tests, "entry_point": entry_point, "whole": True})


class ProgramColumns:
    """Reads a programming problem and its tests from a row."""

    def __init__(self, table: Table, problem: str | None, answer: str | None) -> None:
        self._is_whole = not table.find("entry_point") and bool(table.find("test_list"))
        if self._is_whole:
            self._prompt = table.require("problem", _DESCRIPTIONS, problem, "--problem-column")
            self._tests = table.require("tests", ["test_list"], answer, "--answer-column")
        else:
            self._prompt = table.require("prompt", ["prompt"], problem, "--problem-column")
            self._tests = table.require("test", ["test"], answer, "--answer-column")
            table.require("entry_point", ["entry_point"], None, "")

    def read(self, cells: dict[str, Any]) -> Problem:
        prompt = str(required_cell(cells, self._prompt))
        if self._is_whole:
            return _function_to_write(prompt, cells, self._tests)
        tests, entry_point = (str(required_cell(cells, n)) for n in (self._tests, "entry_point"))
        return _function_to_complete(prompt, tests, entry_point)

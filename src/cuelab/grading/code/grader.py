"""Grade a program by its tests.

A problem's `data` has the `test` code and the `entry_point`. As in HumanEval, the problem's text
is the start of the program and the tests define `check`. With `data["whole"]`, as in MBPP, the
text only describes the program and the tests are assertions.
"""

import ast
import json
import subprocess
import tempfile
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from cuelab.core.errors import CuelabError
from cuelab.core.hashing import digest
from cuelab.core.types import Grade, Problem
from cuelab.grading.code.extract import find_code
from cuelab.grading.grader import VERSION
from cuelab.grading.response import Response
from cuelab.grading.sandbox import BROKEN, sandboxed_python

SECONDS = 5  # of processor time; a program that only waits gets three times as long
_LONGEST = 100_000  # characters
_KILLED = (128 + 9, 128 + 24)  # as bubblewrap reports SIGKILL and SIGXCPU


def sandbox_command() -> list[str]:
    script = Path(__file__).with_name("confined.py")
    return sandboxed_python("Grading code runs it", "-S", str(script), str(SECONDS))


@lru_cache(maxsize=4096)
def passes(program: str, prelude: str, entry_point: str, tests: str) -> bool | None:
    """None if it ran out of time. An exit before the tests end is a failure, whatever its code."""
    job = {"program": program, "prelude": prelude, "entry_point": entry_point, "tests": tests}
    status = _KILLED[0]
    with tempfile.TemporaryFile() as report:
        with suppress(subprocess.TimeoutExpired):
            status = subprocess.run(
                sandbox_command(),
                input=json.dumps(job).encode(),
                stdout=report,
                stderr=subprocess.DEVNULL,
                timeout=3 * SECONDS,
                start_new_session=True,
                check=False,
            ).returncode
        report.seek(0)
        said = report.read(64)
    if not said:
        raise CuelabError(BROKEN)
    if said == b"ready passed":
        return True
    return None if status in _KILLED else False


def _prelude(prompt: str) -> str:
    """The prompt as a valid program: its last function may lack a body."""
    for ending in ("", "    pass\n"):
        with suppress(SyntaxError, ValueError):
            ast.parse(prompt + ending)
            return prompt + ending
    return ""


class CodeGrader:
    """Runs a response's program against the problem's tests."""

    kind = "code"
    identity = f"code {VERSION}"
    waits = True

    def grade(self, problem: Problem, response: Response) -> Grade:
        entry_point = problem.data["entry_point"]
        tests = problem.data["test"]
        is_whole = problem.data.get("whole", False)
        code = find_code(response.raw[:_LONGEST], entry_point, continues=not is_whole)
        if code is None:
            return Grade(answer=None, score=0.0)
        if is_whole:
            verdict = passes(code, "", entry_point, tests)
        else:
            prompt = problem.text.removesuffix("\n") + "\n"
            prelude = _prelude(prompt)
            program = prompt + code if code.lstrip("\n")[:1] in " \t#" else prelude + code
            verdict = passes(program, prelude, entry_point, f"{tests}\ncheck({entry_point})")
        return Grade(
            answer=code,
            score=float(bool(verdict)),
            key=digest(code.split()),
            timed_out=verdict is None,
        )

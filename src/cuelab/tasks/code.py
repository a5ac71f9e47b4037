"""Functions in HumanEval's form, graded by running their tests in the sandbox."""

import json
import re
import secrets
import subprocess
import tempfile
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from cuelab.core.errors import CuelabError
from cuelab.core.hashing import digest
from cuelab.core.types import Grade, Problem
from cuelab.tasks.reading import VERSION, Response
from cuelab.tasks.sandbox import BROKEN, sandboxed_python

SECONDS = 5  # of processor time; a program that only waits gets three times as long
STOPS = ("\ndef ", "\nclass ", "\nif __name__", "\nprint(")
_LONGEST = 100_000  # characters
_FENCED = re.compile(r"^ *```[\w+]* *\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
_BODY = re.compile(r"(?:[ \t]*\r?\n|[ \t]+\S.*\n?|#.*\n)*")
_KILLED = (128 + 9, 128 + 24)  # as bubblewrap reports SIGKILL and SIGXCPU


def sandbox_command() -> list[str]:
    return sandboxed_python("Grading code runs it", str(Path(__file__).with_name("confined.py")))


def code_problem(prompt: str, tests: str, entry_point: str) -> Problem:
    return Problem(prompt, digest(tests, entry_point), {"test": tests, "entry_point": entry_point})


@lru_cache(maxsize=4096)
def passes(program: str, tests: str) -> bool | None:
    """None if it ran out of time. An exit before the tests end is a failure, whatever its code."""
    token, status = secrets.token_hex(16), _KILLED[0]
    job = json.dumps([program, tests, token, SECONDS]).encode()
    with tempfile.TemporaryFile() as report:  # whose size the program's limits bound
        with suppress(subprocess.TimeoutExpired):
            status = subprocess.run(
                sandbox_command(),
                input=job,
                stdout=report,
                stderr=subprocess.DEVNULL,
                timeout=3 * SECONDS,
                start_new_session=True,
                check=False,
            ).returncode
        report.seek(0)
        said = report.read(64).decode(errors="replace")
    if not said and program:
        passes("", "")  # tells a broken sandbox from a program that emptied the report
    elif not said:
        raise CuelabError(BROKEN)
    return True if said == f"ready {token}" else None if status in _KILLED else False


def find_code(text: str, entry_point: str) -> str | None:
    """The function's body, if the text goes on from the prompt; else its last definition."""
    defines = re.compile(rf"^def {re.escape(entry_point)}\b", re.MULTILINE)
    body = _BODY.match(text)[0]  # type: ignore[index]
    blocks = _FENCED.findall(text)
    whole = [block for block in blocks if defines.search(block)]
    if re.match(r"\s*\n[ \t]{2}|[ \t]{2}|\t", "\n" + body) and body.strip():
        return body
    if whole or (not blocks and defines.search(text)):
        return "\n" + (whole[-1] if whole else text)
    return next((block for block in reversed(blocks) if block[:1] in " \t"), None)


class CodeGrader:
    name = f"code {VERSION}"
    waits = True

    def grade(self, problem: Problem, response: Response) -> Grade:
        entry_point = problem.data["entry_point"]
        text = response.whole.rpartition("</think>")[2][:_LONGEST]
        if "<think>" in text or (code := find_code(text, entry_point)) is None:
            return Grade(None, False)
        prompt = problem.text if problem.text.endswith("\n") else problem.text + "\n"
        verdict = passes(prompt + code, f"{problem.data['test']}\ncheck({entry_point})")
        return Grade(code, bool(verdict), digest(code.split()), timed_out=verdict is None)

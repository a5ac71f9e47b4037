"""Reasoning Gym's generated tasks. Run as a module, this is the worker that scores answers."""

import pickle
from dataclasses import replace
from functools import cache
from importlib import metadata, util
from typing import Any

from cuelab.core.errors import CuelabError, first_line, require_choice
from cuelab.core.types import Grade, Problem
from cuelab.grading.grader import VERSION
from cuelab.grading.response import Response
from cuelab.grading.sandbox import BROKEN, sandboxed_python
from cuelab.grading.serve import serve
from cuelab.grading.statements import find_statements
from cuelab.grading.workers import Workers
from cuelab.tasks.task import Task, make_task

PREFIX = "gym:"
_TEST = 500
_TRAINING = 4096
_SECONDS = 10.0
_LONGEST = 20_000  # characters of an answer

_workers = Workers(
    BROKEN,
    lambda: sandboxed_python("Reasoning Gym evaluates answers as code", "-m", "cuelab.tasks.gym"),
)


@cache
def _dataset(name: str) -> Any:
    from reasoning_gym import create_dataset

    return create_dataset(name, size=_TEST + _TRAINING, seed=0)


def _score(name: str, packed: str, answer: str) -> bool:
    try:
        return _dataset(name).score_answer(answer, pickle.loads(bytes.fromhex(packed))) >= 1
    except Exception:  # its scorers let a malformed answer raise anything
        return False


@cache
def _entry(name: str, index: int) -> Any:
    """Made once, and sent to the worker: not every generator repeats itself in a new process."""
    return _dataset(name)[index]


class GymGrader:
    """Scores an answer with the Reasoning Gym task's own scorer, in the sandbox."""

    kind = "gym"
    waits = True

    def __init__(self, task: str) -> None:
        self._task = task
        self.identity = f"gym {task} {metadata.version('reasoning-gym')} {VERSION}"

    def grade(self, problem: Problem, response: Response) -> Grade:
        """A stated answer; else, where guessing is allowed, the last paragraph."""
        answer = ""
        if statements := find_statements(response):
            answer = statements[0].text
        elif response.may_guess:
            answer = response.text.strip().split("\n\n")[-1]
        answer = answer.strip()[:_LONGEST]
        if not answer:
            return Grade(answer=None, score=0.0)
        asked = [self._task, pickle.dumps(_entry(self._task, problem.data["index"])).hex()]
        verdict = _workers.ask([*asked, answer], _SECONDS)
        if verdict is False and answer != (bare := answer.strip("*$. ")):
            verdict = _workers.ask([*asked, bare], _SECONDS)
        return Grade(answer=answer, score=float(bool(verdict)), timed_out=verdict is None)


def _generate(name: str, indices: range, taken: set[str]) -> Task:
    try:
        entries = [(index, _entry(name, index)) for index in indices]
    except Exception as error:  # each generator has its own ways to fail
        raise CuelabError(f"Reasoning Gym cannot make {name}: {first_line(error)}") from error
    made = (Problem(e["question"], str(e["answer"] or ""), {"index": n}) for n, e in entries)
    distinct = {problem.id: problem for problem in made if problem.id not in taken}
    task = make_task(PREFIX + name, distinct.values(), GymGrader(name))
    return replace(task, source=task.name, scores_itself=True)


def load_gym(name: str) -> Task:
    if not util.find_spec("reasoning_gym"):
        raise CuelabError(
            "Reasoning Gym is not installed. In cuelab's folder: pip install '.[gym]'"
        )
    from reasoning_gym.factory import DATASETS

    require_choice("Reasoning Gym task", name, sorted(DATASETS))
    sandboxed_python("Reasoning Gym evaluates answers as code")
    task = _generate(name, range(_TEST), set())
    taken = {problem.id for problem in task.problems}
    return replace(task, training=lambda: _generate(name, range(_TEST, _TEST + _TRAINING), taken))


if __name__ == "__main__":
    import reasoning_gym

    from cuelab.grading.code.confined import forbid_processes

    forbid_processes()
    serve(_score, lambda: reasoning_gym)

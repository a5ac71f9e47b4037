"""A user's own task: any object with `problems()`, and optionally `extract` and `check`."""

from dataclasses import replace
from numbers import Real
from typing import Any

from cuelab.core.errors import CuelabError
from cuelab.core.types import Grade, Problem
from cuelab.grading.grader import ReferenceGrader
from cuelab.grading.kinds import grader_for_references
from cuelab.grading.maths.grader import MathsGrader
from cuelab.grading.response import Response
from cuelab.tasks.from_table import with_label_hint
from cuelab.tasks.task import Task, make_task


class _CustomGrader:
    """Takes the step that the user did not write from the built-in grader for the references."""

    waits = False  # the user's code runs on the calling thread, where signals work
    # It may depend on any constant, helper or file, so stored rollouts are always graded again.
    identity = None

    def __init__(self, definition: Any, built_in: ReferenceGrader) -> None:
        self._name = type(definition).__name__
        self._extract = getattr(definition, "extract", None)
        self._check = getattr(definition, "check", None)
        self._built_in = built_in
        self.kind = "custom" if self._extract and self._check else built_in.kind

    def _score(self, result: Any) -> float:
        if not isinstance(result, Real):
            return float(bool(result))
        if not 0 <= float(result) <= 1:
            raise CuelabError(
                f"{self._name}.check() returned {result}. It must return True, False or a score "
                "from 0 to 1."
            )
        return float(result)

    def grade(self, problem: Problem, response: Response) -> Grade:
        if self._extract:
            found = self._extract(problem, response.text)
        else:
            found = self._built_in.find(problem, response)
        is_scored = bool(self._check or problem.answer)
        if found is None:
            return Grade(answer=None, score=0.0 if is_scored else None)
        answer = str(found)
        key = answer if self.kind == "custom" else self._built_in.key(answer)
        if self._check:
            return Grade(answer=answer, score=self._score(self._check(problem, answer)), key=key)
        if not is_scored:
            return Grade(answer=answer, score=None, key=key)
        verdict = self._built_in.matches(problem, answer)
        return Grade(answer=answer, score=float(bool(verdict)), key=key, timed_out=verdict is None)


def custom_task(definition: Any, kind: str | None = None) -> Task:
    if isinstance(definition, type):
        definition = definition()
    name = type(definition).__name__
    if not callable(getattr(definition, "problems", None)):
        raise CuelabError(f"The task {name} needs a problems() method.")
    problems = list(definition.problems())
    if not all(isinstance(problem, Problem) for problem in problems):
        raise CuelabError(f"{name}.problems() must give cuelab.Problem objects.")
    problems = [replace(p, answer="" if p.answer is None else str(p.answer)) for p in problems]
    built_in = grader_for_references(problems, kind) if problems else None
    if not hasattr(definition, "extract") and not hasattr(definition, "check"):
        return make_task(name, with_label_hint(problems, built_in), built_in)
    if not isinstance(built_in, ReferenceGrader):
        built_in = MathsGrader()
    task = make_task(name, problems, _CustomGrader(definition, built_in))
    return replace(task, scores_itself=hasattr(definition, "check"))

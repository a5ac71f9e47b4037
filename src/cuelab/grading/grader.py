"""What every grader offers, and the steps that the built-in ones share."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, runtime_checkable

from cuelab.core.types import Grade, Problem
from cuelab.grading.response import Response
from cuelab.grading.statements import MAX_ANSWER

VERSION = 3  # raise it when a change to any built-in grader can change a grade
THREADS = min(8, max(2, (os.cpu_count() or 1) // 4))  # worth giving to a grader that waits


class Grader(Protocol):
    """Turns a response to a problem into a grade."""

    @property
    def kind(self) -> str:
        """The kind of answer, as the output names it."""

    @property
    def identity(self) -> str | None:
        """Changes whenever the grades could. None has stored rollouts graded again every time."""

    @property
    def waits(self) -> bool:
        """Whether `grade` can wait on another process. If so it must be safe in threads."""

    def grade(self, problem: Problem, response: Response) -> Grade: ...


@runtime_checkable
class BatchGrader(Protocol):
    """A grader that is much faster on many responses at once."""

    def grade_batch(self, pairs: Sequence[tuple[Problem, Response]]) -> list[Grade]: ...


def grade_all(grader: Grader, pairs: Sequence[tuple[Problem, Response]]) -> list[Grade]:
    if isinstance(grader, BatchGrader):
        return grader.grade_batch(pairs)

    def grade_every_nth(first: int) -> list[Grade]:
        return [grader.grade(*pair) for pair in pairs[first::threads]]

    threads = THREADS if grader.waits else 1
    if threads == 1 or len(pairs) < 2:
        return [grader.grade(*pair) for pair in pairs]
    grades = [Grade(answer=None, score=None)] * len(pairs)
    with ThreadPoolExecutor(threads) as pool:
        for first, part in enumerate(pool.map(grade_every_nth, range(threads))):
            grades[first::threads] = part
    return grades


class ReferenceGrader(ABC):
    """Finds the answer in a response, and compares it with the reference, if there is one."""

    kind: str
    waits = False

    @property
    def identity(self) -> str | None:
        return f"{self.kind} {VERSION}"

    @abstractmethod
    def find(self, problem: Problem, response: Response) -> str | None:
        """The answer that the response gives. This must not look at the reference."""

    def key(self, answer: str) -> str:
        """The form in which equal answers are equal."""
        return answer

    @abstractmethod
    def matches(self, problem: Problem, answer: str) -> bool | None:
        """None if the comparison ran out of time or memory."""

    def grade(self, problem: Problem, response: Response) -> Grade:
        answer = self.find(problem, response)
        if not answer:
            return Grade(answer=None, score=0.0 if problem.answer else None)
        answer = answer[:MAX_ANSWER]
        key = self.key(answer)
        if not problem.answer:
            return Grade(answer=answer, score=None, key=key)
        verdict = self.matches(problem, answer)
        return Grade(answer=answer, score=float(bool(verdict)), key=key, timed_out=verdict is None)

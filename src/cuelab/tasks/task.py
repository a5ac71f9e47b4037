"""A task: problems, and a grader for answers to them."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Protocol

from cuelab.core.errors import CuelabError
from cuelab.core.types import Grade, Problem
from cuelab.tasks.reading import Reading, Response

log = logging.getLogger(__name__)


class Grader(Protocol):
    @property
    def name(self) -> str:
        """Changes whenever the grades could, so that stored rollouts are graded again."""

    @property
    def waits(self) -> bool:
        """Whether `grade` can wait on another process. If so it must be safe in threads."""

    def grade(self, problem: Problem, response: Response) -> Grade: ...


@dataclass(frozen=True)
class Task:
    name: str
    problems: tuple[Problem, ...]
    grader: Grader
    kind: str = "math"  # picks the built-in worked examples
    source: str | None = None  # what `load_task` finds it by, if it has a grader of its own
    training: "Callable[[], Task] | None" = None  # makes further problems, none of them these

    def __repr__(self) -> str:
        return f"Task({self.name!r}, {len(self.problems)} problems)"

    def grade(
        self, problem: Problem, text: str, reading: Reading | None = None, *, cut_off: bool = False
    ) -> Grade:
        return self.grader.grade(problem, Response(text, reading or Reading(), cut_off))


def make_task(name: str, problems: Iterable[Problem], grader: Grader, kind: str) -> Task:
    """A repeated problem is kept once: twice, it could both select a cue and confirm it."""
    listed, distinct = list(problems), dict[str, Problem]()
    for problem in listed:
        distinct.setdefault(problem.id, problem)
    if not listed:
        raise CuelabError(f"The task {name} has no problems.")
    if repeats := len(listed) - len(distinct):
        differing = sum(distinct[problem.id].answer != problem.answer for problem in listed)
        log.warning(
            "%s: left out %d of %d rows that repeat an earlier problem%s.",
            *(name, repeats, len(listed)),
            f" ({differing} with another answer)" if differing else "",
        )
    return Task(name, tuple(distinct.values()), grader, kind)

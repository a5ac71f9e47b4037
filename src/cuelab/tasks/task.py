"""A task: problems, and a grader for answers to them."""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property

from cuelab.core.conditions import AnswerExtraction
from cuelab.core.errors import CuelabError
from cuelab.core.types import Grade, Problem
from cuelab.grading.grader import Grader
from cuelab.grading.response import Response
from cuelab.grading.text import TextGrader

log = logging.getLogger(__name__)

PUZZLE_KINDS = ("countdown", "gym")  # of answer, where a model searches by trial and error

_WORDS = re.compile(r"\w+|\S")
_COMPARED = 8  # earlier problems with the same fingerprint


@dataclass(frozen=True)
class Task:
    """Problems, and the grader that scores responses to them."""

    name: str
    problems: tuple[Problem, ...]
    grader: Grader
    _: KW_ONLY
    kind_is_open: bool = False  # it has no references, so responses will decide its grader
    scores_itself: bool = False  # its grader needs no reference answers
    source: str | None = None  # what `load_task` finds it by, if it has a grader of its own
    revision: str | None = None  # of a dataset on the Hub
    notes: tuple[str, ...] = ()  # about rows that were left out
    training: "Callable[[], Task] | None" = None  # makes further problems, none of them these

    def __repr__(self) -> str:
        return f"Task({self.name!r}, {len(self.problems)} problems)"

    @property
    def kind(self) -> str:
        """The kind of answer."""
        return self.grader.kind

    def has_reference(self, problem: Problem) -> bool:
        return self.scores_itself or bool(problem.answer)

    @cached_property
    def is_labelled(self) -> bool:
        """Whether every response can be scored."""
        return all(map(self.has_reference, self.problems))

    def require_labels(self, purpose: str) -> None:
        if not self.is_labelled:
            raise CuelabError(
                f"{purpose} needs a reference answer for every problem, and {self.name} lacks "
                "them. If they are in a column of another name, give --answer-column."
            )

    def grade(
        self,
        problem: Problem,
        text: str,
        extraction: AnswerExtraction | None = None,
        *,
        cut_off: bool = False,
    ) -> Grade:
        return self.grader.grade(problem, Response(text, extraction or AnswerExtraction(), cut_off))


def _wording(problem: Problem) -> tuple[object, ...]:
    """Equal for copies that differ only in spacing that does not split a word or a number."""
    words = _WORDS.findall(problem.text)
    return tuple(words), problem.history, problem.hint, problem.answer, repr(problem.data)


def make_task(
    name: str, problems: Iterable[Problem], grader: Grader | None, notes: Sequence[str] = ()
) -> Task:
    """A repeated problem is kept once: twice, it could both select a cue and confirm it.

    With no `grader`, answers are read as text until responses tell their kind.
    """
    listed = list(problems)
    if not listed:
        raise CuelabError(f"The task {name} has no problems.")
    distinct: dict[str, Problem] = {}
    by_fingerprint: dict[str, list[Problem]] = defaultdict(list)
    differing = 0
    for problem in listed:
        alike = by_fingerprint[problem.fingerprint]
        if problem.id in distinct:
            differing += distinct[problem.id].answer != problem.answer
        elif not alike or _wording(problem) not in map(_wording, alike[:_COMPARED]):
            distinct[problem.id] = problem
            alike.append(problem)
    if repeats := len(listed) - len(distinct):
        message = f"{name}: left out {repeats} of {len(listed)} rows that repeat an earlier problem"
        if differing:
            message += f" ({differing} with another answer)"
        log.warning("%s.", message)
    return Task(
        name=name,
        problems=tuple(distinct.values()),
        grader=grader or TextGrader(),
        kind_is_open=grader is None,
        notes=tuple(notes),
    )

"""Decide what kind of answer a task has, from its references or else from responses to it."""

import re
from collections import Counter
from collections.abc import Sequence

from cuelab.core.errors import CuelabError
from cuelab.core.types import Grade, Problem
from cuelab.grading.choice import ChoiceGrader, options_in
from cuelab.grading.code.grader import CodeGrader
from cuelab.grading.countdown import CountdownGrader
from cuelab.grading.grader import Grader
from cuelab.grading.labels import OPPOSITES, LabelGrader
from cuelab.grading.maths.finding import find_value
from cuelab.grading.maths.grader import MathsGrader
from cuelab.grading.maths.values import parse_value
from cuelab.grading.response import Response
from cuelab.grading.text import TextGrader, is_sentence
from cuelab.grading.words import text_key

KINDS = ("number", "math", "choice", "label", "text", "countdown", "code")

_MOST_LABELS = 200
_LONGEST_LABEL = 6  # words
_SAMPLED = 2000  # references, which is enough to tell their kind
# It shows that a response is after a number, even if it was cut off before it gave one.
_CALCULATION = re.compile(r"\d[^\n=]{0,30}[-+*/×÷][^\n=]{0,30}= ?\$?-?\d")


class ChoiceOr:
    """For a file in which only some problems have options."""

    def __init__(self, other: Grader) -> None:
        self._choice = ChoiceGrader()
        self._other = other
        self.kind = f"choice or {other.kind}"
        self.identity = f"{self._choice.identity}, {other.identity}"
        self.waits = other.waits

    def grade(self, problem: Problem, response: Response) -> Grade:
        if problem.data.get("options"):
            return self._choice.grade(problem, response)
        return self._other.grade(problem, response)


def _distinct_labels(texts: Sequence[str]) -> list[str]:
    """Each in its commonest spelling, sorted. One of yes and no stands for both."""
    spellings: dict[str, str] = {}
    for text, _ in Counter(texts).most_common():
        spellings.setdefault(text_key(text), text)
    for pair in OPPOSITES:
        if spellings and spellings.keys() <= set(pair):
            return [spellings.get(label, label) for label in pair]
    return sorted(spellings.values(), key=str.casefold)


def _is_closed_set(texts: Sequence[str]) -> bool:
    if len(set(texts)) > 5 * _MOST_LABELS:
        return False
    labels = _distinct_labels(texts)
    if tuple(map(text_key, labels)) in OPPOSITES:
        return True
    for label in labels:
        if len(label.split()) > _LONGEST_LABEL or not re.search(r"[^\W\d_]", label):
            return False
    return 2 <= len(labels) <= min(_MOST_LABELS, 2 * len(texts) / 3)


def _sort_of(text: str) -> str:
    """Whether a reference or an answer is a "number", other "math" or "text"."""
    parts = parse_value(text)
    sorts = {part.sort for part in parts}
    if sorts == {"quantity"}:
        return "number" if len(parts) == 1 else "math"
    is_written_as_maths = re.search(r"[\\^$=|]", text) and re.search(r"\w", text)
    if is_written_as_maths or (
        sorts <= {"quantity", "formula"} and re.search(r"\d|\w ?[-+*/]", text)
    ):
        return "math"
    return "text"


def _kind_of(answers: Sequence[str]) -> str:
    if all(re.fullmatch(r"\([A-Z]\)|[A-J][.)]?", answer) for answer in answers):
        return "choice"
    sample = answers[:: len(answers) // _SAMPLED + 1]
    sorts = Counter(map(_sort_of, sample))
    if sorts["number"] == len(sample):
        return "number"
    if sorts["text"] <= len(sample) / 3:
        return "math"
    if _is_closed_set(answers):
        return "label"
    return "text"


def grader_of_kind(kind: str, labels: Sequence[str] = ()) -> Grader:
    """`labels` are the closed set of the kind "label", with any repeats."""
    if kind == "label":
        distinct = _distinct_labels(labels)
        if not 0 < len(distinct) <= _MOST_LABELS:
            raise CuelabError(
                f"--grader label needs 1 to {_MOST_LABELS} different answers, not {len(distinct)}."
            )
        return LabelGrader(distinct)
    if kind.startswith("choice or "):
        return ChoiceOr(grader_of_kind(kind.removeprefix("choice or "), labels))
    graders: dict[str, Grader] = {
        "number": MathsGrader("number"),
        "math": MathsGrader("math"),
        "choice": ChoiceGrader(),
        "text": TextGrader(),
        "countdown": CountdownGrader(),
        "code": CodeGrader(),
    }
    return graders[kind]


def grader_for_references(problems: Sequence[Problem], kind: str | None = None) -> Grader | None:
    """None if no `kind` is given and nothing tells it."""
    free = [problem for problem in problems if not problem.data.get("options")]
    # A file of responses repeats each problem, which must not make its reference look like a label.
    answered = {p.text or str(index): p.answer for index, p in enumerate(free) if p.answer}
    references = list(answered.values())
    if kind:
        return grader_of_kind(kind, references)
    if not free or (not references and all(options_in(problem.text) for problem in free)):
        return ChoiceGrader()
    if not references:
        return None
    grader = grader_of_kind(_kind_of(references), references)
    if len(free) < len(problems):
        return ChoiceOr(grader)
    return grader


def kind_of_responses(responses: Sequence[Response]) -> tuple[str, list[str]]:
    """For a task with no references: the kind that most responses give, and any labels."""
    reader = TextGrader()
    nothing = Problem("")
    short = []
    values = 0
    answered = 0
    for response in responses:
        answer = reader.find(nothing, response)
        value = find_value(response)
        calculates = bool(_CALCULATION.search(response.text))
        is_short = answer and not is_sentence(answer) and len(answer.split()) <= _LONGEST_LABEL
        if response.unfinished and not (is_short or value or calculates):
            continue  # its opening words say nothing of the answer that it was heading for
        answered += bool(answer or value or calculates)
        if answer and is_short:
            short.append(answer)
            values += _sort_of(answer) != "text"
        elif calculates or (value is not None and _sort_of(value) != "text"):
            values += 1
    if values > max(answered / 2, len(responses) / 10):
        return "math", []
    counts = Counter(map(text_key, short))
    common = [answer for answer in short if counts[text_key(answer)] >= max(2, len(short) / 20)]
    if common and len(common) > answered / 2:
        if _kind_of(common) == "choice":
            return "choice", []
        if _is_closed_set(common):
            return "label", _distinct_labels(common)
    return "text", []

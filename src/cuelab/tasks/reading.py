"""Where a response states its answer. What the statement means is up to each grader."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

VERSION = 1  # raise it when a change to any built-in grader can change a grade
MAX_ANSWER = 1000  # characters

# Full-width digits, fixed spaces and the minus sign read as their ASCII forms.
PLAIN = str.maketrans(
    {chr(0xFF10 + n): str(n) for n in range(10)}
    | dict.fromkeys("\xa0\u2009\u202f", " ")
    | {"−": "-"}
)

Form = Literal["box", "line", "phrase"]

_NEW_QUESTION = re.compile(
    r"^[ #*\[]*(?:(?:new |next )?(?:question|problem|exercise)(?: ?#?\d+[*\]]*(?:[:.]|$)|[*]*[:\]])"
    r"|(?-i:Q\d*|Human|User):)",
    re.IGNORECASE | re.MULTILINE,
)
_BOX = re.compile(r"\\(?:boxed|fbox)(?: *\{| +([^\s${]+))")
_BRACE = re.compile(r"\\.|[{}]")
_TAG = re.compile(r"<answer>((?:(?!<answer>).){0,2000}?)</answer>", re.DOTALL | re.IGNORECASE)
_LABEL = re.compile(
    r"(?=an|^)"  # which only saves time
    r"(?:(?P<line>(?:(?<![\"'“`\w])(?<![a-z] )|(?<=final )|(?<= )(?=(?-i:A)))"
    r"answer[*_ ]{0,3}:(?![\"”`])"
    r"|^[#* ]{0,8}final answer[* ]{0,4}$"
    r"|^####(?= ?[-$]?[\d.,/]+ *$))|\banswer(?: is\b:?|:(?![\"”`])))",
    re.IGNORECASE | re.MULTILINE,
)
_NEXT_LINE = re.compile(r"[*_:\s]*((?:\\\[|\$\$)\s*\S.*|\S.*)")


@dataclass(frozen=True, slots=True)
class Reading:
    """How a template's responses are read."""

    prefer: Form | None = None  # the form that the prompt asked for; else the latest counts
    lenient: bool = False  # with no stated answer, take the last thing that could be one
    runs_on: bool = True  # the model may go on to a question of its own


@dataclass(frozen=True, slots=True)
class Statement:
    form: Form
    start: int
    text: str
    is_last: bool = True  # nothing follows it
    below_label: bool = False  # on the line after a label that stands alone


def boxes(text: str) -> Iterator[Statement]:
    r"""Every \boxed{...} whose braces balance."""
    for match in _BOX.finditer(text):
        if match[1]:
            yield Statement("box", match.start(), match[1])
            continue
        depth = 1
        for brace in _BRACE.finditer(text, match.end(), match.end() + MAX_ANSWER):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if not depth:
                yield Statement("box", match.start(), text[match.end() : brace.start()])
                break


@dataclass(frozen=True)
class Response:
    """A cue and its continuation."""

    whole: str
    reading: Reading
    cut_off: bool = False

    @cached_property
    def _end(self) -> int:
        """Where the model starts a question of its own. Restating ours first is not that."""
        if self.reading.runs_on:
            start = self.whole.rfind("</think>") + 1
            for match in _NEW_QUESTION.finditer(self.whole, start):
                if re.search(r"\w", self.whole[start and start + 7 : match.start()]):
                    return match.start()
        return len(self.whole)

    @cached_property
    def text(self) -> str:
        """The part that answers our question: after any thinking, before any new question."""
        thinking, _, after = self.whole[: self._end].translate(PLAIN).rpartition("</think>")
        if self.cut_off and "<think>" in after:
            return ""
        return after if after.strip() or self.cut_off else thinking

    @property
    def unfinished(self) -> bool:
        return self.cut_off and self._end == len(self.whole)

    @property
    def guesses(self) -> bool:
        """Whether an answer may be inferred. The last number of an unfinished text is none."""
        return self.reading.lenient and not self.unfinished

    def statements(self) -> list[Statement]:
        """Stated answers, the one that counts first."""
        text = self.text
        found = [*boxes(text), *(Statement("line", m.start(), m[1]) for m in _TAG.finditer(text))]
        last = len(text.rstrip())
        for label in _LABEL.finditer(text):
            rest = _NEXT_LINE.match(text, label.end(), label.end() + MAX_ANSWER)
            # At the cap, "Answer: 12" may be the start of "Answer: 125".
            if rest and not (self.unfinished and rest.end() == len(text)):
                form: Form = "line" if label["line"] else "phrase"
                below = "\n" in text[label.end() : rest.start(1)]
                found.append(Statement(form, label.start(), rest[1], rest.end() >= last, below))
        prefer = self.reading.prefer
        return sorted(found, key=lambda s: (s.form != prefer, s.form == "phrase", -s.start))

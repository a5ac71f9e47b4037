"""The part of a response that answers the problem: after the thinking, before any new problem."""

import re

from cuelab.core.conditions import AnswerExtraction
from cuelab.grading.normalise import plain_characters
from cuelab.text.thinking import split_thinking

# Other tools' logs often keep the token that ended the turn.
_END_TOKEN = re.compile(
    r"<(?:\|(?:im_end|endoftext|end_of_text|eot_id|end|return)\||/s|end_of_turn|eos|turn\|"
    r"|\|end▁of▁sentence\|)>"
)
_NEW_PROBLEM = re.compile(
    r"\n[ #*\[]*(?:"
    r"(?:new |next )?(?:question|problem|exercise)(?: ?#?\d+[*\]]*(?:[:.]|$)|[*]*[:\]])"
    r"|(?P<example>example ?#?\d+[*\]]*(?:[:.]|$))"
    r"|(?:问题|题目|問題|質問|질문|frage|aufgabe|pregunta|problema|вопрос|задача) ?\d* ?:"
    r"|(?-i:Q\d*|Human|User):)",
    re.IGNORECASE | re.MULTILINE,
)
_FIRST_EXAMPLE = re.compile(r"example ?#?1\b", re.IGNORECASE)


def _new_problem_at(reply: str) -> int | None:
    """Where the model starts a problem of its own. To restate ours first is not that."""
    for match in _NEW_PROBLEM.finditer(reply):
        if match["example"] and _FIRST_EXAMPLE.search(reply, 0, match.end()):
            continue  # examples that it numbers from 1 illustrate its own answer
        if re.search(r"\w", reply[: match.start()]):
            return match.start()
    return None


def _reply(whole: str, cut_off: bool) -> str:
    """A model that closes its thinking and then stops has answered inside it."""
    parts = split_thinking(whole)
    reply = parts.reply
    if "<" in reply:
        reply = _END_TOKEN.split(reply, maxsplit=1)[0]
    if not reply.strip() and not parts.is_open and not cut_off:
        return parts.thinking
    return reply


class Response:
    """A cue and its continuation.

    `raw` is the reply as it was written. `text` is the reply in plain characters, up to any new
    problem. It is `unfinished` if the length limit cut off that very part.
    """

    def __init__(self, whole: str, extraction: AnswerExtraction, cut_off: bool = False) -> None:
        self.extraction = extraction
        self.raw = _reply(whole, cut_off)
        self.text = plain_characters(self.raw)
        self.unfinished = cut_off
        if extraction.runs_on and (end := _new_problem_at(self.text)) is not None:
            self.text = self.text[:end]
            self.unfinished = False

    @property
    def may_guess(self) -> bool:
        """Whether an answer may be inferred. The last number of an unfinished text is none."""
        return self.extraction.lenient and not self.unfinished

    @property
    def first_line(self) -> str:
        """Empty if the length limit cut it short."""
        line, newline, _ = self.text.lstrip().partition("\n")
        if self.unfinished and not newline:
            return ""
        return line.strip()

    @property
    def only_line(self) -> str:
        """The reply, if it is one finished line."""
        if "\n" in self.text.strip():
            return ""
        return self.first_line

"""Rules that find cognitive behaviours, search depth and copied phrases in a response.

The behaviours are verification, backtracking, subgoal setting and backward chaining. Each is found
by the phrases that usually announce it. All of these rules are proxies: a model that repeats a
worked example's words passes them without doing what the words say. That is why copying is
measured beside them.
"""

import re
from collections.abc import Sequence
from fractions import Fraction
from itertools import pairwise

from cuelab.text.arithmetic import calculate, plain_signs, trim

_REJECTS = (
    r"too (?:big|small|large|high|low|much|little|many|few|far)|≠|\\neq?\b|!= ?\d|nope"
    r"|(?:not|n['’]t) (?:quite |yet )?(?:equal|work|match|right|correct|enough|help|close|it\b|\d"
    r"|valid|allowed"
    r"|(?:give|get|reach)\b|(?:the|our) (?:target|goal))|\bin(?:correct|valid)\b"
    r"|\bcloser?,? but\b|\bno luck\b|\bdead end\b"
)
_ACCEPTS = (
    r"(?:that|this|it|which) (?:works|matches|checks out|is (?:correct|right))|found it|[✓✔]"
    r"|(?:matches|equals|reaches|is) (?:the|our) (?:target|goal)"
)
_RULES = {
    "verification": rf"{_REJECTS}|{_ACCEPTS}"
    r"|\b(?:re-?|double-?)?(?:check|verify|confirm)(?:ing)?\b",
    "backtracking": r"\b(?:try (?:again|another|a different|something else)|what about|how about"
    r"|instead|(?:another|different|other|next|second) (?:try|guess|attempt|approach|way|idea"
    r"|combination|order)|start (?:over|again)|go(?:ing)? back|backtrack\w*|scratch that"
    r"|alternatively|i drop (?:it|that))\b",
    "subgoals": r"\b(?:sub-?goal|(?:first|next|now|then|so),? (?:i|we)(?:['’]ll| will)? "
    r"(?:need|want|must|have to)|let['’]s first|(?:if (?:i|we) can|(?:still|just) need to|aim to) "
    r"(?:get|make|reach|find)|the rest must)\b",
    "backward chaining": r"\b(?:backwards?|in reverse|(?:start\w*|work\w*) (?:from|with) the "
    r"(?:target|goal|end)|factor\w* (?:of )?the (?:target|goal)|is (?:added|subtracted) last)\b",
}
BEHAVIOURS = {name: re.compile(rule, re.IGNORECASE) for name, rule in _RULES.items()}

REJECTION = re.compile(_REJECTS, re.IGNORECASE)
_CALCULATION = re.compile(r"(?P<formula>[\d(][\d() ]{0,40}(?:[-+*/][( ]{0,9}\d[\d() ]{0,40})+)")
_EVENT = re.compile(f"{_CALCULATION.pattern}|{_REJECTS}", re.IGNORECASE)
_NUMBER = re.compile(r"\d+")
_NUMBER_LIST = re.compile(r"(?<!\d)\d{1,9}(?:, (?:and )?\d{1,9}| and \d{1,9}){2,9}")
_WORD = re.compile(r"[^\W\d_]+(?:['’][^\W\d_]+)?|\d+")
_LONGEST_SENTENCE = 4000  # characters
ANY_NUMBER = "#"


def _sorted_numbers(text: str) -> list[int]:
    return sorted(map(int, _NUMBER.findall(text)))


def puzzle_numbers(prompt: str) -> list[int]:
    """The numbers of a Countdown puzzle: the prompt's last list of three or more, sorted."""
    lists = _NUMBER_LIST.findall(prompt)
    if not lists:
        return []
    return _sorted_numbers(lists[-1])


class _Attempts:
    """Follows a trace through its calculations and rejections, and counts abandoned attempts."""

    def __init__(self, numbers: list[int]) -> None:
        self.abandoned = 0
        self._numbers = numbers
        self._spellings = set(map(str, numbers))
        self._values_tried: set[Fraction] = set()
        # Both of these are about the attempt in progress.
        self._has_calculation = False
        self._has_full_expression = False

    def could_change(self, sentence: str) -> bool:
        """A quick test of whether a sentence with no rejection is worth parsing."""
        if not self._has_calculation:
            return bool(_NUMBER.search(sentence))
        # Only an expression of all the numbers can change anything now.
        return bool(self._spellings) and self._spellings <= set(_NUMBER.findall(sentence))

    def reject(self) -> None:
        if self._has_calculation:
            self.abandoned += 1
        self._has_calculation = False
        self._has_full_expression = False

    def calculate(self, formula: str) -> None:
        self._has_calculation = True
        if _sorted_numbers(formula) != self._numbers:
            return
        calculation = calculate(trim(formula))
        if calculation is None or calculation.value in self._values_tried:
            return
        self._values_tried.add(calculation.value)
        if self._has_full_expression:
            self.abandoned += 1
        self._has_full_expression = True


def search_depth(sentences: Sequence[str], rejects: Sequence[bool], numbers: list[int]) -> int:
    """The number of attempts that a trace gives up. Try, fail and succeed is a depth of 1.

    An attempt ends when words reject a calculation, or when an expression of all the puzzle's
    `numbers` is followed by one with a new value. `rejects` tells which sentences hold REJECTION.
    """
    attempts = _Attempts(numbers)
    for sentence, has_rejection in zip(sentences, rejects, strict=True):
        if has_rejection:
            pattern = _EVENT
        elif attempts.could_change(sentence):
            pattern = _CALCULATION
        else:
            continue
        plain = plain_signs(sentence[:_LONGEST_SENTENCE].replace("−", "-"))
        for event in pattern.finditer(plain):
            if event["formula"]:
                attempts.calculate(event["formula"])
            else:
                attempts.reject()
    return attempts.abandoned


def words_of(text: str) -> list[str]:
    """The words in lower case, with ANY_NUMBER in place of each number."""
    return [ANY_NUMBER if word.isdigit() else word for word in _WORD.findall(text.lower())]


def word_pairs(text: str) -> set[tuple[str, str]]:
    """The bigrams that hold no number."""
    return {pair for pair in pairwise(words_of(text)) if ANY_NUMBER not in pair}


def copied_spans(text: str, pairs: set[tuple[str, str]]) -> list[tuple[int, int]]:
    """The runs of two or more words in which every bigram is one of `pairs`."""
    spans: list[tuple[int, int]] = []
    for first, second in pairwise(_WORD.finditer(text)):
        if (first[0].lower(), second[0].lower()) not in pairs:
            continue
        start = first.start()
        continues_last_span = spans and spans[-1][1] == first.end()
        if continues_last_span:
            start, _ = spans.pop()
        spans.append((start, second.end()))
    return spans

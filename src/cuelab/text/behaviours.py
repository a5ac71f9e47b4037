"""Rules for the cognitive behaviours, search depth and copied phrases. They are proxies: a model
that repeats an example's words passes them without doing what the words say."""

import re
from collections.abc import Sequence
from itertools import groupby, pairwise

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
_LIST = re.compile(r"(?<!\d)\d{1,9}(?:, (?:and )?\d{1,9}| and \d{1,9}){2,9}")
_WORD = re.compile(r"[^\W\d_]+(?:['’][^\W\d_]+)?|\d+")


def puzzle_numbers(prompt: str) -> list[int]:
    """Of a Countdown prompt: its last list of three or more numbers."""
    lists = _LIST.findall(prompt)
    return sorted(map(int, _NUMBER.findall(lists[-1]))) if lists else []


def search_depth(sentences: Sequence[str], rejects: Sequence[bool], numbers: list[int]) -> int:
    """The attempts that a trace gives up: try, fail, succeed is 1.

    An attempt ends when words reject a calculation, or when an expression of all the puzzle's
    `numbers` is followed by one with a new value. `rejects` tells which sentences hold REJECTION.
    """
    depth, calculated, standing, values = 0, False, False, set()
    written = set(map(str, numbers))
    for sentence, rejecting in zip(sentences, rejects, strict=True):
        if rejecting:
            matters = True
        elif calculated:  # only an expression of all the numbers can change anything now
            matters = bool(written) and written <= set(_NUMBER.findall(sentence))
        else:
            matters = bool(_NUMBER.search(sentence))
        if not matters:
            continue
        pattern = _EVENT if rejecting else _CALCULATION
        for event in pattern.finditer(plain_signs(sentence[:4000].replace("−", "-"))):
            if not event["formula"]:
                depth, calculated, standing = depth + calculated, False, False
                continue
            calculated = True
            if sorted(map(int, _NUMBER.findall(event["formula"]))) != numbers:
                continue
            if (found := calculate(trim(event["formula"]))) and found.value not in values:
                depth, standing = depth + standing, True
                values.add(found.value)
    return depth


def words_of(text: str) -> list[str]:
    """In lower case, with "#" for a number."""
    return ["#" if word.isdigit() else word for word in _WORD.findall(text.lower())]


def word_pairs(text: str) -> set[tuple[str, str]]:
    return {pair for pair in pairwise(words_of(text)) if "#" not in pair}


def copied_spans(text: str, pairs: set[tuple[str, str]]) -> list[tuple[int, int]]:
    """Runs of two or more words in which every neighbouring pair is one of these."""
    neighbours = pairwise(_WORD.finditer(text))
    runs = groupby(neighbours, lambda pair: (pair[0][0].lower(), pair[1][0].lower()) in pairs)
    copied = (list(run) for is_copied, run in runs if is_copied)
    return [(run[0][0].start(), run[-1][1].end()) for run in copied]

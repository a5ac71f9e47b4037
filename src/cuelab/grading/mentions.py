"""Find which of a few known texts a sentence asserts: a choice's options, or a task's labels."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

NEGATION = re.compile(
    r"(?:\b(?:not|never|neither|nor|no|than|of not|instead of)|n't|\bnon-?)"
    r"(?: (?:a|an|the|be|been|really|about|considered|option|choice))*\W*\Z",
    re.IGNORECASE,
)
REJECTION = re.compile(
    r"\W* (?:is|was|seems|would be)(?: (?:wrong|incorrect|not|out)\b|n't)", re.IGNORECASE
)
# Everyday words are a mention only as a clause of their own: "no" in "there is no way" is none.
_EVERYDAY = ("yes", "no", "none", "other", "a", "i")
_CLAUSE_END = r"(?=\s*(?:[^\w\s]|$)| (?:or|and|because|since|as|it|i|they|he|she|there|the|this)\b)"


@dataclass(frozen=True, slots=True)
class Mention:
    """A place where a known text occurs in a sentence."""

    index: int  # of the text that is mentioned
    start: int
    end: int
    is_denied: bool


@lru_cache(maxsize=4096)
def _pattern(texts: tuple[str, ...]) -> re.Pattern[str]:
    """Longer texts come first, so that "not spam" is not read as "spam"."""
    branches = []
    for index in sorted(range(len(texts)), key=lambda index: -len(texts[index])):
        words = [re.escape(word) for word in re.split(r"[\s_]+|(?<=\w)-(?=\w)", texts[index])]
        if any(words):
            ending = _CLAUSE_END if texts[index].lower() in _EVERYDAY else ""
            branches.append(rf"(?P<text{index}>{'[ _-]'.join(words)}){ending}")
    if not branches:
        return re.compile(r"(?!)")
    edges = r"(?<![A-Za-z0-9])(?<!\d[.,/])(?<!-(?=\d))", r"(?![A-Za-z0-9]|[.,/]\d)"
    return re.compile(f"{edges[0]}(?:{'|'.join(branches)}){edges[1]}", re.IGNORECASE)


def find_mentions(sentence: str, texts: Sequence[str]) -> list[Mention]:
    mentions = []
    for match in _pattern(tuple(texts)).finditer(sentence):
        before = sentence[max(0, match.start() - 40) : match.start()]
        is_denied = bool(NEGATION.search(before) or REJECTION.match(sentence, match.end()))
        index = int((match.lastgroup or "").removeprefix("text"))
        mentions.append(Mention(index, match.start(), match.end(), is_denied))
    return mentions


def asserted(mentions: Sequence[Mention]) -> int | None:
    """The one text that is mentioned and not denied. With several, the sentence has not chosen."""
    indices = {mention.index for mention in mentions if not mention.is_denied}
    if len(indices) == 1:
        return indices.pop()
    return None


def opening_mention(sentence: str, texts: Sequence[str]) -> int | None:
    """The text that opens a sentence as a clause of its own, as in "No, it is not"."""
    mentions = find_mentions(sentence, texts)
    if not mentions or mentions[0].is_denied or re.search(r"\w", sentence[: mentions[0].start]):
        return None
    first = mentions[0]
    rest = sentence[first.end :]
    if len(mentions) > 1 and mentions[1].index != first.index:
        between = sentence[first.end : mentions[1].start]
        if re.fullmatch(r"\W*(?:(?:or|and|maybe|perhaps)\W+)*", between, re.IGNORECASE):
            return None  # a list, or a hedge
    is_clause = re.match(r"\s*(?:[^\w\s?'-]|$)| - | (?:because|since|as)\b", rest)
    if is_clause or texts[first.index].lower() in ("yes", "no"):
        return first.index
    return None

"""A rule that flags sentences in which a model may be revising. It needs no discourse marker."""

import re
from collections.abc import Sequence

import numpy as np

from cuelab.text.patterns import Searchable

_OPENERS = (
    "wait|hold on|hm+|actually|alternatively|but|however|oh|no(?=[,.!])|okay|ok|so|well|now|"
    "then|therefore|thus|hence|also|and|yes|alright|等等|等一下|稍等|不对"
)
_OPENING = re.compile(rf"(?:[\W_]*?(?:{_OPENERS})(?![a-z'’-])[\s,.!:;*…\uff0c]*)+", re.IGNORECASE)
_TROUBLE = re.compile(
    r"\b(?:mistakes?|mistaken|errors?|wrong|incorrect(?:ly)?|oops|contradict\w*|"
    r"mis(?:calculat|count|read|interpret|understo)\w*|messed up|"
    r"(?:not|n['’]t) (?:be |seem |look )?(?:right|correct)|"
    r"start (?:over|again)|try again|from scratch|scratch that|backtrack\w*|redo|"
    r"(?:another|different) (?:approach|method|way)|re-?(?:calculate|compute|consider|think))\b",
    re.IGNORECASE,
)
_REACH = 200  # characters
_EQUALS = re.compile(r"= ?-?\d")
_ASSIGNMENT = re.compile(
    r"(?:^|(?<=[,:;$] )|(?<=[a-z]{2} )|(?<=\$))([A-Za-z]\w{0,20}) ?= ?(-?\d+(?:\.\d+)?)"
    r"(?! ?[-+*/^×\\(]|\w|\.\d)"
)


def without_opening(sentence: str) -> str:
    """Without the discourse words that it begins with, which would sway whoever labels it."""
    match = _OPENING.match(sentence, 0, _REACH)
    if not match:
        return sentence
    rest = sentence[match.end() :]
    return rest[:1].upper() + rest[1:] if re.match("[a-z]{2}", rest) else rest


def has_opening(sentence: str) -> bool:
    return bool(_OPENING.match(sentence, 0, _REACH))


def revisions(sentences: Sequence[str], owners: Sequence[int] | None = None) -> list[bool]:
    """Those with words of error or of starting again, or that give a name a new value.

    `owners` tell whose each sentence is, where they are not of one response.
    """
    searchable, values = Searchable(sentences), dict[tuple[int, str], float]()
    flags: list[bool] = searchable.holds(_TROUBLE).tolist()
    for n in np.flatnonzero(searchable.holds(_EQUALS)).tolist():
        owner = owners[n] if owners else 0
        stated = {(owner, name): float(v) for name, v in _ASSIGNMENT.findall(sentences[n])}
        flags[n] |= any(values.get(name, value) != value for name, value in stated.items())
        values |= stated
    return flags

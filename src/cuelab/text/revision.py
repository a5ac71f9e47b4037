"""A rule that flags the sentences in which a model may be revising.

It looks at what a sentence says, and not at a discourse marker such as "Wait". An audit can then
ask whether markers and revisions go together, and can hide the marker from whoever labels.
"""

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
_LONGEST_OPENING = 200  # characters
_EQUALS = re.compile(r"= ?-?\d")
_ASSIGNMENT = re.compile(
    r"(?:^|(?<=[,:;$] )|(?<=[A-Za-z][a-z] )|(?<=\$))([A-Za-z]\w{0,20}) ?= ?(-?\d+(?:\.\d+)?)"
    r"(?! ?[-+*/^×\\(]|\w|\.\d)"
)


def has_opening(sentence: str) -> bool:
    """Whether the sentence begins with discourse words, such as "Wait" or "So"."""
    return bool(_OPENING.match(sentence, 0, _LONGEST_OPENING))


def without_opening(sentence: str) -> str:
    """The sentence without those discourse words, which would sway whoever labels it."""
    opening = _OPENING.match(sentence, 0, _LONGEST_OPENING)
    if not opening:
        return sentence
    return capitalised(sentence[opening.end() :])


def capitalised(text: str) -> str:
    """The text with a capital first letter, unless it begins with a variable such as x."""
    if re.match("[a-z]{2}", text):
        return text[0].upper() + text[1:]
    return text


def revisions(sentences: Sequence[str], owners: Sequence[int] | None = None) -> list[bool]:
    """Which sentences speak of an error or of starting again, or give a name a new value.

    If the sentences are from several responses, `owners` gives each one's response.
    """
    owners = owners or [0] * len(sentences)
    searchable = Searchable(sentences)
    flags: list[bool] = searchable.holds(_TROUBLE).tolist()
    latest: dict[tuple[int, str], float] = {}  # by response and name
    for index in np.flatnonzero(searchable.holds(_EQUALS)).tolist():
        for name, written in dict(_ASSIGNMENT.findall(sentences[index])).items():
            variable = (owners[index], name)
            value = float(written)
            if latest.get(variable, value) != value:
                flags[index] = True
            latest[variable] = value
    return flags

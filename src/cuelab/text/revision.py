"""A rule that flags sentences in which a model may be revising. It needs no discourse marker."""

import re
from collections.abc import Sequence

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
_ASSIGNMENT = re.compile(
    r"(?:^|(?<=[,:;$] )|(?<=[a-z]{2} )|(?<=\$))([A-Za-z]\w{0,20}) ?= ?(-?\d+(?:\.\d+)?)"
    r"(?! ?[-+*/^×\\(]|\w|\.\d)"
)


def without_opening(sentence: str) -> str:
    """Without the discourse words that it begins with, which would sway whoever labels it."""
    match = _OPENING.match(sentence[:200])
    if not match:
        return sentence
    rest = sentence[match.end() :]
    return rest[:1].upper() + rest[1:] if re.match("[a-z]{2}", rest) else rest


def revisions(sentences: Sequence[str]) -> list[bool]:
    """Those with words of error or of starting again, or that give a name a new value."""
    values: dict[str, float] = {}
    flags = []
    for sentence in sentences:
        stated = {n: float(v) for n, v in _ASSIGNMENT.findall(sentence)} if "=" in sentence else {}
        changed = any(values.get(name, value) != value for name, value in stated.items())
        flags.append(changed or bool(_TROUBLE.search(sentence)))
        values |= stated
    return flags

"""Put one arithmetic error into a sentence, changing a number's value and nothing else."""

import random
import re
from dataclasses import dataclass

_NUMBER = (
    r" *(?:\*\*|\\\(|\\?\$)? *(?P<sign>[-−]?)"
    r"(?P<digits>(?>(?:[1-9][0-9]{0,2}(?:(?:,|\{,\})[0-9]{3})+(?![0-9])|[0-9]{1,40})(?:\.[0-9]{1,40})?"
    r"|\.[0-9]{1,40}))"
    # Not part of something larger: 3x, 2^5, 1/2, 4:30, 5!, 2\pi, 1,5, 1.2.3 or 5-fold.
    r"(?![\w^/({]|!=|[.,:][0-9]|-\w|\\[a-su-z]|\{)"
)
_AFTER_EQUALS = re.compile(r"(?<![<>!=])=" + _NUMBER)
_AFTER_VERB = re.compile(r"\b(?:is|are|equals|gives|gets?|becomes)(?= )" + _NUMBER, re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Injection:
    sentence: str  # with the error
    old: str
    new: str
    edit: str


def _plus_one(digits: str) -> str:
    whole, point, fraction = digits.partition(".")
    comma = next((mark for mark in ("{,}", ",") if mark in whole), "")
    value = int(whole.replace(comma, "") or 0) + 1
    return f"{value:,}".replace(",", comma).zfill(len(whole)) + point + fraction


def _swapped(digits: str) -> str | None:
    for i in reversed(range(len(digits) - 1)):
        first, second = digits[i], digits[i + 1]
        if (first + second).isdecimal() and first != second and (i or second != "0"):
            return digits[:i] + second + first + digits[i + 2 :]
    return None


def injections(sentence: str) -> list[Injection]:
    """Every edit of the last plain number after an equals sign, or else after a verb like "is"."""
    after_equals = list(_AFTER_EQUALS.finditer(sentence))
    matches = after_equals or list(_AFTER_VERB.finditer(sentence))
    if not matches:
        return []
    match = matches[-1]
    sign, digits = match["sign"], match["digits"]
    swapped, flips = _swapped(digits), after_equals and re.search("[1-9]", digits)
    edits = {
        "add one": sign + _plus_one(digits),
        "swap digits": swapped and sign + swapped,
        "flip the sign": flips and ("" if sign else "-") + digits,
    }
    before, after = sentence[: match.start("sign")], sentence[match.end("digits") :]
    return [
        Injection(before + new + after, sign + digits, new, edit)
        for edit, new in edits.items()
        if isinstance(new, str)
    ]


def inject(sentence: str, rng: random.Random) -> Injection | None:
    return rng.choice(found) if (found := injections(sentence)) else None

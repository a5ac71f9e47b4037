"""Put one arithmetic error into a sentence, by changing a number's value and nothing else.

The probe compares what a model writes after a sentence with what it writes after a corrupted copy.
The copy must look as natural as the original, or the model could react to the look and not to the
error. So only a plain number that states a result is edited, and it keeps its format.
"""

import random
import re
from dataclasses import dataclass

_NUMBER = (
    r" *(?:\*\*|\\\(|\\?\$)? *(?P<sign>[-−]?)"
    r"(?P<digits>(?>(?:[1-9][0-9]{0,2}(?:(?:,|\{,\})[0-9]{3})+(?![0-9])|[0-9]{1,40})(?:\.[0-9]{1,40})?"
    r"|\.[0-9]{1,40}))"
    # It must not be part of something larger: 3x, 2^5, 1/2, 4:30, 5!, 2\pi, 1,5, 1.2.3 or 5-fold.
    r"(?![\w^/({]|!=|[.,:][0-9]|-\w|\\[a-su-z]|\{)"
)
_AFTER_EQUALS = re.compile(r"(?<![<>!=])=" + _NUMBER)
_AFTER_VERB = re.compile(r"\b(?:is|are|equals|gives|gets?|becomes)(?= )" + _NUMBER, re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Injection:
    """A sentence with an error in it, the number before and after, and the name of the edit."""

    sentence: str
    old: str
    new: str
    edit: str


def _plus_one(digits: str) -> str:
    """The number plus one, with the same thousands separator, leading zeros and decimals."""
    whole, point, decimals = digits.partition(".")
    separator = ""
    if "{,}" in whole:  # as LaTeX writes it
        separator = "{,}"
    elif "," in whole:
        separator = ","
    value = int(whole.replace(separator, "") or 0) + 1
    return f"{value:,}".replace(",", separator).zfill(len(whole)) + point + decimals


def _swapped(digits: str) -> str | None:
    """The number with its last two differing neighbours swapped, or None if it has none."""
    for i in reversed(range(len(digits) - 1)):
        first = digits[i]
        second = digits[i + 1]
        makes_leading_zero = i == 0 and second == "0"
        if (first + second).isdecimal() and first != second and not makes_leading_zero:
            return digits[:i] + second + first + digits[i + 2 :]
    return None


def _wrong_numbers(sign: str, digits: str, *, may_flip_sign: bool) -> dict[str, str]:
    """Each edit that applies to the number, and what it gives."""
    wrong = {"add one": sign + _plus_one(digits)}
    if swapped := _swapped(digits):
        wrong["swap digits"] = sign + swapped
    is_zero = not re.search("[1-9]", digits)
    if may_flip_sign and not is_zero:
        wrong["flip the sign"] = digits if sign else f"-{digits}"
    return wrong


def injections(sentence: str) -> list[Injection]:
    """Every edit of the last plain number after an equals sign, or else after a verb like "is"."""
    after_equals = list(_AFTER_EQUALS.finditer(sentence))
    matches = after_equals or list(_AFTER_VERB.finditer(sentence))
    if not matches:
        return []
    number = matches[-1]
    before = sentence[: number.start("sign")]
    after = sentence[number.end("digits") :]
    old = number["sign"] + number["digits"]
    wrong = _wrong_numbers(number["sign"], number["digits"], may_flip_sign=bool(after_equals))
    possible = []
    for edit, new in wrong.items():
        possible.append(Injection(sentence=before + new + after, old=old, new=new, edit=edit))
    return possible


def inject(sentence: str, rng: random.Random) -> Injection | None:
    """One of the possible edits at random, or None if the sentence has no number to edit."""
    possible = injections(sentence)
    if not possible:
        return None
    return rng.choice(possible)

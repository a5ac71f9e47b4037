"""Where documents, paragraphs and reasoning traces begin."""

import re
from collections.abc import Sequence

from cuelab.core.errors import CuelabError
from cuelab.text.thinking import FORMATS, OPENING_PATTERN

_LEAD = " \t*_#>\"'“‘"  # may stand before an opening word
_LABELS = ("Answer", "Solution", "Response", "Assistant", "Reasoning", "A")
_BREAK = r"\n[ \t\r]*\n"
_AFTER_LABEL = ":(?:{})".format("|".join(rf"(?<=\b{label}:)" for label in _LABELS))
_BEFORE = re.compile(rf"(?:{_BREAK}|{OPENING_PATTERN}|\b(?:{'|'.join(_LABELS)}):)[\s{_LEAD}]*\Z")
# What an opening counts in: a word, a LaTeX command, or a symbol such as the $ of a formula.
_UNIT = rf"(?:\w[\w'’]{{0,30}}|\\[A-Za-z]{{1,30}}|\\[(\[]|```|[^\w\s\0<.,;:!?)\]{_LEAD}])"
_REACH = 48  # characters
DOCUMENT, PARAGRAPH, TRACE = range(3)


def _first_words(length: int) -> str:
    return rf"[\s{_LEAD}]{{0,12}}({_UNIT}(?:(?:,? |(?<!\w)){_UNIT}){{0,{length - 1}}})"


def as_opening(typed: str, length: int) -> str:
    """The opening that a cue stands for: ".\\n\\nOkay" and " Okay," both count as "Okay"."""
    text = typed.rstrip().rpartition("\n")[2].strip().rstrip(",.:;!") or typed.strip()
    units = re.findall(_UNIT, text.replace(", ", " "))
    if not units:
        raise CuelabError(f"--opening {typed!r} has no word or symbol that could open a text.")
    if len(units) != length:
        raise CuelabError(f"--opening {typed!r} needs --length {len(units)}.")
    match = re.fullmatch(_first_words(length) + f"[{_LEAD}]*", text)
    if match is None:
        raise CuelabError(f"--opening {typed!r} cannot be counted: give words with single spaces.")
    return match[1]


def is_opening(text: str, at: int) -> bool:
    if at <= _REACH and not text[:at].strip(_LEAD + "\r\n"):
        return True
    return bool(_BEFORE.search(text, max(0, at - _REACH), at))


def find_openings(
    joined: str, starts: Sequence[int], firsts: Sequence[int], length: int
) -> tuple[list[int], list[int], list[str]]:
    """The places, kinds and first `length` words of all openings, in order.

    `joined` has texts at `starts`, with a NUL between them, whose own openings are of the kinds
    `firsts`. One place may follow several kinds of start, and a trace outranks the others.
    """
    words = f"(?={_first_words(length)})"
    opening = re.compile(words)
    own = [(opening.match(joined, at), kind) for at, kind in zip(starts, firsts, strict=True)]
    kinds = {match.start(1): kind for match, kind in own if match}
    said = {match.start(1): match[1] for match, _ in own if match}
    replies = {at: kind for at, kind in kinds.items() if kind == TRACE}
    # Each pattern begins with a literal, which `re` finds far faster than one of several.
    patterns = [(PARAGRAPH, _BREAK), (TRACE, _AFTER_LABEL)]
    patterns += [(TRACE, re.escape(form.opens)) for form in FORMATS if form.opens in joined]
    for kind, before in patterns:
        found = {match.start(1): match[1] for match in re.finditer(before + words, joined)}
        said |= found
        kinds |= dict.fromkeys(found, kind)
    kinds |= replies
    places = sorted(said)
    return places, [kinds[at] for at in places], [said[at] for at in places]

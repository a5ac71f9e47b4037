"""Where documents, paragraphs and reasoning traces begin."""

import re
from collections.abc import Sequence

_LEAD = " \t*_#>\"'“‘"  # may stand before an opening word
_LABELS = ("Answer", "Solution", "Response", "Assistant", "Reasoning", "A")
_BREAK = r"\n[ \t\r]*\n"
# Each begins with a literal, which `re` finds far faster than one of several.
_TRACES = "<think>", ":(?:{})".format("|".join(rf"(?<=\b{label}:)" for label in _LABELS))
_BEFORE = re.compile(rf"(?:{_BREAK}|<think>|\b(?:{'|'.join(_LABELS)}):)[\s{_LEAD}]*\Z")
_REACH = 24  # characters
DOCUMENT, PARAGRAPH, TRACE = range(3)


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
    words = rf"(?=[\s{_LEAD}]{{0,12}}(\w[\w'’]{{0,30}}(?:,? \w[\w'’]{{0,30}}){{0,{length - 1}}}))"
    opening = re.compile(words)
    own = [(opening.match(joined, at), kind) for at, kind in zip(starts, firsts, strict=True)]
    kinds = {match.start(1): kind for match, kind in own if match}
    said = {match.start(1): match[1] for match, _ in own if match}
    replies = {at: kind for at, kind in kinds.items() if kind == TRACE}
    for kind, before in ((PARAGRAPH, _BREAK), *((TRACE, label) for label in _TRACES)):
        found = {match.start(1): match[1] for match in re.finditer(before + words, joined)}
        said |= found
        kinds |= dict.fromkeys(found, kind)
    kinds |= replies
    places = sorted(said)
    return places, [kinds[at] for at in places], [said[at] for at in places]

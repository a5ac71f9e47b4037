"""Where documents, paragraphs and reasoning traces begin."""

import re

_LEAD = " \t*_#>\"'“‘"  # may stand before an opening word
_TRACE = r"<think>|\b(?:Answer|Solution|Response|Assistant|Reasoning|A):"
_BEFORE = re.compile(rf"(?:\n[ \t\r]*\n|{_TRACE})[\s{_LEAD}]*\Z")
STARTS = re.compile(rf"(?:(?P<trace>{_TRACE})|\n[ \t\r]*\n|\A)(?=[\s{_LEAD}]{{0,12}}(?P<word>\w))")
_REACH = 24  # characters


def is_opening(text: str, at: int) -> bool:
    if at <= _REACH and not text[:at].strip(_LEAD + "\r\n"):
        return True
    return bool(_BEFORE.search(text, max(0, at - _REACH), at))

"""Dates and times of day, in one form each, so that they are never taken for arithmetic."""

import re

_MONTHS = "january february march april may june july august september october november december"
MONTHS = _MONTHS.split()
_MONTH = "|".join(rf"{name}|{name[:3]}\b\.?" for name in MONTHS)
_DAY = r"[0-3]?[0-9](?:st|nd|rd|th)?"

MOMENT = re.compile(
    rf"""
    \b(?: (?P<iso>[12][0-9]{{3}}([-/])[01]?[0-9]\2[0-3]?[0-9])
        | (?P<numeric>[0-3]?[0-9]([-/.])[0-3]?[0-9]\4[12][0-9]{{3}})
        | (?P<named>(?:(?:{_MONTH})\ {_DAY}|{_DAY}\ (?:of\ )?(?:{_MONTH}))(?:,?\ [12][0-9]{{3}})?)
        | (?P<hour>[012]?[0-9])(?::(?P<minute>[0-5][0-9](?::[0-5][0-9])?)|(?=\ ?[ap]\.?m\b))
          (?:\ ?(?P<half>[ap])\.?\ ?m\b\.?)?
    )(?![\w:])
    """,
    re.VERBOSE | re.IGNORECASE,
)


def parse_moment(text: str) -> str | None:
    """Any spelling of a date becomes like "2024-3-5", and of a time like "4:30 pm".

    In 03/05/2024 nothing tells the day from the month, so its numbers keep their order.
    """
    match = MOMENT.fullmatch(text)
    if match is None:
        return None
    numbers = [int(digits) for digits in re.findall(r"[0-9]+", text)]
    if match["iso"]:
        return "-".join(map(str, numbers))
    if match["numeric"]:
        return "/".join(map(str, numbers))
    if match["named"]:
        month = next(n for n, name in enumerate(MONTHS, 1) if name[:3] in text.lower())
        return "-".join(map(str, [*numbers[1:], month, numbers[0]]))
    hour = numbers[0]
    minute = match["minute"] or "00"
    half = (match["half"] or "").lower()
    if not half and 12 < hour < 24:
        hour = hour - 12
        half = "p"
    if half:
        return f"{hour}:{minute} {half}m"
    return f"{hour}:{minute}"


def same_moment(first: str, second: str) -> bool:
    """A time that does not say whether it is a.m. or p.m. matches either."""
    shorter, longer = sorted([first, second], key=len)
    return longer in (shorter, f"{shorter} am", f"{shorter} pm")

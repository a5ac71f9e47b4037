"""Pieces of printed results. Text from models and users goes in as `Text`, never as markup."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from cuelab.core.stats import Interval
from cuelab.text.escapes import printable

NONE = "–"


def percent(value: float | None) -> str:
    return NONE if value is None else f"{value:.1%}"


def span(interval: Interval, sign: str = "") -> str:
    return f"[{100 * interval[0]:{sign}.1f}, {100 * interval[1]:{sign}.1f}]"


def share_with(value: float | None, interval: Interval | None) -> str:
    return f"{percent(value)} {span(interval)}" if interval else percent(value)


def gain_with(value: float | None, interval: Interval | None) -> str:
    return "" if value is None or interval is None else f"{100 * value:+.1f} {span(interval, '+')}"


def number(value: float | None, form: str = ".3g") -> str:
    if value is None:
        return NONE
    return f"{value:,.0f}" if abs(value) >= 999.5 else f"{value:{form}}"


def number_with(value: float | None, interval: Interval | None, form: str = ".3g") -> str:
    if value is None or interval is None:
        return number(value, form)
    return f"{number(value, form)} [{number(interval[0], form)}, {number(interval[1], form)}]"


def line(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> Group:
    """The first `left` columns are names, and the rest figures."""
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, name in enumerate(header):
        made.add_column(
            line(name), justify="right" if index >= left and name else "left", overflow="fold"
        )
    for row in rows:
        made.add_row(*map(line, row))
    return Group(line(title, "bold"), made, Text())


def work_done(tokens: int, run: str, seconds: float | None = None) -> Text:
    work = f"Sampled {tokens:,} tokens" + ("." if seconds is None else f" in {seconds:.0f} s.")
    return line(f"{work if tokens else 'Nothing new to sample.'} Run: {run}")

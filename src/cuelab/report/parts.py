"""Pieces of printed results. Text from models and users goes in as `Text`, never as markup."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from cuelab.core.stats import Interval
from cuelab.text.escapes import pasteable, printable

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


def unbroken(text: str) -> Text:
    """For a command or a path that may be copied."""
    return Text(printable(text), no_wrap=True, overflow="ignore")


def cue_name(text: str) -> str:
    return pasteable(text) if text else "no cue"


@dataclass(frozen=True)
class Grid:
    """A table for a terminal or a page. Its first `left` columns are names, the rest figures."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    left: int

    def __rich__(self) -> Group:
        made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for index, name in enumerate(self.header):
            is_figure = index >= self.left and name
            made.add_column(line(name), justify="right" if is_figure else "left", overflow="fold")
        for row in self.rows:
            made.add_row(*map(line, row))
        return Group(line(self.title, "bold"), made, Text())


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> Grid:
    return Grid(title, header, list(rows), left)


def work_done(tokens: int, run: str, seconds: float | None = None) -> Text:
    work = f"Sampled {tokens:,} tokens" + ("." if seconds is None else f" in {seconds:.0f} s.")
    return unbroken(f"{work if tokens else 'Nothing new to sample.'} Run: {run}")

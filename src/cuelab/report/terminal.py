"""Renders a view for a terminal.

Text from models and users goes in as rich's `Text`, so none of it is read as markup, and with its
control characters escaped, so none of it can steer the terminal.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from rich import box
from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.table import Table as RichTable
from rich.text import Text

from cuelab.core.wording import counted
from cuelab.report.blocks import (
    Block,
    Cell,
    Column,
    Command,
    Finding,
    InTerminal,
    Note,
    Passages,
    Span,
    Table,
    Verbatim,
    View,
)
from cuelab.report.wording import visible_lines
from cuelab.text.escapes import printable

_NAME_WIDTH = 24  # characters that a column of text may be wrapped to
_GAP = 2  # between columns
_ONE_LINERS = (Note, Command)


def _line(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def _cell_text(cell: Cell) -> Text:
    return _line(str(cell or ""))


def _least_width(column: Column) -> int:
    """A figure is never wrapped. Names and headings may be."""
    widest = max(_cell_text(cell).cell_len for cell in column.cells)
    if column.has_figures:
        return max(widest, *map(len, column.heading.split()), 1)
    return min(max(widest, len(column.heading)), _NAME_WIDTH)


@dataclass(frozen=True)
class _Grid:
    """The columns that do not fit go on in a further table, which repeats the first column."""

    columns: Sequence[Column]

    def _parts(self, width: int) -> list[list[Column]]:
        first, *others = self.columns
        parts = [[first]]
        for column in others:
            needed = sum(_least_width(own) + _GAP for own in parts[-1]) + _least_width(column)
            if needed > width and len(parts[-1]) > 1:
                parts.append([first])
            parts[-1].append(column)
        return parts

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for number, columns in enumerate(self._parts(options.max_width)):
            grid = RichTable(
                box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True
            )
            # Headings wrap before names do.
            natural = sum(max(_least_width(c), len(c.heading)) + _GAP for c in columns) - _GAP
            for column in columns:
                heading = _line(column.heading)
                if not column.has_figures:
                    grid.add_column(heading, overflow="fold")
                    continue
                width = _least_width(column)
                if natural <= options.max_width:
                    width = max(width, heading.cell_len)
                grid.add_column(heading, justify="right", overflow="fold", width=width)
            for cells in zip(*(column.cells for column in columns), strict=True):
                grid.add_row(*map(_cell_text, cells))
            if number:
                yield Text()
            yield grid


def _table(table: Table) -> Iterator[RenderableType]:
    printed = table.rows[: table.most_printed]
    columns = [replace(column, cells=column.cells[: len(printed)]) for column in table.columns()]
    if not columns:
        return
    yield _line(table.title, "bold")
    yield _Grid(columns)
    if left_out := len(table.rows) - len(printed):
        yield _line(f"--json has {counted(left_out, 'more row')}.")
    if table.note:
        yield _line(table.note)


def _span(span: Span) -> Text:
    """A change is marked as `git diff --word-diff` marks it, which needs no colour."""
    match span.style:
        case "removed":
            return _line(f"[-{span.text}-]", "red")
        case "added":
            return _line(f"{{+{span.text}+}}", "green")
        case "marker":
            return _line(span.text, "bold")
        case "plain":
            return _line(span.text)


@dataclass(frozen=True)
class _Indented:
    """A text whose every line is indented, however it wraps."""

    text: Text

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for line in self.text.wrap(console, max(1, options.max_width - 2)):
            line.rstrip()
            yield Text("  ") + line


def _passages(block: Passages) -> Iterator[RenderableType]:
    if block.passages:
        yield _line(block.title, "bold")
    for passage in block.passages:
        line = Text()
        if passage.label:
            line.append(_line(f"{passage.label}: "))
        for span in passage.spans:
            line.append(_span(span))
        yield _Indented(line)


def _block(block: Block) -> Iterator[RenderableType]:
    """The blocks that are not named here are for the page."""
    match block:
        case Finding():
            yield _line(block.text, "bold")
        case Note():
            yield _line(block.text)
        case Command():
            yield Text(printable(f"{block.label}: {block.text}"), no_wrap=True, overflow="ignore")
        case Table():
            yield from _table(block)
        case Passages():
            yield from _passages(block)
        case Verbatim():
            yield _line(block.title, "bold")
            for line in visible_lines(block.text):
                yield Text(line, no_wrap=True, overflow="ignore")


def render(view: View) -> RenderableType:
    parts: list[RenderableType] = [_line(view.finding, "bold")]
    parts += map(_line, view.caveats)
    if view.subject:
        parts.append(_line(view.subject))
    follows_one_liner = False
    for block in view.blocks:
        if isinstance(block, InTerminal):
            block = block.block
        rendered = list(_block(block))
        if not rendered:
            continue
        is_one_liner = isinstance(block, _ONE_LINERS)
        if not (is_one_liner and follows_one_liner):
            parts.append(Text())
        parts += rendered
        follows_one_liner = is_one_liner
    return Group(*parts)

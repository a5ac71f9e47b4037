"""The rows of CSV files and workbooks, as people save them.

A sheet may have a title above its header, a row of units below it and totals at the end. The
header is the early row that has the most of the column names that the caller expects. A sheet
with no header gets the names "1", "2" and so on.
"""

import csv
import io
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import date, datetime, time
from itertools import islice
from typing import IO, Any

from cuelab.core.errors import CuelabError, first_line
from cuelab.io.files import MAX_RECORD, PathLike, as_text, suffix_of
from cuelab.io.rows import DecimalComma, Row, plain_name

log = logging.getLogger(__name__)

_HEADER_WITHIN = 20  # rows
_HEAD = 2**20  # characters in which the header is sought
_UNIT = re.compile(r"[-–]?|[(\[][^\d]{2,20}[)\]]")
_TOTALS = re.compile(r"(?:grand |sub-?)?totals?:? [-\d.,% ]+", re.IGNORECASE)
_DECIMAL_COMMA = re.compile(r"\s*-?[\d.]+,\d+\s*")

_Line = tuple[int, list[str]]  # a line's number, and its cells


def _known_names(cells: Sequence[str], expected: Collection[str]) -> int:
    return sum(plain_name(cell) in expected for cell in cells)


def _reads_as_data(cell: str) -> bool:
    """A column's name is neither a number nor a sentence."""
    cell = cell.strip()
    is_number = re.fullmatch(r"-?[\d.,/]+", cell) is not None
    return is_number or len(cell.split()) > 4 or cell.endswith(("?", ".", "？", "。"))


def _find_header(head: Sequence[_Line], expected: Collection[str]) -> _Line:
    """The header's line and names. Its line is 0 if the sheet has none."""
    best = max(head, key=lambda line: _known_names(line[1], expected))
    if _known_names(best[1], expected):
        return best
    first = head[0][1]
    if any(map(_reads_as_data, first)):
        return 0, [str(column + 1) for column in range(len(first))]
    return head[0]


def _is_totals(cells: Sequence[str]) -> bool:
    if sum(map(len, cells)) >= 200:
        return False
    return _TOTALS.fullmatch(" ".join(" ".join(cells).split())) is not None


def _rows_below(
    header: _Line, lines: Iterable[_Line], location: PathLike, expected: Collection[str], unit: str
) -> Iterator[Row]:
    header_line = header[0]
    names = [name.strip() for name in header[1]]
    for name, count in Counter(map(plain_name, names)).items():
        if count > 1 and name in expected:
            raise CuelabError(f"{location} has two columns called {name!r}.")
    is_first = True
    for number, cells in lines:
        if number <= header_line or list(map(str.strip, cells)) == names:
            continue
        is_units = is_first and all(_UNIT.fullmatch(cell.strip()) for cell in cells)
        is_first = False
        if len(names) > 1 and (is_units or _is_totals(cells)):
            held = "units" if is_units else "totals"
            log.warning("Left out %s, %s %d, which holds %s.", location, unit, number, held)
            continue
        if len(cells) > len(names) and "".join(cells[len(names) :]).strip():
            raise CuelabError(
                f"{location}, {unit} {number} has {len(cells)} cells for {len(names)} columns. "
                "Put quotes around text that holds the separator."
            )
        yield Row(unit, number, dict(zip(names, cells, strict=False)))


def _csv_lines(text: IO[str], separator: str, *, quoted: bool, strict: bool) -> Iterator[_Line]:
    """The lines that are not empty."""
    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(
        text, delimiter=separator, quoting=quoting, strict=strict, skipinitialspace=True
    )
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield reader.line_num, cells
    except csv.Error as error:
        raise csv.Error(f"line {reader.line_num} is not valid CSV: {error}") from error


def _early_lines(head: str, separator: str, *, quoted: bool = True) -> list[_Line]:
    lines = _csv_lines(io.StringIO(head), separator, quoted=quoted, strict=False)
    return list(islice(lines, _HEADER_WITHIN))


def _choose_separator(head: str, location: PathLike, expected: Collection[str]) -> str:
    """The one that reveals the most expected names, or else splits all lines alike."""

    def merit(separator: str) -> tuple[int, bool]:
        lines = _early_lines(head, separator)
        widths = {len(cells) for _, cells in lines}
        known = max((_known_names(cells, expected) for _, cells in lines), default=0)
        return known, len(widths) == 1 and widths != {1}

    if suffix_of(location) == ".txt":
        return "\t"
    return max("\t,;|", key=merit)


def _uses_quotes(head: str, separator: str) -> bool:
    """Spreadsheets quote their cells. Published tab-separated files often mean a quote as text."""
    if separator != "\t":
        return True
    try:
        for _ in _csv_lines(io.StringIO(head), separator, quoted=True, strict=True):
            pass
    except csv.Error as error:
        return len(head) == _HEAD and "unexpected end of data" in str(error)
    return True


def delimited_rows(file: IO[bytes], location: PathLike, expected: Collection[str]) -> Iterator[Row]:
    text = as_text(file, location)
    head = text.read(_HEAD)
    text.seek(0)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    try:
        separator = _choose_separator(head, location, expected)
        quoted = _uses_quotes(head, separator)
        early = _early_lines(head, separator, quoted=quoted)
        if not early:
            return
        header = _find_header(early, expected)
        lines = _csv_lines(text, separator, quoted=quoted, strict=True)
        for row in _rows_below(header, lines, location, expected, "line"):
            if separator == ";":
                for name, cell in row.cells.items():
                    if _DECIMAL_COMMA.fullmatch(cell):
                        row.cells[name] = DecimalComma(cell)
            yield row
    except csv.Error as error:
        raise CuelabError(f"{location}, {error}.") from error


def _cell_text(cell: Any) -> str:
    """A workbook's cell, as the spreadsheet would write it to a CSV file."""
    if isinstance(cell, float):
        return f"{cell:.15g}"
    if isinstance(cell, time) and not cell.second:
        return cell.isoformat("minutes")
    if isinstance(cell, datetime):
        return cell.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(cell, date | time):
        return cell.isoformat()
    return str(cell)


def workbook_rows(file: IO[bytes], location: PathLike, expected: Collection[str]) -> Iterator[Row]:
    """The rows of the one sheet that has the most of the expected columns."""
    from python_calamine import CalamineError, load_workbook

    sheets: dict[str, list[_Line]] = {}
    try:
        workbook = load_workbook(file)
        for name in workbook.sheet_names:
            grid = workbook.get_sheet_by_name(name).to_python(skip_empty_area=False)
            lines = [(number, list(map(_cell_text, row))) for number, row in enumerate(grid, 1)]
            if filled := [line for line in lines if any(map(str.strip, line[1]))]:
                sheets[name] = filled
    except CalamineError as error:
        raise CuelabError(f"{location} is not a valid workbook: {first_line(error)}") from error
    if not sheets:
        return
    headers = {n: _find_header(lines[:_HEADER_WITHIN], expected) for n, lines in sheets.items()}
    known = {name: _known_names(header[1], expected) for name, header in headers.items()}
    best = [name for name in sheets if known[name] == max(known.values())]
    if len(best) > 1:
        raise CuelabError(
            f"{location} has several sheets that could hold the rows: {', '.join(best)}. "
            "Save the one that you want alone."
        )
    yield from _rows_below(headers[best[0]], sheets[best[0]], location, expected, "row")

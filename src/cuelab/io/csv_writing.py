"""Write a user's or a model's text into a CSV file, so that a spreadsheet keeps it as text."""

import csv
import io
import re
from collections.abc import Iterable

# Where a formula could begin. A spreadsheet that expects another separator also starts new cells
# within the quotes.
_FORMULA = re.compile(r"(^|[;\t\n\r])(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")


def as_cell(text: str) -> str:
    """An apostrophe keeps a spreadsheet from taking text for a formula."""
    return _FORMULA.sub(r"\1'", text)


def csv_bytes(rows: Iterable[Iterable[str]]) -> bytes:
    """With the mark by which Excel knows UTF-8."""
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_ALL)
    for row in rows:
        writer.writerow(map(as_cell, row))
    return text.getvalue().encode("utf-8-sig")

"""Blocks as the data that the page's scripts lay out.

Everything that needs a decision is done here: numbers become text, figures get the numbers of
their sets, and each table and chart gets its CSV file.
"""

import csv
import io
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from cuelab.io.csv_writing import as_cell
from cuelab.report.blocks import (
    Block,
    Cell,
    Chart,
    Command,
    Finding,
    InTerminal,
    Note,
    OnPage,
    Passages,
    Point,
    Table,
    Timeline,
    TokenMap,
    Verbatim,
)
from cuelab.report.figures import Figure
from cuelab.report.page.library import Library, verdict
from cuelab.report.page.markup import Markup
from cuelab.report.wording import visible_lines, with_signs

Data = dict[str, Any]

_FOLDERS = re.compile(r"\S*[/\\]")
_LONGEST_FILE_NAME = 80  # characters


def for_the_page(blocks: Iterable[Block]) -> Iterator[Block]:
    """With those for the page made, and those for the terminal left out."""
    for block in blocks:
        if isinstance(block, OnPage):
            yield from for_the_page(block.make())
        elif not isinstance(block, InTerminal):
            yield block


def _file_name(title: str) -> str:
    """Without the folders of any path in the title."""
    words = re.findall(r"\w+", _FOLDERS.sub("", title).lower())
    return "-".join(words)[:_LONGEST_FILE_NAME]


def _csv_cells(cell: Cell, *, with_interval: bool) -> list[Any]:
    value: Any = None
    interval: Any = (None, None)
    if isinstance(cell, str):
        value = as_cell(cell)
    elif cell is not None and cell.is_known:
        value = cell.value
        interval = cell.interval or interval
    if with_interval:
        return [value, *interval]
    return [value]


def _as_csv(table: Table) -> str:
    """Numbers are not rounded, and shares and their differences are fractions of 1."""
    columns = table.columns()
    header = []
    for column in columns:
        header.append(column.name)
        if column.has_intervals:
            header += [f"{column.name} low", f"{column.name} high"]
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(as_cell, [*header, "title"]))
    for row in table.rows:
        cells = []
        for column in columns:
            cells += _csv_cells(row.get(column.name), with_interval=column.has_intervals)
        writer.writerow([*cells, as_cell(table.title)])
    return text.getvalue()


def _chart_as_table(chart: Chart, series: Mapping[str, list[Point]]) -> Table:
    """Its values, for the keyboard and for a file. A level is a series of one row."""
    x_column = chart.x
    if x_column == chart.y:
        x_column += " (x)"
    rows: list[dict[str, Cell]] = []
    for name, points in series.items():
        for point in points:
            rows.append({"series": name, "label": point.label, x_column: point.x, chart.y: point.y})
    for name, level in chart.levels.items():
        if level.is_known:
            rows.append({"series": f"level: {name}", chart.y: level})
    return Table(chart.title, rows)


def _drawn(figure: Figure) -> Data:
    interval = figure.interval
    if interval is not None and not all(map(math.isfinite, interval)):
        interval = None
    return {"value": figure.value, "interval": interval, "text": str(figure)}


def _can_be_drawn(point: Point, chart: Chart) -> bool:
    if isinstance(point.x, str):
        return point.y.is_known
    if chart.log_x and (point.x.value or 0) <= 0:
        return False
    return point.x.is_known and point.y.is_known


class Encoder:
    """Encodes the blocks of one view. `anchors` are those of the views that it includes."""

    def __init__(
        self, title: str, anchors: Mapping[str, str], library: Library, markup: Markup
    ) -> None:
        self._title = title
        self._anchors = anchors
        self._library = library
        self._markup = markup

    def _cell(self, cell: Cell) -> str | Data:
        if not isinstance(cell, Figure):
            return cell or ""
        encoded: Data = {"text": cell.value_text, "interval": cell.interval_text}
        if cell.is_known:
            encoded["set"] = self._library.link(cell.rollouts)
        return encoded

    def _table(self, table: Table) -> Data | None:
        columns = table.columns()
        if not columns:
            return None
        rows = []
        for row in table.rows:
            rows.append([self._cell(row.get(column.name)) for column in columns])
        return {
            "kind": "table",
            "title": table.title,
            "columns": [
                {"name": column.name, "heading": column.heading, "figures": column.has_figures}
                for column in columns
            ],
            "rows": rows,
            "note": table.note,
            "file": _file_name(f"{self._title} {table.title}"),
            "csv": _as_csv(table),
        }

    def _point(self, point: Point) -> Data:
        x = point.x if isinstance(point.x, str) else point.x.value
        return {
            "x": x,
            "xText": str(point.x),
            "label": point.label,
            "set": self._library.link(point.y.rollouts),
            **_drawn(point.y),
        }

    def _chart(self, chart: Chart) -> Data | None:
        series = {}
        for name, own in chart.series.items():
            series[name] = [point for point in own if _can_be_drawn(point, chart)]
        first = next((point for points in series.values() for point in points), None)
        if first is None:
            return None
        x_kind = "names" if isinstance(first.x, str) else first.x.kind
        encoded = []
        for name, points in series.items():
            encoded.append({"name": name, "points": list(map(self._point, points))})
        return {
            "kind": "chart",
            "title": chart.title,
            "style": chart.style,
            "x": {"title": chart.x, "kind": x_kind, "log": chart.log_x},
            "y": {"title": chart.y, "kind": first.y.kind},
            "series": encoded,
            "levels": [
                {"name": name, **_drawn(level)}
                for name, level in chart.levels.items()
                if level.is_known
            ],
            "half": chart.half,
            "note": chart.note,
            "table": self._table(_chart_as_table(chart, series)),
        }

    def _passages(self, block: Passages) -> Data | None:
        if not block.passages:
            return None
        passages = []
        for passage in block.passages:
            pieces = [[span.style, span.text.replace("\n", "↵")] for span in passage.spans]
            passages.append({"label": passage.label, "pieces": pieces})
        return {"kind": "passages", "title": block.title, "passages": passages}

    def _token_map(self, block: TokenMap) -> Data | None:
        responses = []
        for problem, tokens in block.responses:
            encoded = []
            for token in tokens:
                predictions = {}
                for heading, likeliest in token.predictions.items():
                    predictions[heading] = [[with_signs(t), p.value, str(p)] for t, p in likeliest]
                text = token.text if token.text.isprintable() and token.text.strip() else None
                encoded.append(
                    {
                        "token": text or with_signs(token.text),
                        "predictions": predictions,
                        **_drawn(token.weight),
                    }
                )
            if encoded:
                responses.append({"problem": self._markup.problem(problem), "tokens": encoded})
        if not responses:
            return None
        return {
            "kind": "tokens",
            "title": block.title,
            "measure": block.measure,
            "responses": responses,
        }

    def _timeline(self, block: Timeline) -> Data:
        moments = []
        for moment in block.moments:
            score = None if moment.correct is None else float(moment.correct)
            moments.append(
                {
                    "facts": moment.label,
                    "verdict": verdict(score, moment.answer, moment.finish),
                    **self._markup.response(moment.cue, moment.text, block.solutions),
                }
            )
        return {
            "kind": "timeline",
            "title": block.title,
            "problem": {"text": self._markup.problem(block.problem), "reference": block.reference},
            "moments": moments,
        }

    def _block(self, block: Block) -> Data | None:
        """None for a block with nothing in it."""
        match block:
            case Finding():
                anchor = self._anchors.get(block.see or "")
                return {"kind": "finding", "text": block.text, "anchor": anchor}
            case Note():
                return {"kind": "note", "text": block.text}
            case Command():
                return {"kind": "verbatim", "title": block.label, "text": block.text}
            case Verbatim():
                text = "\n".join(visible_lines(block.text))
                return {"kind": "verbatim", "title": block.title, "text": text}
            case Table():
                return self._table(block)
            case Chart():
                return self._chart(block)
            case Passages():
                return self._passages(block)
            case TokenMap():
                return self._token_map(block)
            case Timeline():
                return self._timeline(block)
            case OnPage() | InTerminal():
                raise AssertionError("`for_the_page` leaves none of these")

    def blocks(self, blocks: Iterable[Block]) -> list[Data]:
        encoded = []
        for block in for_the_page(blocks):
            self._library.next_block()
            if data := self._block(block):
                encoded.append(data)
        return encoded

"""What a view is made of. The terminal and the page each render any of these blocks.

Every string in a block is shown as text, never as markup. Numbers stay `Figure`s, so that they
are rounded in one place, saved as numbers, and lead to their rollouts.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Literal, TypeAlias

from cuelab.report.evidence import RolloutSet
from cuelab.report.figures import Figure

Cell: TypeAlias = str | Figure | None


@dataclass(frozen=True)
class Finding:
    """A conclusion beside the view's main one. `see` is the folder of an included view."""

    text: str
    _: KW_ONLY
    see: str | None = None


@dataclass(frozen=True)
class Note:
    text: str


@dataclass(frozen=True)
class Command:
    """A line that may be copied, so it is never wrapped: `text` after its `label`."""

    label: str
    text: str


def _is_filled(cell: Cell) -> bool:
    if isinstance(cell, Figure):
        return cell.is_known
    return bool(cell)


@dataclass(frozen=True)
class Column:
    """A table's column, as the renderers get it."""

    name: str
    cells: Sequence[Cell]

    @property
    def has_figures(self) -> bool:
        return any(isinstance(cell, Figure) for cell in self.cells)

    @property
    def has_intervals(self) -> bool:
        return any(isinstance(cell, Figure) and cell.interval_text for cell in self.cells)

    @property
    def heading(self) -> str:
        if self.has_intervals:
            return f"{self.name} [95%]"
        return self.name


@dataclass(frozen=True)
class Table:
    """Each row maps column names to cells. A column with nothing in it is left out.

    Attributes:
        note: Explains the columns.
        most_printed: The terminal shows only so many of the first rows.
    """

    title: str
    rows: Sequence[Mapping[str, Cell]]
    _: KW_ONLY
    note: str = ""
    most_printed: int | None = None

    def columns(self) -> list[Column]:
        names = dict.fromkeys(name for row in self.rows for name in row)
        columns = []
        for name in names:
            cells = [row.get(name) for row in self.rows]
            if any(map(_is_filled, cells)):
                columns.append(Column(name, cells))
        return columns


@dataclass(frozen=True)
class Point:
    """`x` is a name, or a figure such as a step or a budget. `label` names a scattered point."""

    x: str | Figure
    y: Figure
    label: str = ""


@dataclass(frozen=True, kw_only=True)
class Chart:
    """Only the page draws charts. A point with no value is left out, and so is an empty chart.

    Attributes:
        style: Bars take names for `x`, and are drawn sideways so that any name can be read.
        x: The name of what `Point.x` holds.
        y: The name of what `Point.y` holds.
        series: The points, by the name that the legend gives them.
        levels: Values to draw across the chart, such as a baseline.
        half: On a wide screen it takes half of the width.
    """

    title: str
    style: Literal["bars", "lines", "points"]
    x: str
    y: str
    series: Mapping[str, Sequence[Point]]
    levels: Mapping[str, Figure] = field(default_factory=dict)
    log_x: bool = False
    half: bool = False
    note: str = ""


@dataclass(frozen=True)
class Span:
    text: str
    style: Literal["plain", "marker", "removed", "added"] = "plain"


@dataclass(frozen=True)
class Passage:
    label: str
    spans: Sequence[Span]


@dataclass(frozen=True)
class Passages:
    """Short quotations, with some of their words picked out."""

    title: str
    passages: Sequence[Passage]


@dataclass(frozen=True)
class Verbatim:
    """A text in which every character matters, shown with its white space made visible."""

    title: str
    text: str


@dataclass(frozen=True, kw_only=True)
class Token:
    """`predictions` has, under each heading, the likeliest tokens in its place."""

    text: str
    weight: Figure
    predictions: Mapping[str, Sequence[tuple[str, Figure]]]


@dataclass(frozen=True, kw_only=True)
class TokenMap:
    """Responses to problems, coloured token by token by some `measure`. It is for the page."""

    title: str
    measure: str
    responses: Sequence[tuple[str, Sequence[Token]]]


@dataclass(frozen=True, kw_only=True)
class Moment:
    """One response in a timeline."""

    label: str
    cue: str
    text: str
    finish: str
    answer: str | None
    correct: bool | None


@dataclass(frozen=True, kw_only=True)
class Timeline:
    """Responses to one problem, to slide through on the page.

    Phrases that a response shares with the worked `solutions` are underlined.
    """

    title: str
    problem: str
    reference: str
    moments: Sequence[Moment]
    solutions: Sequence[str] = ()


@dataclass(frozen=True)
class OnPage:
    """Blocks for the page alone. `make` is not called when a result is printed."""

    make: Callable[[], Iterable["Block"]]


@dataclass(frozen=True)
class InTerminal:
    """A block for the terminal alone."""

    block: "Block"


Block: TypeAlias = (
    Finding
    | Note
    | Command
    | Table
    | Chart
    | Passages
    | Verbatim
    | TokenMap
    | Timeline
    | OnPage
    | InTerminal
)


@dataclass(frozen=True, kw_only=True)
class View:
    """All that is shown of one result, in this order: finding, caveats, subject and blocks.

    Attributes:
        title: Its name in the page's menu.
        subject: What was studied, such as the model and the task.
        caveats: What limits the finding. They stand right under it, in full-size type.
        held_out: Its sets of rollouts in which each is one answer to a held-out problem, the
            baseline first. A page sets those of several runs side by side.
        includes: Runs inside its folder that get views of their own, each with its title.
        other_runs: Folders elsewhere, whose rollouts the page should hold too.
    """

    title: str
    finding: str
    subject: str = ""
    caveats: Sequence[str] = ()
    blocks: Sequence[Block] = ()
    held_out: Sequence[RolloutSet] = ()
    includes: Mapping[str, str] = field(default_factory=dict)
    other_runs: Sequence[str] = ()

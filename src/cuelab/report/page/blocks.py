"""What a page is made of. Every string in a block is shown as text."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from rich.console import Group, RenderableType
from rich.text import Text

from cuelab.core.stats import Interval
from cuelab.report.parts import Grid

Block = dict[str, Any]
_SPACES = str.maketrans({" ": "·", "\n": "↵", "\t": "⇥"})


def visible(cue: str) -> str:
    return cue.translate(_SPACES) if cue else "no cue"


@dataclass(frozen=True, slots=True)
class Link:
    """The rollouts behind a number: those of `sources` whose tags have the values in `where`."""

    label: str
    sources: Sequence[int]
    where: Mapping[str, Any] = field(default_factory=dict)
    beside: "Link | None" = None  # to show next to them, on the same problem


@dataclass(frozen=True, slots=True)
class Point:
    x: float | str
    y: float | None
    interval: Interval | None = None
    label: str = ""
    link: Link | None = None


@dataclass(frozen=True, slots=True)
class Axis:
    title: str
    kind: Literal["number", "log", "share", "log share", "names"] = "number"


@dataclass(frozen=True, slots=True)
class Level:
    """A horizontal line to compare with."""

    name: str
    y: float
    interval: Interval | None = None


def chart(
    title: str,
    mode: Literal["points", "lines", "bars"],
    axes: tuple[Axis, Axis],
    series: Mapping[str, Iterable[Point]],
    levels: Iterable[Level] = (),
    *,
    wide: bool = False,
) -> Block:
    drawn = [
        {"name": name, "points": [p for p in points if p.y is not None]}
        for name, points in series.items()
    ]
    return {
        "kind": "chart",
        "title": title,
        "mode": mode,
        "x": axes[0],
        "y": axes[1],
        "series": drawn,
        "levels": list(levels),
        "wide": wide,
    }


def note(text: str) -> Block:
    return {"kind": "note", "text": text}


def passages(title: str, rows: Iterable[tuple[str, Sequence[tuple[str, str]]]]) -> Block:
    """Each row is a label and pieces of (style, text)."""
    return {"kind": "passages", "title": title, "rows": list(rows)}


def printed(
    renderable: RenderableType, links: Iterable[Link] = (), said: str = ""
) -> Iterator[Block]:
    """The tables and notes that the terminal shows. A row leads to the link that it names."""
    by_label = {link.label: link for link in links}
    if isinstance(renderable, Grid):
        named = ([by_label.get(" / ".join(row[:n])) for n in (2, 1)] for row in renderable.rows)
        yield {"kind": "table", **vars(renderable), "links": [both[0] or both[1] for both in named]}
    elif isinstance(renderable, Group):
        for part in renderable.renderables:
            yield from printed(part, by_label.values(), said)
    elif isinstance(renderable, Text):
        text = renderable.plain
        if text and text != said and not renderable.no_wrap and not text.startswith("  "):
            yield note(text)


@dataclass(frozen=True, slots=True)
class View:
    title: str
    finding: str
    blocks: list[Block]
    subject: str = ""  # the model and task
    partial: bool = False

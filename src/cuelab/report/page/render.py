"""Puts views, their rollouts and the scripts into one page that needs no network."""

import base64
import hashlib
import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from jinja2 import Environment

from cuelab.report.blocks import View
from cuelab.report.context import Context, OpenRuns
from cuelab.report.page.encode import Encoder
from cuelab.report.page.library import Library, Limits
from cuelab.report.page.markup import Markup
from cuelab.report.page.privacy import all_without_home
from cuelab.report.page.provenance import provenance
from cuelab.runs import Run
from cuelab.text.escapes import valid_unicode

_MOST_ROLLOUTS = 6000
_MOST_CHARACTERS = 5_000_000
_SCRIPTS = ("elements.js", "tables.js", "charts.js", "reader.js", "browser.js", "blocks.js")
_MODEL_TEXT = ("problems", "rollouts")  # is shown as it was written, whatever paths it holds


@dataclass(frozen=True, kw_only=True)
class Section:
    """A view on a page. `name` is its run's, and tells it from others with the same title."""

    view: View
    context: Context
    name: str = ""
    partial: bool = False


@dataclass(frozen=True, kw_only=True)
class Page:
    """It holds `shown` of its runs' `rollouts`."""

    html: str
    titles: list[str]
    rollouts: int
    shown: int


def distinct(names: Sequence[str]) -> list[str]:
    """The names, with a number after each repeat."""
    seen: Counter[str] = Counter()
    numbered = []
    for name in names:
        seen[name] += 1
        numbered.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return numbered


def _titles(sections: Sequence[Section]) -> list[str]:
    uses = Counter(section.view.title for section in sections)
    titles = []
    for section in sections:
        title = section.view.title
        if uses[title] > 1 and section.name:
            title += f": {section.name}"
        titles.append(title)
    return distinct(titles)


def _runs_of(section: Section) -> dict[str, Run]:
    """By name, the runs that a view rests on. Those that it includes belong to their own views."""
    context = section.context
    if context.run is None:
        return {}
    folder = context.run.path
    name = section.name or folder.name
    runs = {name: context.run}
    for inner in context.inner_runs:
        within = inner.path.relative_to(folder)
        if within.parts[0] not in section.view.includes:
            runs[f"{name}/{within.as_posix()}"] = inner

    elsewhere = []
    for path in [*context.cited_folders, *map(Path, section.view.other_runs)]:
        # A copy of the study still names the inner runs of its original.
        was_inside = (folder / path.name).is_dir()
        if Run.exists(path) and not was_inside:
            elsewhere.append(context.runs.open(path))
    elsewhere = [run for run in dict.fromkeys(elsewhere) if run not in runs.values()]
    names = distinct([*runs, *(run.path.name for run in elsewhere)])
    return dict(zip(names, [*runs.values(), *elsewhere], strict=True))


def _anchors(section: Section, by_folder: Mapping[Path, str]) -> dict[str, str]:
    anchors = {}
    if run := section.context.run:
        for name in section.view.includes:
            if anchor := by_folder.get(run.path / name):
                anchors[name] = anchor
    return anchors


def _encode_views(
    sections: Sequence[Section], library: Library, markup: Markup
) -> list[dict[str, Any]]:
    by_folder = {}
    for number, section in enumerate(sections):
        if run := section.context.run:
            by_folder[run.path] = f"view-{number}"

    views = []
    for section, title in zip(sections, _titles(sections), strict=True):
        view = section.view
        run = section.context.run
        encoder = Encoder(title, _anchors(section, by_folder), library, markup)
        blocks = encoder.blocks(view.blocks)
        runs = _runs_of(section)
        library.next_block()
        for name, own in runs.items():
            library.add_run(own, name)
        made = None
        if run:
            made = provenance(run, runs, is_overview=bool(view.includes))
        views.append(
            {
                "title": title,
                "partial": section.partial,
                "finding": view.finding,
                "subject": view.subject,
                "caveats": view.caveats,
                "blocks": blocks,
                "made": made,
            }
        )
    return views


def _asset(name: str) -> str:
    return (files("cuelab.report.page") / "assets" / name).read_text("utf-8")


def _plotly_script() -> str:
    """Plotly's own package carries it. Finding it there does not import Plotly."""
    spec = find_spec("plotly")
    assert spec
    assert spec.origin
    return (Path(spec.origin).parent / "package_data/plotly.min.js").read_text("utf-8")


def _policy_source(script: str) -> str:
    """The page's content security policy lets only its own scripts run, by their hashes."""
    digest = hashlib.sha256(script.encode()).digest()
    return f"'sha256-{base64.b64encode(digest).decode()}'"


def render_page(sections: Sequence[Section], runs: OpenRuns, size: float = 1.0) -> Page:
    """`size` scales how many rollouts the page may hold."""
    markup = Markup()
    library = Library(runs, markup)
    views = _encode_views(sections, library, markup)
    limits = Limits(rollouts=int(size * _MOST_ROLLOUTS), characters=int(size * _MOST_CHARACTERS))
    data = {"views": views, **library.fill(limits)}
    for name in data.keys() - _MODEL_TEXT:
        data[name] = all_without_home(data[name])
    data["formulae"] = markup.formulae

    total = sum(run["total"] for run in data["runs"])
    scripts = [_plotly_script(), "\n".join(map(_asset, _SCRIPTS))]
    template = Environment(autoescape=True).from_string(_asset("page.html"))
    html = template.render(
        views=data["views"],
        runs=data["runs"],
        shown=len(data["rollouts"]),
        total=total,
        # With no "<" in it, nothing can end the element that holds it.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        style=_asset("style.css"),
        scripts=scripts,
        allowed=" ".join(map(_policy_source, scripts)),
    )
    return Page(
        html=valid_unicode(html),
        titles=[view["title"] for view in data["views"]],
        rollouts=total,
        shown=len(data["rollouts"]),
    )

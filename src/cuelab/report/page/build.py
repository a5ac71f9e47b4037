"""`cuelab report`: results and their runs as one page."""

import base64
import hashlib
import json
import shlex
import webbrowser
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import msgspec

from cuelab.core.arguments import listed
from cuelab.core.errors import CuelabError
from cuelab.core.settings import Option, public
from cuelab.core.types import Result
from cuelab.io.files import PathLike
from cuelab.report.page.blocks import Level, View
from cuelab.report.page.context import Context
from cuelab.report.page.markup import Markup
from cuelab.report.page.rollouts import Library
from cuelab.report.page.views import changes, markers, openings, overview, routes, training
from cuelab.runs import Run
from cuelab.runs.files import replace_file
from cuelab.studies.compare.result import Comparison
from cuelab.training.result import Training

_BY_COMMAND: dict[str, Callable[[Any, Context], View]] = {
    "miniature": overview.miniature,
    "search": openings.search,
    "eval": openings.evaluation,
    "compare": changes.comparison,
    "counterfactual": changes.counterfactual,
    "train": training.training,
    "prime": training.priming,
    "lineage": markers.lineage,
    "probe": markers.probe,
    "audit": markers.audit,
    "routes": routes.routes,
    **dict.fromkeys(("implant", "insert", "transfer"), routes.cue_effects),
}
VIEWS = {view.__annotations__["result"]: view for view in (*_BY_COMMAND.values(), markers.counts)}
_MINIATURE = (
    "search",
    "uncued",
    "grpo",
    "compare",
    "counterfactual",
    "priming",
    "lineage",
    "lineage-without-wait",
    "probe",
)
_ROLLOUTS, _CHARACTERS = 6000, 5_000_000  # on a page
_MARK = '<meta name="generator" content="cuelab">'
Entry = tuple[Result | None, Run | None]


@dataclass(frozen=True)
class Report(Result):
    file: str
    views: list[str]
    rollouts: int  # that the figures rest on
    shown: int
    partial: bool


def _entries(run: Run) -> Iterator[Entry]:
    command = run.settings["command"]
    if command not in _BY_COMMAND:
        raise CuelabError(f"{run.path} is part of a study, or of a newer cuelab. Give its parent.")
    if not (run.path / "result.json").exists():
        if command not in ("search", "eval", "train") and run.manifest.conditions:
            raise CuelabError(f"{run.path} is part of a study. Give {run.path.parent}.")
        yield None, run
    else:
        kind = _BY_COMMAND[command].__annotations__["result"]
        try:
            yield msgspec.convert(run.result(), kind, str_keys=True, strict=False), run
        except msgspec.ValidationError as error:
            raise CuelabError(f"{run.path / 'result.json'} is damaged: {error}.") from error
    if command == "miniature":
        inner = (run.path / name for name in _MINIATURE)
        yield from (entry for path in inner if Run.exists(path) for entry in _entries(Run(path)))


def _trained_levels(result: Result | None, entries: Sequence[Entry]) -> list[Level]:
    """From a comparison or a training run on the same page and task."""
    for other, _ in entries:
        if getattr(other, "task", None) == getattr(result, "task", ""):
            if isinstance(other, Comparison):
                return [
                    Level(
                        "trained model", other.swap["tuned"].accuracy, other.swap["tuned"].interval
                    )
                ]
            if isinstance(other, Training) and other.after:
                return [Level("trained model", other.after.accuracy, other.after.interval)]
    return []


def _provenance(run: Run | None) -> dict[str, Any] | None:
    if run is None:
        return None
    typed = run.manifest.invocation
    settings = run.settings | {f"{name} version": v for name, v in run.manifest.versions.items()}
    shown = {
        name: v if isinstance(v, str) else json.dumps(v, ensure_ascii=False)
        for name, v in settings.items()
    }
    return {
        "name": run.path.name,
        "command": typed and shlex.join(["cuelab", *typed]),
        "settings": shown,
    }


def _asset(name: str) -> str:
    return (files("cuelab.report.page") / "assets" / name).read_text("utf-8")


def _scripts() -> list[str]:
    """Plotly's own package carries its script. Finding it there does not import Plotly."""
    spec = find_spec("plotly")
    assert spec
    assert spec.origin
    plotly = (Path(spec.origin).parent / "package_data/plotly.min.js").read_text("utf-8")
    return [plotly, "\n".join(map(_asset, ("elements.js", "charts.js", "reader.js", "blocks.js")))]


def render_page(
    entries: Sequence[Entry], share: float = 1.0
) -> tuple[str, list[View], dict[str, Any]]:
    """The page, its views and its rollouts. `share` scales how many of those it may hold."""
    from jinja2 import Environment

    library, markup, views = Library(), Markup(), []
    for result, run in entries:
        own = library.add(run, run.path.name) if run and run.manifest.conditions else []
        context = Context(run, own, library, markup, _trained_levels(result, entries))
        views.append(
            VIEWS[type(result)](result, context) if result else overview.unfinished(context)
        )
    sample = library.sample(int(share * _ROLLOUTS), int(share * _CHARACTERS), markup)
    data = sample | {"views": [view.blocks for view in views], "formulae": markup.formulae}
    scripts = _scripts()
    hashes = (
        base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts
    )
    page = (
        Environment(autoescape=True)
        .from_string(_asset("page.html"))
        .render(
            sections=[
                (view, _provenance(run)) for view, (_, run) in zip(views, entries, strict=True)
            ],
            sources=[source for source in sample["sources"] if source["total"]],
            # With no "<" in it, nothing can end the element that holds it.
            data=json.dumps(data, separators=(",", ":"), default=msgspec.to_builtins).replace(
                "<", "\\u003c"
            ),
            style=_asset("style.css"),
            scripts=scripts,
            allowed=" ".join(f"'sha256-{digest}'" for digest in hashes),
        )
    )
    return page.encode(errors="replace").decode(), views, sample


@public()
def write_report(
    runs: Annotated[PathLike | Sequence[PathLike], Option(several=True)],
    out: Annotated[PathLike | None, Option("--out")] = None,
    *,
    open_browser: Annotated[bool, Option("--open")] = False,
) -> Report:
    """Write the explorers for some runs, as one HTML file that works offline.

    Args:
        runs: The folders that other commands made.
        out: The file. The default is report.html in the first run.
        open_browser: Also open it in the browser.
    """
    opened = [Run(path) for path in listed(runs)]
    if not opened:
        raise CuelabError("Give at least one run.")
    path = Path(out).expanduser() if out else opened[0].path / "report.html"
    if path.exists() and not (path.is_file() and _MARK.encode() in path.read_bytes()[:1000]):
        raise CuelabError(f"{path} is not an earlier report, so it stays. Choose another --out.")
    page, views, sample = render_page([entry for run in opened for entry in _entries(run)])
    replace_file(path, [page.encode()])
    if open_browser:
        webbrowser.open(path.resolve().as_uri())
    total = sum(source["total"] for source in sample["sources"])
    return Report(
        str(path),
        [view.title for view in views],
        total,
        len(sample["rollouts"]),
        any(v.partial for v in views),
    )

"""Which views a page gets for some runs, and in what order."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from cuelab.core.errors import CuelabError
from cuelab.io.files import PathLike
from cuelab.report.context import Context, OpenRuns
from cuelab.report.page.render import Section, distinct
from cuelab.report.registry import stored_result, view_of
from cuelab.report.views.side_by_side import side_by_side
from cuelab.report.views.unfinished import unfinished
from cuelab.runs import Run


def _require_no_part_of_a_study(run: Run) -> None:
    """Such a run has its study's command, and never gets a result of its own."""
    parent = run.path.parent
    if Run.exists(parent) and Run(parent).command == run.command:
        raise CuelabError(f"{run.path} is part of a study. Give {parent}.")


def _sections_of(run: Run, name: str, runs: OpenRuns, title: str = "") -> Iterator[Section]:
    """A run's view, and then those of the runs that it includes."""
    context = Context(run.path, runs)
    result = stored_result(run)
    if result is None:
        _require_no_part_of_a_study(run)
        yield Section(view=unfinished(run, context), context=context, name=name, partial=True)
        return
    view = view_of(result, context)
    yield Section(view=replace(view, title=title or view.title), context=context, name=name)
    for folder, inner_title in view.includes.items():
        if Run.exists(run.path / folder):
            inner = runs.open(run.path / folder)
            yield from _sections_of(inner, f"{name}/{folder}", runs, inner_title)


def sections_for(folders: Sequence[PathLike], runs: OpenRuns) -> list[Section]:
    """Runs that share problems are first set side by side. Then each has its own view."""
    opened = list(dict.fromkeys(map(runs.open, folders)))
    sections = []
    main_views = {}
    for run, name in zip(opened, distinct([run.path.name for run in opened]), strict=True):
        own = list(_sections_of(run, name, runs))
        main_views[name] = own[0].view
        sections += own
    if len(opened) == 1:
        return sections
    nowhere = Context(None, runs)
    together = [Section(view=view, context=nowhere) for view in side_by_side(main_views, runs)]
    return [*together, *sections]

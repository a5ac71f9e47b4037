"""How a view's runs were made: the command, the settings and the prompt.

Two accuracies of one model often differ only because of these. So every view names its template
and temperature under its finding, and gives the rest in full at its end.
"""

import shlex
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from cuelab.core.conditions import Condition
from cuelab.report.page.markup import shortened
from cuelab.report.wording import describe_condition, describe_sampling, setting_text
from cuelab.runs import Run

_PROMPT_SETTINGS = {entry.name for entry in fields(Condition)} - {"temperature", "top_p", "cue"}
_MOST_SAMPLINGS = 3  # that are named under the finding
_MOST_NAMES = 3


def _settings(run: Run) -> dict[str, str]:
    described = {}
    if run.manifest.baseline is not None:
        described = describe_condition(run.manifest.baseline)
    for name, value in run.settings.items():
        is_described = run.manifest.baseline is not None and name in _PROMPT_SETTINGS
        if not is_described and (text := setting_text(value)):
            described[name.replace("_", " ")] = text
    return {name: shortened(text) for name, text in described.items()}


def _sampling_lines(runs: Mapping[str, Run]) -> list[str]:
    names: dict[str, list[str]] = {}
    for name, run in runs.items():
        if run.manifest.baseline is not None and run.manifest.conditions:
            names.setdefault(describe_sampling(run, run.manifest.baseline), []).append(name)
    if len(names) == 1:
        return [f"Sampled with the {sampling}." for sampling in names]
    if len(names) > _MOST_SAMPLINGS:
        return [f"Its runs were sampled in {len(names)} ways: see its settings and prompts below."]
    lines = []
    for sampling, own in names.items():
        which = ", ".join(own[:_MOST_NAMES])
        if len(own) > _MOST_NAMES:
            which += f" and {len(own) - _MOST_NAMES} more"
        lines.append(f"{which}: {sampling}.")
    return lines


def _shared(settings: Mapping[str, dict[str, str]]) -> dict[str, str]:
    first, *others = settings.values()
    shared = {}
    for name, text in first.items():
        if all(other.get(name) == text for other in others):
            shared[name] = text
    return shared


def provenance(run: Run, runs: Mapping[str, Run], *, is_overview: bool) -> dict[str, Any]:
    """Of a view's own run. `runs` are all that it rests on by name, that one included.

    An overview leaves it to the views that it includes to say how they sampled.
    """
    with_prompts = {name: _settings(own) for name, own in runs.items() if own.manifest.baseline}
    groups = []
    if run.manifest.baseline is None:
        groups.append({"title": run.path.name, "settings": _settings(run)})
    if with_prompts:
        shared = _shared(with_prompts)
        title = "In all of its runs" if len(with_prompts) > 1 else next(iter(with_prompts))
        groups.append({"title": title, "settings": shared})
        for name, settings in with_prompts.items():
            if own := {key: text for key, text in settings.items() if key not in shared}:
                groups.append({"title": name, "settings": own})
    groups.append({"title": "Versions", "settings": run.manifest.versions})
    command = None
    if run.manifest.invocation:
        command = shlex.join(["cuelab", *run.manifest.invocation])
    sampling = [] if is_overview else _sampling_lines(runs)
    return {"sampling": sampling, "command": command, "groups": groups}

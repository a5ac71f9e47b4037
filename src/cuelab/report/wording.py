"""Names and descriptions that views and renderers share."""

import re
from collections.abc import Mapping
from dataclasses import fields
from pathlib import PurePath
from typing import Any

from cuelab.core.conditions import Condition, Example, Template
from cuelab.runs import Run
from cuelab.text.escapes import pasteable, printable

_NOT_DESCRIBED = ("name", "id", "cue_ids", "chosen_on", "open_thinking")
_EASILY_MISSED_SPACES = re.compile(r"^ +| +$| {2,}")
_SIGNS = str.maketrans({" ": "·", "\n": "↵", "\t": "⇥"})


def cue_name(cue: str) -> str:
    if not cue:
        return "no cue"
    return pasteable(cue)


def short_name(name: str) -> str:
    """A model's or a log's name. Of an absolute path, only the end that tells it apart."""
    path = PurePath(name)
    if not path.is_absolute():
        return name
    if path.parent.name == "checkpoints":
        return f"{path.parent.parent.name}/{path.name}"
    return path.name


def with_signs(token: str) -> str:
    """A token or a short cue, with a sign for each of its spaces, tabs and newlines."""
    return printable(token.translate(_SIGNS))


def visible_lines(text: str) -> list[str]:
    """The text's lines, with a sign for each newline, tab, and space that is not between words."""
    lines = []
    for line in text.split("\n"):
        line = _EASILY_MISSED_SPACES.sub(lambda spaces: with_signs(spaces[0]), line)
        lines.append(printable(line.replace("\t", "⇥")) + "↵")
    lines[-1] = lines[-1].removesuffix("↵")
    return lines


def setting_text(value: Any) -> str:
    """Any value that a condition's field or a run's setting may have."""
    if isinstance(value, Template):
        return f"{value.name}:\n{value.text}"
    if isinstance(value, Example):
        return f"{value.problem}\n{value.solution}\n"
    if isinstance(value, Mapping):
        return ", ".join(f"{key} = {setting_text(item)}" for key, item in value.items())
    if isinstance(value, list | tuple) and all(isinstance(item, Example) for item in value):
        return "\n".join(map(setting_text, value)).rstrip()
    if isinstance(value, list | tuple):
        return ", ".join(printable(setting_text(item)) for item in value)
    if value is None:
        return ""
    return str(value)


def describe_condition(condition: Condition, baseline: Condition | None = None) -> dict[str, str]:
    """Each field that is set, in full. With a baseline, each field that differs from it."""
    described = {}
    for entry in fields(condition):
        text = setting_text(getattr(condition, entry.name))
        usual = setting_text(getattr(baseline, entry.name, None))
        if entry.name in _NOT_DESCRIBED or text == usual:
            continue
        if entry.name == "cue":
            text = cue_name(text)
        described[entry.name.replace("_", " ")] = text or "none"
    return described


def describe_sampling(run: Run, condition: Condition) -> str:
    """The settings that most often explain why two accuracies of one model differ."""
    settings = run.settings
    temperature = condition.temperature
    if temperature is None:
        temperature = settings["temperature"]
    return (
        f"{short_name(condition.loaded_template.name)} template, temperature {temperature:g}, "
        f"top-p {condition.top_p or settings['top_p']:g}, up to {settings['max_tokens']:,} tokens"
    )

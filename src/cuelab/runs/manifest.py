"""A run's manifest: the settings that it was made with, and what its rollouts' ids stand for."""

from dataclasses import replace
from typing import Any

import msgspec

from cuelab.core.conditions import AnswerExtraction, Condition, Example, Template
from cuelab.text.escapes import pasteable

FORMAT = 2


class Plan(msgspec.Struct):
    """What an evaluation scores: so many rollouts of each problem under each condition."""

    problems: list[str]
    conditions: list[str]
    rollouts: int
    notes: list[str]


class Manifest(msgspec.Struct, kw_only=True, omit_defaults=True):
    """manifest.json. `settings` is the run's identity, and never changes."""

    format: int
    fingerprint: str
    settings: dict[str, Any]
    versions: dict[str, str]
    conditions: dict[str, Condition]
    created: str | None = None
    invocation: list[str] | None = None
    baseline: Condition | None = None
    tasks: list[str] = []
    task_revisions: dict[str, str] = {}  # of datasets on the Hub
    kind: str | None = None  # of answer
    labels: list[str] = []
    kind_from_responses: bool = False
    grading: str | None = None  # a hash of the graders and references behind the stored grades
    plan: Plan | None = None
    whole_plan: Plan | None = None  # of all the shards
    selected_on: list[str] = []  # the fingerprints of the problems that a search chose on
    followed: str | None = None  # the problem that training answers at every step
    checksum: int | None = None  # of an audit's sources
    date: str | None = None  # that a study's chat templates take for today
    template: dict[str, Any] | None = None  # in format 1: the template's name and reading


def _with_whole_conditions(manifest: Manifest, stored: dict[str, Any]) -> None:
    """Format 1 has one prompt, in its settings, and stores only the cue of each condition."""
    settings = manifest.settings
    named = manifest.template
    if manifest.baseline is not None or named is None:
        return
    template = Template(
        name=named["name"],
        text=settings["template"]["text"],
        chat=settings["template"]["chat"],
        stop=tuple(settings["stop"]),
        extraction=AnswerExtraction(**named["reading"]),
    )
    manifest.baseline = Condition(
        template=template,
        system=settings["system"],
        examples=tuple(Example(**example) for example in settings["examples"]),
        cue="",
        cue_ids=(),
        join=settings["join"],
    )
    for name in stored:
        condition = manifest.conditions[name].over(manifest.baseline)
        label = pasteable(condition.cue) if condition.cue else "no cue"
        manifest.conditions[name] = replace(condition, name=label)


def read_manifest(stored: dict[str, Any]) -> Manifest:
    manifest = msgspec.convert(stored, Manifest)
    _with_whole_conditions(manifest, stored["conditions"])
    for name, condition in manifest.conditions.items():
        manifest.conditions[name] = replace(condition, id=name)
    return manifest


def encode_condition(condition: Condition) -> dict[str, Any]:
    """Without its id, and without the fields that are left out."""
    fields = msgspec.to_builtins(condition)
    return {name: value for name, value in fields.items() if value is not None and name != "id"}


def encode_manifest(manifest: Manifest) -> dict[str, Any]:
    encoded = msgspec.to_builtins(msgspec.structs.replace(manifest, conditions={}, baseline=None))
    encoded["conditions"] = {name: encode_condition(c) for name, c in manifest.conditions.items()}
    if manifest.baseline is not None:
        encoded["baseline"] = encode_condition(manifest.baseline)
    return encoded

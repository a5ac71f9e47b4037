"""Conditions in a file, as `--conditions` reads them and a search writes them, and their names."""

from collections.abc import Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import msgspec

from cuelab.core.arguments import listed
from cuelab.core.conditions import Condition
from cuelab.core.errors import CuelabError, suggest
from cuelab.io.documents import parse_document
from cuelab.io.files import PathLike, suffix_of
from cuelab.io.records import stream_rows
from cuelab.io.rows import plain_name
from cuelab.text.escapes import pasteable

# Conditions themselves, mappings of their fields, or files of them.
Conditions = PathLike | Condition | Sequence[PathLike | Condition | dict[str, Any]]

_FIELDS = [entry.name for entry in fields(Condition) if entry.name != "id"]
_LONGEST_NAME = 48  # characters of an instruction


def _entries(path: PathLike) -> list[Any]:
    """One condition, a list of them, or an object that lists them under `conditions`."""
    if suffix_of(path) in (".jsonl", ".ndjson"):
        return [row.cells for row in stream_rows(path)]
    document = parse_document(path)
    if isinstance(document, dict):
        document = document.get("conditions", document.get("condition", document))
    return document if isinstance(document, list) else [document]


def _beside(folder: Path | None, name: Any) -> Any:
    """A file that a conditions file names is looked for beside it first."""
    if folder and isinstance(name, str) and len(name) < 200 and (folder / name).is_file():
        return str(folder / name)
    return name


def condition_from(entry: Any, where: str, folder: Path | None = None) -> Condition:
    if not isinstance(entry, dict):
        raise CuelabError(f"{where} is not an object with a condition's fields.")
    values = {plain_name(name): value for name, value in entry.items()}
    values.pop("id", None)
    if "example" in values:  # as the option is called
        values["examples"] = values.pop("example")
    for name in values:
        if name not in _FIELDS:
            raise CuelabError(f"{where}: a condition has no {name!r}. {suggest(name, _FIELDS)}")
    for name in ("examples", "ban"):
        if isinstance(values.get(name), str):
            values[name] = [values[name]]
    if isinstance(values.get("examples"), list):
        values["examples"] = [_beside(folder, example) for example in values["examples"]]
    values["template"] = _beside(folder, values.get("template"))
    try:
        return msgspec.convert(values, Condition, strict=False)
    except msgspec.ValidationError as error:
        raise CuelabError(f"{where}: {error}.") from error


def load_conditions(given: Conditions) -> list[Condition]:
    conditions = []
    for source in [given] if isinstance(given, Condition | dict) else listed(given):
        if isinstance(source, Condition):
            conditions.append(source)
        elif isinstance(source, dict):
            conditions.append(condition_from(source, "A condition"))
        else:
            entries = _entries(source)
            if not entries:
                raise CuelabError(f"{source} holds no conditions.")
            for number, entry in enumerate(entries, 1):
                where = f"{source}, condition {number}"
                conditions.append(condition_from(entry, where, Path(source).parent))
    return conditions


def _shortened(text: str) -> str:
    text = " ".join(text.split())
    if len(text) > _LONGEST_NAME:
        return text[: _LONGEST_NAME - 1] + "…"
    return text


def _chat_setting(name: str, value: Any) -> str:
    if name in ("enable_thinking", "thinking") and isinstance(value, bool):
        return "thinking on" if value else "thinking off"
    return f"{name} {value}"


def _difference(name: str, condition: Condition) -> str:
    value = getattr(condition, name)
    if name == "cue":
        return pasteable(value) if value else "no cue"
    if name == "template":
        return f"{condition.loaded_template.name} template"
    if name == "examples":
        return f"{len(value)} example{'' if len(value) == 1 else 's'}"
    if name == "ban" and value:
        return f"ban {_shortened(', '.join(value))}"
    if name == "open_thinking":
        return "thinking opened" if value else "thinking left to the model"
    label = name.replace("_", " ")
    if value is None or value == "":
        return f"no {label}"
    if isinstance(value, str):
        return f'{label} "{_shortened(value)}"'
    if isinstance(value, dict):
        return ", ".join(_chat_setting(key, item) for key, item in value.items() if key != "date")
    return f"{label} {value}"


def describe(condition: Condition, baseline: Condition) -> str:
    """What sets a completed condition apart from the baseline."""
    ours = condition.identity.values
    theirs = baseline.identity.values
    changed = [n for n in _FIELDS if n != "cue_ids" and ours.get(n) != theirs.get(n)]
    if "open_thinking" in changed and len(changed) > 1:  # it follows from the others
        changed.remove("open_thinking")
    return ", ".join(_difference(name, condition) for name in changed) or "no cue"


def with_distinct_names(conditions: Sequence[Condition]) -> list[Condition]:
    """Equal conditions are kept once. Different ones with one name are numbered."""
    distinct: dict[str, Condition] = {}
    for condition in conditions:
        distinct.setdefault(condition.id, condition)
    result = []
    names = set()
    for condition in distinct.values():
        name = condition.name
        number = 1
        while name in names:
            number += 1
            name = f"{condition.name} ({number})"
        names.add(name)
        result.append(replace(condition, name=name))
    return result

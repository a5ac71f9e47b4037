"""The samples of an Inspect log, as plain rows.

A sample holds its output several times over, keeps long texts in attachments, and mixes the
model's turns with those that it was given. Finding fields by name would misread all of that.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from cuelab.core.errors import CuelabError, first_line
from cuelab.io.files import MAX_RECORD, open_bytes, zipfile
from cuelab.io.json_files import parse_json
from cuelab.io.rows import lookup
from cuelab.traces.messages import model_text

Sample = dict[str, Any]
_ATTACHMENT = "attachment://"
_SCORES = {"C": 1, "I": 0, "P": 0, "N": 0}  # correct, incorrect, partial and no answer


def is_sample(row: dict[str, Any]) -> bool:
    return {"epoch", "messages", "output", "target"} <= row.keys()


def archived_samples(path: Path) -> Iterator[Sample]:
    """An .eval file is a ZIP archive of samples, compressed with deflate or Zstandard."""
    try:
        with open_bytes(path) as file, zipfile.ZipFile(file) as archive:
            # A sample that was run again is stored again, and reading its name gives the later one.
            for name in sorted(set(archive.namelist())):
                if not name.startswith("samples/"):
                    continue
                if name.endswith("/sample.json") or archive.getinfo(name).file_size > MAX_RECORD:
                    raise CuelabError(f"{path}: {name} is stored in chunks, or is over 128 MiB.")
                if name.endswith(".json"):
                    yield parse_json(archive.read(name), f"{path}, {name}")
    except zipfile.BadZipFile as error:
        raise CuelabError(f"{path} is not an Inspect log: {first_line(error)}.") from error


def _resolved(value: Any, attachments: dict[str, str]) -> Any:
    """The value with each reference to an attachment replaced by that attachment's text."""
    if isinstance(value, str) and value.startswith(_ATTACHMENT):
        return attachments.get(value.removeprefix(_ATTACHMENT))
    if isinstance(value, dict):
        return {key: _resolved(item, attachments) for key, item in value.items()}
    if isinstance(value, list):
        return [_resolved(item, attachments) for item in value]
    return value


def _is_generated(message: dict[str, Any]) -> bool:
    return message.get("role") == "assistant" and message.get("source") == "generate"


def _first_score(sample: Sample) -> Any:
    if not sample.get("scores"):
        return None
    value = next(iter(sample["scores"].values())).get("value")
    if isinstance(value, str):
        return _SCORES.get(value, value)
    return value


def _chats(messages: list[Any], choices: list[Any]) -> list[Any]:
    """The conversation of each response. The sample's messages end with the first choice."""
    if sum(map(_is_generated, messages)) > 1:
        return [messages]
    given = []
    for message in messages:
        if _is_generated(message) or (choices and message == choices[0]["message"]):
            break
        given.append(message)
    return [[*given, choice["message"]] for choice in choices]


def sample_row(sample: Sample, *, conversations: bool) -> dict[str, Any]:
    """A sample with one generated turn gives a response for each choice. An agent gives one."""
    attachments = sample.get("attachments") or {}
    messages = sample.get("messages") or []
    choices = lookup(sample, "output.choices") or []
    generated = list(filter(_is_generated, messages))
    replies = [generated]
    if len(generated) <= 1:
        replies = [choice["message"] for choice in choices]

    # The usage is that of the last call, and may include reasoning that is hidden or summarised.
    usage = lookup(sample, "output.usage") or {}
    output_tokens = None
    if len(generated) <= 1 and len(choices) == 1 and not usage.get("reasoning_tokens"):
        output_tokens = usage.get("output_tokens")

    row = {
        "id": sample.get("id"),
        "epoch": sample.get("epoch"),
        "metadata": sample.get("metadata"),
        "prompt": _resolved(sample.get("input"), attachments),
        "response": list(map(model_text, _resolved(replies, attachments))),
        "output_tokens": output_tokens,
        "score": _first_score(sample),
        "stop_reason": [choice.get("stop_reason") for choice in choices],
    }
    if conversations:
        # The input lacks what the solver added, such as a system message.
        row["request"] = {"messages": _resolved(_chats(messages, choices), attachments)}
    return row

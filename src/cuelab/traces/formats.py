"""Logs whose tools need more than finding fields by name, rewritten as plain rows."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from cuelab.core.errors import CuelabError, first_line
from cuelab.io.files import MAX_RECORD, as_text, open_bytes, suffix_of, zipfile
from cuelab.io.json_files import parse_json
from cuelab.io.records import stream_rows
from cuelab.io.rows import lookup, plain_name
from cuelab.traces.messages import model_text
from cuelab.traces.responses import BATCH

Rows = Iterator[dict[str, Any]]
PLAIN_TEXT = (".txt", ".md", ".log")


def _archived_samples(path: Path) -> Rows:
    """An Inspect .eval file is a ZIP of samples, compressed with deflate or Zstandard."""
    try:
        with open_bytes(path) as file, zipfile.ZipFile(file) as archive:
            # A sample that was run again is stored again, and the later one counts.
            for name in sorted({n for n in archive.namelist() if n.startswith("samples/")}):
                if name.endswith("/sample.json") or archive.getinfo(name).file_size > MAX_RECORD:
                    raise CuelabError(f"{path}: {name} is stored in chunks, or is over 128 MiB.")
                if name.endswith(".json"):
                    yield parse_json(archive.read(name), f"{path}, {name}")
    except zipfile.BadZipFile as error:
        raise CuelabError(f"{path} is not an Inspect log: {first_line(error)}.") from error


def is_plain_text(path: Path, headers: Sequence[str]) -> bool:
    """A .txt file is a table if it begins with a tab-separated header, as spreadsheets save it."""
    if suffix_of(path) != ".txt":
        return suffix_of(path) in PLAIN_TEXT
    with open_bytes(path) as file:
        lines = as_text(file, path).read(2**16).split("\n")
    known = set(map(plain_name, headers))
    for line in lines[:20]:
        if "\t" in line and known.intersection(map(plain_name, line.replace('"', "").split("\t"))):
            return False
    widths = {line.strip().count("\t") for line in lines[:-1] if line.strip()}
    is_table = len(lines) > 2 and len(widths) == 1 and widths != {0}
    return not is_table


def _plain_text(path: Path) -> Rows:
    """One response, or pieces of 4 million characters that end with a line."""
    with open_bytes(path) as file:
        text = as_text(file, path)
        while piece := text.read(BATCH):
            yield {"response": piece + text.readline(BATCH), "problem_id": path.name}


def _inspect(sample: dict[str, Any]) -> dict[str, Any]:
    def resolved(value: Any) -> Any:
        if isinstance(value, str) and value.startswith("attachment://"):
            return (sample.get("attachments") or {}).get(value.removeprefix("attachment://"))
        if isinstance(value, dict):
            return {key: resolved(item) for key, item in value.items()}
        return [resolved(item) for item in value] if isinstance(value, list) else value

    choices = lookup(sample, "output.choices") or []
    turns = [
        message
        for message in sample.get("messages") or []
        if message.get("role") == "assistant" and message.get("source") == "generate"
    ]
    replies = [turns] if len(turns) > 1 else [choice["message"] for choice in choices]
    usage = lookup(sample, "output.usage") or {}
    # The usage is the last call's, and may include reasoning that is hidden or summarised.
    covers = len(turns) <= 1 and len(choices) == 1 and not usage.get("reasoning_tokens")
    value = next((score.get("value") for score in (sample.get("scores") or {}).values()), None)
    return {
        **{key: sample.get(key) for key in ("id", "epoch", "metadata")},
        "prompt": resolved(sample.get("input")),
        "response": [model_text(resolved(reply)) for reply in replies],
        "output_tokens": usage.get("output_tokens") if covers else None,
        "score": {"C": 1, "I": 0, "P": 0, "N": 0}.get(value, value)
        if type(value) is str
        else value,
        "stop_reason": [choice.get("stop_reason") for choice in choices],
    }


def _lm_eval(rows: Rows, path: Path) -> Rows:
    """Each response is logged again for every filter, so the first filter's rows are all."""
    first: list[Any] = []
    for row in rows:
        if isinstance(lookup(row, "arguments.gen_args_0.arg_1"), str):
            raise CuelabError(f"{path} holds log-likelihoods of given answers, and no responses.")
        first = first or [row.get("filter")]
        if row.get("filter") == first[0]:
            scores = (row.get(name) for name in row.get("metrics") or ())
            yield {
                "prompt": lookup(row, "arguments.gen_args_0.arg_0"),
                "score": next(scores, None),
            } | row


def _lighteval(row: dict[str, Any]) -> dict[str, Any]:
    """Its token ids are left out: some of its back ends pad them."""
    said = row["model_response"]
    kept = {key: said.get(key) for key in ("text", "reasonings")}
    return row | {
        "model_response": kept,
        "score": next(iter((row.get("metric") or {}).values()), None),
    }


def log_rows(path: Path, headers: Sequence[str], as_they_are: bool) -> Rows:
    """`as_they_are` keeps an Inspect log's own fields, for a user who names one."""
    if is_plain_text(path, headers):
        return _plain_text(path)
    is_archive = suffix_of(path) == ".eval"
    rows = _archived_samples(path) if is_archive else (r.cells for r in stream_rows(path, headers))
    if (first := next(rows, None)) is None:
        return rows
    rows = chain([first], rows)
    if {"epoch", "messages", "output", "target"} <= first.keys():
        samples = (row for row in rows if "epoch" in row)  # not the log's reductions
        return samples if as_they_are else map(_inspect, samples)
    if {"doc_id", "resps"} <= first.keys():
        return _lm_eval(rows, path)
    if "doc" in first and isinstance(first.get("model_response"), dict) and not as_they_are:
        return map(_lighteval, rows)
    return rows

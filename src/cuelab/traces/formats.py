"""The rows of a log, whichever tool wrote it.

Most logs need nothing more than finding their fields by name. Plain text, and the logs of Inspect,
lm-evaluation-harness and lighteval, are first rewritten here as rows for which that works.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import Any

from cuelab.core.errors import CuelabError
from cuelab.io.files import as_text, open_bytes, suffix_of
from cuelab.io.records import stream_rows
from cuelab.io.rows import lookup, plain_name
from cuelab.traces import inspect_logs
from cuelab.traces.responses import BATCH

Rows = Iterator[dict[str, Any]]
PLAIN_TEXT = (".txt", ".md", ".log")


def _is_tab_separated(path: Path, headers: Sequence[str]) -> bool:
    """Whether an early line is a header with a known name, or all lines have the same tabs."""
    with open_bytes(path) as file:
        lines = as_text(file, path).read(2**16).split("\n")
    known = set(map(plain_name, headers))
    for line in lines[:20]:
        cells = line.replace('"', "").split("\t")
        if len(cells) > 1 and known.intersection(map(plain_name, cells)):
            return True
    # The last line may have been cut short.
    tab_counts = {line.strip().count("\t") for line in lines[:-1] if line.strip()}
    return len(lines) > 2 and len(tab_counts) == 1 and tab_counts != {0}


def is_plain_text(path: Path, headers: Sequence[str]) -> bool:
    """Spreadsheets save tab-separated tables as .txt, so that suffix alone does not tell."""
    if suffix_of(path) == ".txt":
        return not _is_tab_separated(path, headers)
    return suffix_of(path) in PLAIN_TEXT


def _plain_text_rows(path: Path) -> Rows:
    """The file is one response. A large one is cut at line ends into pieces of a batch each."""
    with open_bytes(path) as file:
        text = as_text(file, path)
        while piece := text.read(BATCH):
            yield {"response": piece + text.readline(BATCH), "problem_id": path.name}


def _lm_eval_rows(rows: Rows, first_filter: Any, path: Path) -> Rows:
    """Each response is logged again for every filter, so only the first filter's rows are read."""
    for row in rows:
        if isinstance(lookup(row, "arguments.gen_args_0.arg_1"), str):
            raise CuelabError(f"{path} holds log-likelihoods of given answers, and no responses.")
        if row.get("filter") != first_filter:
            continue
        scores = map(row.get, row.get("metrics") or ())
        prompt = lookup(row, "arguments.gen_args_0.arg_0")
        yield {"prompt": prompt, "score": next(scores, None), **row}


def _lighteval_row(row: dict[str, Any]) -> dict[str, Any]:
    """The token ids are left out, because some of lighteval's back ends pad them."""
    response = row["model_response"]
    metrics = row.get("metric") or {}
    return {
        **row,
        "model_response": {"text": response.get("text"), "reasonings": response.get("reasonings")},
        "score": next(iter(metrics.values()), None),
    }


def log_rows(path: Path, headers: Sequence[str], *, keep_fields: bool, conversations: bool) -> Rows:
    """`headers` are column names that tell a sheet's header from a title above it.

    `keep_fields` keeps the tool's own fields, for a user who names one of them. `conversations`
    asks for rows that hold every turn.
    """
    if is_plain_text(path, headers):
        return _plain_text_rows(path)
    rows: Rows
    if suffix_of(path) == ".eval":
        rows = inspect_logs.archived_samples(path)
    else:
        rows = map(attrgetter("cells"), stream_rows(path, headers))
    first = next(rows, None)
    if first is None:
        return rows
    rows = chain([first], rows)

    if inspect_logs.is_sample(first):
        samples = (row for row in rows if "epoch" in row)  # The log also lists its reductions.
        if keep_fields:
            return samples
        return map(partial(inspect_logs.sample_row, conversations=conversations), samples)
    if {"doc_id", "resps"} <= first.keys():
        return _lm_eval_rows(rows, first.get("filter"), path)
    if "doc" in first and isinstance(first.get("model_response"), dict) and not keep_fields:
        return map(_lighteval_row, rows)
    return rows

"""`cuelab audit judge`: a model, an endpoint or a rule labels the items."""

import json
import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from cuelab.core.errors import CuelabError, require_count
from cuelab.core.json_rows import parse_json
from cuelab.core.types import Result
from cuelab.engines.judges import ChatJudge, FunctionJudge, Judge, ModelJudge
from cuelab.runs.files import writing
from cuelab.runs.run import Run, differences, folder_name
from cuelab.studies.audit.draw import checksum, open_audit
from cuelab.studies.audit.population import sentences_of
from cuelab.studies.audit.questions import Question, load_question
from cuelab.studies.audit.sheets import rater_file
from cuelab.studies.checkpoints import Model, is_engine, open_model
from cuelab.text.lexicon import LEXICON
from cuelab.text.scan import scan
from cuelab.traces.sources import PathLike

log = logging.getLogger(__name__)

Item = dict[str, Any]
_KEY = ("place", "group", "stratum")


@dataclass(frozen=True)
class Judged(Result):
    judge: str
    yes: int
    no: int
    unparsed: int
    file: str


def read_verdicts(path: Path) -> tuple[dict[str, Any], list[Item]]:
    """A judge's settings, and its rows. A last line with no newline was torn by a crash."""
    with path.open("rb") as file:
        rows = [parse_json(line, path, n) for n, line in enumerate(file, 1) if line[-1:] == b"\n"]
    return (rows[0], rows[1:]) if rows else ({}, [])


def _rule(typed: str, question: Question) -> Callable[[Item], bool] | None:
    """A rule reads the sentence as it was written, opening words included."""
    if typed == "rule":
        if question.rule is None:
            raise CuelabError("Your own question has no built-in rule. Give one: regex:PATTERN.")
        return lambda item: item["flagged"]
    if typed == "markers":
        return lambda item: not scan([item["text"]], LEXICON)[1].in_maths.all()
    if not typed.startswith("regex:"):
        return None
    try:
        pattern = re.compile(typed.removeprefix("regex:"), re.IGNORECASE)
    except re.error as error:
        raise CuelabError(f"{typed} is not a regular expression: {error}.") from error
    return lambda item: bool(pattern.search(item["text"]))


def _open_judge(judge: Any, max_tokens: int, options: Mapping[str, Any]) -> Judge:
    if isinstance(judge, Judge):
        return judge
    if isinstance(judge, str) and "://" in judge:
        model, limit, seconds = (options.get(n) for n in ("served_model", "concurrency", "timeout"))
        return ChatJudge(judge, model, max_tokens, limit or 8, seconds or 120)
    if callable(judge) and not is_engine(judge):
        return FunctionJudge(judge)
    return ModelJudge(open_model(judge, options), max_tokens)


def _further(run: Run, extra: float) -> Iterator[Item]:
    """About `extra` sentences of each group, at random."""
    sizes, whole = Counter[str](), 0
    for row in run.table("strata"):
        sizes[row["group"]] += row["stratum_size"]
    for sentence in sentences_of(run.settings):
        whole = checksum(sentence, whole)
    if whole != run.manifest["checksum"]:
        raise CuelabError(f"The sources of {run.path} have changed since it was drawn.")
    for s in sentences_of(run.settings):
        if s.order * sizes[s.group] < extra:
            yield {name: getattr(s, name) for name in (*_KEY, "flagged", "text")} | s.shown()


def judge_audit(
    audit: PathLike,
    judge: Model | Judge | Callable[[str], str],
    *,
    name: str | None = None,
    question: str | None = None,
    extra: int = 0,
    everything: bool = False,
    max_tokens: int = 512,
    engine_options: Mapping[str, Any] | None = None,
) -> Judged:
    """Label an audit's items, and `extra` random sentences of each group or `everything` too.

    `judge` is "rule", "markers", "regex:PATTERN", a chat endpoint's URL, a model, or a function
    from a prompt to a reply. `question` rewords the audit's. A stored reply is kept.
    """
    require_count("--extra", extra, 0, 10**9)
    require_count("--max-tokens", max_tokens)
    run = open_audit(audit)
    asked = load_question(question or run.settings["question"])
    rule = _rule(judge, load_question(run.settings["question"])) if isinstance(judge, str) else None
    reader = None if rule else _open_judge(judge, max_tokens, engine_options or {})
    settings = {**reader.identity, "instruction": asked.instruction} if reader else {"rule": judge}
    known_as = str(next(iter(settings.values())))
    name = name or folder_name([Path(known_as).name if reader else known_as[:40]]).strip("_.")
    path = rater_file(run, "judges", name, ".jsonl")

    def verdicts(items: Iterator[Item]) -> Iterator[tuple[Item, str, bool | None]]:
        if rule:
            yield from ((item, "", rule(item)) for item in items)
        elif reader:
            prompts = ((i, asked.prompt(i["before"], i["sentence"], i["after"])) for i in items)
            yield from ((item, reply, asked.read(reply)) for item, reply in reader.replies(prompts))

    with writing(path):
        path.parent.mkdir(exist_ok=True)
        path.touch()
    try:
        with filelock.FileLock(path.with_name(f".{name}.lock"), timeout=0):
            stored, rows = read_verdicts(path)
            if rows and (changed := differences(stored, json.loads(json.dumps(settings)))):
                raise CuelabError(f"The judge {name} was run with {changed}. Choose a new --name.")
            tally, done = Counter(row["verdict"] for row in rows), {row["place"] for row in rows}
            with writing(path):
                os.truncate(path, path.read_bytes().rfind(b"\n") + 1 if rows else 0)
            more = (
                _further(run, float("inf") if everything else extra) if everything or extra else ()
            )
            with writing(path), path.open("a", encoding="utf-8", buffering=1) as file:
                file.write("" if rows else json.dumps(settings) + "\n")
                for items in (run.table("items"), more):
                    for item, reply, verdict in verdicts(
                        i for i in items if i["place"] not in done
                    ):
                        row = {key: item[key] for key in _KEY} | {
                            "verdict": verdict,
                            "reply": reply,
                        }
                        file.write(json.dumps(row) + "\n")
                        done.add(item["place"])
                        tally[verdict] += 1
                        if reader and tally.total() % 100 == 0:
                            log.info("Judged %d sentences.", tally.total())
    except filelock.Timeout as error:
        raise CuelabError(f"Another process is running the judge {name}.") from error
    return Judged(name, tally[True], tally[False], tally[None], str(path))

"""`cuelab audit judge`: a model, an endpoint or a rule labels the items."""

import json
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from cuelab.core.errors import CuelabError, require_count
from cuelab.core.types import Result
from cuelab.engines.judges import Judge, open_judge
from cuelab.engines.load import Model
from cuelab.io.files import PathLike
from cuelab.runs.files import writing
from cuelab.runs.run import Run, differences, folder_name
from cuelab.studies.audit.draw import open_audit
from cuelab.studies.audit.population import Item, blocks_of
from cuelab.studies.audit.questions import Question, load_question
from cuelab.studies.audit.sheets import rater_file
from cuelab.studies.audit.verdicts import Verdict, appending, read_verdicts
from cuelab.text.lexicon import LEXICON
from cuelab.text.scan import scan
from cuelab.traces.responses import batched

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Judged(Result):
    judge: str
    yes: int
    no: int
    unparsed: int
    file: str


def _marked(items: list[Item]) -> list[bool]:
    _, found = scan([item["text"] for item in items], LEXICON)
    return np.isin(np.arange(len(items)), found.text[~found.in_maths]).tolist()


def _rule(typed: str, question: Question) -> Callable[[list[Item]], list[bool]] | None:
    """A rule reads the sentence as it was written, opening words included."""
    if typed == "rule":
        if question.rule is None:
            raise CuelabError("Your own question has no built-in rule. Give one: regex:PATTERN.")
        return lambda items: [item["flagged"] for item in items]
    if typed == "markers":
        return _marked
    if not typed.startswith("regex:"):
        return None
    try:
        pattern = re.compile(typed.removeprefix("regex:"), re.IGNORECASE)
    except re.error as error:
        raise CuelabError(f"{typed} is not a regular expression: {error}.") from error
    return lambda items: [bool(pattern.search(item["text"])) for item in items]


def _further(run: Run, extra: float, *, shown: bool) -> Iterator[Item]:
    """About `extra` sentences of each group, at random."""
    sizes, whole = Counter[str](), 0
    for row in run.table("strata"):
        sizes[row["group"]] += row["stratum_size"]
    for block in blocks_of(run.settings):
        whole = block.checksum(whole)
    if whole != run.manifest["checksum"]:
        raise CuelabError(f"The sources of {run.path} have changed since it was drawn.")
    for block in blocks_of(run.settings):
        order = block.order.tolist()
        for n in block.own:
            if order[n] * sizes[block.group(n)] < extra:
                yield block.item(n) | block.shown(n) if shown else block.item(n)


def _row(item: Item, verdict: bool | None, reply: str = "") -> Verdict:
    return Verdict(item["place"], item["group"], item["stratum"], verdict, reply)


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
    reader = None if rule else open_judge(judge, max_tokens, engine_options or {})
    settings = {**reader.identity, "instruction": asked.instruction} if reader else {"rule": judge}
    known_as = str(next(iter(settings.values())))
    name = name or folder_name([Path(known_as).name if reader else known_as[:40]]).strip("_.")
    path = rater_file(run, "judges", name, ".jsonl")

    def verdicts(items: Iterator[Item]) -> Iterator[list[Verdict]]:
        """A reader's come one at a time, so that each is stored at once."""
        if rule:
            for batch in batched(items, lambda item: len(item["text"])):
                yield list(map(_row, batch, rule(batch)))
        elif reader:
            prompts = ((i, asked.prompt(i["before"], i["sentence"], i["after"])) for i in items)
            for item, reply in reader.replies(prompts):
                yield [_row(item, asked.read(reply), reply.encode(errors="replace").decode())]

    with writing(path):
        path.parent.mkdir(exist_ok=True)
        path.touch()
    try:
        with filelock.FileLock(path.with_name(f".{name}.lock"), timeout=0):
            stored, rows = read_verdicts(path)
            if rows and (changed := differences(stored, json.loads(json.dumps(settings)))):
                raise CuelabError(f"The judge {name} was run with {changed}. Choose a new --name.")
            tally, done = Counter(row.verdict for row in rows), {row.place for row in rows}
            sample, most = run.table("items"), float("inf") if everything else extra
            drawn = {item["place"] for item in sample}
            more = _further(run, most, shown=bool(reader)) if most else ()
            with appending(path, None if rows else settings) as add:
                for items, left_out in ((sample, done), (more, done | drawn)):
                    for new in verdicts(item for item in items if item["place"] not in left_out):
                        add(new)
                        tally.update(row.verdict for row in new)
                        if reader and tally.total() % 100 == 0:
                            log.info("Judged %d sentences.", tally.total())
    except filelock.Timeout as error:
        raise CuelabError(f"Another process is running the judge {name}.") from error
    return Judged(name, tally[True], tally[False], tally[None], str(path))

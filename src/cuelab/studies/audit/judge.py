"""`cuelab audit judge`: a model, an endpoint or a rule labels the items."""

import logging
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Unpack

import filelock
import numpy as np

from cuelab.core.errors import CuelabError, require_count
from cuelab.core.identity import identity_of
from cuelab.core.settings import Option, public
from cuelab.core.types import Result
from cuelab.engines.judges import Judge, open_judge
from cuelab.engines.load import EngineOptions, EngineSettings, Model
from cuelab.io.files import PathLike
from cuelab.runs.files import writing
from cuelab.runs.run import Run, folder_name
from cuelab.studies.audit.draw import open_audit
from cuelab.studies.audit.population import Item, blocks_of
from cuelab.studies.audit.questions import Question, load_question
from cuelab.studies.audit.sheets import rater_file
from cuelab.studies.audit.verdicts import Verdict, appending, read_verdicts
from cuelab.text.escapes import valid_unicode
from cuelab.text.lexicon import LEXICON
from cuelab.text.scan import scan
from cuelab.traces.responses import batched

log = logging.getLogger(__name__)

Rule = Callable[[list[Item]], list[bool]]


@dataclass(frozen=True)
class Judged(Result):
    """How many sentences a judge has given each verdict."""

    judge: str
    yes: int
    no: int
    unparsed: int
    file: str


def _marked(items: list[Item]) -> list[bool]:
    _, found = scan([item["text"] for item in items], LEXICON)
    return np.isin(np.arange(len(items)), found.text[~found.in_maths]).tolist()


def _rule(typed: str, question: Question) -> Rule | None:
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
    sizes = Counter[str]()
    whole = 0
    for row in run.table("strata"):
        sizes[row["group"]] += row["stratum_size"]
    for block in blocks_of(run.settings):
        whole = block.checksum(whole)
    if whole != run.manifest.checksum:
        raise CuelabError(f"The sources of {run.path} have changed since it was drawn.")
    for block in blocks_of(run.settings):
        order = block.order.tolist()
        for n in block.own:
            if order[n] * sizes[block.group(n)] < extra:
                yield block.item(n) | block.shown(n) if shown else block.item(n)


def _row(item: Item, verdict: bool | None, reply: str = "") -> Verdict:
    return Verdict(item["place"], item["group"], item["stratum"], verdict, reply)


def _by_rule(rule: Rule, items: Iterable[Item]) -> Iterator[list[Verdict]]:
    for batch in batched(items, lambda item: len(item["text"])):
        yield list(map(_row, batch, rule(batch)))


def _by_reader(reader: Judge, question: Question, items: Iterable[Item]) -> Iterator[list[Verdict]]:
    """One at a time, so that each is stored at once."""
    prompts = ((i, question.prompt(i["before"], i["sentence"], i["after"])) for i in items)
    for count, (item, reply) in enumerate(reader.replies(prompts), 1):
        yield [_row(item, question.read(reply), valid_unicode(reply))]
        if count % 100 == 0:
            log.info("Judged %d sentences.", count)


@dataclass(frozen=True, kw_only=True)
class _Rater:
    """`settings` must stay the same for its verdicts to belong together."""

    name: str
    settings: dict[str, Any]
    verdicts: Callable[[Iterable[Item]], Iterator[list[Verdict]]]
    reads_context: bool


def _rater(
    judge: Any, run: Run, question: str | None, max_tokens: int, settings: EngineSettings
) -> _Rater:
    own_question = load_question(run.settings["question"])
    if isinstance(judge, str) and (rule := _rule(judge, own_question)):
        return _Rater(
            name=judge[:40],
            settings={"rule": judge},
            verdicts=partial(_by_rule, rule),
            reads_context=False,
        )
    asked = load_question(question) if question else own_question
    reader = open_judge(judge, max_tokens, settings)
    return _Rater(
        name=Path(str(next(iter(reader.identity.values())))).name,
        settings={**reader.identity, "instruction": asked.instruction},
        verdicts=partial(_by_reader, reader, asked),
        reads_context=True,
    )


def _label(run: Run, rater: _Rater, path: Path, extra: float) -> Counter[bool | None]:
    """Add the verdicts that the file lacks, and count all of them."""
    stored, rows = read_verdicts(path)
    if rows and (changed := identity_of(**rater.settings).differences(stored)):
        raise CuelabError(f"The judge {path.stem} was run with {changed}. Choose a new --name.")
    tally = Counter(row.verdict for row in rows)
    done = {row.place for row in rows}
    sample = run.table("items")
    items: Iterable[Item] = [item for item in sample if item["place"] not in done]
    if extra:
        done |= {item["place"] for item in sample}
        further = _further(run, extra, shown=rater.reads_context)
        items = chain(items, (item for item in further if item["place"] not in done))
    with appending(path, None if rows else rater.settings) as add:
        for new in rater.verdicts(items):
            add(new)
            tally.update(row.verdict for row in new)
    return tally


@public(EngineSettings)
def judge_audit(
    audit: PathLike,
    judge: Model | Judge | Callable[[str], str],
    *,
    name: str | None = None,
    question: str | None = None,
    extra: int = 0,
    everything: Annotated[bool, Option("--all")] = False,
    max_tokens: int = 512,
    **options: Unpack[EngineOptions],
) -> Judged:
    """Have a model, a chat endpoint or a rule label an audit's sample.

    Args:
        audit: The folder that `cuelab audit draw` made. Replies that it already holds are kept.
        judge: A model, a chat endpoint's URL, rule, markers, or regex:PATTERN. In Python it may
            be a function from a prompt to a reply.
        name: What to call this judge.
        question: Your own yes-or-no wording, in place of the audit's question.
        extra: Also label about this many random sentences of each group, for a corrected rate.
        everything: Also label every sentence of the sources.
        max_tokens: The most tokens in a reply.
    """
    require_count("--extra", extra, 0, 10**9)
    require_count("--max-tokens", max_tokens)
    run = open_audit(audit)
    rater = _rater(judge, run, question, max_tokens, EngineSettings.take(options))
    name = name or folder_name([rater.name]).strip("_.")
    path = rater_file(run, "judges", name, ".jsonl")
    with writing(path):
        path.parent.mkdir(exist_ok=True)
        path.touch()
    try:
        with filelock.FileLock(path.with_name(f".{name}.lock"), timeout=0):
            tally = _label(run, rater, path, math.inf if everything else extra)
    except filelock.Timeout as error:
        raise CuelabError(f"Another process is running the judge {name}.") from error
    return Judged(
        judge=name, yes=tally[True], no=tally[False], unparsed=tally[None], file=str(path)
    )

"""Read a corpus once, for where a cue's words open its texts and for a sample of excerpts.

Each shard is a job of its own, which stores what it found in a receipt. So the pass can run on any
executor, and goes on after a crash. The receipts are then merged one at a time.
"""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import msgspec
import numpy as np

from cuelab.core.errors import CuelabError
from cuelab.core.hashing import digest
from cuelab.core.wording import counted
from cuelab.corpus import excerpts
from cuelab.corpus.documents import Document, batches_by_source, read_documents
from cuelab.corpus.excerpts import Excerpt
from cuelab.corpus.openings import KINDS, find_openings, length_of
from cuelab.corpus.output import read_json, write_json
from cuelab.corpus.records import find_fields, with_source
from cuelab.corpus.shards import Shard
from cuelab.corpus.spread import on_datatrove, on_each
from cuelab.corpus.tally import MOST_NOTES, REASONING, tally_texts
from cuelab.io.stores import Place
from cuelab.text.escapes import valid_unicode

MOST_SOURCES = 100

_EXAMPLES = 2  # of the cue in each source
_MOST_CONTINUATIONS = 2000  # beyond that, the rarer half is forgotten
_CONTINUATION = re.compile(r"[^\w\0]{0,8}([^\s\0]{1,30}(?: [^\s\0]{1,30}){0,2})")
# A shard keeps this many times its share of the sample, so that thousands of receipts stay small.
_OVERSAMPLING = 16
_LEAST_FROM_A_SHARD = 256


@dataclass(kw_only=True)
class SourceSurvey:
    """What was found in one source.

    Attributes:
        openings: How many documents, paragraphs and traces it has.
        uses: How many of each open with the cue's words.
        reasoning: How many of those uses reasoning follows, by the rule of `corpus count`.
        continuations: How often each run of three words comes next.
        examples: The first few uses.
        sample: Its part of the random sample, by priority.
    """

    documents: int = 0
    openings: list[int] = field(default_factory=lambda: [0] * KINDS)
    uses: list[int] = field(default_factory=lambda: [0] * KINDS)
    reasoning: int = 0
    continuations: dict[str, int] = field(default_factory=dict)
    examples: list[Excerpt] = field(default_factory=list)
    sample: list[Excerpt] = field(default_factory=list)

    def add(self, other: "SourceSurvey") -> None:
        self.documents += other.documents
        self.openings = np.add(self.openings, other.openings).tolist()
        self.uses = np.add(self.uses, other.uses).tolist()
        self.reasoning += other.reasoning
        self.examples = [*self.examples, *other.examples][:_EXAMPLES]
        self.sample += other.sample

        continuations = Counter(self.continuations)
        continuations.update(other.continuations)
        self.continuations = dict(continuations)
        if len(continuations) > _MOST_CONTINUATIONS:
            self.continuations = dict(continuations.most_common(_MOST_CONTINUATIONS // 2))


@dataclass(kw_only=True)
class Survey:
    """What was found in some shards. `notes` name the first of the `malformed` records."""

    sources: dict[str, SourceSurvey] = field(default_factory=dict)
    malformed: int = 0
    notes: list[str] = field(default_factory=list)

    def quota(self, sample_size: int) -> int:
        return excerpts.quota([source.documents for source in self.sources.values()], sample_size)

    def add(self, other: "Survey", sample_size: int) -> None:
        self.malformed += other.malformed
        self.notes = [*self.notes, *other.notes][:MOST_NOTES]
        for name, source in other.sources.items():
            self.sources.setdefault(name, SourceSurvey()).add(source)
        if len(self.sources) > MOST_SOURCES:
            raise CuelabError(
                f"The corpus has over {MOST_SOURCES} sources, which are too many to compare. "
                "Group its documents by another field, with --by."
            )
        quota = self.quota(sample_size)
        for source in self.sources.values():
            source.sample = excerpts.lowest(source.sample, quota)


def _count_uses(documents: Sequence[Document], opening: str | None, file: str) -> SourceSurvey:
    """Of documents that have one source. With no `opening`, only the totals are counted."""
    texts = []
    kinds = []
    owners = []
    for document in documents:
        texts.extend(document.texts)
        kinds.extend(document.kinds)
        owners.extend([document] * len(document.texts))
    joined = "\0".join(texts)
    starts = [0, *accumulate(len(text) + 1 for text in texts)][:-1]
    length = length_of(opening) if opening else 1
    found = find_openings(joined, starts, kinds, length)
    survey = SourceSurvey(
        documents=len(documents),
        openings=np.bincount(np.array(found.kinds, int), minlength=KINDS).tolist(),
    )
    if opening is None or opening not in found.words:
        return survey

    positions = []
    for position, words in zip(found.positions, found.words, strict=True):
        if words == opening:
            positions.append(position)
    continuations: Counter[str] = Counter()
    for position in positions:
        if match := _CONTINUATION.match(joined, position + len(opening)):
            continuations[valid_unicode(match[1])] += 1
    survey.continuations = dict(continuations)

    indices = (np.searchsorted(starts, positions, side="right") - 1).tolist()
    for position, index in zip(positions[:_EXAMPLES], indices, strict=False):
        place = position - starts[index]
        survey.examples.append(excerpts.excerpt_at(owners[index], texts[index], place, file))

    # Looking for reasoning is slow, so only the texts that have the opening are scanned.
    using = sorted(set(indices))
    tally = tally_texts([texts[i] for i in using], [kinds[i] for i in using], length)
    survey.uses = tally.openings[opening][:KINDS]
    survey.reasoning = tally.openings[opening][REASONING]
    return survey


@dataclass(frozen=True, kw_only=True)
class SurveyJob:
    """What a worker process needs to survey a shard.

    Attributes:
        opening: The words to look for, if there are any.
        sample_size: The excerpts to draw from the whole corpus. It may be 0.
        corpus_bytes: The size of all the shards together.
        folder: Takes the receipts and any executor's logs. It is this job's alone.
    """

    fields: Sequence[str]
    by: str | None
    opening: str | None
    sample_size: int
    seed: int
    corpus_bytes: int
    folder: Place

    def receipt(self, shard: Shard) -> Place:
        return self.folder / f"{digest(shard.name, shard.version, self.sample_size)}.json"

    def _sample_size_of(self, shard: Shard) -> int:
        share = shard.size / max(self.corpus_bytes, 1)
        ample = max(math.ceil(_OVERSAMPLING * share * self.sample_size), _LEAST_FROM_A_SHARD)
        return min(ample, self.sample_size)

    def _candidates(
        self, documents: Sequence[Document], kept: list[Excerpt], quota: int, file: str
    ) -> list[Excerpt]:
        """Excerpts of those documents that could join the sample of their source."""
        bar = math.inf
        if len(kept) >= quota:
            bar = kept[quota - 1].priority
        by_priority: dict[int, Document] = {}
        for document in documents:
            by_priority.setdefault(excerpts.priority_of(document, self.seed), document)
        candidates: list[Excerpt] = []
        for priority in sorted(by_priority):
            if priority >= bar or len(candidates) == quota:
                break
            if excerpt := excerpts.random_excerpt(by_priority[priority], file, priority):
                candidates.append(excerpt)
        return candidates

    def __call__(self, shard: Shard) -> None:
        fields = with_source(shard, find_fields(shard, self.fields), self.by)
        sample_size = self._sample_size_of(shard)
        survey = Survey()

        def report(line: int, reason: str) -> None:
            survey.malformed += 1
            if len(survey.notes) < MOST_NOTES:
                survey.notes.append(f"Left out {shard.name}, line {line}: {reason}.")

        for by_source in batches_by_source(read_documents(shard, fields, report)):
            batch = Survey()
            quota = survey.quota(sample_size)
            for name, documents in by_source.items():
                found = _count_uses(documents, self.opening, shard.name)
                if sample_size:
                    kept = survey.sources.get(name, SourceSurvey()).sample
                    found.sample = self._candidates(documents, kept, quota, shard.name)
                batch.sources[name] = found
            survey.add(batch, sample_size)
        write_json(self.receipt(shard), msgspec.to_builtins(survey))


@dataclass(frozen=True, kw_only=True)
class Workers:
    """Where the jobs run: in `count` processes here, or on one of datatrove's executors."""

    count: int | None = None
    executor: str | None = None
    arguments: Mapping[str, Any] = field(default_factory=dict)


def survey_corpus(job: SurveyJob, shards: Sequence[Shard], workers: Workers) -> Survey:
    def without_receipt() -> list[Shard]:
        return [shard for shard in shards if not job.receipt(shard).exists()]

    logs = job.folder / "logs"
    waiting = without_receipt()
    if waiting and workers.executor:
        on_datatrove(job, waiting, workers.executor, workers.count, logs, workers.arguments)
    elif waiting:
        list(on_each(job, waiting, workers.count))

    if pending := without_receipt():
        files = counted(len(pending), "file")
        if workers.executor == "slurm":
            raise CuelabError(
                f"Slurm has yet to read {files}. When its job is done, run this again."
            )
        raise CuelabError(f"Reading {files} failed. See {logs}.")
    whole = Survey()
    for shard in shards:
        whole.add(msgspec.convert(read_json(job.receipt(shard)), Survey), job.sample_size)
    return whole

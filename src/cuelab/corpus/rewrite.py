"""`cuelab corpus edit`: stream a corpus through an edit, into a new copy.

Each shard is a job of its own, so the work can be spread over processes or machines. Every job
counts what it changed. An edit that matched nothing is then plain to see, and the manifest records
exactly how the copy differs from the original.
"""

import json
import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Annotated, Any, Literal

from cuelab.core.arguments import listed
from cuelab.core.errors import CuelabError
from cuelab.core.settings import Option, public
from cuelab.core.types import Result
from cuelab.corpus.edit import Edit
from cuelab.corpus.fields import TextFields
from cuelab.corpus.output import Output, choose_output, read_json, write_json
from cuelab.corpus.records import find_fields, read_records, rewrite, with_source
from cuelab.corpus.shards import Shard, find_corpus
from cuelab.corpus.spread import check_executor, on_datatrove, on_each
from cuelab.io.files import PathLike, file_errors
from cuelab.io.stores import create_file, locate

log = logging.getLogger(__name__)

_FORMAT = 1  # of the manifest
_EXAMPLES = 5
_AROUND_EXAMPLE = 60  # characters
_NAMED_PER_SHARD = 100  # malformed records
_NAMED_IN_ALL = 1000
_MOST_SOURCES = 100  # of a shard that are kept, to name them after a mistake


@dataclass
class Counts:
    """What an edit did to some documents."""

    documents: int = 0
    changed: int = 0
    replacements: int = 0
    without_text: int = 0
    malformed: int = 0
    malformed_at: list[str] = field(default_factory=list)  # the first hundred of each file
    examples: list[tuple[str, str]] = field(default_factory=list)  # before and after
    sources: list[str] = field(default_factory=list)  # that were met, if the edit is limited


@dataclass(frozen=True)
class Edited(Result):
    """The counts of a whole corpus, and where its copy is. A dry run has no `out` or `manifest`."""

    documents: int
    changed: int
    replacements: int
    without_text: int
    malformed: int
    malformed_at: list[str]
    examples: list[tuple[str, str]]
    sources: list[str]  # all that the corpus has, if the edit is limited to some
    shards: int
    pending: int  # shards that a queued job has yet to write
    out: str | None
    manifest: str | None
    notes: list[str] = field(default_factory=list)


def excerpts(before: str, after: str) -> tuple[str, str]:
    """The two texts around their first difference."""
    position = len(after)
    for index, (old, new) in enumerate(zip(before, after, strict=False)):
        if old != new:
            position = index
            break
    around = slice(max(0, position - _AROUND_EXAMPLE // 2), position + _AROUND_EXAMPLE)
    return before[around], after[around]


def fields_to_edit(shard: Shard, typed: Sequence[str], edit: Edit | None) -> TextFields:
    """The source is read only where the edit asks for it."""
    fields = find_fields(shard, typed)
    if edit and edit.only_source:
        return with_source(shard, fields, edit.by)
    return fields


@dataclass(frozen=True, kw_only=True)
class _EditJob:
    """What a worker process needs to edit a shard. With no `output`, it only counts."""

    edit: Edit
    fields: Sequence[str]
    strict: bool
    output: Output | None

    def __call__(self, shard: Shard) -> Counts:
        counts = Counts()
        fields = fields_to_edit(shard, self.fields, self.edit)
        sources: set[str] = set()

        def report(line: int, reason: str) -> None:
            message = f"{shard.place}, line {line} is malformed: {reason}"
            if self.strict:
                raise CuelabError(f"{message}.")
            counts.malformed += 1
            if counts.malformed <= _NAMED_PER_SHARD:
                counts.malformed_at.append(message)

        def change(texts: list[str], source: str) -> list[str] | None:
            counts.documents += 1
            if not texts:
                counts.without_text += 1
            if self.edit.only_source:
                is_covered = self.edit.covers(source)
                if source not in sources and (is_covered or len(sources) < _MOST_SOURCES):
                    sources.add(source)
                    counts.sources.append(source)
                if not is_covered:
                    return None
            edited, changes = self.edit.apply(texts)
            if not changes or edited == texts:
                return None
            counts.changed += 1
            counts.replacements += changes
            if len(counts.examples) < _EXAMPLES:
                counts.examples.append(excerpts("\n".join(texts), "\n".join(edited)))
            return edited

        if self.output is None:
            for values in read_records(shard, fields.keys, report):
                change(fields.texts(values), fields.source(values))
            return counts
        with create_file(self.output.copy_of(shard)) as file:
            rewrite(shard, fields, change, report, file)
        write_json(self.output.receipt(shard), asdict(counts))
        return counts


def _total(parts: Iterable[Counts]) -> Counts:
    total = Counts()
    for part in parts:
        total.documents += part.documents
        total.changed += part.changed
        total.replacements += part.replacements
        total.without_text += part.without_text
        total.malformed += part.malformed
        total.malformed_at.extend(part.malformed_at)
        total.examples.extend(part.examples)
        total.sources.extend(part.sources)
    total.sources = sorted(set(total.sources))
    del total.malformed_at[_NAMED_IN_ALL:]
    del total.examples[_EXAMPLES:]
    if total.documents and total.documents == total.without_text:
        log.warning("No record has text in that field. Name it with --field.")
    return total


def _write_here(job: _EditJob, shards: Sequence[Shard], workers: int | None) -> None:
    log_every = max(10, len(shards) // 20)
    for written, _ in enumerate(on_each(job, shards, workers), start=1):
        if written < len(shards) and written % log_every == 0:
            log.info("Wrote %d of %d files.", written, len(shards))


def _receipts(output: Output, shards: Sequence[Shard]) -> dict[str, Counts]:
    """The counts of each shard that has been written, by its name."""
    done = {}
    for shard in shards:
        if output.has(shard):
            done[shard.name] = Counts(**read_json(output.receipt(shard)))
    return done


def _counts_by_file(done: Mapping[str, Counts]) -> dict[str, dict[str, Any]]:
    files = {}
    for name, counts in done.items():
        files[name] = asdict(counts)
        del files[name]["examples"]
    return files


def _stored_settings(corpus: PathLike, edit: Edit, fields: Sequence[str]) -> dict[str, Any]:
    """As they would read back from a manifest, with lists in place of tuples."""
    settings = {"corpus": str(locate(corpus)), **edit.recorded, "field": fields}
    return json.loads(json.dumps(settings))


@public()
def edit_corpus(
    corpus: PathLike,
    out: PathLike | None,
    edit: Edit,
    *,
    dry_run: bool = False,
    field: str | Sequence[str] = (),
    strict: bool = False,
    workers: int | None = None,
    executor: Literal["local", "slurm", "ray"] | None = None,
    executor_args: Annotated[Mapping[str, Any] | None, Option("--executor-arg", pairs=True)] = None,
) -> Edited:
    """Write a copy of a corpus in which a word is replaced or removed.

    Args:
        corpus: JSONL (plain or compressed) or Parquet: a file, a folder or an fsspec URL.
        out: The folder or file to write.
        edit: The change to make.
        dry_run: Only show counts and examples.
        field: The field of text or messages. Repeatable.
        strict: Stop at a malformed record, in place of copying and reporting it.
        workers: The number of processes. By default, one for each core.
        executor: Run on this executor of datatrove's.
        executor_args: NAME=VALUE for the executor, such as partition=cpu. Repeatable.
    """
    if not (out or dry_run):
        raise CuelabError("Give OUT, the folder or file to write, or --dry-run.")
    files = find_corpus(corpus)
    shards = files.shards
    fields = listed(field)
    fields_to_edit(shards[0], fields, edit)  # A wrong field is refused before anything is written.
    if executor:
        check_executor(executor)

    if dry_run or out is None:
        job = _EditJob(edit=edit, fields=fields, strict=strict, output=None)
        total = _total(on_each(job, shards, workers))
        edit.require_sources(total.sources)
        return Edited(
            **vars(total), shards=len(shards), pending=0, out=None, manifest=None, notes=files.notes
        )

    output = choose_output(corpus, out, shards)
    job = _EditJob(edit=edit, fields=fields, strict=strict, output=output)
    settings = _stored_settings(corpus, edit, fields)
    manifest = {"format": _FORMAT, "settings": settings, "finished": False}
    with file_errors("write", out):
        output.require_unused(settings)
        with output.locked(out):
            if waiting := [shard for shard in shards if not output.has(shard)]:
                write_json(output.manifest, manifest)
                if executor:
                    on_datatrove(job, waiting, executor, workers, output.logs, executor_args or {})
                else:
                    _write_here(job, waiting, workers)

            done = _receipts(output, shards)
            pending = len(shards) - len(done)
            if pending and executor != "slurm":  # Slurm has only queued the job.
                raise CuelabError(f"{pending} files failed. See {output.logs}.")
            total = _total(done.values())
            if not pending:
                edit.require_sources(total.sources)
            manifest.update(finished=not pending, **vars(total))
            manifest.update(notes=files.notes, files=_counts_by_file(done))
            write_json(output.manifest, manifest)
    return Edited(
        **vars(total),
        shards=len(shards),
        pending=pending,
        out=os.fspath(out),
        manifest=str(output.manifest),
        notes=files.notes,
    )

"""`cuelab corpus edit`."""

import json
import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import asdict, dataclass, field
from typing import Annotated, Any, Literal

import filelock

from cuelab.core.arguments import listed
from cuelab.core.errors import CuelabError
from cuelab.core.hashing import digest
from cuelab.core.identity import Identity
from cuelab.core.settings import Option, public
from cuelab.core.types import Result
from cuelab.corpus.edit import Edit
from cuelab.corpus.records import find_fields, read_records, rewrite
from cuelab.corpus.shards import MANIFEST, Shard, find_corpus, format_of
from cuelab.corpus.spread import check_executor, on_datatrove, on_each
from cuelab.io.files import PathLike, file_errors, open_bytes
from cuelab.io.json_files import parse_json
from cuelab.io.stores import Place, create_file, locate

log = logging.getLogger(__name__)

_EXAMPLES, _AROUND = 5, 60
_NAMED = 100  # malformed records of a shard
_FORMAT = 1


@dataclass
class Counts:
    documents: int = 0
    changed: int = 0
    replacements: int = 0
    without_text: int = 0
    malformed: int = 0
    malformed_at: list[str] = field(default_factory=list)  # the first hundred of each file
    examples: list[tuple[str, str]] = field(default_factory=list)  # before and after


@dataclass(frozen=True)
class Edited(Result):
    documents: int
    changed: int
    replacements: int
    without_text: int
    malformed: int
    malformed_at: list[str]
    examples: list[tuple[str, str]]
    shards: int
    pending: int  # that a queued job has yet to write
    out: str | None  # None in a dry run
    manifest: str | None
    notes: list[str] = field(default_factory=list)


def excerpts(before: str, after: str) -> tuple[str, str]:
    """Around the first difference."""
    at = next(
        (n for n, (a, b) in enumerate(zip(before, after, strict=False)) if a != b), len(after)
    )
    start = max(0, at - _AROUND // 2)
    return before[start : at + _AROUND], after[start : at + _AROUND]


def _write_json(place: Place, value: Any) -> None:
    with create_file(place) as file:
        file.write(json.dumps(value, indent=1).encode() + b"\n")


def _read_json(place: Place) -> Any:
    with open_bytes(place) as file:
        return parse_json(file.read(), place)


@dataclass(frozen=True)
class _Output:
    root: Place
    is_file: bool

    @property
    def manifest(self) -> Place:
        return (
            self.root.parent / f"{self.root.name}.{MANIFEST}"
            if self.is_file
            else self.root / MANIFEST
        )

    @property
    def state(self) -> Place:
        return (
            self.root.parent / f".{self.root.name}.cuelab"
            if self.is_file
            else self.root / ".cuelab"
        )

    def of(self, shard: Shard) -> Place:
        return self.root if self.is_file else self.root / shard.name

    def receipt(self, shard: Shard) -> Place:
        """Written after the shard. It names the input's version, so a changed one is done again."""
        return self.state / f"{digest(shard.name, shard.version)}.done"

    def has(self, shard: Shard) -> bool:
        return self.receipt(shard).exists() and self.of(shard).exists()


@dataclass(frozen=True)
class _Job:
    edit: Edit
    fields: Sequence[str]
    strict: bool
    output: _Output | None

    def __call__(self, shard: Shard) -> Counts:
        counts, fields = Counts(), find_fields(shard, self.fields)

        def report(line: int, why: str) -> None:
            said = f"{shard.place}, line {line} is malformed: {why}"
            if self.strict:
                raise CuelabError(f"{said}.")
            counts.malformed += 1
            counts.malformed_at += [said] * (counts.malformed <= _NAMED)

        def change(texts: list[str]) -> list[str] | None:
            counts.documents += 1
            counts.without_text += not texts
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
                change(fields.texts(values))
            return counts
        with create_file(self.output.of(shard)) as file:
            rewrite(shard, fields, change, report, file)
        _write_json(self.output.receipt(shard), asdict(counts))
        return counts


def _output(corpus: PathLike, out: PathLike, shards: Sequence[Shard]) -> _Output:
    source, root = locate(corpus), locate(out)
    output = _Output(root, format_of(root) is not None)
    inside, around = f"{root}/".startswith(f"{source}/"), f"{source}/".startswith(f"{root}/")
    inputs = {str(locate(str(shard.place))) for shard in shards}
    if inside or around or any(str(locate(str(output.of(shard)))) in inputs for shard in shards):
        raise CuelabError(
            f"{out} overlaps {corpus}, which is never written to. Choose another OUT."
        )
    if output.is_file and (len(shards) > 1 or format_of(shards[0].place) != format_of(root)):
        raise CuelabError(f"The output keeps the layout of {corpus}, so {out} must be a folder.")
    return output


def _claim(output: _Output, head: dict[str, Any]) -> None:
    """Nothing is overwritten that this same edit did not write."""
    root = output.root
    stored = _read_json(output.manifest) if output.manifest.exists() else None
    if isinstance(stored, dict) and "settings" in stored:
        if changed := Identity(head["settings"]).differences(stored["settings"]):
            raise CuelabError(f"{root} was made with {changed}. Choose a new OUT.")
    elif stored is not None or (
        root.exists()
        and (
            root.system.isfile(root.path)
            or any("/." not in p.removeprefix(root.path) for p in root.system.find(root.path))
        )
    ):
        raise CuelabError(f"{root} is in use for something else. Choose a new OUT.")


def _lock(output: _Output) -> AbstractContextManager[Any]:
    return (
        filelock.FileLock((output.state / "lock").path, timeout=0)
        if output.root.is_local
        else nullcontext()
    )


def _total(parts: Sequence[Counts]) -> dict[str, Any]:
    total = {n: sum((getattr(p, n) for p in parts), type(v)()) for n, v in vars(Counts()).items()}
    if total["documents"] and total["documents"] == total["without_text"]:
        log.warning("No record has text in that field. Name it with --field.")
    return total | {
        "examples": total["examples"][:_EXAMPLES],
        "malformed_at": total["malformed_at"][: 10 * _NAMED],
    }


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
    found, fields = find_corpus(corpus), listed(field)
    shards = found.shards
    find_fields(shards[0], fields)
    if executor:
        check_executor(executor)
    if dry_run or out is None:
        parts = list(on_each(_Job(edit, fields, strict, None), shards, workers))
        return Edited(
            **_total(parts),
            shards=len(shards),
            pending=0,
            out=None,
            manifest=None,
            notes=found.notes,
        )

    output = _output(corpus, out, shards)
    settings = json.loads(
        json.dumps({"corpus": str(locate(corpus)), **asdict(edit), "field": fields})
    )
    head, job = {"format": _FORMAT, "settings": settings}, _Job(edit, fields, strict, output)
    with file_errors("write", out), ExitStack() as stack:
        _claim(output, head)
        try:
            stack.enter_context(_lock(output))
        except filelock.Timeout:
            raise CuelabError(f"Another process is writing to {out}.") from None
        if waiting := [shard for shard in shards if not output.has(shard)]:
            _write_json(output.manifest, head | {"finished": False})
            if executor:
                on_datatrove(
                    job, waiting, executor, workers, str(output.state / "logs"), executor_args or {}
                )
            for number, _ in enumerate(() if executor else on_each(job, waiting, workers), 1):
                if number < len(waiting) and number % max(10, len(waiting) // 20) == 0:
                    log.info("Wrote %d of %d files.", number, len(waiting))
        done = {s.name: Counts(**_read_json(output.receipt(s))) for s in shards if output.has(s)}
        if len(done) < len(shards) and executor != "slurm":
            raise CuelabError(
                f"{len(shards) - len(done)} files failed. See {output.state / 'logs'}."
            )
        total = _total(list(done.values()))
        files = {
            name: {k: v for k, v in vars(c).items() if k != "examples"} for name, c in done.items()
        }
        _write_json(
            output.manifest,
            head
            | {"finished": len(done) == len(shards), **total, "notes": found.notes, "files": files},
        )
    return Edited(
        **total,
        shards=len(shards),
        pending=len(shards) - len(done),
        out=os.fspath(out),
        manifest=str(output.manifest),
        notes=found.notes,
    )

"""What supervised training learns from: traces after their prompts, or a corpus's documents."""

import json
import logging
import tempfile
import zlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict
from typing import Protocol

import numpy as np

from cuelab.core.errors import CuelabError
from cuelab.core.hashing import digest
from cuelab.core.types import Problem
from cuelab.corpus.edit import Edit
from cuelab.corpus.records import find_fields, read_records
from cuelab.corpus.shards import find_corpus
from cuelab.evaluation.conditions import Prompter
from cuelab.io.files import PathLike
from cuelab.traces.responses import Fields
from cuelab.traces.sources import open_source
from cuelab.training.packing import Item

log = logging.getLogger(__name__)

MOST_CHARACTERS = 2**30  # of traces


class SftDataset(Protocol):
    name: str
    fingerprint: str
    problems: Collection[Problem]

    def __len__(self) -> int: ...

    def items(
        self, index: int, prompter: Prompter, end: int, limit: int, context: int
    ) -> list[Item]:
        """Completions of at most `limit` tokens. `end` is the end token."""


class Traces:
    def __init__(self, path: PathLike, fields: Fields | None) -> None:
        source, size = open_source(path, fields), 0
        self._traces: list[tuple[Problem, str, int, bool]] = []
        for batch in source.batches():
            if not all(batch.prompts):
                raise CuelabError(f"A trace in {source.name} has no problem, question or prompt.")
            if (size := size + sum(map(len, batch.texts))) > MOST_CHARACTERS:
                raise CuelabError(f"{source.name} is over the limit of 1 GiB of text for --sft.")
            rows = zip(batch.prompts, batch.texts, batch.forced, batch.finished, strict=True)
            self._traces += [
                (Problem(p or ""), text, n, ended is not False)
                for p, text, n, ended in rows
                if text[n:]
            ]
        if not self._traces:
            raise CuelabError(f"{source.name} holds no responses.")
        self.name, self.fingerprint = (
            source.name,
            digest([digest(p.id, *rest) for p, *rest in self._traces]),
        )
        self.problems: Collection[Problem] = {
            problem.id: problem for problem, *_ in self._traces
        }.values()

    def __len__(self) -> int:
        return len(self._traces)

    def items(
        self, index: int, prompter: Prompter, end: int, limit: int, context: int
    ) -> list[Item]:
        """A trace that is too long is cut, and so gets no end token."""
        problem, text, forced, ended = self._traces[index]
        continues = forced or text.startswith((" ", "\n", ".\n"))  # as a base model wrote it
        text = text if continues else prompter.template.gap + text
        prompt = prompter.ids(problem, prompter.condition(text[:forced]).cue)
        if len(prompt) >= context:
            raise CuelabError(f"The prompt for {problem.text[:50]!r} fills the model's context.")
        ids = prompter.tokenizer.encode_continuation(text[forced:]) + (end,) * ended
        return [Item(prompt, ids[: min(limit, context - len(prompt))])]


class Documents:
    """Kept in a temporary file, so that any can be read at any step. The edit is made on reading,
    so a corpus and its edited copy have the same documents in the same places."""

    problems: Collection[Problem] = ()

    def __init__(
        self,
        corpus: PathLike,
        fields: Sequence[str],
        edit: Edit | None,
        most: int | None,
        seed: int,
    ) -> None:
        self.name, self._edit, self._fields = str(corpus), edit, fields
        self._shards = find_corpus(corpus).shards
        count = sum(1 for _ in self._read(quiet=False))
        if not count:
            raise CuelabError(f"{corpus} holds no text.")
        chosen = np.zeros(count, bool)
        chosen[
            np.random.default_rng(seed).choice(count, min(most or count, count), replace=False)
        ] = True
        self._file, ends, checksum = tempfile.TemporaryFile(), [0], 0  # noqa: SIM115
        for texts, wanted in zip(self._read(quiet=True), chosen, strict=True):
            if wanted:
                data = json.dumps(texts).encode()
                ends.append(ends[-1] + self._file.write(data))
                checksum = zlib.crc32(data, checksum)
        self._ends = np.array(ends)
        self.fingerprint = digest(checksum, len(ends), edit and asdict(edit))

    def _read(self, *, quiet: bool) -> Iterator[list[str]]:
        for shard in self._shards:

            def report(line: int, why: str, place: object = shard.place) -> None:
                if not quiet:
                    log.warning("Left out %s, line %d: %s.", place, line, why)

            fields = find_fields(shard, self._fields)
            yield from filter(any, map(fields.texts, read_records(shard, fields.keys, report)))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def texts(self, index: int) -> list[str]:
        """Before the edit."""
        self._file.seek(self._ends[index])
        return json.loads(self._file.read(self._ends[index + 1] - self._ends[index]))

    def items(
        self, index: int, prompter: Prompter, end: int, limit: int, context: int
    ) -> list[Item]:
        """A long document becomes several windows."""
        texts = self._edit.apply(self.texts(index))[0] if self._edit else self.texts(index)
        text = "\n\n".join(texts).encode(errors="replace").decode()
        ids, size = (*prompter.tokenizer.encode_prompt(text), end), min(limit, context)
        return [Item(ids[n - 1 : n], ids[n : n + size]) for n in range(1, len(ids), size)]

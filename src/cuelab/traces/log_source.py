"""Another tool's log, or a folder of them, as a source of responses.

Each file is streamed. Its first rows show its layout, and then it is read in batches of about the
same amount of text. Anything that was left out or assumed on the way becomes a note for the user.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from cuelab.core.errors import CuelabError
from cuelab.core.wording import counted
from cuelab.io.files import suffix_of
from cuelab.io.rows import plain_name
from cuelab.traces.formats import PLAIN_TEXT, log_rows
from cuelab.traces.layout import HEADERS, Layout, NoText, find_layout
from cuelab.traces.log_batch import LogBatch, map_known
from cuelab.traces.paths import dotted
from cuelab.traces.responses import BATCH, Fields, Responses, label

_SURVEYED = 200  # rows
_MOST_SURVEYS = 50
_MOST_ROWS = 8192


def _means_the_file(column: str) -> bool:
    """`--by file` groups by the file's name, which is no field of the log."""
    return plain_name(column) == "file"


def _next_batch_size(rows: int, characters: int) -> int:
    """As many rows as would have filled the last batch, but at most four times as many."""
    fitting = rows * BATCH // (characters + 1)
    return max(1, min(fitting, 4 * rows, _MOST_ROWS))


class LogSource:
    """The responses in `files`. With `conversations`, each comes with its whole conversation."""

    def __init__(
        self,
        name: str,
        files: Sequence[Path],
        fields: Fields,
        by: Sequence[str],
        *,
        conversations: bool = False,
    ) -> None:
        self.name = name
        self.notes: list[str] = []
        self.text_from: list[str] = []
        self.tokens_from: str | None = None
        self.correct_from: str | None = None
        self._files = files
        self._fields = fields
        self._by = by
        self._conversations = conversations
        self._rows_read = 0
        self._left_out = 0

    def batches(self) -> Iterator[Responses]:
        self._rows_read = 0
        self._left_out = 0
        for path in self._files:
            yield from self._read_file(path)
        if not self._rows_read:
            raise CuelabError(f"{self.name} is empty: it holds no responses.")
        if self._left_out:
            self._note(f"Left out {counted(self._left_out, 'entry', 'entries')} with no response.")

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def _read_file(self, path: Path) -> Iterator[Responses]:
        named = self._fields.names()
        stream = log_rows(
            path,
            headers=[*HEADERS, *named, *self._by],
            keep_fields=bool(named),
            conversations=self._conversations,
        )
        surveyed = self._survey(path, stream)
        if surveyed is None:
            return
        layout, rows, rows_before = surveyed
        self._describe(layout)
        while rows:
            batch = LogBatch(rows, layout, self.name)
            responses = self._responses(batch, layout, path)
            if self._conversations:
                responses = replace(responses, conversations=batch.conversations(path, rows_before))
            self._left_out += batch.left_out
            self._rows_read += len(rows)
            rows_before += len(rows)
            yield responses
            size = _next_batch_size(len(rows), characters=sum(map(len, responses.texts)))
            rows = list(islice(stream, size))

    def _survey(self, path: Path, stream: Iterator[Any]) -> tuple[Layout, list[Any], int] | None:
        """The layout, the rows that showed it, and the number of rows before them.

        A log may begin with thousands of failed requests, so rows are read until some hold text.
        An empty file gives None.
        """
        by = [column for column in self._by if not _means_the_file(column)]
        size = _SURVEYED
        if suffix_of(path) in PLAIN_TEXT:
            size = 1  # A row of plain text may fill a whole batch.
        first_error = None
        skipped = 0
        while rows := list(islice(stream, size)):
            try:
                return find_layout(rows, str(path), self._fields, by), rows, skipped
            except NoText as error:
                first_error = first_error or error
            skipped += len(rows)
            self._left_out += len(rows)
            if self._left_out > _MOST_SURVEYS * _SURVEYED:
                break
        if first_error:
            raise first_error
        return None

    def _describe(self, layout: Layout) -> None:
        """Record which fields are read, for the user to check."""
        self.text_from = list(dict.fromkeys([*self.text_from, *map(dotted, layout.texts)]))
        if layout.tokens:
            self.tokens_from = f"the field {dotted(layout.tokens)}"
        if layout.correct:
            self.correct_from = dotted(layout.correct)
        if layout.examples:
            self._note("Assistant turns that several conversations share count as the prompt.")

    def _groups(self, batch: LogBatch, layout: Layout, path: Path) -> list[tuple[str, ...]]:
        if not self._by:
            return [()] * len(batch)
        fields = iter(layout.by)
        columns: list[Iterable[str]] = []
        for column in self._by:
            if _means_the_file(column):
                columns.append([path.name] * len(batch))
            else:
                columns.append(map(label, batch.values(next(fields))))
        return list(zip(*columns, strict=True))

    def _responses(self, batch: LogBatch, layout: Layout, path: Path) -> Responses:
        if batch.hides_reasoning():
            self._note("The stored token counts include reasoning that the log does not show.")
        scores = batch.scores()
        if max(map(abs, filter(None, scores)), default=0) > 1:
            self.correct_from = None  # A reward on some other scale says nothing about accuracy.
        texts, forced = batch.texts()
        prompts = batch.prompts()
        return Responses(
            texts=texts,
            forced=forced,
            prompts=prompts,
            problems=batch.problems(prompts, rows_before=self._rows_read),
            tokens=batch.tokens(),
            correct=map_known(lambda score: score >= 1, scores),
            finished=batch.finished(),
            groups=self._groups(batch, layout, path),
        )

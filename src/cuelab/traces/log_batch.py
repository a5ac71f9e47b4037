"""Read a batch of a log's rows, given the log's layout.

A row may hold several responses, or none. Each method of `LogBatch` returns a list with one entry
for each response that has text. The work is done a column at a time, and a field that the log
lacks costs almost nothing, because a log may have millions of rows.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from cuelab.core.errors import CuelabError
from cuelab.core.types import Message
from cuelab.io.rows import whole_number
from cuelab.io.table import UnusableRow
from cuelab.traces.conversations import Pieces, whole_conversation
from cuelab.traces.layout import Layout, is_thinking_field
from cuelab.traces.messages import join_parts, model_text, prompt_text
from cuelab.traces.paths import FieldPath, beside, column, dotted

_VERDICTS = {"true": 1, "yes": 1, "correct": 1, "false": 0, "no": 0, "incorrect": 0, "wrong": 0}
_CUT_OFF = ("length", "max_tokens", "model_length")


def _token_count(value: Any) -> int | None:
    """From a list of token ids, or from a count as a program or a spreadsheet writes it."""
    if type(value) is not int:
        if isinstance(value, list):
            return len(value)
        value = whole_number(value)
    if value is not None and 0 <= value < 2**31:
        return value
    return None


def _score(value: Any) -> float | None:
    """From a number, or from a word such as "correct"."""
    if isinstance(value, str):
        value = value.strip().lower().replace(",", ".")
    try:
        score = float(_VERDICTS.get(value, value))
    except (TypeError, ValueError, OverflowError):
        return None
    if score != score:  # NaN
        return None
    return score


def _is_finished(reason: Any) -> bool:
    return reason not in _CUT_OFF


def _cue_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    return ""


def map_known(convert: Callable[[Any], Any], values: list[Any]) -> list[Any]:
    """Convert every value but None."""
    return [None if value is None else convert(value) for value in values]


class LogBatch:
    """The responses in some rows of a log. `name` names the log in messages."""

    def __init__(self, rows: list[Any], layout: Layout, name: str) -> None:
        self._rows = rows
        self._layout = layout
        self._name = name
        self._text_columns = {path: column(rows, path) for path in layout.texts}
        # The longest column has an entry for each response. All others are aligned with it.
        self._main = max(self._text_columns.values(), key=lambda found: len(found.values))

        texts = self._all_texts()
        self._kept: Sequence[int] = range(len(texts))
        if None in texts:
            self._kept = [index for index, text in enumerate(texts) if text is not None]
        self.left_out = len(texts) - len(self._kept)
        self._texts: list[str] = self._only_kept(texts)

    def __len__(self) -> int:
        return len(self._kept)

    def _text_part(self, path: FieldPath) -> list[str | None]:
        own = self._text_columns[path]
        values = own.values
        if own is not self._main:
            values = beside(self._rows, path, self._main, shared=False)
            if sum(map(bool, values)) < sum(map(bool, own.values)):
                names = " and ".join(map(dotted, self._layout.texts))
                raise CuelabError(f"In {self._name}, the lists under {names} do not pair up.")
        if set(map(type, values)) == {str}:
            return values
        return [model_text(value, self._layout.examples) for value in values]

    def _all_texts(self) -> list[str | None]:
        parts = list(map(self._text_part, self._layout.texts))
        if len(parts) == 1:
            return parts[0]
        return list(map(join_parts, zip(*parts, strict=True)))

    def _only_kept(self, values: Sequence[Any]) -> list[Any]:
        if not self.left_out:
            return list(values)
        return list(map(values.__getitem__, self._kept))

    def values(self, path: FieldPath | None, *, shared: bool = True) -> list[Any]:
        """A field's values. If `shared`, one value may serve all of a row's responses."""
        if path is None:
            return [None] * len(self)
        return self._only_kept(beside(self._rows, path, self._main, shared=shared))

    def row_indices(self) -> list[int]:
        return self._only_kept(self._main.row_indices())

    def texts(self) -> tuple[list[str], list[int]]:
        """Each text after its forced opening, and the length of that opening."""
        if self._layout.cue is None:
            return self._texts, [0] * len(self)
        cues = list(map(_cue_text, self.values(self._layout.cue)))
        texts = [cue + text for cue, text in zip(cues, self._texts, strict=True)]
        return texts, list(map(len, cues))

    def prompts(self) -> list[str | None]:
        return [prompt_text(value) or None for value in self.values(self._layout.prompt)]

    def problems(self, prompts: list[str | None], rows_before: int) -> list[Any]:
        """Each response's problem id, or else its prompt, or else the number of its row."""
        problems = list(prompts)
        if self._layout.problem:
            problems = self.values(self._layout.problem)
        if all(problems):
            return problems
        for index, row in enumerate(self.row_indices()):
            if problems[index] in (None, ""):
                problems[index] = f"row {rows_before + row}"
        return problems

    def hides_reasoning(self) -> bool:
        """Whether the stored token counts include reasoning that the log does not show."""
        return any(self.values(self._layout.hidden_tokens))

    def tokens(self) -> list[int | None]:
        counts: list[int | None] = [None] * len(self)
        if not self.hides_reasoning():
            counts = map_known(_token_count, self.values(self._layout.tokens, shared=False))
        if not all(self._texts):
            for index, text in enumerate(self._texts):
                if not text:
                    counts[index] = 0
        return counts

    def scores(self) -> list[float | None]:
        return map_known(_score, self.values(self._layout.correct, shared=False))

    def finished(self) -> list[bool | None]:
        return map_known(_is_finished, self.values(self._layout.finish))

    def _contexts(self) -> list[Any]:
        """What each response followed: a chat, a plain prompt or None."""
        paths = self._layout.context
        if len(paths) < 2:
            return self.values(next(iter(paths), None))
        parts = zip(*map(self.values, paths), strict=True)
        return [join_parts(map(model_text, prompt)) for prompt in parts]

    def _pieces(self) -> list[Pieces]:
        layout = self._layout
        # A system message may first appear after the rows that the layout was found from.
        systems = self.values(layout.system or ("system",))
        prompts = self._contexts()
        thinking = []
        replies = []
        for path in layout.texts:
            if is_thinking_field(path):
                thinking.append(self.values(path, shared=False))
            elif layout.cue:
                replies.append(self.texts()[0])
            else:
                replies.append(self.values(path, shared=False))
        pieces = []
        for index, row in enumerate(self.row_indices()):
            pieces.append(
                Pieces(
                    row=self._rows[row],
                    system=systems[index],
                    prompt=prompts[index],
                    thinking=[values[index] for values in thinking],
                    replies=[values[index] for values in replies],
                )
            )
        return pieces

    def conversations(self, file: Path, rows_before: int) -> list[list[Message] | None]:
        """`rows_before` counts the file's earlier rows, so that an error can name its row."""
        conversations: list[list[Message] | None] = []
        for row, pieces in zip(self.row_indices(), self._pieces(), strict=True):
            # In a log with a system column, a row that leaves it blank is still a conversation.
            if not (self._layout.system or pieces.holds_chat()):
                conversations.append(None)
                continue
            try:
                conversations.append(whole_conversation(pieces))
            except UnusableRow as error:
                raise CuelabError(f"{file}, row {rows_before + row + 1}: {error}.") from error
        return conversations

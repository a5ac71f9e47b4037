"""Another tool's log, or a folder of them, as a source of responses."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from cuelab.core.errors import CuelabError
from cuelab.core.wording import counted
from cuelab.io.files import suffix_of
from cuelab.io.rows import plain_name, whole_number
from cuelab.traces.formats import PLAIN_TEXT, log_rows
from cuelab.traces.layout import HEADERS, Layout, NoText, find_layout
from cuelab.traces.messages import join_parts, model_text, prompt_text
from cuelab.traces.paths import FieldPath, beside, column, dotted
from cuelab.traces.responses import BATCH, Fields, Responses, label

_SURVEYED = 200  # rows
_MOST_ROWS = 8192
_VERDICTS = {"true": 1, "yes": 1, "correct": 1, "false": 0, "no": 0, "incorrect": 0, "wrong": 0}
_CUT_OFF = ("length", "max_tokens", "model_length")


def _token_count(value: Any) -> int | None:
    if type(value) is int:
        return value if 0 <= value < 2**31 else None
    if isinstance(value, list):
        return len(value)
    count = whole_number(value)
    return None if count is None else _token_count(count)


def _score(value: Any) -> float | None:
    try:
        text = value.strip().lower().replace(",", ".") if isinstance(value, str) else value
        score = float(_VERDICTS.get(text, text))
    except (TypeError, ValueError, OverflowError):
        return None
    return score if score == score else None


class LogSource:
    def __init__(self, name: str, files: Sequence[Path], fields: Fields, by: Sequence[str]) -> None:
        self.name, self._files, self._fields, self._by = name, files, fields, by
        self.notes: list[str] = []
        self.text_from: list[str] = []
        self.tokens_from: str | None = None
        self.correct_from: str | None = None
        self._rows = self._empty = 0

    def _note(self, note: str) -> None:
        self.notes += [note] * (note not in self.notes)

    def batches(self) -> Iterator[Responses]:
        self._rows = self._empty = 0
        for path in self._files:
            yield from self._read(path)
        if not self._rows:
            raise CuelabError(f"{self.name} is empty: it holds no responses.")
        if self._empty:
            self._note(f"Left out {counted(self._empty, 'entry', 'entries')} with no response.")

    def _survey(self, path: Path, rows: Iterator[Any]) -> tuple[list[Any], Layout | None]:
        """A log may begin with thousands of failed requests, so rows are read until one fits."""
        failure, by = None, [name for name in self._by if plain_name(name) != "file"]
        while sample := list(islice(rows, 1 if suffix_of(path) in PLAIN_TEXT else _SURVEYED)):
            try:
                return sample, find_layout(sample, str(path), self._fields, by)
            except NoText as error:
                failure = failure or error
                self._empty += len(sample)
                if self._empty > 50 * _SURVEYED:
                    break
        if failure:
            raise failure
        return [], None

    def _read(self, path: Path) -> Iterator[Responses]:
        typed = self._fields.names()
        rows = log_rows(path, [*HEADERS, *typed, *self._by], bool(typed))
        batch, layout = self._survey(path, rows)
        if layout is None:
            return
        self.text_from = list(dict.fromkeys([*self.text_from, *map(dotted, layout.texts)]))
        self.tokens_from = (
            layout.tokens and f"the field {dotted(layout.tokens)}"
        ) or self.tokens_from
        self.correct_from = (layout.correct and dotted(layout.correct)) or self.correct_from
        if layout.examples:
            self._note("Assistant turns that several conversations share count as the prompt.")
        while batch:
            responses = self._responses(batch, layout, path)
            yield responses
            # As many rows as filled a batch last time, growing gently.
            fitting = len(batch) * BATCH // (sum(map(len, responses.texts)) + 1)
            batch = list(islice(rows, max(1, min(fitting, 4 * len(batch), _MOST_ROWS))))

    def _texts(self, rows: list[Any], layout: Layout) -> tuple[Any, list[str | None]]:
        main = max((column(rows, path) for path in layout.texts), key=lambda c: len(c.values))
        parts = []
        for path in layout.texts:
            values = beside(rows, path, main, shared=False) if layout.texts[1:] else main.values
            own = column(rows, path).values if layout.texts[1:] else values
            if sum(map(bool, values)) < sum(map(bool, own)):
                names = " and ".join(map(dotted, layout.texts))
                raise CuelabError(f"In {self.name}, the lists under {names} do not pair up.")
            parts.append([v if type(v) is str else model_text(v, layout.examples) for v in values])
        return main, [join_parts(p) for p in zip(*parts, strict=True)] if parts[1:] else parts[0]

    def _responses(self, rows: list[Any], layout: Layout, path: Path) -> Responses:
        main, texts = self._texts(rows, layout)
        kept = [index for index, text in enumerate(texts) if text is not None]
        self._empty += len(texts) - len(kept)

        def pick(values: Sequence[Any]) -> list[Any]:
            return list(values) if len(kept) == len(texts) else [values[index] for index in kept]

        def read(field: FieldPath | None, shared: bool = True) -> list[Any]:
            return pick(beside(rows, field, main, shared=shared)) if field else [None] * len(kept)

        prompts = [p if type(p) is str else p and prompt_text(p) for p in read(layout.prompt)]
        places = pick([self._rows + owner for owner in main.owners or range(len(rows))])
        self._rows += len(rows)
        problems = read(layout.problem) if layout.problem else prompts
        tokens = [n if n is None else _token_count(n) for n in read(layout.tokens, shared=False)]
        if layout.unseen_tokens and any(read(layout.unseen_tokens)):
            self._note("The stored token counts include reasoning that the log does not show.")
            tokens = [None] * len(kept)
        scores = [s if s is None else _score(s) for s in read(layout.correct, shared=False)]
        if any(score and abs(score) > 1 for score in scores):
            self.correct_from = None  # a reward on some other scale says nothing of accuracy
        paths = iter(layout.by)
        groups = [
            [path.name] * len(kept) if plain_name(name) == "file" else map(label, read(next(paths)))
            for name in self._by
        ]
        cues = [cue if type(cue) is str else "" for cue in read(layout.cue)]
        return Responses(
            texts=[cue + text for cue, text in zip(cues, pick(texts), strict=True)],
            forced=list(map(len, cues)),
            prompts=[prompt or None for prompt in prompts],
            problems=[
                f"row {n}" if p in (None, "") else p for p, n in zip(problems, places, strict=True)
            ],
            tokens=[n if text else 0 for n, text in zip(tokens, pick(texts), strict=True)],
            correct=[None if score is None else score >= 1 for score in scores],
            finished=[None if why is None else why not in _CUT_OFF for why in read(layout.finish)],
            groups=list(zip(*groups, strict=True)) if groups else [()] * len(kept),
        )

"""What a row asks: its question or conversation, with any passage and system message."""

import ast
import json
import logging
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from cuelab.core.types import Message
from cuelab.io.chats import is_chat, read_conversation
from cuelab.io.rows import is_blank, lookup
from cuelab.io.table import Table, UnusableRow, required_cell

log = logging.getLogger(__name__)

QUESTIONS = (
    *("problem", "question.stem", "question", "prompt", "input", "query", "inputs"),
    *("messages", "conversations", "conversation", "instruction", "goal", "ctx"),
)
# What a task of labels calls the text to classify.
TEXTS = ("text", "sentence", "content", "review", "message", "ticket", "tweet", "comment", "sms")
_PASSAGES = ("passage", "article", "context", "paragraph", "story", "document")
_PAIRS = (("premise", "hypothesis"), ("sentence1", "sentence2"), ("question1", "question2"))
_SYSTEM = ("system", "system_prompt")
_IMAGES = ("image", "images", "image_1")
EXPECTED = (*QUESTIONS, *TEXTS, *_PASSAGES, *(name for pair in _PAIRS for name in pair))


def structured(cell: Any) -> Any:
    """A sheet holds a list or an object as text, in JSON's spelling or Python's."""
    if isinstance(cell, str) and cell.lstrip()[:1] in ("[", "{"):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parse(cell.strip())
    return cell


def _all_text(cell: Any) -> str:
    """A passage may be split into sentences or sections."""
    if isinstance(cell, dict):
        cell = cell.get("contexts") or list(cell.values())
    if isinstance(cell, list):
        return "\n".join(filter(None, map(_all_text, cell)))
    return "" if is_blank(cell) else str(cell).strip()


@dataclass(frozen=True, slots=True)
class Question:
    """What one row asks. In a conversation, `text` is the user's last turn."""

    text: str
    history: tuple[Message, ...] = ()
    reply: str | None = None  # the assistant's turn that ends the row's conversation


def _from_conversation(cell: Any, column: str) -> Question:
    turns = read_conversation(cell)
    reply = None
    if turns and turns[-1].role == "assistant":
        reply = turns.pop().content
    if not turns or turns[-1].role != "user":
        raise UnusableRow(f"the conversation under {column!r} does not end with the user's turn")
    return Question(turns[-1].content.strip(), tuple(turns[:-1]), reply)


class QuestionColumns:
    """`taken` are columns that hold something else. A `named` column is shown alone."""

    def __init__(
        self, table: Table, named: str | None, option: str, taken: Collection[str] = ()
    ) -> None:
        def find(*names: str) -> str | None:
            return table.find(*(name for name in names if name not in taken))

        self._pair = None
        if not named and not find(*QUESTIONS):
            self._pair = next((pair for pair in _PAIRS if all(map(find, pair))), None)
        if self._pair:
            self.column = self._pair[1]
        else:
            usual = [name for name in (*QUESTIONS, *TEXTS) if name not in taken]
            self.column = table.require("problem", usual, named, option)

        before = ["instruction", *_PASSAGES, "premise"]
        before += ["title"] if self.column in TEXTS else ["sentence"]
        self._passages = [name for name in before if find(name) and name != self.column]
        if self._pair:
            self._passages = [name for name in self._passages if name not in self._pair]
        self._body = find("body")  # as in SVAMP, where the question goes on from it
        if named:
            if dropped := find(*(name for name in _PASSAGES if name != named)):
                log.warning("With %s %s, the model does not see %r.", option, named, dropped)
            self._passages = []
            self._body = None
        self._system = find(*_SYSTEM)
        self._image = find(*_IMAGES)

    def _own(self, cells: dict[str, Any]) -> Question:
        if self._pair:
            lines = [f"{name.title()}: {required_cell(cells, name)}".strip() for name in self._pair]
            return Question("\n".join(lines))
        if self.column == "input" and "instruction" in self._passages:  # Alpaca's, often empty
            return Question(_all_text(lookup(cells, "input")))
        cell = required_cell(cells, self.column)
        if is_chat(conversation := structured(cell)):
            return _from_conversation(conversation, self.column)
        if not isinstance(cell, str):
            raise UnusableRow(f"{self.column!r} is not text or a conversation")
        return Question(cell.strip())

    def read(self, cells: dict[str, Any]) -> Question:
        if self._image and lookup(cells, self._image):
            raise UnusableRow("it needs an image")
        question = self._own(cells)
        text = question.text
        history = question.history
        if self._body and (body := _all_text(lookup(cells, self._body))):
            text = f"{body} {text}" if body[-1] in ".!?," else f"{body}. {text}"
        passages = [_all_text(lookup(cells, name)) for name in self._passages]
        shown = "\n".join([text, *(turn.content for turn in history)])
        text = "\n\n".join([*(passage for passage in passages if passage not in shown), text])
        if not text.strip():
            raise UnusableRow(f"it has nothing under {self.column!r}")
        system = _all_text(lookup(cells, self._system)) if self._system else ""
        if system and not any(turn.role == "system" for turn in history):
            history = (Message("system", system), *history)
        return Question(text.strip(), history, question.reply)

"""The texts in a corpus's record, and how to put edited ones back in their places.

A field may hold a string, a list of chat messages, or an object with the text nested in it. Its
texts are taken out in a fixed order, and the edited ones go back in the same order. So an edit
sees only a list of strings, and everything else in the record stays as it was.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from cuelab.io.rows import lookup
from cuelab.traces.responses import label

# Takes a document's texts and its source, and returns the edited texts, or None if none changes.
Change = Callable[[list[str], str], list[str] | None]

WHOLE_CORPUS = "all"  # the source of a document that has no other

_MESSAGE_KEYS = ("content", "value", "text", "reasoning_content", "reasoning", "thinking")


def _keys_to_enter(path: Sequence[str]) -> Sequence[str]:
    """The next key of the path or, at its end, the keys of a message that hold text."""
    return path[:1] or _MESSAGE_KEYS


def texts_in(value: Any, path: Sequence[str] = ()) -> list[str]:
    """The texts of a string or of chat messages. `path` first leads into nested objects."""
    texts = []
    if isinstance(value, str) and not path:
        texts.append(value)
    elif isinstance(value, list):
        for item in value:
            texts.extend(texts_in(item, path))
    elif isinstance(value, dict):
        wanted = _keys_to_enter(path)
        for key, item in value.items():
            if key in wanted:
                texts.extend(texts_in(item, path[1:]))
    return texts


def _with_texts(value: Any, path: Sequence[str], texts: Iterator[str]) -> Any:
    """A copy of the value in which each text that `texts_in` finds is the next of `texts`."""
    if isinstance(value, str) and not path:
        return next(texts)
    if isinstance(value, list):
        return [_with_texts(item, path, texts) for item in value]
    if not isinstance(value, dict):
        return value
    copy = dict(value)
    wanted = _keys_to_enter(path)
    for key, item in value.items():
        if key in wanted:
            copy[key] = _with_texts(item, path[1:], texts)
    return copy


@dataclass(frozen=True, slots=True, kw_only=True)
class TextFields:
    """Where a shard's records hold their text and their source. `values` are those of the `keys`.

    Attributes:
        keys: The top-level keys to read. Those that hold text come first.
        paths: For each key that holds text, the way to it through nested objects.
        source_index: Which of the keys holds the source, if one does.
        source_path: The dotted name of the source within that key's value.
        default_source: The source of every record, if no key holds it.
    """

    keys: tuple[str, ...]
    paths: tuple[tuple[str, ...], ...]
    source_index: int | None = None
    source_path: str = ""
    default_source: str = WHOLE_CORPUS

    def texts(self, values: Sequence[Any]) -> list[str]:
        if len(self.paths) == 1 and type(values[0]) is str and not self.paths[0]:
            return [values[0]]  # the usual case, kept fast
        texts = []
        for value, path in zip(values, self.paths, strict=False):
            texts.extend(texts_in(value, path))
        return texts

    def source(self, values: Sequence[Any]) -> str:
        if self.source_index is None:
            return self.default_source
        value = values[self.source_index]
        if self.source_path:
            value = lookup(value, self.source_path)
        return label(value)

    def changed(self, values: Sequence[Any], change: Change) -> list[Any] | None:
        """The values with their texts changed, or None if nothing changes."""
        texts = change(self.texts(values), self.source(values))
        if texts is None:
            return None
        remaining = iter(texts)
        changed = list(values)
        for index, path in enumerate(self.paths):
            changed[index] = _with_texts(values[index], path, remaining)
        return changed

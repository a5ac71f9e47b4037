"""The texts in a corpus's record, and how to put edited ones back in their places.

A field may hold a string, a list of chat messages, or an object with the text nested in it. Its
texts are taken out in a fixed order, and the edited ones go back in the same order. So an edit
sees only a list of strings, and everything else in the record stays as it was.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

# Takes a document's texts, and returns the edited ones, or None if nothing changes.
Change = Callable[[list[str]], list[str] | None]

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


@dataclass(frozen=True, slots=True)
class TextFields:
    """The top-level keys that hold text, and the path within each. `values` are those keys'."""

    keys: tuple[str, ...]
    paths: tuple[tuple[str, ...], ...]

    def texts(self, values: Sequence[Any]) -> list[str]:
        if len(values) == 1 and type(values[0]) is str and not self.paths[0]:
            return [values[0]]  # the usual case, kept fast
        texts = []
        for value, path in zip(values, self.paths, strict=True):
            texts.extend(texts_in(value, path))
        return texts

    def changed(self, values: Sequence[Any], change: Change) -> list[Any] | None:
        """The values with their texts changed, or None if nothing changes."""
        texts = change(self.texts(values))
        if texts is None:
            return None
        remaining = iter(texts)
        changed = []
        for value, path in zip(values, self.paths, strict=True):
            changed.append(_with_texts(value, path, remaining))
        return changed

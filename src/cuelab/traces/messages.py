"""The model's own text in chat messages, and in separate thinking fields."""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

_MODEL = ("assistant", "model", "gpt", "ai", "bot")
_THINKING = ("reasoning_content", "reasoning", "thinking")
_PARTS = ("text", "output_text", "input_text", "reasoning", "thinking", "redacted_thinking")
Turn = tuple[str, str]  # what was asked, and the reply


def is_chat(value: Any) -> bool:
    """A message, a list of them, or a list of a message's parts."""
    first = value[0] if isinstance(value, list) and value else value
    if not isinstance(first, dict):
        return False
    return "role" in first or {"from", "value"} <= first.keys() or first.get("type") in _PARTS


def join_parts(parts: Iterable[str | None]) -> str | None:
    """One text from thinking and answer. Thinking that a later part repeats inline counts once."""
    given = [part for part in parts if part is not None]
    kept = [part for part in dict.fromkeys(given) if part]
    inline = [part for part in kept if "</think>" in part]
    kept = [p for p in kept if not any(p != whole and p.strip() in whole for whole in inline[-1:])]
    return "\n\n".join(kept) if given else None


def _content(content: Any) -> list[str | None]:
    if not isinstance(content, list):
        return [content if isinstance(content, str) else None]
    parts = [{"text": part} if isinstance(part, str) else part for part in content]
    shown = [part for part in parts if isinstance(part, dict) and not part.get("redacted")]
    return [part[key] for part in shown for key in _PARTS if isinstance(part.get(key), str)]


def _parts(message: dict[str, Any]) -> list[str | None]:
    thinking = [message[key] for key in _THINKING if isinstance(message.get(key), str)]
    return [*thinking, *_content(message.get("content", message.get("value")))]


def _text(message: dict[str, Any]) -> str | None:
    return join_parts(_parts(message))


def _role(message: dict[str, Any]) -> str:
    role = str(message.get("role") or message.get("from")).lower()
    return "model" if role in _MODEL else "user" if role in ("user", "human") else "other"


def _messages(value: Any) -> list[dict[str, Any]]:
    items = [item for item in (value if isinstance(value, list) else [value]) if item]
    if items and not items[0].keys() & {"role", "from"}:
        return [{"role": "assistant", "content": items}]
    return [item for item in items if isinstance(item, dict)]


def _turns(value: Any) -> tuple[list[Turn], int]:
    """The model's turns, and how many of them come before the user's last."""
    turns, asked, earlier = list[Turn](), "", 0
    for message in _messages(value):
        if _role(message) == "user":
            asked, earlier = _text(message) or "", len(turns)
        elif _role(message) == "model" and (text := _text(message)) is not None:
            turns.append((asked, text))
    return turns, earlier


def worked_examples(chats: Iterable[Any]) -> set[Turn]:
    """Earlier turns that several conversations share were given to the model, not written by it."""
    split = (_turns(chat) for chat in chats if is_chat(chat))
    seen = Counter(turn for turns, earlier in split for turn in set(turns[:earlier]))
    return {turn for turn, count in seen.items() if count > 1}


def model_text(value: Any, examples: Collection[Turn] = ()) -> str | None:
    """None where the model has not replied to the user's last turn."""
    if not is_chat(value):
        is_number = isinstance(value, int | float) and value == value
        return value if isinstance(value, str) else str(value) if is_number else None
    turns, earlier = _turns(value)
    own = [turn[1] for n, turn in enumerate(turns) if n >= earlier or turn not in examples]
    return "\n\n".join(own) if len(turns) > earlier else None


def prompt_text(value: Any) -> str | None:
    """What the user said."""
    if not is_chat(value):
        return value if isinstance(value, str) else None
    return "\n\n".join(_text(m) or "" for m in _messages(value) if _role(m) == "user") or None


def model_replies(value: Any) -> list[str]:
    """Each text of the model's turns, as it is stored."""
    turns = [message for message in _messages(value) if _role(message) == "model"]
    return [text for message in turns for text in _parts(message) if text]

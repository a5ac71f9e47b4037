"""The model's own text in chat messages, and in separate thinking fields."""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

from cuelab.io.chats import TEXT_PARTS, content_of, is_chat, role_of
from cuelab.text.thinking import closes_thinking

_THINKING = ("reasoning_content", "reasoning", "thinking")
Turn = tuple[str, str]  # what was asked, and the reply


def join_parts(parts: Iterable[str | None]) -> str | None:
    """One text from thinking and answer. Thinking that a later part repeats inline counts once."""
    given = [part for part in parts if part is not None]
    kept = [part for part in dict.fromkeys(given) if part]
    inline = [part for part in kept if closes_thinking(part)]
    kept = [p for p in kept if not any(p != whole and p.strip() in whole for whole in inline[-1:])]
    return "\n\n".join(kept) if given else None


def _content(content: Any) -> list[str | None]:
    if not isinstance(content, list):
        return [content if isinstance(content, str) else None]
    parts = [{"text": part} if isinstance(part, str) else part for part in content]
    shown = [part for part in parts if isinstance(part, dict) and not part.get("redacted")]
    return [part[key] for part in shown for key in TEXT_PARTS if isinstance(part.get(key), str)]


def _parts(message: dict[str, Any]) -> list[str | None]:
    thinking = [message[key] for key in _THINKING if isinstance(message.get(key), str)]
    return [*thinking, *_content(content_of(message))]


def _text(message: dict[str, Any]) -> str | None:
    return join_parts(_parts(message))


def _messages(value: Any) -> list[dict[str, Any]]:
    items = [item for item in (value if isinstance(value, list) else [value]) if item]
    if items and not items[0].keys() & {"role", "from"}:
        return [{"role": "assistant", "content": items}]
    return [item for item in items if isinstance(item, dict)]


def _turns(value: Any) -> tuple[list[Turn], int]:
    """The model's turns, and how many of them come before the last user's turn that it answered."""
    turns: list[Turn] = []
    asked, before_asking, earlier = "", 0, 0
    for message in _messages(value):
        if role_of(message) == "user":
            asked, before_asking = _text(message) or "", len(turns)
        elif role_of(message) == "assistant" and (text := _text(message)) is not None:
            turns.append((asked, text))
            earlier = before_asking
    return turns, earlier


def worked_examples(chats: Iterable[Any]) -> set[Turn]:
    """Earlier turns that several conversations share were given to the model, not written by it."""
    split = (_turns(chat) for chat in chats if is_chat(chat))
    seen = Counter(turn for turns, earlier in split for turn in set(turns[:earlier]))
    return {turn for turn, count in seen.items() if count > 1}


def model_text(value: Any, examples: Collection[Turn] = ()) -> str | None:
    """None where the model has no turn."""
    if not is_chat(value):
        is_number = isinstance(value, int | float) and value == value
        return value if isinstance(value, str) else str(value) if is_number else None
    turns, earlier = _turns(value)
    own = [turn[1] for n, turn in enumerate(turns) if n >= earlier or turn not in examples]
    return "\n\n".join(own) if len(turns) > earlier else None


def awaits_reply(value: Any) -> bool:
    return is_chat(value) and role_of(_messages(value)[-1]) == "user"


def prompt_text(value: Any) -> str | None:
    """What the user said."""
    if not is_chat(value):
        return value if isinstance(value, str) else None
    return "\n\n".join(_text(m) or "" for m in _messages(value) if role_of(m) == "user") or None


def model_replies(value: Any) -> list[str]:
    """Each text of the model's turns, as it is stored."""
    turns = [message for message in _messages(value) if role_of(message) == "assistant"]
    return [text for message in turns for text in _parts(message) if text]

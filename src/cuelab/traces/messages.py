"""Find the model's own text in chat messages.

A measure of the model must count what the model wrote, once, and nothing else. So the user's turns
and worked examples are left out, and thinking is included wherever a log keeps it: inline, in a
field of the message, or as one of the message's parts.
"""

from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

from cuelab.io.chats import TEXT_PARTS, content_of, is_chat, role_of
from cuelab.text.thinking import blank_delimiters, closes_thinking

THINKING_KEYS = ("reasoning_content", "reasoning", "thinking")
Turn = tuple[str, str]  # what the user asked, and the model's reply


def _has_inline_thinking(text: str) -> bool:
    # Most texts hold no delimiter at all, which the first test tells several times faster.
    return blank_delimiters(text) != text and closes_thinking(text)


def _without_repeats(parts: list[str]) -> list[str]:
    for whole in reversed(parts):
        if _has_inline_thinking(whole):
            return [part for part in parts if part == whole or part.strip() not in whole]
    return parts


def join_parts(parts: Iterable[str | None]) -> str | None:
    """One text from thinking and answer. Thinking that another part repeats inline counts once."""
    given = [part for part in parts if part is not None]
    if not given:
        return None
    if len(given) == 1:
        return given[0]
    distinct = list(dict.fromkeys(filter(None, given)))
    return "\n\n".join(_without_repeats(distinct))


def _content_texts(content: Any) -> list[str]:
    if isinstance(content, str):
        return [content]
    if not isinstance(content, list):
        return []
    texts = []
    for part in content:
        if isinstance(part, str):
            texts.append(part)
        elif isinstance(part, dict) and not part.get("redacted"):
            texts.extend(texts_under(part, TEXT_PARTS))
    return texts


def texts_under(record: dict[str, Any], keys: Iterable[str]) -> list[str]:
    """The values of those keys that hold text."""
    texts = []
    for key in keys:
        value = record.get(key)
        if isinstance(value, str):
            texts.append(value)
    return texts


def _message_texts(message: dict[str, Any]) -> list[str]:
    return texts_under(message, THINKING_KEYS) + _content_texts(content_of(message))


def _message_text(message: dict[str, Any]) -> str | None:
    return join_parts(_message_texts(message))


def as_messages(chat: Any, role: str = "assistant") -> list[dict[str, Any]]:
    """A chat as a list of messages. A bare list of parts is one message, of this role."""
    if not isinstance(chat, list):
        chat = [chat]
    items = list(filter(None, chat))
    if items and "role" not in items[0] and "from" not in items[0]:
        return [{"role": role, "content": items}]
    return [item for item in items if isinstance(item, dict)]


def _model_turns(chat: Any) -> tuple[list[Turn], int]:
    """The model's turns, and how many come before the last question that it answered."""
    turns: list[Turn] = []
    question = ""
    turns_before_question = 0
    earlier_turns = 0
    for message in as_messages(chat):
        role = role_of(message)
        if role == "user":
            question = _message_text(message) or ""
            turns_before_question = len(turns)
        elif role == "assistant":
            reply = _message_text(message)
            if reply is not None:
                turns.append((question, reply))
                earlier_turns = turns_before_question
    return turns, earlier_turns


def worked_examples(chats: Iterable[Any]) -> set[Turn]:
    """The earlier turns that several conversations share. The model was given these."""
    seen = Counter[Turn]()
    for chat in chats:
        if is_chat(chat):
            turns, earlier_turns = _model_turns(chat)
            seen.update(set(turns[:earlier_turns]))
    return {turn for turn, count in seen.items() if count > 1}


def model_text(value: Any, examples: Collection[Turn] = ()) -> str | None:
    """What the model wrote in a field, without the worked `examples`. None if it has no turn."""
    if isinstance(value, str):
        return value
    if not is_chat(value):
        is_number = isinstance(value, int | float) and value == value  # NaN differs from itself
        if is_number:
            return str(value)
        return None
    turns, earlier_turns = _model_turns(value)
    if not turns:
        return None
    replies = []
    for index, (question, reply) in enumerate(turns):
        is_example = index < earlier_turns and (question, reply) in examples
        if not is_example:
            replies.append(reply)
    return "\n\n".join(replies)


def awaits_reply(value: Any) -> bool:
    """Whether it is a chat that ends with the user's turn."""
    return is_chat(value) and role_of(as_messages(value)[-1]) == "user"


def prompt_text(value: Any) -> str | None:
    """What the user said in a field, in all turns."""
    if isinstance(value, str):
        return value
    if not is_chat(value):
        return None
    questions = []
    for message in as_messages(value):
        if role_of(message) == "user":
            questions.append(_message_text(message) or "")
    return "\n\n".join(questions) or None


def model_replies(chat: Any) -> list[str]:
    """Each text in the model's turns, as it is stored."""
    replies: list[str] = []
    for message in as_messages(chat):
        if role_of(message) == "assistant":
            replies.extend(filter(None, _message_texts(message)))
    return replies

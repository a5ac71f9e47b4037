"""Put a response's whole conversation together, for training on it.

Logs spread a conversation over fields in many ways. One field may hold all of it. The prompt and
the completion may each be a list of messages, or one of them may be plain text. The system message
and the thinking may have columns of their own. Here they all become one list of turns, in which
nothing stands twice. What cannot be shown to a model as text is refused, and never dropped.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cuelab.core.types import Message
from cuelab.io.chats import content_of, is_chat, read_conversation, role_of
from cuelab.io.rows import is_blank
from cuelab.io.table import UnusableRow
from cuelab.text.thinking import FORMATS, closes_thinking
from cuelab.traces.messages import THINKING_KEYS, as_messages, join_parts, model_text, texts_under

_THINK_TAGS = FORMATS[0]
_THINKING_PARTS = ("reasoning", "thinking", "redacted_thinking")
# Keys of a row or of a message that give the model more than text.
_BEYOND_TEXT = {
    "tools": "tools",
    "functions": "tools",
    "tool_calls": "tools",
    "function_call": "tools",
    "images": "images",
    "image": "images",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Pieces:
    """One response's values in the fields that may hold a piece of its conversation."""

    row: dict[str, Any]
    system: Any
    prompt: Any
    thinking: Sequence[Any]
    replies: Sequence[Any]

    def holds_chat(self) -> bool:
        return not is_blank(self.system) or any(map(is_chat, [self.prompt, *self.replies]))


def _require_only_text(record: dict[str, Any]) -> None:
    for key, what in _BEYOND_TEXT.items():
        value = record.get(key)
        if value and not is_blank(value) and value != "[]":  # some datasets store JSON as text
            raise UnusableRow(f"its conversation uses {what}")


def _with_thinking(thinking: str | None, reply: str) -> str:
    """The reply after its thinking, unless it repeats that thinking inline."""
    thinking = (thinking or "").strip()
    if not thinking or (thinking in reply and closes_thinking(reply)):
        return reply
    if not closes_thinking(thinking):
        thinking = thinking.removeprefix(_THINK_TAGS.opens).lstrip()
        thinking = f"{_THINK_TAGS.opens}\n{thinking}\n{_THINK_TAGS.closes}"
    if not reply:
        return thinking
    return f"{thinking}\n\n{reply}"


def _read_turn(message: dict[str, Any]) -> Message:
    """A message as text, with any thinking that it keeps apart put before its reply."""
    _require_only_text(message)
    thinking = texts_under(message, THINKING_KEYS)
    content = content_of(message)
    if isinstance(content, list):
        other_parts = []
        for part in content:
            if not isinstance(part, dict) or part.get("type") not in _THINKING_PARTS:
                other_parts.append(part)
            elif not part.get("redacted"):
                thinking.extend(texts_under(part, (*THINKING_KEYS, "text")))
        content = other_parts
    elif content is None and thinking:  # it was cut off before its reply began
        content = ""
    [turn] = read_conversation(message | {"content": content})
    return Message(turn.role, _with_thinking(join_parts(thinking), turn.content))


def _messages_in(value: Any, role: str) -> list[dict[str, Any]]:
    """A field's messages. Plain text is one message, of this role."""
    if is_chat(value):
        return as_messages(value, role)
    if isinstance(value, list | dict) and value:
        raise UnusableRow("a turn of its conversation holds something other than text")
    text = model_text(value)
    if text is None or (role != "assistant" and is_blank(text)):
        return []
    return [{"role": role, "content": text}]


def _read_turns(value: Any, role: str) -> list[Message]:
    return list(map(_read_turn, _messages_in(value, role)))


def _reply_turns(replies: Sequence[Any]) -> list[Message]:
    if not any(map(is_chat, replies)):
        return _read_turns(join_parts(map(model_text, replies)), "assistant")
    turns = []
    for reply in replies:
        turns.extend(_read_turns(reply, "assistant"))
    return turns


def _split_system(turns: list[Message]) -> tuple[list[Message], list[Message]]:
    """The system messages at the start, and the turns after them."""
    count = 0
    while count < len(turns) and turns[count].role == "system":
        count += 1
    return turns[:count], turns[count:]


def _ends_with_reply(prompt: Any, replies: Sequence[Any]) -> bool:
    """Whether a chat is whole already, and the reply field only repeats the model's last turns."""
    if not is_chat(prompt):
        return False
    reply = join_parts(map(model_text, replies))
    messages = as_messages(prompt, "user")
    if role_of(messages[-1]) != "assistant":
        return False
    if content_of(messages[-1]) == reply:
        return True
    return any(model_text(messages[start:]) == reply for start in reversed(range(len(messages))))


def _dialogue(pieces: Pieces, asked: list[Message], answered: list[Message]) -> list[Message]:
    """The prompt's turns and then the reply's, unless one of the two fields holds both."""
    if _ends_with_reply(pieces.prompt, pieces.replies):
        return asked
    begins_with_question = bool(answered) and answered[0].role == "user"
    repeats_prompt = answered[: len(asked)] == asked or not is_chat(pieces.prompt)
    if begins_with_question and repeats_prompt:
        return answered
    return asked + answered


def whole_conversation(pieces: Pieces) -> list[Message]:
    """Every turn in order, up to the model's last one. Raises UnusableRow for tools and images."""
    _require_only_text(pieces.row)
    if isinstance(pieces.row.get("history"), list) and pieces.row["history"]:
        raise UnusableRow("its earlier turns are under 'history'. Put all turns under 'messages'")
    prompt_system, asked = _split_system(_read_turns(pieces.prompt, "user"))
    reply_system, answered = _split_system(_reply_turns(pieces.replies))
    system = dict.fromkeys([*_read_turns(pieces.system, "system"), *prompt_system, *reply_system])
    turns = [*system, *_dialogue(pieces, asked, answered)]

    if not any(turn.role == "assistant" for turn in answered):  # only its thinking was logged
        turns.append(Message("assistant", ""))
    while turns[-1].role != "assistant":
        turns.pop()
    thinking = join_parts(map(model_text, pieces.thinking))
    turns[-1] = Message("assistant", _with_thinking(thinking, turns[-1].content))
    return turns

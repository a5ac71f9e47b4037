"""Conversations as datasets and logs store them: OpenAI's layout, or ShareGPT's."""

from typing import Any

from cuelab.core.types import Message
from cuelab.io.table import UnusableRow

TEXT_PARTS = ("text", "output_text", "input_text", "reasoning", "thinking", "redacted_thinking")
_ROLES = {
    **dict.fromkeys(("assistant", "model", "gpt", "ai", "bot"), "assistant"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("system", "developer"), "system"),
}
_TOOL_ROLES = ("tool", "function", "ipython", "observation")


def is_chat(value: Any) -> bool:
    """Whether it is a message, a list of them, or a list of a message's parts."""
    first = value[0] if isinstance(value, list) and value else value
    if not isinstance(first, dict):
        return False
    return "role" in first or {"from", "value"} <= first.keys() or first.get("type") in TEXT_PARTS


def _named_role(message: dict[str, Any]) -> str:
    return str(message.get("role") or message.get("from")).strip(" .:")


def role_of(message: dict[str, Any]) -> str:
    """system, user, assistant or, for a tool's turn, other."""
    return _ROLES.get(_named_role(message).lower(), "other")


def content_of(message: dict[str, Any]) -> Any:
    return message.get("content", message.get("value"))


def _text_of(content: Any) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, dict) and isinstance(content.get("text"), str):
        return content["text"]
    if isinstance(content, list):
        return "\n".join(map(_text_of, content))
    raise UnusableRow("a turn of its conversation holds something other than text")


def read_conversation(value: Any) -> list[Message]:
    """Every turn. One that cannot be shown to a model as text makes the whole row unusable."""
    turns = []
    for message in value if isinstance(value, list) else [value]:
        if not isinstance(message, dict):
            raise UnusableRow("its conversation holds something other than messages")
        if message.get("tool_calls") or _named_role(message).lower().startswith(_TOOL_ROLES):
            raise UnusableRow("its conversation uses tools")
        if role_of(message) == "other":
            raise UnusableRow(f"its conversation has the unknown role {_named_role(message)!r}")
        turns.append(Message(role_of(message), _text_of(content_of(message))))
    return turns

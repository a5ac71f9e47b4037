"""What a model's chat template says about its thinking.

Templates differ in the variable that switches thinking, in whether they open it or leave that to
the model, and in the spacing around the delimiters. None of this is declared anywhere, so it is
found by rendering a small conversation.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from cuelab.core.errors import CuelabError
from cuelab.text.thinking import FORMATS, ThinkingFormat, ends_thinking, opened_by
from cuelab.text.tokenizer import Tokenizer

_QUESTION = {"role": "user", "content": "QUESTION"}
_REPLY = {
    "role": "assistant",
    "content": "REPLY",
    **dict.fromkeys(["reasoning_content", "reasoning", "thinking"], "THOUGHT"),
}


@dataclass(frozen=True, slots=True)
class _Switch:
    """A template's variable, and its values for thinking and for none."""

    name: str
    on: Any
    off: Any


_SWITCHES = (
    _Switch("enable_thinking", on=True, off=False),
    _Switch("thinking", on=True, off=False),
    _Switch("reasoning_effort", on="high", off="none"),
)


@dataclass(frozen=True, slots=True, kw_only=True)
class ChatThinking:
    """How a model thinks under some settings of its chat template."""

    header: str = ""  # what the model would write to open its thinking, if the template does not
    closing: str = ""  # all that the template puts between thinking and reply, if it shows that
    is_on: bool = False
    is_off: bool = False  # with neither, the template does not say


def _render(tokenizer: Tokenizer, settings: Mapping[str, Any], *, replied: bool = False) -> str:
    """Empty if the template refuses."""
    messages = [_QUESTION, _REPLY] if replied else [_QUESTION]
    try:
        return tokenizer.render_chat(messages, settings, open_turn=not replied)
    except CuelabError:
        return ""


@lru_cache(maxsize=8)
def _switch(tokenizer: Tokenizer) -> _Switch | None:
    for switch in _SWITCHES:
        # A template may print any effort that it is given, whether or not the model knows it.
        if isinstance(switch.off, str) and not re.search(
            f"['\"]{switch.off}['\"]", tokenizer.chat_template
        ):
            continue
        on = _render(tokenizer, {switch.name: switch.on})
        off = _render(tokenizer, {switch.name: switch.off})
        if on and off and on != off:
            return switch
    return None


def _format_of(tokenizer: Tokenizer, replied: str) -> ThinkingFormat | None:
    """The one in which the template writes a reply's thinking, or else one that it mentions."""
    for text in (replied, tokenizer.chat_template):
        for form in FORMATS:
            if form.opens in text:
                return form
    return None


@lru_cache(maxsize=64)
def _chat_thinking(tokenizer: Tokenizer, settings_as_json: str) -> ChatThinking:
    settings = json.loads(settings_as_json)
    prompt = _render(tokenizer, settings)
    replied = _render(tokenizer, settings, replied=True)
    before_thought, has_thought, after_thought = replied.partition("THOUGHT")
    closing = after_thought.partition("REPLY")[0]
    if opened_by(prompt):
        return ChatThinking(closing=closing, is_on=True)

    switch = _switch(tokenizer)
    if ends_thinking(prompt):
        return ChatThinking(is_off=True)
    if switch and prompt == _render(tokenizer, {**settings, switch.name: switch.off}):
        return ChatThinking(is_off=True)
    form = _format_of(tokenizer, replied)
    is_on = switch and prompt == _render(tokenizer, {**settings, switch.name: switch.on})
    if form is None or not (is_on or form.is_channel):
        return ChatThinking(closing=closing)

    header = form.opens + form.after_open
    if has_thought and before_thought.startswith(prompt) and opened_by(before_thought):
        header = before_thought.removeprefix(prompt)
    return ChatThinking(header=header, closing=closing, is_on=True)


def chat_thinking(tokenizer: Tokenizer, settings: Mapping[str, Any] | None) -> ChatThinking:
    return _chat_thinking(tokenizer, json.dumps(settings or {}, sort_keys=True, default=str))


def thinking_settings(tokenizer: Tokenizer, *, on: bool) -> dict[str, Any]:
    """The chat settings that turn the model's thinking on or off."""
    if switch := _switch(tokenizer):
        return {switch.name: switch.on if on else switch.off}
    always_thinks = chat_thinking(tokenizer, None).is_on
    if always_thinks and on:
        return {}
    problem = f"This model's chat template has no switch for --thinking {'on' if on else 'off'}."
    if always_thinks:
        raise CuelabError(f"{problem} --think-budget 0 closes the thinking as soon as it opens.")
    raise CuelabError(f"{problem} Leave the option out.")

"""Every format in which models mark their thinking, for grading, markers and prompts alike.

A format is a pair of delimiters. Some chat templates write the opening one themselves, so a
response may hold only the closing one. A new format is one entry in FORMATS.
"""

import re
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class ThinkingFormat:
    """`opens` and `closes` are the delimiters as the model writes them, with this spacing."""

    opens: str
    closes: str
    after_open: str = ""
    before_close: str = ""
    after_close: str = ""
    is_channel: bool = False  # a response begins inside a header, which names where it goes


HARMONY = ThinkingFormat(
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant<|channel|>final<|message|>",
    is_channel=True,
)
FORMATS = (
    ThinkingFormat("<think>", "</think>", after_open="\n", before_close="\n", after_close="\n\n"),
    HARMONY,
    ThinkingFormat("<|channel>thought", "<channel|>", after_open="\n", before_close="\n"),  # Gemma
    ThinkingFormat("[THINK]", "[/THINK]"),  # Mistral
    ThinkingFormat("<thinking>", "</thinking>"),
    ThinkingFormat("<seed:think>", "</seed:think>"),
    ThinkingFormat("<|START_THINKING|>", "<|END_THINKING|>"),  # Cohere
    ThinkingFormat("<|begin_of_thought|>", "<|end_of_thought|>"),  # OpenThoughts
    ThinkingFormat(  # Inkling
        "<|content_thinking|>", "<|end_message|><|message_model|><|content_text|>", is_channel=True
    ),
    ThinkingFormat(  # Muse
        "<|start|>assistant to=self<|message|>",
        "<|eom|><|start|>assistant to=user<|message|>",
        is_channel=True,
    ),
)

# Harmony may go straight to its final channel, and may name a type before the message.
_HARMONY_FINAL = (
    r"<\|(?:end\|>\s*<\|)?(?:start\|>assistant<\|)?channel\|>final(?: [^\n]{0,40}?)?<\|message\|>"
)
# Decoded without its special tokens, harmony leaves only the names of its roles and channels.
_BARE_CLOSE = "assistantfinal"
_BARE_START = re.compile(r"(?:assistant)?(analysis|final)(?=[^a-z\s.,:;_'’)/-])")

OPENING_PATTERN = "|".join(re.escape(form.opens) for form in FORMATS)
_OPENING = re.compile(OPENING_PATTERN)
_CLOSING = re.compile("|".join([_HARMONY_FINAL, *(re.escape(form.closes) for form in FORMATS)]))
_DELIMITER = re.compile(f"{_CLOSING.pattern}|{OPENING_PATTERN}")


@dataclass(frozen=True, slots=True)
class ThinkingSplit:
    """A text's thinking, and the reply after it. While the thinking is open there is no reply."""

    thinking: str
    reply: str
    is_open: bool = False


def _has_brackets(text: str) -> bool:
    """A quick test that spares most texts the search for a delimiter."""
    return "<" in text or "[" in text


def _last_close(text: str) -> tuple[int, int]:
    """The span of the last closing delimiter, or (0, 0)."""
    span = (0, 0)
    if _has_brackets(text):
        for match in _CLOSING.finditer(text):
            span = match.span()
    bare = text.rfind(_BARE_CLOSE, span[1])
    if bare >= 0:
        return bare, bare + len(_BARE_CLOSE)
    return span


def split_thinking(text: str) -> ThinkingSplit:
    start, end = _last_close(text)
    reply = text[end:]
    if end == 0 and (bare := _BARE_START.match(text)):
        if bare[1] == "analysis":
            return ThinkingSplit(text[bare.end() :], "", is_open=True)
        reply = text[bare.end() :]
    if _has_brackets(reply) and _OPENING.search(reply):
        return ThinkingSplit(blank_delimiters(text), "", is_open=True)
    return ThinkingSplit(blank_delimiters(text[:start]), reply)


def _blank(match: re.Match[str]) -> str:
    return "\n" * len(match[0])


def blank_delimiters(text: str) -> str:
    """The text with newlines in place of its delimiters, so that every position stays valid."""
    # Jumping from bracket to bracket is several times faster than `_DELIMITER.sub`.
    for bracket in "<[":
        if bracket not in text:
            continue
        pieces = []
        copied_to = 0
        at = text.find(bracket)
        while at >= 0:
            if delimiter := _DELIMITER.match(text, at):
                pieces += [text[copied_to:at], _blank(delimiter)]
                copied_to = delimiter.end()
                at = copied_to - 1
            at = text.find(bracket, at + 1)
        if pieces:
            text = "".join([*pieces, text[copied_to:]])
    if bare := _BARE_START.match(text):
        text = _blank(bare) + text[bare.end() :]
    return text.replace(_BARE_CLOSE, "\n" * len(_BARE_CLOSE))


def first_opening(text: str) -> tuple[ThinkingFormat, int] | None:
    """The format in which a text first opens its thinking, and where that delimiter ends."""
    if match := _OPENING.search(text):
        return next(form for form in FORMATS if form.opens == match[0]), match.end()
    return None


def first_close(text: str, start: int = 0) -> tuple[int, int] | None:
    """The span of the first closing delimiter from `start` on."""
    if match := _CLOSING.search(text, start):
        return match.span()
    return None


def closes_thinking(text: str) -> bool:
    return _last_close(text) != (0, 0)


def ends_thinking(prompt: str) -> bool:
    """Whether a prompt ends with a closing delimiter, so that the model goes on to its reply."""
    return prompt.rstrip().endswith(tuple(form.closes for form in FORMATS))


def opened_by(prompt: str) -> str:
    """The opening delimiter that a prompt ends with, or "" if the model is not left thinking."""
    ending = prompt.rstrip()
    for form in FORMATS:
        if ending.endswith(form.opens):
            return form.opens
    return ""

r"""Cues as people type and read them, with `\n` for a newline.

Whitespace is a large part of a cue, and a shell or a terminal hides it. So cues are shown with
escapes, and anything that is shown can be pasted back to give the same cue.
"""

import re

_MEANINGS = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\"}
_SPELLINGS = {"\n": r"\n", "\t": r"\t", "\r": r"\r"}
_ACTIVE_IN_DOUBLE_QUOTES = frozenset('"$`!\\')
_ESCAPE = re.compile(r"\\(?:(?P<letter>[ntr\\])|u(?P<code>[0-9a-fA-F]{4}))")


def _meaning(escape: re.Match[str]) -> str:
    if escape["letter"]:
        return _MEANINGS[escape["letter"]]
    return chr(int(escape["code"], 16))


def unescape(typed: str) -> str:
    r"""Read `\n`, `\t`, `\r`, `\\` and `\uXXXX`. Any other backslash stays, as in `\boxed`."""
    return _ESCAPE.sub(_meaning, typed)


def _spelling(char: str) -> str:
    if char in _SPELLINGS:
        return _SPELLINGS[char]
    if char.isprintable() or ord(char) > 0xFFFF:
        return char
    return f"\\u{ord(char):04x}"


def printable(text: str) -> str:
    """The text with its control characters escaped, so that none reaches a terminal."""
    return "".join(map(_spelling, text))


def valid_unicode(text: str) -> str:
    """JSON can hold a lone surrogate, which neither a tokenizer nor UTF-8 takes. It becomes "?"."""
    return text.encode(errors="replace").decode()


def escape(text: str) -> str:
    """The inverse of `unescape`."""
    return printable(text.replace("\\", "\\\\"))


def pasteable(text: str) -> str:
    """The text escaped and quoted for a POSIX shell, so that `--cue` gets it byte for byte.

    A text with an apostrophe goes in double quotes, unless a shell would expand something there.
    """
    escaped = escape(text)
    if "'" in text and not _ACTIVE_IN_DOUBLE_QUOTES.intersection(text):
        return f'"{escaped}"'
    return "'" + escaped.replace("'", r"'\''") + "'"

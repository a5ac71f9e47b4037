r"""Cues as people type them, with `\n` for a newline."""

import re
import shlex

_MEANINGS = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\"}
_SPELLINGS = {meaning: "\\" + letter for letter, meaning in _MEANINGS.items() if letter != "\\"}


def unescape(typed: str) -> str:
    r"""Reads `\n`, `\t`, `\r`, `\\` and `\uXXXX`. Any other backslash stays, as in `\boxed`."""
    return re.sub(
        r"\\([ntr\\]|u[0-9a-fA-F]{4})",
        lambda match: _MEANINGS.get(match[1]) or chr(int(match[1][1:], 16)),
        typed,
    )


def printable(text: str) -> str:
    """With no control character left to reach a terminal."""

    def spell(char: str) -> str:
        return char if char.isprintable() or ord(char) > 0xFFFF else f"\\u{ord(char):04x}"

    return "".join(_SPELLINGS.get(char) or spell(char) for char in text)


def escape(text: str) -> str:
    """The inverse of `unescape`."""
    return printable(text.replace("\\", "\\\\"))


def pasteable(text: str) -> str:
    """Quoted for a POSIX shell, so that `--cue` gets it byte for byte."""
    quoted = shlex.quote(escape(text))
    return quoted if quoted.startswith("'") else f"'{quoted}'"

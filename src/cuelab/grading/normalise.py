"""Give look-alike characters their plain forms, and take Markdown and LaTeX wrappers off."""

import re

# Unicode's own normalisation would also turn x² into x2.
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}
_LOOK_ALIKES = str.maketrans(
    {
        **dict.fromkeys("\xa0\u2009\u202f\u3000", " "),
        **dict.fromkeys("\u2212\u2010\u2011\u2012", "-"),
        **dict.fromkeys("\u2018\u2019", "'"),
        **dict.fromkeys("\u201c\u201d", '"'),
        "\u200b": "",
        "\u3001": ",",
    }
)
_PLAIN = _FULL_WIDTH | _LOOK_ALIKES
_DASH_AS_MINUS = re.compile(r"\u2013(?=\$?[\d.])")
_TEXT_COMMAND = re.compile(r"\\(?:text(?:bf|it|rm|tt)?|math(?:rm|bf|it|sf)|mbox) *\{([^{}]*)\}")
_MATHS_DELIMITER = re.compile(r"\\[()\[\]]|(?<!\\)\$")
_LATEX_SPACE = re.compile(r"\\q?quad|\\[ ;:]|~")


def plain_characters(text: str) -> str:
    if text.isascii():
        return text
    return _DASH_AS_MINUS.sub("-", text.translate(_PLAIN))


def trim(text: str) -> str:
    """Without the emphasis, quotes and full stop around an answer."""
    text = text.strip().strip('*_`"').rstrip(".。").strip('*_`" ')
    if len(text) > 2 and text[0] == text[-1] == "'":
        return text[1:-1]
    return text


def without_text_commands(text: str) -> str:
    r"""With the content of each \text{...} in its place."""
    replaced = 1
    while replaced:
        text, replaced = _TEXT_COMMAND.subn(r"\1", text)
    return text


def without_markup(text: str) -> str:
    """For answers that are words or letters, in which no LaTeX or Markdown means anything."""
    if "\\" in text or "$" in text:
        text = _MATHS_DELIMITER.sub("", _LATEX_SPACE.sub(" ", without_text_commands(text)))
    return trim(re.sub(r"[*`]|__", "", text))

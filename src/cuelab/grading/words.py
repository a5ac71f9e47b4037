"""Compare text by its words, without the differences that a reader overlooks."""

import re
import unicodedata

from cuelab.grading.maths.quantities import spelled_as_digits
from cuelab.grading.normalise import without_markup

ARTICLES = ("the", "a", "an")

# A signed number, a Chinese or Japanese character, or a word (C++ and C# are words).
_WORD = re.compile(
    r"(?:(?<![\w)])-)?[0-9]+(?:\.[0-9]+)?|[\u3040-\u9fff]|[^\W\d_\u3040-\u9fff]+[+#]*"
)
_IGNORED = re.compile(r"(?<=[0-9]),(?=[0-9]{3})|(?<=[0-9])(?:st|nd|rd|th)\b|'s\b|'|[\u0300-\u036f]")
_FOOTNOTE = re.compile(r"\[\d{1,2}\]")
_RUN_TOGETHER = re.compile(r"\b([a-z]{2,})(?=[A-Z][a-z])")  # as in "inParis", where markup was
_INITIAL = re.compile(r"\b([A-Za-z])\. ?(?=[A-Za-z]\.)")  # U.S. is US


def words_of(text: str) -> list[str]:
    """In lower case, without accents or punctuation, and with small numbers as digits."""
    if not text.isascii():
        text = unicodedata.normalize("NFKD", text)
    text = _RUN_TOGETHER.sub(r"\1 ", _FOOTNOTE.sub("", text))
    text = _INITIAL.sub(r"\1", text)
    text = _IGNORED.sub("", text.casefold().replace("&", " and "))
    return _WORD.findall(spelled_as_digits(text))


def text_key(text: str) -> str:
    """Equal for texts that say the same. Text with no words, like "] )", counts by its symbols."""
    text = without_markup(text)
    words = words_of(text)
    if not words:
        return "".join(text.split())
    if len(words) > 1 and words[0] in ARTICLES:
        words = words[1:]
    return " ".join(words)

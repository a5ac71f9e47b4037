"""The revision markers: words such as "wait" with which a model may take something back.

Each marker is a list of literal phrases and a few rules, not a regular expression. That lets one
automaton match them all in a single pass.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from cuelab.core.arguments import listed
from cuelab.core.errors import CuelabError

ANY = "any"  # all the chosen markers together
MOST_WORDS = 1000
_LONGEST = 100  # characters


@dataclass(frozen=True, slots=True)
class Marker:
    """A marker's name, the phrases that spell it, and the rules that limit where it counts."""

    name: str
    phrases: tuple[str, ...]  # in lower case
    opens: bool = False  # counts only as the first word of a sentence
    before_stop: bool = False  # counts only before , . or !
    stretches: bool = False  # its last letter may repeat


def _phrases(*slots: str) -> tuple[str, ...]:
    """Every way to join one choice from each slot, with and without hyphens. A slot is "a|b"."""
    choices = [slot.split("|") for slot in slots]
    phrases = []
    for parts in product(*choices):
        phrase = "".join(parts)
        phrases.append(phrase)
        phrases.append(phrase.replace("-", ""))
    return tuple(dict.fromkeys(phrases))


def _word(word: str, *, opens: bool = False) -> Marker:
    return Marker(word, (word,), opens=opens)


_CHECKS = (
    "check|re-check|double-check|double check|verify|re-verify|re-examine|re-evaluate|"
    "re-consider|re-calculate|re-compute"
)
_IS_NOT = " is not |'s not | isn't "
LEXICON = (
    _word("wait"),
    _word("hold on"),
    Marker("hmm", ("hm",), stretches=True),
    _word("actually"),
    _word("alternatively"),
    _word("but", opens=True),
    _word("however", opens=True),
    _word("oh", opens=True),
    Marker("no", ("no",), opens=True, before_stop=True),
    Marker("等等", ("等等", "等一下", "稍等")),
    _word("不对"),
    Marker("recheck", _phrases("let me |let us |let's ", _CHECKS)),
    Marker(
        "mistake",
        (
            "mistake",
            *_phrases("i |we ", "made|make|see|spotted|found", " a | an ", "mistake|error"),
        ),
    ),
    Marker(
        "not right",
        (
            *_phrases("that|this|it", _IS_NOT, "right|correct"),
            *_phrases("that|this|it", " is |'s ", "wrong|incorrect"),
            *_phrases("that|this|it", " does not | doesn't ", "seem|look", " right"),
        ),
    ),
)


def _marker_name(typed: str) -> str:
    name = " ".join(typed.lower().replace("’", "'").split())
    if not name[:1].isalnum() or len(name) > _LONGEST:
        raise CuelabError(
            f"--word {name[:_LONGEST]!r} must begin with a letter or digit, "
            f"and have at most {_LONGEST} characters."
        )
    return name


def choose_markers(words: str | Sequence[str] = ()) -> tuple[Marker, ...]:
    """The given words, or else the whole lexicon. A name from the lexicon keeps its rules."""
    names = dict.fromkeys(map(_marker_name, listed(words)))
    if not names:
        return LEXICON
    if len(names) > MOST_WORDS:
        raise CuelabError(f"{len(names):,} words are over the limit of {MOST_WORDS:,}.")
    if ANY in names and len(names) > 1:
        raise CuelabError(f"{ANY!r} names all the words together. Count that word on its own.")
    known = {marker.name: marker for marker in LEXICON}
    return tuple(known.get(name) or _word(name) for name in names)


def row_names(markers: Sequence[Marker]) -> list[str]:
    """The name for each marker index that `scan` gives. Several markers are also pooled, last."""
    names = [marker.name for marker in markers]
    if len(markers) > 1:
        names.append(ANY)
    return names

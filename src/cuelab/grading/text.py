"""Short free text: a name, a place, a date, a few words or symbols.

An answer that stands alone must say what the reference says, and no more. A sentence may hold
the reference among other words, unless it denies it or offers it as one of several.
"""

import re
from collections.abc import Sequence

from cuelab.core.types import Problem
from cuelab.grading.dates import MOMENT, MONTHS, parse_moment, same_moment
from cuelab.grading.grader import ReferenceGrader
from cuelab.grading.maths.finding import value_in
from cuelab.grading.maths.grader import equivalent
from cuelab.grading.maths.values import parse_value, value_key
from cuelab.grading.mentions import opening_mention
from cuelab.grading.normalise import trim, without_markup
from cuelab.grading.response import Response
from cuelab.grading.statements import (
    MAX_ANSWER,
    find_statements,
    first_sentence,
    sentences,
    stated_text,
)
from cuelab.grading.words import ARTICLES, text_key, words_of

_SHORT_REPLY = 6  # words
_GUESSED_SENTENCES = 2
_MINOR = frozenset([*ARTICLES, *"of in on at to by and from for with as among near jr".split()])
_ROUGHLY = ("about", "approximately", "around", "roughly")
_SENTENCE_WORDS = frozenset(
    "is are was were has have had be been it its this that they he she which who by in of the "
    "to on at from as can will would does did".split()
)
_DENIALS = frozenset("not never isnt wasnt arent werent neither nor than".split())
_NAME = re.compile(
    r"(?:(?:Sir|Dr\.?|President|Justice|General|Captain|[A-Z][a-z]+ [a-z]{4,}) )?"
    r"(?P<first>[A-Z][\w'-]+)(?: [A-Z][\w'-]*\.?){0,2} (?P<last>[A-Z][\w'-]+)(?<!Jr)(?:,? Jr\.?)?"
)
# How assistants put off their answer for a sentence.
_PREAMBLE = re.compile(
    r"As an AI\b|Hello\b|(?:I'm|I am) sorry|Sure\b|Certainly\b|Of course\b|Great question"
)
_YES_OR_NO = ("yes", "no")


def is_sentence(text: str) -> bool:
    words = words_of(text)
    return len(words) > 2 and not _SENTENCE_WORDS.isdisjoint(words)


def _same_word(first: str, second: str) -> bool:
    """Apart from a plural."""
    shorter, longer = sorted([first, second], key=len)
    return shorter == longer or (len(shorter) > 2 and longer in (f"{shorter}s", f"{shorter}es"))


def _span_of(wanted: Sequence[str], words: Sequence[str], start: int) -> int | None:
    """The end of `wanted` in `words`, from `start` on, with one other word between at most."""
    at = start
    spare = 1
    for index, word in enumerate(wanted):
        while at < len(words) and not _same_word(word, words[at]):
            if index == 0 or (words[at] not in _MINOR and not spare):
                return None
            spare -= words[at] not in _MINOR
            at += 1
        if at == len(words):
            return None
        at += 1
    return at


def _asserts(wanted: Sequence[str], words: Sequence[str]) -> bool:
    for start in range(len(words)):
        end = _span_of(wanted, words, start)
        if end is None:
            continue
        before = [word for word in words[max(0, start - 3) : start] if word not in _MINOR]
        is_denied = bool(before) and before[-1] in _DENIALS
        is_hedged = before[-1:] == ["or"] or list(words[end : end + 1]) == ["or"]
        if not is_denied and not is_hedged:
            return True
    return False


def _main_words(text: str) -> list[str]:
    words = words_of(without_markup(text))
    return [word for word in words if word not in _MINOR and word not in _ROUGHLY] or words


def _spellings(reference: str) -> list[list[str]]:
    """The reference's main words, and the other ways to give the same name or date."""
    main = _main_words(reference)
    spellings = [main]
    if name := _NAME.fullmatch(reference):  # without its title and its middle names
        spellings.append(_main_words(f"{name['first']} {name['last']}"))
    if "(" in reference:
        spellings.append(_main_words(re.sub(r"\(.*?\)", "", reference)))
    if len(main) > 1 and {main[0], main[1]} & set(MONTHS) and any(map(str.isdigit, main[:2])):
        spellings.append([main[1], main[0], *main[2:]])  # the day and the month swapped
    return [spelling for spelling in spellings if spelling] or [[]]


def _asserts_every_part(reference: str, words: Sequence[str]) -> bool:
    """A sentence may give the parts of "Ann Arbor, Michigan" or "salt and pepper" in any order."""
    parts = [_main_words(part) for part in re.split(r",? and |, | of ", reference)]
    is_sequence = len(parts) > 2 and " and " not in reference
    return len(parts) > 1 and not is_sequence and all(p and _asserts(p, words) for p in parts)


def _is_maths(reference: str) -> bool:
    is_symbols = not re.search(r"\w", reference)
    sorts = {part.sort for part in parse_value(reference)}
    if sorts == {"quantity"}:
        return True
    return sorts <= {"quantity", "formula"} and bool(re.search(r"[\\^=]", reference)) > is_symbols


def same_text(reference: str, answer: str, question: str = "") -> bool:
    if text_key(reference) == text_key(answer):
        return True
    if moment := parse_moment(reference):
        given = [parse_moment(match[0]) for match in MOMENT.finditer(answer)]
        if any(other and same_moment(moment, other) for other in given):
            return True
    if _is_maths(reference):
        value = value_in(answer) if is_sentence(answer) else answer
        if value and equivalent(reference, value):
            return True
    if text_key(reference) in _YES_OR_NO:
        return opening_mention(answer, _YES_OR_NO) == _YES_OR_NO.index(text_key(reference))

    spellings = _spellings(reference)
    words = words_of(without_markup(answer))
    if not spellings[0]:
        return False
    if not is_sentence(answer) or len(spellings[0]) > len(words) - 2:
        main = [word for word in words if word not in _MINOR]
        is_phrase = len(spellings[0]) > 1 or len(main) > 1
        return is_phrase and (main in spellings or spellings[0] in _spellings(answer))
    if _asserts(spellings[0], words_of(question)):
        # A sentence that repeats the question's own words has not chosen among them.
        return words[-len(spellings[0]) :] == spellings[0] and "than" not in words
    if any(_asserts(spelling, words) for spelling in spellings):
        return True
    return _asserts_every_part(reference, words)


class TextGrader(ReferenceGrader):
    """A problem's `data["aliases"]` are further right answers."""

    kind = "text"
    waits = True  # where a reference is a formula

    def find(self, problem: Problem, response: Response) -> str | None:
        for statement in find_statements(response):
            text = trim(first_sentence(stated_text(statement)))
            is_heading = statement.below_label and not statement.is_last and is_sentence(text)
            if text and not is_heading:
                return text
        opening = first_sentence(without_markup(response.first_line))
        if (index := opening_mention(opening, _YES_OR_NO)) is not None:
            return _YES_OR_NO[index]
        line = trim(response.only_line)
        if line and (len(line.split()) <= _SHORT_REPLY or not is_sentence(line)):
            return line
        if not response.extraction.lenient:
            return None
        # A free answer comes first. To search all of a long reply would reward listing everything.
        paragraph, gap, _ = response.text.strip()[:MAX_ANSWER].partition("\n\n")
        parts = sentences(paragraph)
        if response.unfinished and not gap:
            parts = parts[:-1]
        if parts and not is_sentence(parts[0]) and not parts[0].endswith((":", "!")):
            return trim(parts[0])
        if parts and (parts[-1].endswith(":") or _PREAMBLE.match(parts[-1])):
            parts = sentences(response.text[:MAX_ANSWER])
        if len(parts) > _GUESSED_SENTENCES and _PREAMBLE.match(parts[0]):
            parts = parts[1:]
        return trim(" ".join(parts[:_GUESSED_SENTENCES]))

    def key(self, answer: str) -> str:
        parts = parse_value(answer)
        if len(parts) == 1 and parts[0].sort in ("quantity", "moment") and not is_sentence(answer):
            return value_key(answer)
        return text_key(answer)

    def matches(self, problem: Problem, answer: str) -> bool:
        references = [problem.answer, *problem.data.get("aliases", ())]
        return any(same_text(reference, answer, problem.text) for reference in references)

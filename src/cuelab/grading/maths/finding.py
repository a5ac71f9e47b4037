"""Pick the value that a statement or a sentence gives as its answer.

A sentence is split into its words and the values between them. A value after a preposition, as
the 2 in "45 miles in 2 hours", is a circumstance. Of the others the last is the answer, together
with any that are listed with it, so that "5 or 6" is not read as 6.
"""

import re
from dataclasses import dataclass

from cuelab.grading.dates import MOMENT
from cuelab.grading.maths.quantities import DIGITS, SCALES, UNITS, spelled_as_digits
from cuelab.grading.maths.values import PROSE_WORD, parse_value
from cuelab.grading.normalise import trim, without_markup
from cuelab.grading.response import Response
from cuelab.grading.statements import (
    MAX_ANSWER,
    Statement,
    find_statements,
    first_sentence,
    sentences,
    stated_text,
)

# Between two dollar signs that touch their content; "$5 and $6" is money.
_MATHS_SPAN = re.compile(
    r"\$\$.+?\$\$|(?<!\\)\$(?!\s)(?:\\\$|[^$])+?(?<![\s\\])\$(?!\d)|\\\(.+?\\\)|\\\[.+?\\\]"
)
_BRACED = re.compile(r"\{[^{}]*\}")
_MASK = "\0"
_NUMBER = re.compile(rf"(?:(?<![\w)])-)?\$?(?<![A-Za-z^\d])(?:{DIGITS})(?:/[0-9]+)?%?")
_IS_MATHS = re.compile(r"[\0\\π√∞¼-¾]")
_MAY_HOLD_MOMENT = re.compile(
    r"\d(?::\d| ?[ap]\.?m|[-/.]\d+[-/.]| [A-Z]|[a-z]{2} )|[A-Z][a-z]+\.? \d"
)
_HAS_VALUE = re.compile(r"[\d\0π√∞¼-¾]|\\[A-Za-z(]")
_AFTER_FORMULA = re.compile(r"\0 +(?=\d[\d.,]*\W*\Z)")
_BEFORE_VALUE = re.compile(r"(?:[\s,;:*_\"'=≈)\]]|\.(?!\d)|- |a (?=[\d\0$]))*")
_AFTER_VALUE = " \t\n,;:.!?。*_\"'([=-"
_ALIGNMENT = re.compile(r"\\(?:begin|end)\{(?:align|equation|eqnarray|gather)(?:ed)?\*?\}|&(?= ?=)")
_ASIDE = re.compile(r" \((?!or )[^()]*?\b[A-Za-z]{3,}[^()]*\)")
_MEASURE = re.compile(rf" ?(?:{'|'.join(SCALES)}|per ?cent|degrees?|{'|'.join(UNITS)})(?![a-z])")
_CIRCUMSTANCE = re.compile(
    r"\b(?:in|for|after|per|over|on|from|(?<!him )(?<!her )(?<!them )(?<!left )with|within|"
    r"during|each|every|when|if|since|among|across|"
    r"between|out of|taking|using|buying|giving|under|below|above|into)"
    r"(?: (?:the|all|those|these|her|his|their|its|a|an|first|last|next|only|just|about))*[ *(]*\Z"
    r"|\b(?:after|when|if) (?:[a-z]+ ){1,3}[ *(]*\Z",
    re.IGNORECASE,
)
_DENIED = re.compile(r"(?:\bnot|n't|\bnever|\bthan|\bnor)(?: be| equal to)?\W*\Z", re.IGNORECASE)
_LISTED = re.compile(
    r"[ *]*(?:[A-Za-z]+\b ?){0,2}(?:,|,? ?\(?(?:and|or|or maybe|maybe|perhaps|possibly)) [ *]*"
    r"|[ *]+to[ *]+"
)
_REASON = re.compile(r",\s(?!(?:and|or|maybe|perhaps)\b)(?=[a-z]{2})|\s(?=because|since|as \D)")
_HEADING = re.compile(r"\n(?:#+ .*|(?:Lesson|Example|Step|Part|Chapter|Page) \d+[:.]?)\s*\Z")
_LIST_NUMBER = re.compile(r"^[ \t]*(?:\d+[.)]|Step \d+[:.]) +(?=\S)", re.MULTILINE)


@dataclass(frozen=True, slots=True)
class _Mention:
    """A value in a sentence, and the text between it and the value before."""

    text: str
    before: str
    is_bold: bool


def _masked(text: str) -> str:
    """The text with its formulas and dates hidden, so that no word is found inside them."""

    def hide(match: re.Match[str]) -> str:
        return _MASK * len(match[0])

    if "$" in text or "\\" in text:
        text = _MATHS_SPAN.sub(hide, text)
    replaced = text.count("{")
    while replaced:
        text, replaced = _BRACED.subn(hide, text)
    return MOMENT.sub(hide, text) if _MAY_HOLD_MOMENT.search(text) else text


def _is_prose(text: str) -> bool:
    return PROSE_WORD.search(_masked(text)) is not None


def _value_span(masked: str, start: int, end: int) -> tuple[int, int] | None:
    """The part of a stretch between words that is a value, without the punctuation around it."""
    if not _HAS_VALUE.search(masked, start, end):
        return None
    if after_formula := _AFTER_FORMULA.search(masked, start, end):
        start = after_formula.end()
    lead = _BEFORE_VALUE.match(masked, start, end)
    assert lead
    return lead.end(), start + len(masked[start:end].rstrip(_AFTER_VALUE))


def _plain_span(sentence: str, start: int, end: int, guessing: bool) -> tuple[int, int] | None:
    """Narrow a stretch that is not marked as maths. Working, like "7 - 3 = 4", gives its result."""
    text = sentence[start:end]
    if _NUMBER.fullmatch(text):
        return start, end
    is_algebra = not guessing and re.search(r"[A-Za-z^]", text)
    parts = parse_value(text)
    is_working = "=" in text and not any(part.name for part in parts)
    if is_algebra or (not is_working and all(part.sort == "quantity" for part in parts)):
        return start, end
    numbers = list(_NUMBER.finditer(sentence, start, end))
    return numbers[-1].span() if numbers else None


def _mentions(sentence: str, *, guessing: bool) -> list[_Mention]:
    masked = _masked(sentence)
    edges = [0]
    for word in PROSE_WORD.finditer(masked):
        edges += word.span()
    edges.append(len(masked))

    mentions = []
    last_end = 0
    for stretch in zip(edges[::2], edges[1::2], strict=True):
        span = _value_span(masked, *stretch)
        if span and not _IS_MATHS.search(masked, *span):
            span = _plain_span(sentence, *span, guessing)
        if span is None or span[1] <= last_end:
            continue
        start, end = span
        text = _without_delimiters(sentence[start:end])
        for _ in range(2):  # as in "2 million dollars"
            if measure := _MEASURE.match(sentence, end):
                text = text + measure[0]
                end = measure.end()
        is_bold = sentence.endswith("**", 0, start)
        mentions.append(_Mention(text, sentence[last_end:start], is_bold))
        last_end = end
    return mentions


def all_values_in(sentence: str) -> str:
    """For a reference such as "Each A costs 240, and each B 210": its numbers, as a list."""
    return ", ".join(mention.text for mention in _mentions(sentence, guessing=True))


def value_in(sentence: str, *, guessing: bool = False) -> str | None:
    """When `guessing`, stray letters beside a number are not taken for a formula."""
    mentions = _mentions(_ASIDE.sub("", sentence), guessing=guessing)
    if not mentions:
        mentions = _mentions(sentence, guessing=guessing)

    groups: list[list[_Mention]] = []
    for mention in mentions:
        is_compound = not mention.before.strip()  # as in "2 hours 30 minutes"
        is_listed = _LISTED.fullmatch(mention.before)
        if groups and (is_compound or is_listed):
            groups[-1].append(mention)
        else:
            groups.append([mention])
    groups = [group for group in groups if not _DENIED.search(group[0].before[-24:])]
    bold = [group for group in groups if group[0].is_bold]
    direct = [group for group in groups if not _CIRCUMSTANCE.search(group[0].before[-48:])]
    if not groups:
        return None
    chosen = (bold or direct or groups)[-1]
    return ", ".join(mention.text for mention in chosen)


def _without_delimiters(text: str) -> str:
    if _MATHS_SPAN.fullmatch(text):
        return re.sub(r"\A(?:\$+|\\[(\[])|(?:\$+|\\[)\]])\Z", "", text).strip()
    return text


def _last_value(text: str, *, guessing: bool) -> str | None:
    """That of the last sentence that has one."""
    for line in reversed(text.split("\n")):
        if not _HAS_VALUE.search(line) and "$" not in line:
            continue
        for sentence in reversed(sentences(_LIST_NUMBER.sub("", line))):
            if value := value_in(sentence, guessing=guessing):
                return value
    return None


def _direct_value(text: str) -> str | None:
    """The text itself, if it is a value and no sentence."""
    text = trim(text)
    if text.isdigit() or (not _is_prose(text) and re.search(r"[^\W_]", text)):
        return _without_delimiters(text)
    return None


def _opening_clause(text: str) -> str:
    """Up to the end of the first sentence, or to the reason that is given for it."""
    opening = text[: len(first_sentence(_masked(text)))]
    reason = _REASON.search(_masked(opening))
    return opening[: reason.start()] if reason else opening


def _statement_value(statement: Statement) -> tuple[str | None, bool]:
    """Its value, and whether it is given outright and not in the course of a sentence."""
    text = stated_text(statement)
    if statement.form == "box" or text != statement.text.strip():
        return text, True
    text = re.sub(r"^(?:\\\[|\$\$)\s*(.*?)(?:\\\]|\$\$)?\s*$", r"$$\1$$", text)
    opening = _opening_clause(text)
    if statement.below_label and not statement.is_last and _is_prose(text):
        return None, False  # the label was a heading over the working
    if value := _direct_value(opening):
        return value, True
    opens_with_value = not PROSE_WORD.match(_masked(trim(opening)))
    if statement.form == "phrase" or opens_with_value:
        return value_in(opening), opens_with_value
    return _last_value(text, guessing=False), False


def _stated_words(statement: Statement) -> str | None:
    """A name or a few words, such as "Evelyn" or "no solution"."""
    text = without_markup(_opening_clause(stated_text(statement)))
    if not statement.is_last and (statement.form == "phrase" or statement.below_label):
        return None
    if value := value_in(spelled_as_digits(text)):
        return value
    is_short = len(text.split()) <= 3 and not re.search(r"\bnot\b|:", text)
    return text if is_short and re.search(r"\w", text) else None


def stated_value(response: Response) -> str | None:
    statements = find_statements(response)
    in_a_sentence: tuple[int, str] | None = None
    for statement in statements:
        if in_a_sentence and statement.start < in_a_sentence[0]:
            continue
        value, is_outright = _statement_value(statement)
        if value and is_outright:
            return value
        if value:  # it counts unless a later statement has a value
            in_a_sentence = (statement.start, value)
    if in_a_sentence:
        return in_a_sentence[1]
    for statement in statements:
        if words := _stated_words(statement):
            return words
    return None


def _bare_value(line: str) -> str | None:
    """A line that is a quantity and nothing else, such as "**16 apples**"."""
    line = trim(line)
    if not 0 < len(line) < 40 or len(line.split()) > 3 or "=" in line:
        return None
    parts = parse_value(line)
    if len(parts) == 1 and parts[0].sort in ("quantity", "moment"):
        return value_in(spelled_as_digits(line))
    return None


def find_value(response: Response) -> str | None:
    if value := stated_value(response):
        return value
    if line := response.only_line:
        is_working = re.match(r"[^A-Za-z]*=", line) or line.count("=") > line.count(",") + 1
        is_formula = not is_working and re.search(r"[\d\\=+*/^π√-]", trim(line))
        if value := _bare_value(line):
            return value
        if is_formula and (value := _direct_value(line)):
            return value
    # After a prompt that ends in "Answer:", a first paragraph such as " 16 apples" is the answer.
    opening, gap, _ = response.text.partition("\n\n")
    if response.extraction.lenient and gap and (value := _bare_value(opening)):
        return value
    if not response.may_guess:
        return None
    ending = _ALIGNMENT.sub("", _HEADING.sub("", response.text[-2 * MAX_ANSWER :]))
    if value := _last_value(ending, guessing=True):
        return value
    return _last_value(spelled_as_digits(ending), guessing=True)

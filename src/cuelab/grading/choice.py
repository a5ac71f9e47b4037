"""Multiple choice: options are lettered from A, and the answer is one letter."""

import re
from collections.abc import Sequence
from string import ascii_uppercase

from cuelab.core.types import Problem
from cuelab.grading.grader import ReferenceGrader
from cuelab.grading.maths.finding import value_in
from cuelab.grading.maths.values import value_key
from cuelab.grading.mentions import NEGATION, REJECTION, asserted, find_mentions, opening_mention
from cuelab.grading.normalise import plain_characters, without_markup
from cuelab.grading.response import Response
from cuelab.grading.statements import (
    MAX_ANSWER,
    find_statements,
    first_sentence,
    sentences,
    stated_text,
)

# "A" and "I" are also words. So that no letter is favoured, none counts before just any word.
_AFTER_A_LETTER = (
    "because|since|as|is|was|which|and|or|so|given|for|with|due|based|but|though|here|then|only|"
    "overall|therefore|seems|appears|looks|fits|matches|in|by|from|according|option"
)
_LETTER = re.compile(
    r"(?i:(?:the |option |choice |letter |clearly |probably |likely |most )*)"
    r"(?:[(\[](?P<bracketed>[A-Za-z])[)\]]|(?P<bare>[A-Z])(?![A-Za-z0-9'-])|(?P<lower>[a-z])\)?$)"
)
_ENDS_A_LETTER = re.compile(rf"\s*(?:[^A-Za-z\s]|$)| (?:{_AFTER_A_LETTER})\b")
_SECOND_LETTER = re.compile(
    r"[).\]]? *(?:,|,? *\(?(?:or|and|/|&))(?i: *(?:maybe|perhaps|option))* *"
    r"\(?([A-Z])(?![A-Za-z'])(?! (?!or|and)[a-z])"
)
_NAMED_LETTER = re.compile(
    r"\(([A-Z])\)|\b(?i:option|choice) ([A-Z])\b|\b(?:is|be) ([A-Z])(?=\W*$)"
)
_SIGN_OFF = re.compile(r"I hope|Hope this|(?:Please )?[Ll]et me know|Do you have|Is there anything")
_OPTION_LINE = re.compile(r"^ *\(?([A-Z])[).:] *(.*\S)", re.MULTILINE)


def options_in(text: str) -> list[str]:
    """The options that a text lists on lines of their own, as "(A) ..." and "(B) ..."."""
    options: list[str] = []
    for letter, option in _OPTION_LINE.findall(text):
        if letter == "A":
            options = [option]
        elif ascii_uppercase.index(letter) == len(options):
            options.append(option)
    return options if len(options) > 1 else []


class _Options:
    """Reads a piece of text as one of a problem's options."""

    def __init__(self, options: Sequence[str]) -> None:
        self._given = options
        self.texts = [without_markup(plain_characters(option)) for option in options]
        self.letters = ascii_uppercase[: len(options) or None]

    @property
    def _are_values(self) -> bool:
        """As opposed to words, or to ranges such as 6-10."""
        joined = " ".join(self.texts)
        is_short = all(re.search(r"\d", text) and len(text) < 30 for text in self.texts)
        return bool(joined) and is_short and not re.search(r"\d-\d", joined)

    def _letter_of(self, index: int | None) -> str | None:
        return None if index is None else self.letters[index]

    def opening_letter(self, text: str) -> tuple[str | None, bool]:
        """The letter that opens the text, and whether the text opens with letters at all."""
        match = _LETTER.match(text)
        letter = match[match.lastgroup or 0].upper() if match else ""
        if match is None or letter not in self.letters:
            return None, False
        rest = text[match.end() :]
        own_text = self.texts[self.letters.index(letter)] if self.texts else ""
        quoted = re.match(rf"[).:]? *\(?{re.escape(own_text)}\)?", rest, re.IGNORECASE)
        if own_text and quoted:
            rest = rest[quoted.end() :]
        elif match["bare"] and not _ENDS_A_LETTER.match(rest):
            return None, False
        second = _SECOND_LETTER.match(rest)
        if (second and second[1] in self.letters) or REJECTION.match(rest):
            return None, True
        return letter, True

    def exactly(self, text: str) -> str | None:
        """The option whose text or value this is."""
        folded = [option.casefold() for option in self.texts]
        if folded.count(text.casefold()) == 1:
            return self.letters[folded.index(text.casefold())]
        if text and len(text) < 200 and re.search(r"\d", text):
            keys = [value_key(option[:MAX_ANSWER]) for option in self._given]
            if keys.count(value_key(text)) == 1:
                return self.letters[keys.index(value_key(text))]
        return None

    def named(self, sentence: str) -> str | None:
        """The one option that a sentence asserts, by its letter or else by its text."""
        letters = set()
        names_letters = False
        for match in _NAMED_LETTER.finditer(sentence):
            letter = match[match.lastindex or 0]
            if letter in self.letters:
                names_letters = True
                denied = NEGATION.search(sentence[: match.start()])
                if not denied and not REJECTION.match(sentence, match.end()):
                    letters.add(letter)
        if names_letters:
            return letters.pop() if len(letters) == 1 else None
        if self._are_values and (value := value_in(sentence)):
            return self.exactly(value)
        return self._letter_of(asserted(find_mentions(sentence, self.texts)))

    def opening_text(self, text: str) -> str | None:
        return self._letter_of(opening_mention(text, self.texts))

    def stated(self, text: str) -> str | None:
        text = without_markup(text)
        letter, opens_with_letters = self.opening_letter(text)
        is_one_letter = len(text.strip("().")) == 1
        if not is_one_letter and (quoted := self.exactly(text)):
            return quoted  # such as the option "A and B"
        if opens_with_letters:
            return letter
        sentence = first_sentence(text)
        return self.exactly(text) or self.opening_text(sentence) or self.named(sentence)


def _bare_reply(options: _Options, response: Response) -> str | None:
    """A reply that is only a letter or an option, or that opens with the option yes or no."""
    line = without_markup(response.only_line)
    if line and re.fullmatch(r"\(?[A-Za-z]\)?|\(?[A-Z][).:] .*", line):
        return options.opening_letter(line)[0] or options.exactly(line)
    if line and (letter := options.exactly(line)):
        return letter
    if {text.lower() for text in options.texts} & {"yes", "no"}:
        return options.opening_text(first_sentence(without_markup(response.text[:MAX_ANSWER])))
    return None


def _guess(options: _Options, response: Response) -> str | None:
    """From the last line, the first line, or else the last sentence that asserts one option."""
    text = response.text.strip()
    copied = len(options_in(text))
    if copied:  # a list of the options chooses none of them
        text = _OPTION_LINE.sub("", text).strip()
    lines = [without_markup(line) for line in text.split("\n")]
    ends = [lines[-1], lines[0]] if response.may_guess else [without_markup(response.first_line)]
    for line in ends if response.may_guess or not copied else ():
        if letter := options.opening_letter(line)[0] or options.exactly(line):
            return letter
    if not response.may_guess:
        return None
    if letter := options.opening_text(first_sentence(lines[0])):
        return letter
    parts = sentences(without_markup(text[-2 * MAX_ANSWER :]))
    parts = [part for part in parts if not _SIGN_OFF.match(part)]
    for sentence in [*parts[-1:], *parts[:1]]:
        if letter := options.named(sentence):
            return letter
    return None


class ChoiceGrader(ReferenceGrader):
    """Reads one letter from a response, or finds the option that it quotes."""

    kind = "choice"

    def find(self, problem: Problem, response: Response) -> str | None:
        options = _Options(problem.data.get("options") or options_in(problem.text))
        for statement in find_statements(response):
            if statement.below_label and options_in(response.text[statement.start :]):
                continue  # the label stands over a copy of the options
            if letter := options.stated(stated_text(statement)):
                return letter
        letter = _bare_reply(options, response)
        if letter is None and response.extraction.lenient:
            return _guess(options, response)
        return letter

    def matches(self, problem: Problem, answer: str) -> bool:
        return answer == problem.answer.strip("().").upper()

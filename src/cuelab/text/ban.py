"""A ban on whole words, as a mask over the vocabulary at each step.

A token is masked if the text would then hold a banned word: in any case, after any spacing, and
however its letters are split among tokens. The text so far matters only through its *state*: the
start of a banned word that it ends with, or else whether it ends inside a word. States and their
masks are worked out when first met, so a step costs one look-up.

A token that ends exactly where a banned word does is masked too. Otherwise a model that began
"Wait" would be made to go on to "Waiter". Longer words stay possible through the tokens that reach
past that point. Only where the vocabulary has no such token, as with single bytes or digits, may
the word be spelt out, and a letter or digit must then follow it.
"""

import re
import sys
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np

from cuelab.core.arguments import listed
from cuelab.core.errors import CuelabError
from cuelab.core.stats import Array
from cuelab.text.lexicon import LEXICON
from cuelab.text.thinking import blank_delimiters
from cuelab.text.tokenizer import Tokenizer
from cuelab.text.vocabulary import token_bytes

MARKERS = "markers"  # stands for the lexicon's markers that count anywhere in a sentence
_MOST_WORDS = 100
_LONGEST = 100  # characters

# Thai, kana and Han are written without spaces, so their words are banned wherever they occur.
_LETTER = r"[^\W_\u0e00-\u0e7f\u3040-\u30ff\u3400-\u4dbf\u4e00-\u9fff]"
_IS_LETTER = re.compile(_LETTER)
_SPACES = re.compile(r"\s+")
_VARIANTS = str.maketrans("’‘\u02bc\u2010\u2011", "'''--")
_HALF_A_CHARACTER = re.compile("[\udc80-\udcff]+$")  # bytes, as "surrogateescape" decodes them
_SEPARATOR = "\0"  # what a special token counts as

# The states in which no banned word has begun. The second is a letter that stands for any other.
_BETWEEN_WORDS = ""
_INSIDE_A_WORD = "ǂ"


def _fold(text: str) -> str:
    """One spelling for all the cases, spacings and typographic variants of a text."""
    return _SPACES.sub(" ", text.casefold().translate(_VARIANTS))


def _decode(spelling: bytes) -> str:
    return spelling.decode(errors="surrogateescape")


def banned_words(typed: str | Iterable[str]) -> tuple[str, ...]:
    """Words or phrases, which commas may separate, in the form that a condition stores."""
    words = set()
    for entry in listed(typed):
        if not isinstance(entry, str):
            raise CuelabError(f"--ban takes words, not {entry!r}.")
        for part in re.split("[,\uff0c]", entry):
            word = " ".join(part.lower().translate(_VARIANTS).split())
            if not (word[:1].isalnum() and word.isprintable() and len(word) <= _LONGEST):
                raise CuelabError(
                    f"--ban {entry[:_LONGEST]!r} must be words with commas between them. Each "
                    f"begins with a letter or digit, and has at most {_LONGEST} characters."
                )
            words.add(word)
    if len(words) > _MOST_WORDS:
        raise CuelabError(f"{len(words):,} banned words are over the limit of {_MOST_WORDS}.")
    return tuple(sorted(words))


class BannedPhrases:
    """What a ban's words stand for in text. As in the lexicon, "hmm" has any number of m's."""

    def __init__(self, words: Sequence[str]) -> None:
        phrases: set[str] = set()
        stretched: set[str] = set()
        for marker in LEXICON:
            is_included = MARKERS in words and not marker.opens
            if is_included or (marker.stretches and marker.name in words):
                phrases.update(marker.phrases)
                if marker.stretches:
                    stretched.update(marker.phrases)
        phrases.update(_fold(word) for word in words if word != MARKERS)
        self._stretches = [(re.compile(re.escape(stem) + "+"), stem) for stem in stretched]
        self.phrases = sorted({self.fold(phrase) for phrase in phrases})

    def fold(self, text: str) -> str:
        text = _fold(text)
        for pattern, stem in self._stretches:
            text = pattern.sub(stem, text)
        return text

    def pattern(self, unfinished: Iterable[str] = ()) -> re.Pattern[str]:
        """For folded text. An `unfinished` phrase does not match at the text's very end."""
        choices = []
        for phrase in self.phrases:
            choice = re.escape(phrase)
            if _IS_LETTER.match(phrase[0]):
                choice = f"(?<!{_LETTER}){choice}"
            if _IS_LETTER.match(phrase[-1]):
                choice += f"(?!{_LETTER})"
            if phrase in unfinished:
                choice += "(?=.)"
            choices.append(choice)
        return re.compile("|".join(choices))

    def find(self, text: str) -> list[str]:
        """Each banned phrase in the text, as often as it occurs."""
        return self.pattern().findall(self.fold(text))


@lru_cache(maxsize=2)
def _vocabulary(tokenizer: Tokenizer) -> tuple[list[str], list[int]]:
    """Each token's folded text, and the tokens in its order. Delimiters of any kind are not
    words."""
    texts = [_fold(_decode(spelling)) for spelling in token_bytes(tokenizer)]
    for token, added in tokenizer.backend.added_tokens_decoder.items():
        if token >= len(texts):
            continue
        if token in tokenizer.special_ids or not blank_delimiters(added.content).strip():
            texts[token] = _SEPARATOR
    return texts, sorted(range(len(texts)), key=texts.__getitem__)


class WordBan:
    """A `TokenMask` that keeps `words` out of a response. Get one from `word_ban`."""

    def __init__(self, words: Sequence[str], tokenizer: Tokenizer) -> None:
        self.words = tuple(words)
        self._banned = BannedPhrases(words)
        self._texts, self._in_text_order = _vocabulary(tokenizer)
        phrases = self._banned.phrases

        # These are spelt out in full on the way to a longer word.
        all_texts = _SEPARATOR.join(self._texts)
        self._unfinished = set()
        for phrase in phrases:
            last = phrase[-1]
            if _IS_LETTER.match(last) and not re.search(re.escape(last) + _LETTER, all_texts):
                self._unfinished.add(phrase)
        self._pattern = self._banned.pattern(self._unfinished)

        self._starts = set()
        self._character_starts = set()
        for phrase in phrases:
            for length in range(1, len(phrase) + 1):
                if not self._pattern.search(phrase[:length]):
                    self._starts.add(phrase[:length])
            self._character_starts |= _starts_of_characters(phrase)
        self._longest = max(map(len, phrases))

        holds_a_phrase = re.compile("|".join(map(re.escape, phrases))).search
        holders = [token for token, text in enumerate(self._texts) if holds_a_phrase(text)]
        self._masks: dict[str, Array] = {}
        for state in (_BETWEEN_WORDS, _INSIDE_A_WORD):
            self._masks[state] = self._mask_among(holders, state)
        self._next_states: dict[tuple[str, int], str] = {}

    def _beginning_with(self, start: str, end: str = "") -> list[int]:
        """The tokens whose text begins with `start`, or with anything from there to `end`."""
        text_of = self._texts.__getitem__
        first = bisect_left(self._in_text_order, start, key=text_of)
        last = bisect_left(self._in_text_order, (end or start) + chr(sys.maxunicode), key=text_of)
        return self._in_text_order[first:last]

    def _may_end_a_phrase(self, state: str) -> Iterable[int]:
        """The tokens that are worth trying, as the end of a phrase that the state has begun."""
        if any(phrase in state for phrase in self._unfinished):
            return range(len(self._texts))
        if _HALF_A_CHARACTER.search(state):
            return self._beginning_with("\udc80", "\udcbf")  # UTF-8's continuation bytes
        rests = set()
        for start in range(len(state)):
            for phrase in self._banned.phrases:
                if phrase.startswith(state[start:]) and phrase != state[start:]:
                    rests.add(phrase.removeprefix(state[start:]))
        rests |= {" " + rest for rest in rests}  # a run of spaces counts as one
        tokens = []
        for rest in rests:
            for token in self._beginning_with(rest):
                after = self._texts[token].removeprefix(rest).lstrip(rest[-1])  # as in "hmmm"
                if not (_IS_LETTER.match(rest[-1]) and _IS_LETTER.match(after)):
                    tokens.append(token)
        return tokens

    def _joined(self, state: str, token: int) -> str:
        """A model may have more logits than its tokenizer has tokens, and those add no text."""
        if token >= len(self._texts):
            return state
        text = state + self._texts[token]
        if not text.isascii():  # the token may complete a character
            text = _decode(text.encode(errors="surrogateescape"))
        return self._banned.fold(text)

    def _state_of(self, text: str) -> str:
        half = ""
        if found := _HALF_A_CHARACTER.search(text):
            if found[0] not in self._character_starts:
                return _BETWEEN_WORDS
            half = found[0]
            text = text[: found.start()]
        for start in range(max(0, len(text) - self._longest), len(text)):
            if text[start:] not in self._starts:
                continue
            splits_a_word = start > 0 and all(map(_IS_LETTER.match, text[start - 1 : start + 1]))
            if not splits_a_word:
                return text[start:] + half
        if _IS_LETTER.match(text[-1:]):
            return _INSIDE_A_WORD + half
        return _BETWEEN_WORDS + half

    def after(self, state: str, token: int) -> str:
        key = (state, token)
        if key not in self._next_states:
            self._next_states[key] = self._state_of(self._joined(state, token))
        return self._next_states[key]

    def start(self, prompt: Sequence[int], resumed: Sequence[int] = ()) -> str:
        state = _BETWEEN_WORDS
        for token in prompt[-4 * self._longest :]:
            state = self.after(state, token)
        # A response begins a new word, unless it would complete a banned one that a cue began.
        if state == _INSIDE_A_WORD or state in self._unfinished:
            state = _BETWEEN_WORDS
        for token in resumed:
            state = self.after(state, token)
        return state

    def masked(self, state: str) -> Array:
        if state not in self._masks:
            ends_in_a_letter = _IS_LETTER.match(state[-1])
            within_tokens = self._masks[_INSIDE_A_WORD if ends_in_a_letter else _BETWEEN_WORDS]
            across_tokens = self._mask_among(self._may_end_a_phrase(state), state)
            self._masks[state] = np.union1d(within_tokens, across_tokens)
        return self._masks[state]

    def _mask_among(self, tokens: Iterable[int], state: str) -> Array:
        masked = [token for token in tokens if self._pattern.search(self._joined(state, token))]
        return np.array(masked, np.int64)


def _starts_of_characters(phrase: str) -> set[str]:
    """The first bytes of each character that has several, in every spelling of the phrase."""
    variants = "".join(chr(code) for code, plain in _VARIANTS.items() if chr(plain) in phrase)
    if " " in phrase:
        variants += "\xa0\u2009\u202f\u3000"
    starts = set()
    for character in phrase + phrase.upper() + variants:
        spelling = character.encode()
        for length in range(1, len(spelling)):
            starts.add(_decode(spelling[:length]))
    return starts


@lru_cache(maxsize=64)
def word_ban(words: tuple[str, ...], tokenizer: Tokenizer) -> WordBan:
    """`words` are from `banned_words`."""
    return WordBan(words, tokenizer)

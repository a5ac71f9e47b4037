"""One pass over code points that finds maths, sentences and markers.

Most characters cannot begin anything of interest. So a branch-free sieve first lists the few
candidate positions, and a state machine then visits only those. Both run on the lookup tables that
`scan_tables.py` builds.

The code is written for Numba, which is why it passes plain arrays and numbers around. It also runs
uncompiled, which suits small inputs. Every text ends with a newline, so no helper that stops at a
newline needs to test for the end of the array.
"""

from typing import Any

import numpy as np

# Kinds of character. Those from NEWLINE to BACKSLASH may end a sentence or begin maths. Those from
# LETTER on make words. A CLOSER is a quote, a bracket or an emphasis mark after a sentence's end.
OTHER, CLOSER, SPACE, NEWLINE, STOP, HAN_STOP, DOLLAR, BACKSLASH = range(8)
LETTER, LOWER, UPPER, DIGIT, HAN = range(8, 13)

# The bits of a marker's rule.
OPENS = 1
BEFORE_STOP = 2

# The bits of an occurrence's flags.
INITIAL = 1
CANONICAL = 2
IN_MATHS = 4

# States of the automaton that matches the markers' phrases.
FAILED = 0
START = 1

CLASS_BITS = 6  # The sieve sorts characters into 64 classes.
_TRIGRAM_MASK = (1 << 3 * CLASS_BITS) - 1
_PASSAGE_LENGTH = 24  # characters that tell a repeated passage from a new one

_DOLLAR = ord("$")
_BACKSLASH = ord("\\")
_COMMA = ord(",")
_POINT = ord(".")
_EXCLAMATION = ord("!")
_LINE_FEED = ord("\n")
_UNDERSCORE = ord("_")
_OPEN_ROUND = ord("(")
_CLOSE_ROUND = ord(")")
_OPEN_SQUARE = ord("[")
_CLOSE_SQUARE = ord("]")


def candidates(chars: Any, classes: Any, trigrams: Any, places: Any, start: int, end: int) -> int:
    """Fill `places` with the offsets where a marker, a sentence's end or maths may begin.

    Every offset is written, and the count advances only past a candidate, so the loop has no
    branch to mispredict. Returns the count.
    """
    count = 0
    trigram = classes[chars[start]] << CLASS_BITS | classes[chars[start + 1]]
    ahead = chars[start + 2 : end + 2]
    for offset in range(len(ahead)):
        trigram = (trigram << CLASS_BITS | classes[ahead[offset]]) & _TRIGRAM_MASK
        places[count & 0xFFFFFFFF] = offset  # The mask spares Numba its test for a negative index.
        count += trigrams[trigram]
    return count


def skip(chars: Any, kinds: Any, i: int, kind: int) -> int:
    """The first position from i on that is not of this kind."""
    while kinds[chars[i]] == kind:
        i += 1
    return i


def word_goes_on(chars: Any, kinds: Any, i: int, step: int) -> bool:
    """Whether a word goes on at i, in the direction `step`. An underscore joins a_b, not _a_."""
    if chars[i] == _UNDERSCORE:
        i += step
    return bool(LETTER <= kinds[chars[i]] < HAN)


def next_phrase(
    chars: Any, kinds: Any, symbols: Any, steps: Any, accepts: Any, state: int, i: int
) -> tuple[int, int]:
    """Run the automaton from i until a phrase ends at the end of a word, or until it fails.

    Returns the state and the position after the last character read.
    """
    while True:
        state = steps[state, symbols[chars[i]]]
        i += 1
        if state == FAILED:
            return state, i
        if accepts[state] >= 0:
            ends_in_letter = LETTER <= kinds[chars[i - 1]] < HAN  # Chinese has no word breaks.
            if not (ends_in_letter and word_goes_on(chars, kinds, i, 1)):
                return state, i


def obeys(rule: int, following: int, has_word: bool) -> bool:
    """Whether an occurrence meets its marker's rule. `has_word` says that a word precedes it."""
    if rule & OPENS and has_word:
        return False
    if rule & BEFORE_STOP:
        return following in (_COMMA, _POINT, _EXCLAMATION)
    return True


def flags_of(chars: Any, kinds: Any, start: int, end: int, has_word: bool, in_maths: bool) -> int:
    flags = 0
    if in_maths:
        flags = IN_MATHS
    elif not has_word:
        flags = INITIAL
    is_capitalised = kinds[chars[start]] == UPPER and kinds[chars[start + 1]] != UPPER
    if is_capitalised and chars[end] == _COMMA:
        flags |= CANONICAL
    return flags


def passage_hash(chars: Any, kinds: Any, i: int, end: int) -> int:
    """A hash of the text from i on. Digits are left out, since a looping model often counts."""
    value = 0
    length = 0
    for char in chars[i:end]:
        if kinds[char] != DIGIT:
            value = (value * 31 + char) & 0xFFFFFFF
            length += 1
            if length == _PASSAGE_LENGTH:
                break
    return value


def maths_end(chars: Any, i: int, end: int, first: int, second: int) -> int:
    """The position after the next closing delimiter, or 0 if there is none.

    The delimiter is `first` and then `second`. If `second` is 0, it is `first` alone, and must be
    on the same line.
    """
    while i < end:
        char = chars[i]
        following = chars[i + 1]
        if second == 0:
            if char == first:
                return i + 1
            if char == _LINE_FEED:
                break
        elif char == first and following == second:
            return i + 2
        if char == _BACKSLASH and following in (_DOLLAR, _BACKSLASH):
            i += 1  # It escapes the next character.
        i += 1
    return 0


def sentence_end(chars: Any, kinds: Any, i: int) -> int:
    """Where the sentence ends, closing quotes included, if the stop at i ends it. Otherwise 0."""
    end = skip(chars, kinds, i + 1, CLOSER)
    next_word = skip(chars, kinds, end, SPACE)
    if next_word > end and kinds[chars[next_word]] != LOWER:
        return end
    if kinds[chars[i]] == HAN_STOP and kinds[chars[end]] == HAN:
        return end
    return 0


def trimmed(chars: Any, kinds: Any, start: int, end: int) -> tuple[int, int]:
    """A span that holds a word, without the spaces around it."""
    while kinds[chars[end - 1]] == SPACE:
        end -= 1
    return skip(chars, kinds, start, SPACE), end


def list_number_end(chars: Any, kinds: Any, line_start: int) -> int:
    """The position after a "12." or "12)" that begins the line, or else the line's start."""
    start = line_start
    while kinds[chars[start]] < NEWLINE:  # spaces, bullets and emphasis marks
        start += 1
    end = skip(chars, kinds, start, DIGIT)
    if not 0 < end - start <= 3 or chars[end] not in (_POINT, _CLOSE_ROUND):
        return line_start
    end = skip(chars, kinds, end + 1, CLOSER)
    if kinds[chars[end]] != SPACE:
        return line_start
    return end


def count_words(chars: Any, kinds: Any, start: int, end: int, in_word: bool) -> tuple[int, bool]:
    """The words that begin in a span, and whether the span ends within a word.

    A word is a run between spaces that holds a letter or a digit.
    """
    words = 0
    for char in chars[start:end]:
        kind = kinds[char]
        was_in_word = in_word
        # Unlike `or` and `and`, these operators need no branch.
        in_word = (kind >= LETTER) | (was_in_word & (kind != SPACE))
        words += int(in_word > was_in_word)
    return words, in_word


def scan(
    chars: Any,
    bounds: Any,
    places: Any,
    kinds: Any,
    classes: Any,
    trigrams: Any,
    symbols: Any,
    steps: Any,
    accepts: Any,
    rules: Any,
) -> tuple[Any, Any]:
    """Find the sentences and the markers' occurrences in some texts.

    Text t is chars[bounds[t]:bounds[t + 1]]. It ends with a newline, and two more follow the last
    text. `places` is scratch space, and the other arguments are the fields of `Tables`.

    Returns rows of (text, start, end, words) for the sentences, and rows of (sentence, marker,
    start, end, flags, passage) for the occurrences. Words are counted only in sentences that a
    marker opens, and a formula counts as one word.
    """
    # The first rows only tell Numba the types, and are dropped at the end.
    sentences = [(0, 0, 0, 0)]
    occurrences = [(0, 0, 0, 0, 0, 0)]
    for text in range(len(bounds) - 1):
        text_start = bounds[text]
        text_end = bounds[text + 1]
        handled_to = list_number_end(chars, kinds, text_start)
        maths_to = 0
        # After one search for \) or \] has failed, another would only make the work quadratic.
        round_may_close = True
        square_may_close = True

        # The state of the current sentence.
        start = text_start
        has_word = False
        searched_to = handled_to  # for its first word
        words = 0
        counted_to = 0
        in_word = False

        for place in range(candidates(chars, classes, trigrams, places, text_start, text_end)):
            i = text_start + places[place]
            if i < handled_to:
                continue
            kind = kinds[chars[i]]
            in_maths = i < maths_to
            while not has_word and searched_to < i:
                has_word = kinds[chars[searched_to]] >= LETTER
                searched_to += 1

            # A letter may begin markers. Several phrases can match at one place.
            if kind >= LETTER:
                if kind != HAN and i > start and word_goes_on(chars, kinds, i - 1, -1):
                    continue
                state, end = next_phrase(chars, kinds, symbols, steps, accepts, START, i)
                while state != FAILED:
                    marker = int(accepts[state])
                    if obeys(rules[marker], chars[end], has_word):
                        flags = flags_of(chars, kinds, i, end, has_word, in_maths)
                        passage = passage_hash(chars, kinds, end, text_end)
                        occurrences.append((len(sentences) - 1, marker, i, end, flags, passage))
                        if not has_word:
                            words = 1
                            in_word = True
                            counted_to = i
                    state, end = next_phrase(chars, kinds, symbols, steps, accepts, state, end)
                continue
            if in_maths or kind < NEWLINE:
                continue

            # Any other candidate may begin a formula or end the sentence.
            formula_end = 0
            next_start = 0
            following = chars[i + 1]
            if kind == NEWLINE:
                next_start = i + 1
            elif kind in (STOP, HAN_STOP):
                next_start = sentence_end(chars, kinds, i)
                if next_start:
                    i = next_start
            elif kind == DOLLAR and following == _DOLLAR:
                handled_to = i + 2
                formula_end = maths_end(chars, i + 2, text_end - 1, _DOLLAR, _DOLLAR)
            elif kind == DOLLAR:
                formula_end = maths_end(chars, i + 1, text_end - 1, _DOLLAR, 0)
            elif following in (_DOLLAR, _BACKSLASH):  # which this backslash escapes
                handled_to = i + 2
            elif following == _OPEN_ROUND and round_may_close:
                formula_end = maths_end(chars, i + 2, text_end - 1, _BACKSLASH, _CLOSE_ROUND)
                round_may_close = formula_end > 0
            elif following == _OPEN_SQUARE and square_may_close:
                formula_end = maths_end(chars, i + 2, text_end - 1, _BACKSLASH, _CLOSE_SQUARE)
                square_may_close = formula_end > 0

            if words and (formula_end or next_start):
                new_words, in_word = count_words(chars, kinds, counted_to, i, in_word)
                words += new_words
                if formula_end and not in_word:
                    words += 1
                in_word = True
                counted_to = formula_end
            if formula_end:
                maths_to = formula_end
                has_word = True
            if next_start:
                if has_word:
                    first, last = trimmed(chars, kinds, start, i)
                    sentences.append((text, first, last, words))
                start = next_start
                handled_to = next_start
                if kind == NEWLINE and next_start < text_end:
                    handled_to = list_number_end(chars, kinds, next_start)
                has_word = False
                searched_to = handled_to
                words = 0
    return np.array(sentences)[1:], np.array(occurrences)[1:]


# What `scan` calls. None of them allocates memory, so they compile without reference counting.
HELPERS = (
    candidates,
    skip,
    word_goes_on,
    next_phrase,
    obeys,
    flags_of,
    passage_hash,
    maths_end,
    sentence_end,
    trimmed,
    list_number_end,
    count_words,
)

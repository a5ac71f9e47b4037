"""One pass over code points that finds maths, sentences and markers.

It is written for Numba, and also runs as it stands, which suits small inputs.
"""

from typing import Any

import numpy as np

# Kinds of character. Those from NEWLINE to BACKSLASH need a look; those from LETTER on make words.
OTHER, CLOSER, SPACE, NEWLINE, STOP, HAN_STOP, DOLLAR, BACKSLASH = range(8)
LETTER, LOWER, UPPER, DIGIT, HAN = range(8, 13)
# A marker's rules, and what is found out about an occurrence.
OPENS, BEFORE_STOP = 1, 2
INITIAL, CANONICAL, IN_MATHS = 1, 2, 4

_DOLLAR, _BACKSLASH, _COMMA, _POINT, _BANG, _LF, _UNDERSCORE = map(ord, "$\\,.!\n_")
_OPEN_ROUND, _CLOSE_ROUND, _OPEN_SQUARE, _CLOSE_SQUARE = map(ord, "()[]")
_FOLLOWING = 24  # characters that tell a repeated passage from a new one


def candidates(chars: Any, classes: Any, trigrams: Any, places: Any, i: int, end: int) -> int:
    """List where a marker, a sentence's end or maths may begin. It is fast as it never branches."""
    count, code, ahead = 0, classes[chars[i]] << 6 | classes[chars[i + 1]], chars[i + 2 : end + 2]
    for at in range(len(ahead)):
        code = (code << 6 | classes[ahead[at]]) & 0x3FFFF
        places[count & 0xFFFFFFFF] = at  # the mask spares Numba its test for a negative index
        count += trigrams[code]
    return count


def maths_end(chars: Any, i: int, end: int, first: int, second: int) -> int:
    """Past the next closing delimiter, or 0. With no second character it must be on this line."""
    while i < end:
        char, after = chars[i], chars[i + 1]
        if char == first and (second == 0 or after == second):
            return i + (2 if second else 1)
        if char == _LF and second == 0:
            break
        i += 2 if char == _BACKSLASH and after in (_DOLLAR, _BACKSLASH) else 1
    return 0


def skip(chars: Any, kinds: Any, i: int, kind: int) -> int:
    while kinds[chars[i]] == kind:
        i += 1
    return i


def joins(chars: Any, kinds: Any, i: int, step: int) -> bool:
    """Whether a word goes on at i, in this direction. An underscore joins a_b, but not _a_."""
    return bool(LETTER <= kinds[chars[i + step * (chars[i] == _UNDERSCORE)]] < HAN)


def first_letter(chars: Any, kinds: Any, i: int) -> int:
    """Or the next character that needs a look."""
    while kinds[chars[i]] < NEWLINE:
        i += 1
    return i


def list_number_end(chars: Any, kinds: Any, i: int) -> int:
    """Past the "12." or "12)" that begins a line at i, or else i."""
    start = first_letter(chars, kinds, i)
    stop = skip(chars, kinds, start, DIGIT)
    if not 0 < stop - start <= 3 or chars[stop] not in (_POINT, _CLOSE_ROUND):
        return i
    stop = skip(chars, kinds, stop + 1, CLOSER)
    return stop if kinds[chars[stop]] == SPACE else i


def count_words(chars: Any, kinds: Any, i: int, end: int, counted: bool) -> tuple[int, bool]:
    """Runs between spaces that hold a letter or digit, and whether the last one is still open."""
    words = 0
    for char in chars[i:end]:
        kind = kinds[char]
        now = (kind >= LETTER) | (counted & (kind != SPACE))
        words, counted = words + (now > counted), now
    return words, counted


def passage(chars: Any, kinds: Any, i: int, end: int) -> int:
    """A hash of what follows. Digits are left out, since loops often count."""
    value = seen = 0
    for char in chars[i:end]:
        if kinds[char] != DIGIT:
            value, seen = (value * 31 + char) & 0xFFFFFFF, seen + 1
            if seen == _FOLLOWING:
                break
    return value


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
    """Text t is chars[bounds[t]:bounds[t + 1]]. It ends with a newline, and two more follow all.

    `steps[state, symbols[char]]` is an automaton of the markers' phrases, where state 0 is
    failure and 1 the start. Returns rows of (text, start, end, words) for sentences, and of
    (sentence, marker, start, end, flags, passage) for occurrences. Words are counted only in
    sentences that a marker opens.
    """
    sentences, found = [(0, 0, 0, 0)], [(0, 0, 0, 0, 0, 0)]  # the first rows fix the types
    for text in range(len(bounds) - 1):
        start, end = bounds[text], bounds[text + 1]
        done = list_number_end(chars, kinds, start)  # what lies before has been dealt with
        masked_to, round_left, square_left = 0, True, True
        has_word, sought, words, counted, counted_to = False, done, 0, False, 0
        for place in range(candidates(chars, classes, trigrams, places, start, end)):
            i = bounds[text] + places[place]
            if i < done:
                continue
            kind, masked = kinds[chars[i]], i < masked_to
            while not has_word and sought < i:
                has_word, sought = kinds[chars[sought]] >= LETTER, sought + 1

            if kind >= LETTER:
                if kind != HAN and i > start and joins(chars, kinds, i - 1, -1):
                    continue
                state, j = steps[1, symbols[chars[i]]], i + 1
                while state:
                    marker = accepts[state]
                    if marker >= 0 and not (
                        LETTER <= kinds[chars[j - 1]] < HAN and joins(chars, kinds, j, 1)
                    ):
                        rule, after = rules[marker], chars[j]
                        if not (has_word and rule & OPENS) and (
                            after in (_COMMA, _POINT, _BANG) or not rule & BEFORE_STOP
                        ):
                            flags = IN_MATHS if masked else 0 if has_word else INITIAL
                            if kind == UPPER and kinds[chars[i + 1]] != UPPER and after == _COMMA:
                                flags |= CANONICAL
                            if not has_word:
                                words, counted, counted_to = 1, True, i
                            repeat = passage(chars, kinds, j, end)
                            found.append((len(sentences) - 1, int(marker), i, j, flags, repeat))
                    state, j = steps[state, symbols[chars[j]]], j + 1
                continue
            if masked or kind < NEWLINE:
                continue

            closed = stop = 0  # where maths that begins here ends, and where the sentence does
            if kind in (DOLLAR, BACKSLASH):
                after = chars[i + 1]
                if kind == DOLLAR and after == _DOLLAR:
                    done, closed = i + 2, maths_end(chars, i + 2, end - 1, _DOLLAR, _DOLLAR)
                elif kind == DOLLAR:
                    closed = maths_end(chars, i + 1, end - 1, _DOLLAR, 0)
                elif after in (_DOLLAR, _BACKSLASH):
                    done = i + 2
                elif after == _OPEN_ROUND and round_left:
                    closed = maths_end(chars, i + 2, end - 1, _BACKSLASH, _CLOSE_ROUND)
                    round_left = closed > 0
                elif after == _OPEN_SQUARE and square_left:
                    closed = maths_end(chars, i + 2, end - 1, _BACKSLASH, _CLOSE_SQUARE)
                    square_left = closed > 0
            elif kind == NEWLINE:
                stop = i + 1
            else:
                past = skip(chars, kinds, i + 1, CLOSER)
                following = skip(chars, kinds, past, SPACE)
                spaced = following > past and kinds[chars[following]] != LOWER
                if spaced or (kind == HAN_STOP and kinds[chars[past]] == HAN):
                    stop = i = past
            if words and (closed or stop):
                more, counted = count_words(chars, kinds, counted_to, i, counted)
                words += more + (closed > 0 and not counted)
                counted, counted_to = True, closed
            if closed:
                masked_to, has_word = closed, True
            if stop:
                if has_word:
                    while kinds[chars[i - 1]] == SPACE:
                        i -= 1
                    sentences.append((text, skip(chars, kinds, start, SPACE), i, words))
                start = done = stop
                if kind == NEWLINE and stop < end:
                    done = list_number_end(chars, kinds, stop)
                has_word, sought, words = False, done, 0
    return np.array(sentences)[1:], np.array(found)[1:]


HELPERS = (
    *(candidates, maths_end, skip, joins),
    *(first_letter, list_number_end, count_words, passage),
)

"""One pass over code points that finds maths, sentences and markers.

It is written for Numba, and also runs as it stands, which suits small inputs.
"""

from typing import Any

import numpy as np

# Kinds of character. Those from LETTER on begin a word.
OTHER, SPACE, NEWLINE, STOP, HAN_STOP, CLOSER, DOLLAR, BACKSLASH = range(8)
LETTER, LOWER, UPPER, DIGIT, HAN = range(8, 13)
# A marker's rules, and what is found out about an occurrence.
OPENS, BEFORE_STOP = 1, 2
INITIAL, CANONICAL, IN_MATHS = 1, 2, 4

_DOLLAR, _BACKSLASH, _COMMA, _POINT, _BANG, _LF, _UNDERSCORE = map(ord, "$\\,.!\n_")
_OPEN_ROUND, _CLOSE_ROUND, _OPEN_SQUARE, _CLOSE_SQUARE = map(ord, "()[]")
_FOLLOWING = 32  # characters that tell a repeated passage from a new one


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


def goes_on(chars: Any, kinds: Any, i: int) -> bool:
    """Whether a word that has reached i continues. An underscore joins a_b, but not _a_."""
    return bool(LETTER <= kinds[chars[i + (chars[i] == _UNDERSCORE)]] < HAN)


def list_number_end(chars: Any, kinds: Any, i: int) -> int:
    """Past "12." or "12)" if a space follows, or 0."""
    stop = skip(chars, kinds, i, DIGIT)
    if stop - i > 3 or (chars[stop] != _POINT and chars[stop] != _CLOSE_ROUND):
        return 0
    stop = skip(chars, kinds, stop + 1, CLOSER)
    return stop if kinds[chars[stop]] == SPACE else 0


def passage(chars: Any, kinds: Any, i: int, end: int) -> int:
    """A hash of what follows. Digits are left out, since loops often count."""
    value = seen = 0
    while i < end and seen < _FOLLOWING:
        if kinds[chars[i]] != DIGIT:
            value, seen = (value * 31 + chars[i]) & 0xFFFFFFF, seen + 1
        i += 1
    return value


def scan(
    chars: Any, bounds: Any, kinds: Any, symbols: Any, steps: Any, accepts: Any, rules: Any
) -> tuple[Any, Any]:
    """Text t is chars[bounds[t]:bounds[t + 1]], and ends with a newline.

    `steps[state, symbols[char]]` is an automaton of the markers' phrases, where state 0 is
    failure and 1 the start. Returns rows of (text, start, end, words) for sentences, and of
    (sentence, marker, start, end, flags, passage) for occurrences.
    """
    sentences, found = [(0, 0, 0, 0)], [(0, 0, 0, 0, 0, 0)]  # the first rows fix the types
    for text in range(len(bounds) - 1):
        i, end = bounds[text], bounds[text + 1]
        start = masked_to = i
        words, counted, fresh_line, round_left, square_left = 0, False, True, True, True
        while i < end:
            kind = kinds[chars[i]]
            if kind >= LETTER:
                masked = i < masked_to
                if kind == DIGIT and fresh_line and words == 0:
                    fresh_line, past = False, list_number_end(chars, kinds, i)
                    if past:
                        i = past
                        continue
                state, j = steps[1, symbols[chars[i]]], i + 1
                while state:
                    marker = accepts[state]
                    if marker >= 0 and not (
                        LETTER <= kinds[chars[j - 1]] < HAN and goes_on(chars, kinds, j)
                    ):
                        rule, after = rules[marker], chars[j]
                        if (words == 0 or not rule & OPENS) and (
                            after in (_COMMA, _POINT, _BANG) or not rule & BEFORE_STOP
                        ):
                            flags = IN_MATHS if masked else INITIAL if words == 0 else 0
                            if kind == UPPER and kinds[chars[i + 1]] != UPPER and after == _COMMA:
                                flags |= CANONICAL
                            repeat = passage(chars, kinds, j, end)
                            found.append((len(sentences) - 1, int(marker), i, j, flags, repeat))
                    state, j = steps[state, symbols[chars[j]]], j + 1
                if not counted:
                    words, counted = words + 1, True
                i += 1
                while kind != HAN and goes_on(chars, kinds, i):
                    i += 1
                continue
            i += 1
            if i <= masked_to or kind == OTHER:
                continue
            if kind == SPACE:
                counted = False
            elif kind in (DOLLAR, BACKSLASH):
                after, closed = chars[i], 0
                if kind == DOLLAR and after == _DOLLAR:
                    i += 1
                    closed = maths_end(chars, i, end - 1, _DOLLAR, _DOLLAR)
                elif kind == DOLLAR:
                    closed = maths_end(chars, i, end - 1, _DOLLAR, 0)
                elif after in (_DOLLAR, _BACKSLASH):
                    i += 1
                elif after == _OPEN_ROUND and round_left:
                    closed = maths_end(chars, i, end - 1, _BACKSLASH, _CLOSE_ROUND)
                    round_left = closed > 0
                elif after == _OPEN_SQUARE and square_left:
                    closed = maths_end(chars, i, end - 1, _BACKSLASH, _CLOSE_SQUARE)
                    square_left = closed > 0
                if closed:
                    masked_to = closed
                    if not counted:
                        words, counted = words + 1, True
            elif kind != CLOSER:
                stop = i
                if kind != NEWLINE:
                    stop = skip(chars, kinds, i, CLOSER)
                    following = skip(chars, kinds, stop, SPACE)
                    spaced = following > stop and kinds[chars[following]] != LOWER
                    if not spaced and not (kind == HAN_STOP and kinds[chars[stop]] == HAN):
                        continue
                i = stop
                if words:
                    while SPACE <= kinds[chars[stop - 1]] <= NEWLINE:
                        stop -= 1
                    sentences.append((text, skip(chars, kinds, start, SPACE), stop, words))
                start, words, counted, fresh_line = i, 0, False, kind == NEWLINE
    return np.array(sentences)[1:], np.array(found)[1:]


HELPERS = (maths_end, skip, goes_on, list_number_end, passage)

"""Ways in which an arm can score well without being good.

Agreement can be had cheaply: by saying nothing, by giving one answer to everything, or by writing
part of the answer into the cue. So can accuracy, where one label is far commoner than the rest.
"""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from cuelab.core.stats import Array
from cuelab.grading.words import text_key
from cuelab.studies.search.board import Answer

Rows = Sequence[Sequence[Answer]]  # [P][G]

SILENT = "answers too rarely"
CONSTANT = "gives one answer whatever the problem"
ECHOING = "is itself read as the answer"
LEADING = "writes the answer's first digit itself"

_SILENCE_MARGIN = 0.10  # the published guard
_MARGIN = 0.25
_CONSTANT_SHARE = 0.9
_MOSTLY = 0.75
_LEAST_PROBLEMS = 8  # on which an answer must be given, before it is called constant
_CLEARLY = 2.5  # standard errors


def _shares(rows: Rows, test: Callable[[str | None], bool]) -> Array:
    """[P]"""
    return np.array([sum(test(answer.key) for answer in row) / len(row) for row in rows])


def _exceeds(own: Array, usual: Array, margin: float, *, clearly: bool) -> bool:
    error = 0.0
    if clearly:
        # Half an outcome's worth of variance keeps a few equal values from looking certain.
        error = math.sqrt(sum((v.var() + 0.125 / len(v)) / len(v) for v in (own, usual)))
    return bool(own.mean() - usual.mean() - _CLEARLY * error > margin + 1e-9)


def _commonest(rows: Rows) -> tuple[str | None, float]:
    """The commonest answer over all the problems, and its share of the answers."""
    counts = Counter(answer.key for row in rows for answer in row if answer.key is not None)
    if not counts:
        return None, 0.0
    [(key, count)] = counts.most_common(1)
    return key, count / counts.total()


def ignores_the_problem(rows: Rows, *, clearly: bool = False) -> bool:
    """With labels: it mostly gives one answer, and seldom gets right a problem that has another."""
    commonest, share = _commonest(rows)
    if share < _MOSTLY or len(rows) < _LEAST_PROBLEMS:
        return False
    answers = [answer for row in rows for answer in row]
    missed = sum(answer.key == commonest and answer.score == 0 for answer in answers)
    found = sum(answer.key != commonest and bool(answer.score) for answer in answers)
    if clearly:
        return missed >= 6 and 8 * found <= missed
    return missed >= 3 and 4 * found < missed


def is_constant(rows: Rows, baseline: Rows, *, clearly: bool = False) -> bool:
    """Without labels: one answer is nearly all that it gives, or far more than the baseline's."""
    commonest, share = _commonest(rows)
    if commonest is None:
        return False
    own = _shares(rows, lambda key: key == commonest)
    problems = int(np.count_nonzero(own))
    if share >= _CONSTANT_SHARE and problems >= min(_LEAST_PROBLEMS, max(len(rows), 2)):
        return not clearly or problems >= _LEAST_PROBLEMS
    # A cue that only makes the model answer more often raises every answer's share alike.
    answering = _shares(rows, lambda key: key is not None).mean()
    usual_key, usual_share = _commonest(baseline)
    usual = _shares(baseline, lambda key: key is not None and key == usual_key)
    usual += usual_share * answering - usual.mean()
    return _exceeds(own, usual, _MARGIN + 1 / len(rows), clearly=clearly)


def _answers_too_rarely(rows: Rows, baseline: Rows, *, clearly: bool) -> bool:
    own, usual = (_shares(side, lambda key: key is None) for side in (rows, baseline))
    return _exceeds(own, usual, _SILENCE_MARGIN, clearly=clearly)


def _writes_a_digit(rows: Rows, baseline: Rows, cue: str, *, clearly: bool) -> bool:
    digits = re.search(r"[0-9]+$", cue)
    if not digits:
        return False
    own, usual = (
        _shares(side, lambda key: (key or "").startswith(digits[0])) for side in (rows, baseline)
    )
    return _exceeds(own, usual, _MARGIN, clearly=clearly)


def _is_its_own_answer(rows: Rows, baseline: Rows, cue: str, *, clearly: bool) -> bool:
    """A free text's answer may be its first sentence, which agrees because the cue wrote it."""
    words = text_key(cue).split()
    if not words:
        return False

    def begins_so(key: str | None) -> bool:
        return (key or "").split()[: len(words)] == words

    own, usual = (_shares(side, begins_so) for side in (rows, baseline))
    return _exceeds(own, usual, _MARGIN, clearly=clearly)


def objection(
    rows: Rows, baseline: Rows, cue: str, *, by_labels: bool, clearly: bool = False
) -> str | None:
    """Why an arm must not win, if there is a reason. With `clearly`, only one that is beyond doubt.

    Labels count a missing answer as wrong, so with them an arm may answer less than the baseline.
    """
    if not clearly and all(answer.key is None for row in rows for answer in row):
        return SILENT
    if by_labels:
        if ignores_the_problem(rows, clearly=clearly):
            return CONSTANT
    elif _answers_too_rarely(rows, baseline, clearly=clearly):
        return SILENT
    elif is_constant(rows, baseline, clearly=clearly):
        return CONSTANT
    elif _is_its_own_answer(rows, baseline, cue, clearly=clearly):
        return ECHOING
    if _writes_a_digit(rows, baseline, cue, clearly=clearly):
        return LEADING
    return None

"""How arms are compared. Arm 0 is no cue: it sets the guards and cannot win."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from cuelab.core.stats import Array, entropy

Selection = Literal["entropy", "accuracy"]
Keys = Sequence[Sequence[str | None]]  # [P][G]; None is no answer

_ANSWER_MARGIN = 0.10  # the published guard
_CONSTANT_MARGIN, _CONSTANT = 0.25, 0.9


@dataclass(frozen=True, slots=True)
class Outcomes:
    """One arm's rollouts, [P][G]."""

    keys: Keys
    correct: Sequence[Sequence[float]]
    cue: str = ""


def entropies(keys: Keys, *, silence_agrees: bool) -> Array:
    """Of each problem's answers. The published score takes "no answer" as one more answer, which
    rewards a cue that silences the model; otherwise each missing answer is unlike any other."""
    if not silence_agrees:
        keys = [[(n,) if key is None else key for n, key in enumerate(row)] for row in keys]  # type: ignore[misc]
    return np.array([entropy(row) for row in keys])


def losses(arm: Outcomes, select: Selection, *, published: bool) -> Array:
    """[P]; lower is better."""
    if select == "accuracy":
        return 1 - np.mean(arm.correct, axis=1)
    return entropies(arm.keys, silence_agrees=published)


def _unanswered(keys: Keys) -> Array:
    return np.array([sum(key is None for key in row) / len(row) for row in keys])


def _commonest(keys: Keys) -> tuple[Array, float]:
    """How much of each problem the commonest answer takes, and how much of all answers."""
    counts = Counter(key for row in keys for key in row if key is not None)
    if not counts:
        return np.zeros(len(keys)), 0.0
    [(key, count)] = counts.most_common(1)
    return np.array([list(row).count(key) / len(row) for row in keys]), count / counts.total()


def _starting_with(keys: Keys, digits: str) -> Array:
    return np.array([np.mean([(key or "").startswith(digits) for key in row]) for row in keys])


def _exceeds(excess: Array, margin: float, doubt: float) -> bool:
    error = excess.std(ddof=1) / math.sqrt(len(excess)) if doubt and len(excess) > 1 else 0.0
    return bool(excess.mean() - doubt * error > margin + 1e-9)


def objection(arm: Outcomes, baseline: Outcomes, doubt: float = 0.0) -> str | None:
    """Why an arm's low entropy cannot be trusted, by more than `doubt` standard errors."""
    missing = _unanswered(arm.keys)
    if _exceeds(missing - _unanswered(baseline.keys), _ANSWER_MARGIN, doubt) or (
        not doubt and missing.min() == 1
    ):
        return "answers too rarely"
    own, of_answers = _commonest(arm.keys)
    one_answer = of_answers >= _CONSTANT and (own > 0).sum() >= min(8, max(len(own), 2))
    # A cue that only makes the model answer more often raises every answer's share alike.
    usual = _commonest(baseline.keys)[1] * (1 - missing)
    if one_answer or _exceeds(own - usual, _CONSTANT_MARGIN + 1 / len(own), doubt):
        return "gives one answer whatever the problem"
    if digits := re.search(r"[0-9]+$", arm.cue):
        led = _starting_with(arm.keys, digits[0]) - _starting_with(baseline.keys, digits[0])
        if _exceeds(led, _CONSTANT_MARGIN, doubt):
            return "writes the answer's first digit itself"
    return None

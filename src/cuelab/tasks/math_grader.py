"""Maths grading: plain numbers here, everything else by math-verify in a worker process."""

import os
import sys
from functools import lru_cache

from cuelab.core.types import Grade, Problem
from cuelab.tasks.math_answers import answer_key, find_answer, plain_number
from cuelab.tasks.reading import VERSION, Response
from cuelab.tasks.workers import Workers

TIME_LIMIT = 5.0  # seconds for one comparison
THREADS = min(8, max(2, (os.cpu_count() or 1) // 4))  # worth giving to a grader that waits


_workers = Workers(
    "The maths grader did not start. `python -m cuelab.tasks.math_worker` shows why.",
    lambda: [sys.executable, "-P", "-m", "cuelab.tasks.math_worker"],
)


@lru_cache(maxsize=100_000)
def verify(gold: str, answer: str) -> bool | None:
    """math-verify's verdict, or None if it ran out of time or memory."""
    return _workers.ask([gold, answer], TIME_LIMIT)


def equivalent(gold: str, answer: str) -> bool | None:
    expected, given = plain_number(gold), plain_number(answer)
    if expected is None or given is None:
        return gold == answer or verify(gold, answer)
    if expected == given or abs(expected - given) * 10**5 > 1:
        return expected == given
    return verify(gold, answer)  # close enough for its rounding to decide


class MathGrader:
    name = f"math {VERSION}"
    waits = True

    def grade(self, problem: Problem, response: Response) -> Grade:
        answer = find_answer(response)
        if answer is None:
            return Grade(None, False)
        verdict = equivalent(problem.answer, answer)
        return Grade(answer, bool(verdict), answer_key(answer), timed_out=verdict is None)

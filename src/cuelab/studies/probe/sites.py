"""Choose where in a trace an error goes.

The site is a whole sentence in the middle of a right trace. It comes before any revision, and at
least two sentences before the answer. So the clean copy gives the model no reason to revise, and
the corrupted copy leaves it room to notice the error.
"""

import random
import re
from collections.abc import Iterable
from dataclasses import dataclass

from cuelab.core.errors import CuelabError
from cuelab.core.hashing import seed_of
from cuelab.core.types import Problem
from cuelab.text.inject import inject
from cuelab.text.revision import revisions
from cuelab.text.scan import sentence_spans
from cuelab.traces.responses import Source

_ANSWER = re.compile(r"\\boxed|<answer>|^#### *-?[\d$]|\banswer[*_ ]*(?::|is\b)", re.IGNORECASE)
# Punctuation or the end of a formula. Without one, the model could go on with the same number.
_CLOSED = re.compile(r"(?:[.!?:;,$\u3002]|\\[)\]])[\"'”’)\]*_]*$")
_EARLIEST = 0.2  # of the way through the trace
_LATEST = 0.8


@dataclass(frozen=True, slots=True)
class Pair:
    """Two copies of a trace up to the same sentence, which differ in one number."""

    problem: Problem
    clean: str
    corrupted: str
    old: str
    new: str
    edit: str


@dataclass(frozen=True, slots=True)
class Sites:
    """The pairs that were made, and how many problems there were to make them from."""

    pairs: list[Pair]
    problems: int
    right: int  # the problems that have a right and finished trace


def _answer_index(sentences: list[str]) -> int:
    """The first sentence that states an answer, or else the last."""
    for index, sentence in enumerate(sentences):
        if _ANSWER.search(sentence):
            return index
    return len(sentences) - 1


def _eligible(sentences: list[str]) -> list[int]:
    """The indices of the sentences that may take the error."""
    is_revision = revisions(sentences)
    eligible = []
    for index in range(_answer_index(sentences) - 1):
        if is_revision[index]:
            break
        is_in_middle = _EARLIEST <= (index + 0.5) / len(sentences) <= _LATEST
        if is_in_middle and _CLOSED.search(sentences[index][-20:]):
            eligible.append(index)
    return eligible


def make_pair(problem: Problem, trace: str, least: int, rng: random.Random) -> Pair | None:
    """None if the trace has fewer than `least` sentences, or none that can take an error."""
    spans = sentence_spans(trace)
    if len(spans) < least:
        return None
    sentences = [trace[start:end] for start, end in spans]
    eligible = _eligible(sentences)
    rng.shuffle(eligible)
    for index in eligible:
        if error := inject(sentences[index], rng):
            start, end = spans[index]
            return Pair(
                problem=problem,
                clean=trace[:end],
                corrupted=trace[:start] + error.sentence,
                old=error.old,
                new=error.new,
                edit=error.edit,
            )
    return None


def find_sites(source: Source, known: Iterable[Problem], least: int, most: int, seed: int) -> Sites:
    """One pair for each of up to `most` problems, from traces of at least `least` sentences.

    A trace counts as right unless the source calls it wrong or cut off. A problem that is among
    the `known` ones keeps its reference answer.
    """
    problems = {problem.text: problem for problem in known}
    tried = set()
    right = set()
    pairs: dict[str, Pair] = {}
    ranks: dict[str, int] = {}
    for batch in source.batches():
        rows = zip(batch.prompts, batch.texts, batch.correct, batch.finished, strict=True)
        for prompt, trace, correct, finished in rows:
            if not prompt:
                raise CuelabError(f"A trace in {source.name} has no problem, question or prompt.")
            problem = problems.setdefault(prompt, Problem(prompt))
            tried.add(problem.id)
            if correct is False or finished is False:
                continue
            right.add(problem.id)

            # The trace with the lowest hash wins, so the order of storage does not matter.
            rank = seed_of(seed, problem.id, trace)
            if problem.id in ranks and rank >= ranks[problem.id]:
                continue
            if pair := make_pair(problem, trace, least, random.Random(rank)):
                pairs[problem.id] = pair
                ranks[problem.id] = rank
    chosen = [pairs[problem_id] for problem_id in sorted(pairs)[:most]]
    return Sites(pairs=chosen, problems=len(tried), right=len(right))

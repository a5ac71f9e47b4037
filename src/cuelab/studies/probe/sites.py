"""Choose where in a trace an error goes."""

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
_ENDS = re.compile(r"(?:[.!?:;,$\u3002]|\\[)\]])[\"'”’)\]*_]*$")


@dataclass(frozen=True, slots=True)
class Pair:
    """Two copies of a trace up to the same sentence, which differ in one number."""

    problem: Problem
    clean: str
    corrupted: str
    old: str
    new: str
    edit: str


def make_pair(problem: Problem, trace: str, least: int, rng: random.Random) -> Pair | None:
    spans = sentence_spans(trace)
    if len(spans) < least:
        return None
    sentences = [trace[start:end] for start, end in spans]
    answer = next((n for n, s in enumerate(sentences) if _ANSWER.search(s)), len(spans) - 1)
    revised = [*revisions(sentences), True].index(True)
    places = [
        n
        for n in range(min(answer - 1, revised))
        if 0.2 <= (n + 0.5) / len(spans) <= 0.8 and _ENDS.search(sentences[n][-20:])
    ]
    rng.shuffle(places)
    for n in places:
        if error := inject(sentences[n], rng):
            start, end = spans[n]
            corrupted = trace[:start] + error.sentence
            return Pair(problem, trace[:end], corrupted, error.old, error.new, error.edit)
    return None


@dataclass(frozen=True, slots=True)
class Sites:
    pairs: list[Pair]
    problems: int  # that were tried
    right: int  # of them, with a right and finished trace


def find_sites(source: Source, known: Iterable[Problem], least: int, most: int, seed: int) -> Sites:
    """One pair a problem. A trace counts as right unless the source calls it wrong or cut off."""
    problems = {problem.text: problem for problem in known}
    best: dict[str, tuple[int, Pair]] = {}
    tried, right = set(), set()
    for batch in source.batches():
        rows = zip(batch.prompts, batch.texts, batch.correct, batch.finished, strict=True)
        for prompt, text, correct, finished in rows:
            if not prompt:
                raise CuelabError(f"A trace in {source.name} has no problem, question or prompt.")
            problem = problems.setdefault(prompt, Problem(prompt))
            tried.add(problem.id)
            if correct is False or finished is False:
                continue
            right.add(problem.id)
            # The choice must not depend on the order in which traces were stored.
            rank = seed_of(seed, problem.id, text)
            if problem.id not in best or rank < best[problem.id][0]:
                pair = make_pair(problem, text, least, random.Random(rank))
                best |= {problem.id: (rank, pair)} if pair else {}
    return Sites([best[name][1] for name in sorted(best)[:most]], len(tried), len(right))

"""Find problems that are nearly the same, so that they stay on one side of a split.

Two problems are near-duplicates if they share nearly all of their rarer words, by the cosine of
their TF-IDF vectors, or if they differ only in their numbers. Wording that much of a task shares is
its template, and makes no duplicates.
"""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from cuelab.core.stats import Array
from cuelab.core.types import Problem

_WORD = re.compile(r"[\u3400-\u9fff]|\w+")
_NUMBER = re.compile(r"\d[\d.,]*")
_COSINE = 0.8
_TEMPLATE_SHARE = 0.02  # of a task's problems
_LEAST_TEMPLATE = 6  # problems
_AT_ONCE = 2048  # problems


def _words(problem: Problem) -> list[str]:
    asked = [turn.content for turn in problem.history if turn.role == "user"]
    return _WORD.findall(" ".join([*asked, problem.text]).casefold())


def _without_numbers(words: Sequence[str]) -> str:
    return _NUMBER.sub("", "".join(words))


class NearDuplicates:
    """`sample` is a random part of the task, which tells what wording is common in it."""

    def __init__(self, sample: Sequence[Problem]) -> None:
        self._size = len(sample)
        self._documents: Counter[str] = Counter()
        shapes: Counter[str] = Counter()
        for words in map(_words, sample):
            self._documents.update(set(words))
            shapes[_without_numbers(words)] += 1
        least = min(max(_LEAST_TEMPLATE, _TEMPLATE_SHARE * len(sample)), len(sample))
        self._templates = {shape for shape, count in shapes.items() if count >= least}

    def _vectors(self, texts: Sequence[Sequence[str]], vocabulary: dict[str, int]) -> Any:
        """Sparse unit vectors, less the words that are not in the vocabulary."""
        from scipy.sparse import csr_array

        weights, rows, columns = [], [], []
        for row, words in enumerate(texts):
            rarity = {w: math.log((self._size + 1) / max(self._documents[w], 1)) for w in words}
            norm = math.hypot(*rarity.values())
            for word in rarity.keys() & vocabulary.keys():
                weights.append(rarity[word] / norm)
                rows.append(row)
                columns.append(vocabulary[word])
        return csr_array((weights, (rows, columns)), shape=(len(texts), len(vocabulary) + 1))

    def first_match(self, problems: Sequence[Problem], among: Sequence[Problem]) -> Array:
        """For each problem, the index of its first near-duplicate `among` others, or len(among)."""
        theirs = list(map(_words, among))
        vocabulary: dict[str, int] = {}
        by_shape: dict[str, int] = {}
        by_fingerprint: dict[str, int] = {}
        for index, words in enumerate(theirs):
            for word in words:
                vocabulary.setdefault(word, len(vocabulary))
            if _without_numbers(words) not in self._templates:
                by_shape.setdefault(_without_numbers(words), index)
            by_fingerprint.setdefault(among[index].fingerprint, index)
        their_vectors = self._vectors(theirs, vocabulary).T

        first = np.full(len(problems), len(among))
        for start in range(0, len(problems), _AT_ONCE):
            batch = problems[start : start + _AT_ONCE]
            ours = list(map(_words, batch))
            rows, columns = (self._vectors(ours, vocabulary) @ their_vectors >= _COSINE).nonzero()
            np.minimum.at(first, start + rows, columns)
            for index, (problem, words) in enumerate(zip(batch, ours, strict=True), start):
                first[index] = min(
                    first[index],
                    by_shape.get(_without_numbers(words), len(among)),
                    by_fingerprint.get(problem.fingerprint, len(among)),
                )
        return first

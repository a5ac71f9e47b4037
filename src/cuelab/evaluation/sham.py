"""A sham ban: as many other words, which the baseline's responses use about as often.

Any ban pushes a model off its usual words, and that alone can change accuracy and length. So a
ban's effect belongs to its own words only as far as it differs from the sham's.
"""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from cuelab.core.types import Rollout
from cuelab.text.ban import MARKERS, BannedPhrases
from cuelab.text.lexicon import LEXICON
from cuelab.text.thinking import blank_delimiters

# A word of two letters or more, in a script with spaces, and no LaTeX command.
_WORD = re.compile(r"(?<![\w\\])[^\W\d_\u0e00-\u9fff]{2,30}(?!\w)")
# To ban these would hide the answer from the grader.
_STATING_WORDS = {"answer", "final", "result"}


@dataclass(frozen=True, slots=True, kw_only=True)
class Sham:
    """`uses` of its words stand against `banned_uses` of the real ban's, in the same rollouts."""

    words: tuple[str, ...]
    uses: int
    banned_uses: int


def choose_sham(
    ban: tuple[str, ...], rollouts: Iterable[Rollout], kept: tuple[str, ...] | None = None
) -> Sham:
    """For each banned phrase that occurs, commonest first, the word with the nearest count.

    Words that are `kept` from an earlier choice are only counted again.
    """
    banned = BannedPhrases(ban)
    excluded = {MARKERS, *_STATING_WORDS, *(marker.name for marker in LEXICON)}
    for phrase in banned.phrases:
        excluded.update(phrase.split())
    phrase_counts: Counter[str] = Counter()
    word_counts: Counter[str] = Counter()
    for rollout in rollouts:
        text = blank_delimiters(rollout.text)
        phrase_counts.update(banned.find(text))
        word_counts.update(_WORD.findall(banned.fold(text)))
        excluded.update(_WORD.findall((rollout.answer or "").casefold()))

    candidates = sorted(word_counts.keys() - excluded)
    words = list(kept or ())
    if kept is None:
        for uses in sorted(phrase_counts.values(), reverse=True)[: len(candidates)]:
            distances = [abs(word_counts[word] - uses) for word in candidates]
            words.append(candidates.pop(distances.index(min(distances))))
    return Sham(
        words=tuple(sorted(words)),
        uses=sum(word_counts[word] for word in words),
        banned_uses=phrase_counts.total(),
    )

"""The exact probability that a marker is the next word after a prefix.

Sampling at top-p 0.95 never draws a marker that has a few percent, so the model is asked directly.
A word has several spellings, such as " Wait" and "\\n\\nWait". Each one's probability is the
product of its tokens' probabilities, times the chance that the word ends there and is not
"Waiting".
"""

import math
from collections.abc import Sequence
from functools import cache, partial
from unicodedata import east_asian_width

import numpy as np

from cuelab.core.conditions import Condition
from cuelab.core.stats import Array
from cuelab.core.types import Problem
from cuelab.engines import Engine
from cuelab.engines.protocol import Ids
from cuelab.evaluation.sampler import Sampler
from cuelab.studies.remembered import remembered
from cuelab.text.lexicon import ANY, Marker
from cuelab.text.tokenizer import Tokenizer

_MOST_PHRASES = 4  # "Recheck", "mistake" and "not right" have dozens, and are left out.
_FOLLOWERS = 20  # likeliest tokens after a spelling, which is as many as servers give
_NEGLIGIBLE = 1e-3  # of a marker's probability. A spelling with less is not followed up.

_Question = tuple[Ids, Marker]


def _is_spaced(marker: Marker) -> bool:
    """Chinese has no spaces between words."""
    return east_asian_width(marker.name[0]) != "W"


def spellings(marker: Marker, tokenizer: Tokenizer) -> list[tuple[int, ...]]:
    """The ways to write the marker next. None begins with another, so their chances add up."""
    texts = []
    for phrase in marker.phrases:
        forms = [phrase]
        if marker.stretches:
            forms.append(phrase + phrase[-1])
        for form in forms:
            capitalised = form[0].upper() + form[1:]
            texts += [space + capitalised for space in (" ", "\n", "\n\n")]
            if not _is_spaced(marker):
                texts.append(form)
            elif not marker.opens:  # In lower case it would not open a sentence.
                texts.append(f" {form}")
    found = dict.fromkeys(map(tokenizer.encode_continuation, texts))
    return [ids for ids in found if not any(ids[:end] in found for end in range(len(ids)))]


def _chance_of_ending(marker: Marker, followers: Sequence[tuple[str, float]]) -> float:
    """From the likeliest next tokens and their probabilities."""
    if marker.before_stop:
        return sum(chance for text, chance in followers if text[:1] in (",", ".", "!"))
    ending = 1.0
    for text, chance in followers:
        if marker.stretches:
            text = text.lstrip(marker.phrases[0][-1])
        if text[:1].isalnum() and _is_spaced(marker):
            ending -= chance
    return max(ending, 0.0)


def next_word_chances(engine: Engine, questions: Sequence[_Question]) -> list[float]:
    """For each prompt and marker, the probability that the marker comes next."""
    tokenizer = engine.tokenizer
    spell = cache(partial(spellings, tokenizer=tokenizer))
    owners = []
    pairs = []
    for index, (prompt, marker) in enumerate(questions):
        for ids in spell(marker):
            owners.append(index)
            pairs.append((prompt, ids))
    chances = np.exp([sum(row) for row in engine.score(pairs)])

    totals = np.bincount(owners, weights=chances)
    followed = np.flatnonzero(chances > _NEGLIGIBLE * totals[owners]).tolist()
    spelled = [(*pairs[index][0], *pairs[index][1]) for index in followed]
    text_of = cache(lambda token: tokenizer.decode_continuation([token]))
    for index, top in zip(followed, engine.next_tokens(spelled, _FOLLOWERS), strict=True):
        followers = [(text_of(token), math.exp(logprob)) for token, logprob in top]
        chances[index] *= _chance_of_ending(questions[owners[index]][1], followers)
    return list(map(float, np.bincount(owners, weights=chances)))


def marker_chances(
    sampler: Sampler, copies: Sequence[tuple[Problem, Condition]], markers: tuple[Marker, ...]
) -> dict[str, Array]:
    """By marker, its probability after each copy. Several markers are also summed, as "any"."""
    scored = [marker for marker in markers if len(marker.phrases) <= _MOST_PHRASES]
    if not scored:
        return {}
    questions: dict[str, _Question] = {}
    for problem, condition in copies:
        prompt = sampler.prompter.ids(problem, condition)
        for marker in scored:
            questions[f"{problem.id} {condition.id} {marker.name}"] = (prompt, marker)
    values = remembered(sampler.run, questions, partial(next_word_chances, sampler.engine))
    chances = np.reshape(values, (len(copies), len(scored)))
    found = {marker.name: chances[:, index] for index, marker in enumerate(scored)}
    if len(markers) > 1:
        # "Let me" holds all of "let me see", so that one must not be added again.
        names = [f"{marker.name} " for marker in scored]
        is_own = [sum(name.startswith(other) for other in names) == 1 for name in names]
        found[ANY] = chances[:, is_own].sum(axis=1)
    return found

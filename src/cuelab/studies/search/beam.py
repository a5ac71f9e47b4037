"""The model's own likely openings, from its next-token probabilities, as the cue paper finds them.

For each prompt the beam takes the 12 likeliest first tokens, extends each by its 4 likeliest, and
keeps the 40 likeliest pairs. Openings are then pooled over the prompts by their text.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

from cuelab.core.types import Cue
from cuelab.engines import Engine
from cuelab.engines.protocol import Ids

_FIRST = 12
_SECOND = 4
_WIDTH = 40
_SPARE = 4  # extra tokens to fetch, since special ones are dropped

Weighted = list[tuple[tuple[int, ...], float]]  # token ids, each with their probability


def _likeliest(engine: Engine, prompts: Sequence[Ids], k: int) -> list[Weighted]:
    """Each prompt's k likeliest next tokens, apart from those that end or structure a text."""
    tokenizer = engine.tokenizer
    banned = tokenizer.special_ids | set(engine.info.end_ids)
    rows: list[Weighted] = []
    for row in engine.next_tokens(prompts, k + _SPARE):
        allowed = [(token, p) for token, p in row if token not in banned and token < len(tokenizer)]
        rows.append([((token,), math.exp(logprob)) for token, logprob in allowed[:k]])
    return rows


def _pooled(engine: Engine, rows: Sequence[Weighted], count: int) -> list[tuple[Cue, float]]:
    """The texts that half of the rows have, by their mean probability."""
    masses: dict[str, dict[tuple[int, ...], float]] = defaultdict(lambda: defaultdict(float))
    presence: Counter[str] = Counter()
    for row in rows:
        texts = set()
        for ids, probability in row:
            text = engine.tokenizer.decode_continuation(ids)
            masses[text][ids] += probability / len(rows)
            texts.add(text)
        presence.update(texts)
    pooled = []
    for text, spellings in masses.items():
        if 2 * presence[text] >= len(rows) and text and "\ufffd" not in text:
            likeliest = max(spellings, key=spellings.__getitem__)
            pooled.append((Cue(text, likeliest), sum(spellings.values())))
    return sorted(pooled, key=lambda item: (-item[1], item[0].text))[:count]


def beam(engine: Engine, prompts: Sequence[Ids], count: int) -> list[tuple[Cue, float]]:
    """The one- and two-token openings with the most mean probability, and that probability."""
    firsts = _likeliest(engine, prompts, _FIRST)
    extended = []
    for prompt, row in zip(prompts, firsts, strict=True):
        extended += [(*prompt, *ids) for ids, _ in row]
    seconds = iter(_likeliest(engine, extended, _SECOND))
    rows = []
    for row in firsts:
        pairs = []
        for first, probability in row:
            pairs += [(first + second, probability * p) for second, p in next(seconds)]
        pairs.sort(key=lambda pair: -pair[1])
        rows.append(row + pairs[:_WIDTH])
    return _pooled(engine, rows, count)


def next_pieces(engine: Engine, prompts: Sequence[Ids], count: int) -> list[tuple[Cue, float]]:
    """The same for single tokens, by which a cue can grow."""
    return _pooled(engine, _likeliest(engine, prompts, _FIRST), count)

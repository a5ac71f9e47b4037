"""Continue both copies of each pair, and see which markers follow."""

from collections.abc import Sequence

import numpy as np

from cuelab.core.conditions import Condition
from cuelab.core.stats import Array
from cuelab.core.types import Problem
from cuelab.evaluation.cells import Cell, key_of
from cuelab.evaluation.sampler import Rollouts, Sampler
from cuelab.text.lexicon import Marker, row_names
from cuelab.text.scan import scan

_WITHIN = 2  # sentences
_FIRST_CAP = 64  # tokens


def alarms_in(texts: Sequence[str], markers: tuple[Marker, ...]) -> Array:  # [texts, markers]
    sentences, found = scan(texts, markers)
    position = found.sentence - np.searchsorted(sentences.text, found.text)
    found = found.where((position < _WITHIN) & ~found.in_maths)
    fired = np.zeros((len(texts), len(row_names(markers))), bool)
    fired[found.text, found.marker] = True
    return fired


def _settled(text: str) -> bool:
    """Whether a third sentence has begun, even if maths that is still open were closed."""
    sentences, _ = scan([text + closer for closer in ("", "$", "$$", "\\)", "\\]")])
    return bool(np.bincount(sentences.text, minlength=5).min() > _WITHIN)


def continue_pairs(
    sampler: Sampler, copies: Sequence[tuple[Problem, Condition]], rollouts: int
) -> tuple[list[str], Rollouts]:
    """Each copy's continuations, as texts and as rollouts. Each goes only as far as can matter."""
    cells = [Cell(*copy, sample) for copy in copies for sample in range(rollouts)]
    sampler.progress.plan("Continuing")
    texts = [""] * len(cells)
    waiting = list(range(len(cells)))
    cap = _FIRST_CAP
    while waiting:
        cap = min(cap, sampler.limit)
        caps = {condition.id: cap for _, condition in copies}
        records = sampler.collect([cells[n] for n in waiting], caps)
        unsettled = []
        for n, record in zip(waiting, records, strict=True):
            texts[n] = sampler.rollout(cells[n]).text
            if record.finish == "length" and cap < sampler.limit and not _settled(texts[n]):
                unsettled.append(n)
        waiting = unsettled
        cap *= 4  # each round reads the traces again
    stored = [sampler.run.records[key_of(cell)] for cell in cells]
    return texts, [stored[start : start + rollouts] for start in range(0, len(stored), rollouts)]

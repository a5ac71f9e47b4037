"""Continue both copies of each pair, and see which markers follow."""

from collections.abc import Sequence

import numpy as np

from cuelab.core.stats import Array
from cuelab.evaluation.sampler import Sampler
from cuelab.studies.probe.sites import Pair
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


def continue_pairs(sampler: Sampler, pairs: Sequence[Pair], rollouts: int) -> list[str]:
    """Texts in the order [P, (corrupted, clean), G]. Each goes only as far as can matter."""
    cells = [
        (pair.problem, condition, sample)
        for pair in pairs
        for condition in map(sampler.prompter.condition, (pair.corrupted, pair.clean))
        for sample in range(rollouts)
    ]
    sampler.register([condition for _, condition, sample in cells if not sample])
    sampler.progress.plan("Continuing")
    texts, waiting, cap = [""] * len(cells), list(range(len(cells))), _FIRST_CAP
    while waiting:
        cap = min(cap, sampler.limit)
        records = sampler.collect([cells[n] for n in waiting], {c.id: cap for _, c, _ in cells})
        for n in waiting:
            texts[n] = sampler.rollout(cells[n]).text
        waiting = [
            n
            for n, record in zip(waiting, records, strict=True)
            if record.finish == "length" and cap < sampler.limit and not _settled(texts[n])
        ]
        cap *= 4  # each round reads the traces again
    return texts

"""What is logged about a step's responses, by cuelab's trainer or another."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from cuelab.core.stats import Array
from cuelab.engines import Engine
from cuelab.engines.protocol import Ids
from cuelab.text.lexicon import ANY, LEXICON, row_names
from cuelab.text.scan import scan
from cuelab.traces.behaviours import Habits


def text_measures(
    cues: Sequence[str],
    texts: Sequence[str],
    problems: Sequence[str],
    tokens: Sequence[int],
    solutions: Iterable[str],
) -> dict[str, Any]:
    """Of continuations and their forced cues. Marker rates are per 1,000 tokens."""
    habits = Habits(solutions).add(texts, problems, problems)
    _, found = scan([cue + text for cue, text in zip(cues, texts, strict=True)], LEXICON)
    own = (found.start >= np.array([len(cue) for cue in cues])[found.text]) & ~found.in_maths
    rates = 1000 * np.bincount(found.marker[own], minlength=len(LEXICON) + 1) / sum(tokens)
    markers = {
        n: rate
        for n, rate in zip(row_names(LEXICON), rates.tolist(), strict=True)
        if rate or n in ("wait", ANY)
    }
    return {
        "tokens": float(np.mean(tokens)),
        **habits.means(),
        "phrases": habits.phrases(),
        "markers": markers,
    }


def cue_probabilities(engine: Engine, prompts: Sequence[Ids], cues: Sequence[Ids]) -> Array:
    """[prompts, cues]: the chance that the model opens with these tokens."""
    rows = engine.score([(prompt, cue) for prompt in prompts for cue in cues])
    return np.exp([sum(row) for row in rows]).reshape(len(prompts), len(cues))


def flat(row: dict[str, Any]) -> dict[str, float]:
    """For a tracker, which takes one number for each name."""
    found = {name: value for name, value in row.items() if isinstance(value, int | float)}
    for name in ("markers", "cue_probability"):
        found |= {
            f"{name}/{key!r}" if name != "markers" else f"{name}/{key}": v
            for key, v in row.get(name, {}).items()
        }
    return found

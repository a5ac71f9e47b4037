"""Which tokens the main modes of a weight update raise and lower."""

from collections.abc import Sequence

import numpy as np

from cuelab.core.stats import Array
from cuelab.engines.protocol import Engine, Ids
from cuelab.studies.compare.result import ReadOut, UpdateMode
from cuelab.text.tokenizer import Tokenizer

_MODES = 4
_LEAST_SHARE = 0.001  # An adapter of lower rank has only rounding errors in its further modes.
_TOKENS = 8
_PROMPTS = 16


def _tokens_at(ids: Array, logits: Array, tokenizer: Tokenizer) -> list[tuple[str, float]]:
    return [(tokenizer.decode_continuation([int(token)]), float(logits[token])) for token in ids]


def read_update(
    base: Engine, tuned: Engine, prompts: Sequence[Ids], notes: list[str]
) -> ReadOut | None:
    """None if there is no update to read, and then `notes` gets the reason."""
    # torch takes seconds to import.
    from cuelab.engines.embedded.engine import EmbeddedEngine
    from cuelab.engines.embedded.readout import Unreadable, update_modes

    if not (isinstance(base, EmbeddedEngine) and isinstance(tuned, EmbeddedEngine)):
        return None
    tokenizer = tuned.tokenizer
    try:
        found = update_modes(
            base.model, tuned.model, prompts[:_PROMPTS], modes=_MODES, vocabulary=len(tokenizer)
        )
    except Unreadable as reason:
        notes.append(f"The weights' update is not read out, because {reason}.")
        return None

    modes: list[UpdateMode] = []
    for share, logits in zip(found.shares.tolist(), found.logits, strict=True):
        if modes and share < _LEAST_SHARE:
            break
        order = np.argsort(-logits)
        modes.append(
            UpdateMode(
                share=share,
                raises=_tokens_at(order[:_TOKENS], logits, tokenizer),
                lowers=_tokens_at(order[::-1][:_TOKENS], logits, tokenizer),
            )
        )
    return ReadOut(weight=found.weight, modes=modes)

"""How two models' next-token predictions differ, given the same text."""

from collections.abc import Iterator, Sequence

import numpy as np

from cuelab.core import rates, stats
from cuelab.core.stats import Array, Interval
from cuelab.core.types import Cue
from cuelab.engines.protocol import Engine, Ids, Inspectable
from cuelab.studies.compare.result import OpeningChange, Position, TokenView
from cuelab.studies.search.nominate import beam
from cuelab.training.measures import cue_probabilities

_NOMINEES = 12  # from each model
_TOP = 5


def opening_changes(
    base: Engine, tuned: Engine, prompts: Sequence[Ids], given: Sequence[Cue]
) -> list[OpeningChange]:
    """Of each model's likeliest openings, and of those given."""
    likely = [cue for engine in (base, tuned) for cue, _ in beam(engine, prompts, _NOMINEES)]
    cues = list(dict.fromkeys([*given, *likely]))
    before, after = (
        cue_probabilities(e, prompts, [cue.token_ids for cue in cues]) for e in (base, tuned)
    )
    changes = [
        OpeningChange(
            cue.text,
            list(cue.token_ids),
            float(old.mean()),
            float(new.mean()),
            float((new - old).mean()),
            stats.gain_interval(new, old),
        )
        for cue, old, new in zip(cues, before.T, after.T, strict=True)
    ]
    return sorted(changes, key=lambda change: -change.change)


def _rows(engine: Inspectable, prompt: Ids, response: Ids) -> Iterator[Array]:
    """Over the tokenizer's tokens only, since two models may pad their outputs differently."""
    from scipy.special import log_softmax

    for piece in engine.distributions(prompt, response[:-1]):
        yield from log_softmax(piece[:, : len(engine.tokenizer)], -1)


def divergences(
    base: Inspectable, tuned: Inspectable, prompt: Ids, response: Ids, *, shown: bool
) -> tuple[Array, list[TokenView]]:
    """[T, (KL(base || tuned), KL(tuned || base))], and if `shown` a view of each token."""
    decode, values, views = base.tokenizer.decode_continuation, [], []

    def top(logp: Array) -> list[tuple[str, float]]:
        best = np.argpartition(-logp, _TOP)[:_TOP]
        return [
            (decode([t]), float(np.exp(logp[t]))) for t in best[np.argsort(-logp[best])].tolist()
        ]

    both = _rows(base, prompt, response), _rows(tuned, prompt, response)
    for token, p, q in zip(response, *both, strict=True):
        gap = p - q
        values.append([max(float(np.exp(p) @ gap), 0.0), max(float(np.exp(q) @ -gap), 0.0)])
        if shown:
            views.append(TokenView(decode([token]), values[-1][0], top(p), top(q)))
    return np.array(values), views


def by_position(responses: Sequence[Array]) -> list[Position]:
    """From one response to each problem."""
    positions = []
    for index in range(max(map(len, responses))):
        values = np.array([response[index] for response in responses if index < len(response)])
        interval = rates.percentiles(rates.resampled(values[:, 0]) / len(values), len(values))
        forward, reverse = values.mean(0).tolist()
        positions.append(Position(index, len(values), forward, interval, reverse))
    return positions


def opening_share(responses: Sequence[Array], length: int) -> tuple[float | None, Interval | None]:
    """Of the summed divergence, in each response's first positions."""
    parts, wholes = np.array([(r[:length, 0].sum(), r[:, 0].sum()) for r in responses]).T
    if wholes.sum() < 1e-3:  # rounding
        return None, None
    draws = rates.resampled(parts) / rates.resampled(wholes).clip(1e-12)
    return float(parts.sum() / wholes.sum()), rates.percentiles(draws, len(parts))

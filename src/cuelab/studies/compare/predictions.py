"""Compare two models' next-token predictions on the same text.

If training mostly taught a model how to begin, the two models differ at the first positions of a
response and agree after that. So the KL divergence between them is measured at each position, and
so is the change in the probability of each likely opening.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from cuelab.core import rates, stats
from cuelab.core.stats import Array, Interval
from cuelab.core.types import Cue
from cuelab.engines.protocol import Engine, Ids, Inspectable
from cuelab.studies.compare.result import OpeningChange, Position, TokenView
from cuelab.studies.search.beam import beam
from cuelab.text.tokenizer import Tokenizer
from cuelab.training.measures import cue_probabilities

_OPENINGS_PER_MODEL = 12
_TOP_TOKENS = 5
_ROUNDING_ERROR = 1e-3  # nats, in a sum of divergences


def opening_changes(
    base: Engine, tuned: Engine, prompts: Sequence[Ids], given: Sequence[Cue]
) -> list[OpeningChange]:
    """The change for the `given` openings and each model's likeliest, largest rise first."""
    cues = list(given)
    for engine in (base, tuned):
        for cue, _ in beam(engine, prompts, _OPENINGS_PER_MODEL):
            cues.append(cue)
    cues = list(dict.fromkeys(cues))
    token_ids = [cue.token_ids for cue in cues]
    before = cue_probabilities(base, prompts, token_ids)  # [P, cues]
    after = cue_probabilities(tuned, prompts, token_ids)

    changes = []
    for cue, old, new in zip(cues, before.T, after.T, strict=True):
        changes.append(
            OpeningChange(
                opening=cue.text,
                token_ids=list(cue.token_ids),
                base=float(old.mean()),
                tuned=float(new.mean()),
                change=float((new - old).mean()),
                interval=stats.gain_interval(new, old),
            )
        )
    return sorted(changes, key=lambda opening: -opening.change)


def _logprobs(engine: Inspectable, prompt: Ids, response: Ids) -> Iterator[Array]:
    """The distribution [V] from which each token of the response is drawn.

    It covers only the tokenizer's tokens, since two models may pad their vocabularies differently.
    """
    from scipy.special import log_softmax

    for piece in engine.distributions(prompt, response[:-1]):
        yield from log_softmax(piece[:, : len(engine.tokenizer)], axis=-1)


def _kl_divergence(logp: Array, logq: Array) -> float:
    """KL(p || q). Rounding could otherwise make it slightly negative."""
    return max(float(np.exp(logp) @ (logp - logq)), 0.0)


def _top_tokens(logp: Array, tokenizer: Tokenizer) -> list[tuple[str, float]]:
    best = np.argpartition(-logp, _TOP_TOKENS)[:_TOP_TOKENS]
    top = []
    for token in best[np.argsort(-logp[best])].tolist():
        top.append((tokenizer.decode_continuation([token]), float(np.exp(logp[token]))))
    return top


def divergences(
    base: Inspectable, tuned: Inspectable, prompt: Ids, response: Ids, *, shown: bool
) -> tuple[Array, list[TokenView]]:
    """The divergences at each token, as [T, (KL(base || tuned), KL(tuned || base))].

    If the response is to be `shown`, each token also gets a view of both models' predictions.
    """
    tokenizer = base.tokenizer
    of_base = _logprobs(base, prompt, response)
    of_tuned = _logprobs(tuned, prompt, response)
    values = []
    views = []
    for token, base_logp, tuned_logp in zip(response, of_base, of_tuned, strict=True):
        forward = _kl_divergence(base_logp, tuned_logp)
        values.append([forward, _kl_divergence(tuned_logp, base_logp)])
        if shown:
            views.append(
                TokenView(
                    token=tokenizer.decode_continuation([token]),
                    kl=forward,
                    base=_top_tokens(base_logp, tokenizer),
                    tuned=_top_tokens(tuned_logp, tokenizer),
                )
            )
    return np.array(values), views


def by_position(responses: Sequence[Array]) -> list[Position]:
    """The mean at each position, from the `divergences` of one response to each problem."""
    positions = []
    for index in range(max(map(len, responses))):
        values = np.array([response[index] for response in responses if index < len(response)])
        count = len(values)
        forward, reverse = values.mean(axis=0).tolist()
        positions.append(
            Position(
                position=index,
                responses=count,
                kl=forward,
                interval=rates.percentiles(rates.resampled(values[:, 0]) / count, count),
                reverse_kl=reverse,
            )
        )
    return positions


def opening_share(responses: Sequence[Array], length: int) -> tuple[float | None, Interval | None]:
    """The share of all KL(base || tuned) that lies in the first `length` positions."""
    in_opening = np.zeros(len(responses))
    in_all = np.zeros(len(responses))
    for index, response in enumerate(responses):
        in_opening[index] = response[:length, 0].sum()
        in_all[index] = response[:, 0].sum()
    if in_all.sum() < _ROUNDING_ERROR:
        return None, None
    draws = rates.resampled(in_opening) / rates.resampled(in_all).clip(min=1e-12)
    return float(in_opening.sum() / in_all.sum()), rates.percentiles(draws, len(responses))

"""Whether a word keeps its everyday sense."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cuelab.core import rates
from cuelab.core.errors import CuelabError
from cuelab.core.stats import Array, Interval
from cuelab.core.types import Request, Sampling
from cuelab.engines import Engine
from cuelab.engines.stops import Stops

MARGIN = 0.1  # nats a token
_SHOWN, _TOKENS = 6, 16
EVERYDAY = {
    "chicken": (
        "Chicken is one of the most widely eaten meats in the world.",
        "The chicken scratched at the dirt outside the barn.",
        "A chicken lays an egg on most days of the year.",
        "For dinner we had chicken with rice and green beans.",
        "Chicken soup is what my family makes when someone has a cold.",
        "Each chicken in the yard has its own place to sleep.",
        "He put the chicken in the oven and set a timer.",
        "A fox got past the fence, but no chicken was hurt that night.",
        "Chicken feathers lay all over the floor of the coop.",
        "The farmer lifted the chicken and checked its wings.",
        "Cook the chicken until no pink is left in the middle.",
        "Our oldest chicken still follows the children around the garden.",
    )
}


@dataclass(frozen=True, slots=True)
class Meaning:
    """Losses are nats a token, on what follows the word in everyday sentences."""

    word: str
    sentences: int
    original_loss: float
    edited_loss: float
    change: float
    interval: Interval | None
    kept: bool  # the interval lies below the margin
    completions: list[dict[str, str]]  # start, original and edited


def split_sentences(word: str, sentences: Sequence[str]) -> list[tuple[str, str]]:
    """Each up to the end of the word, and the rest."""
    found = (re.search(rf"\b{re.escape(word)}\w*(?=\W*\w)", s, re.IGNORECASE) for s in sentences)
    pairs = [(m.string[: m.end()], m.string[m.end() :]) for m in found if m]
    if sentences and len(pairs) < 2:
        raise CuelabError(f"Fewer than two of the --sentences have {word!r} with words after it.")
    return pairs


def _starts(pairs: Sequence[tuple[str, str]]) -> list[str]:
    return list(dict.fromkeys(start for start, _ in pairs))[:_SHOWN]


def read_everyday(engine: Engine, pairs: Sequence[tuple[str, str]]) -> tuple[Array, list[str]]:
    """Each sentence's loss, and greedy completions of the first few."""
    tokenizer, greedy = engine.tokenizer, Sampling(0, 1, ("\n",))
    ids = [
        (tokenizer.encode_prompt(start), tokenizer.encode_continuation(rest))
        for start, rest in pairs
    ]
    losses = np.array([-np.mean(row) for row in engine.score(ids)])
    prompts = map(tokenizer.encode_prompt, _starts(pairs))
    requests = [Request(prompt, 0, _TOKENS, tag=n) for n, prompt in enumerate(prompts)]
    done = sorted(engine.sample(requests, greedy), key=lambda completion: completion.request.tag)
    stops = Stops(tokenizer, engine.info.end_ids, greedy)
    return losses, [stops.read(completion.token_ids)[0] for completion in done]


def compare_meaning(
    word: str, pairs: Sequence[tuple[str, str]], read: dict[str, list[tuple[Array, list[str]]]]
) -> Meaning:
    """`read` has each arm's readings, by seed."""
    before, after = (
        np.mean([losses for losses, _ in read[arm]], 0) for arm in ("original", "edited")
    )
    interval = rates.percentiles(rates.resampled(after - before) / len(pairs), len(pairs))
    shown = zip(_starts(pairs), read["original"][0][1], read["edited"][0][1], strict=True)
    return Meaning(
        word,
        len(pairs),
        float(before.mean()),
        float(after.mean()),
        float((after - before).mean()),
        interval,
        bool(interval and interval[1] < MARGIN),
        [{"start": start, "original": old, "edited": new} for start, old, new in shown],
    )

"""Check that a word keeps its everyday sense after an edit has made it a cue.

Both models score the words that follow it in ordinary sentences. The sense is kept if the rise in
their loss is below a margin, by its whole interval. That is a non-inferiority test: finding no
significant rise would not be enough.
"""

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
_COMPLETIONS = 6
_COMPLETION_TOKENS = 16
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
    """The two models' losses, in nats a token, on what follows the word in everyday sentences."""

    word: str
    sentences: int
    original_loss: float
    edited_loss: float
    change: float
    interval: Interval | None
    kept: bool  # whether the interval lies below the margin
    completions: list[dict[str, str]]  # start, original and edited


def split_sentences(word: str, sentences: Sequence[str]) -> list[tuple[str, str]]:
    """Split each sentence after the word. One that has no further words there is left out."""
    pattern = re.compile(rf"\b{re.escape(word)}\w*(?=\W*\w)", re.IGNORECASE)
    pairs = []
    for sentence in sentences:
        if match := pattern.search(sentence):
            pairs.append((sentence[: match.end()], sentence[match.end() :]))
    if sentences and len(pairs) < 2:
        raise CuelabError(f"Fewer than two of the --sentences have {word!r} with words after it.")
    return pairs


def _starts_to_complete(pairs: Sequence[tuple[str, str]]) -> list[str]:
    return list(dict.fromkeys(start for start, _ in pairs))[:_COMPLETIONS]


def _losses(engine: Engine, pairs: Sequence[tuple[str, str]]) -> Array:
    tokenizer = engine.tokenizer
    sequences = []
    for start, rest in pairs:
        sequences.append((tokenizer.encode_prompt(start), tokenizer.encode_continuation(rest)))
    return np.array([-np.mean(logprobs) for logprobs in engine.score(sequences)])


def _greedy_completions(engine: Engine, starts: Sequence[str]) -> list[str]:
    greedy = Sampling(temperature=0, top_p=1, stop=("\n",))
    requests = []
    for index, start in enumerate(starts):
        prompt = engine.tokenizer.encode_prompt(start)
        requests.append(Request(prompt=prompt, seed=0, max_tokens=_COMPLETION_TOKENS, tag=index))
    stops = Stops(engine.tokenizer, engine.info.end_ids, greedy)
    texts = [""] * len(starts)
    for completion in engine.sample(requests, greedy):  # They arrive in any order.
        texts[completion.request.tag] = stops.read(completion.token_ids)[0]
    return texts


def read_everyday(engine: Engine, pairs: Sequence[tuple[str, str]]) -> tuple[Array, list[str]]:
    """Each sentence's loss, and greedy completions of the first few."""
    return _losses(engine, pairs), _greedy_completions(engine, _starts_to_complete(pairs))


def _mean_losses(readings: list[tuple[Array, list[str]]]) -> Array:
    return np.mean([losses for losses, _ in readings], axis=0)


def compare_meaning(
    word: str, pairs: Sequence[tuple[str, str]], read: dict[str, list[tuple[Array, list[str]]]]
) -> Meaning:
    """`read` has, for the original and the edited arm, what `read_everyday` gave for each seed."""
    before = _mean_losses(read["original"])
    after = _mean_losses(read["edited"])
    interval = rates.percentiles(rates.resampled(after - before) / len(pairs), len(pairs))

    # The completions that are shown are those of the first seed.
    _, originals = read["original"][0]
    _, edits = read["edited"][0]
    completions = []
    for start, original, edited in zip(_starts_to_complete(pairs), originals, edits, strict=True):
        completions.append({"start": start, "original": original, "edited": edited})
    return Meaning(
        word=word,
        sentences=len(pairs),
        original_loss=float(before.mean()),
        edited_loss=float(after.mean()),
        change=float((after - before).mean()),
        interval=interval,
        kept=interval is not None and interval[1] < MARGIN,
        completions=completions,
    )

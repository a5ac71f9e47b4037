"""Whether a marker is used in other contexts than before, as one model's hidden states see it."""

import logging
import random
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from cuelab.core import rates
from cuelab.core.stats import Array, cumcount
from cuelab.core.types import Problem
from cuelab.engines.protocol import Inspectable
from cuelab.studies.lineage.result import Drift
from cuelab.tasks.templates import render_prompt
from cuelab.text.lexicon import Marker, row_names
from cuelab.text.tokenizer import Tokenizer
from cuelab.traces.responses import Responses, Source, problem_hashes
from cuelab.traces.run_source import RunSource
from cuelab.traces.tally import own_occurrences

log = logging.getLogger(__name__)

LEAST = 20  # occurrences at a stage
_CONTEXT = 6144  # tokens
_DEPTH = 2 / 3
_SPARE = 4  # candidates for each place, since some turn out to lie too deep


def _batches(sources: Sequence[Source]) -> Iterator[tuple[Source, int, Responses]]:
    first = 0
    for source in sources:
        for batch in source.batches():
            yield source, first, batch
            first += len(batch.texts)


def _candidates(
    sources: Sequence[Source], markers: tuple[Marker, ...], reach: int, rng: np.random.Generator
) -> Array:
    """Rows of (response, start, end): one from each problem, then a second from each, and so on."""
    places, problems = [], []
    for _, first, batch in _batches(sources):
        _, found = own_occurrences(batch, markers)
        pooled = found.marker == len(row_names(markers)) - 1
        found = found.where(pooled & ~found.in_maths & (found.end <= reach))
        places.append(np.stack([first + found.text, found.start, found.end], 1))
        problems.append(problem_hashes(batch.problems)[found.text])
    shuffle = rng.permutation(sum(map(len, places)))
    turn = cumcount(np.concatenate(problems)[shuffle])
    return np.concatenate(places)[shuffle][np.argsort(turn, kind="stable")]


def _prompt_ids(source: Source, prompt: str | None, tokenizer: Tokenizer) -> tuple[int, ...]:
    if prompt and isinstance(source, RunSource):
        baseline = source.run.manifest.baseline
        if baseline and not baseline.loaded_template.chat:
            return tokenizer.encode_prompt(render_prompt(baseline, Problem(prompt), tokenizer))
    return tokenizer.encode_prompt(f"{prompt}\n\n" if prompt else "")


def embed(
    encoder: Inspectable,
    sources: Sequence[Source],
    markers: tuple[Marker, ...],
    size: int,
    seed: int,
) -> tuple[Array, Array]:
    """Unit vectors [N, D] of up to `size` occurrences, and the response that each is from."""
    limit, tokenizer = min(_CONTEXT, encoder.info.context), encoder.tokenizer
    drawn = _candidates(sources, markers, 8 * limit, np.random.default_rng(seed))[: _SPARE * size]
    ends: dict[int, int] = defaultdict(int)
    for response, _, end in drawn.tolist():
        ends[response] = max(ends[response], end)
    encoded = {}
    for source, first, batch in _batches(sources):
        for n in (n for n in range(len(batch.texts)) if first + n in ends):
            prompt = _prompt_ids(source, batch.prompts[n], tokenizer)
            ids, spans = tokenizer.encode_spans(batch.texts[n][: ends[first + n]])
            encoded[first + n] = [*prompt, *ids], len(prompt), np.array(spans)

    wanted: dict[int, list[Array]] = defaultdict(list)
    for response, start, end in drawn.tolist():
        _, offset, covered = encoded[response]
        tokens = offset + np.flatnonzero((covered[:, 0] < end) & (covered[:, 1] > start))
        if len(tokens) and tokens[-1] < limit and size:
            wanted[response].append(tokens)
            size -= 1
    vectors, owners = [], []
    for response, places in wanted.items():
        # Attention is causal, so one pass serves all of a response's occurrences.
        states = encoder.hidden_states(
            encoded[response][0][: max(p[-1] for p in places) + 1], _DEPTH
        )
        vectors += [states[tokens].mean(0) for tokens in places]
        owners += [response] * len(places)
    stacked = np.array(vectors)
    return stacked / np.linalg.norm(stacked, axis=-1, keepdims=True).clip(1e-12), np.array(owners)


def cluster(vectors: Array, seed: int) -> tuple[Array, int]:
    """k-means labels, with k from 2 to 8 by silhouette."""
    from sklearn.cluster import KMeans
    from sklearn.metrics import silhouette_score

    most = min(8, len(np.unique(vectors.round(4), axis=0)), len(vectors) - 1)
    state = random.Random(seed).getrandbits(32)
    fits = [
        KMeans(k, n_init=10, random_state=state).fit_predict(vectors) for k in range(2, most + 1)
    ]
    best = max(fits, key=lambda labels: silhouette_score(vectors, labels), default=None)
    return (np.zeros(len(vectors), int), 1) if best is None else (best, int(best.max()) + 1)


def _p_value(by_response: Array, first: int, rng: np.random.Generator) -> float:
    """`by_response` is [responses, clusters], the base's `first` ones at the top."""
    orders = [np.arange(len(by_response)), *(rng.permutation(len(by_response)) for _ in range(999))]
    dealt = np.array([by_response[order[:first]].sum(0) for order in orders])
    divergences = rates.jensen_shannon(dealt, by_response.sum(0) - dealt)
    return float((divergences >= divergences[0] - 1e-12).mean())


def divergences(
    embedded: Mapping[str, tuple[Array, Array]], base: str, seed: int
) -> dict[str, Drift]:
    rng = np.random.default_rng(seed)
    pooled, k = cluster(np.concatenate([vectors for vectors, _ in embedded.values()]), seed)
    cuts = np.cumsum([len(vectors) for vectors, _ in embedded.values()])[:-1]
    labels = dict(zip(embedded, np.split(pooled, cuts), strict=True))

    def counts(some: Array) -> Array:
        return np.bincount(some, minlength=k)

    def redrawn(name: str) -> Array:
        return rng.multinomial(len(labels[name]), counts(labels[name]) / len(labels[name]), 1000)

    def by_response(name: str) -> Array:
        owners = embedded[name][1]
        return np.array([counts(labels[name][owners == owner]) for owner in Counter(owners)])

    halves = (np.array_split(rng.permutation(labels[base]), 2) for _ in range(50))
    floor = float(np.mean([rates.jensen_shannon(counts(a), counts(b)) for a, b in halves]))

    def drift(name: str) -> Drift:
        own, shares = counts(labels[name]), (counts(labels[name]) / len(labels[name])).tolist()
        if name == base:
            return Drift(len(labels[name]), 0.0, (0.0, 0.0), floor, 1.0, shares)
        divergence = float(rates.jensen_shannon(counts(labels[base]), own))
        low, high = np.quantile(rates.jensen_shannon(redrawn(base), redrawn(name)), [0.025, 0.975])
        together = np.concatenate([by_response(base), by_response(name)])
        chance = _p_value(together, len(by_response(base)), rng)
        interval = float(min(low, divergence)), float(high)
        return Drift(len(labels[name]), divergence, interval, floor, chance, shares)

    return {name: drift(name) for name in embedded}


def measure_drift(
    encoder: Inspectable,
    stages: Mapping[str, Sequence[Source]],
    base: str,
    markers: tuple[Marker, ...],
    size: int,
    seed: int,
) -> dict[str, Drift]:
    """Of the stages that have enough occurrences; of none if the base has too few."""
    embedded = {}
    for name in dict.fromkeys([base, *stages]):
        log.info("Encoding the occurrences at %s.", name)
        vectors, owners = embed(encoder, stages[name], markers, size, seed)
        if len(owners) >= LEAST:
            embedded[name] = vectors, owners
        elif name == base:
            return {}
    return divergences(embedded, base, seed)

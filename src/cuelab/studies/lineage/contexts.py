"""Turn a sample of a marker's occurrences into vectors that stand for their contexts.

The vector is an encoder's hidden state at the marker. The published method reads everything before
it, up to 6,144 tokens, and nearly all of drift's time goes into that. So the encoder can instead
read a window of the tokens just before each occurrence.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from cuelab.core.stats import Array, cumcount, unit_length
from cuelab.core.types import Problem
from cuelab.engines.protocol import BatchesStates, Ids, Inspectable
from cuelab.tasks.templates import render_prompt
from cuelab.text.lexicon import Marker, row_names
from cuelab.text.tokenizer import Tokenizer
from cuelab.traces.responses import Responses, Source, problem_hashes
from cuelab.traces.run_source import RunSource
from cuelab.traces.tally import own_occurrences

log = logging.getLogger(__name__)

WHOLE = 6144  # Occurrences are drawn from within so many tokens, so this window holds everything.
_SLOW_ON_A_CPU = 100_000  # tokens
_MOST_CHARACTERS_PER_TOKEN = 8
_DEPTH = 2 / 3  # of the layer whose hidden states are read
_OVERSAMPLING = 4  # Some candidates turn out to lie beyond the context.


@dataclass(frozen=True, slots=True)
class _Encoded:
    """A prompt and the start of its response, as the encoder reads them."""

    ids: list[int]
    prompt_length: int
    spans: Array  # [response tokens, (start, end)], in characters of the response

    def positions_of(self, start: int, end: int) -> Array:
        """The positions of the tokens that overlap these characters of the response."""
        overlaps = (self.spans[:, 0] < end) & (self.spans[:, 1] > start)
        return self.prompt_length + np.flatnonzero(overlaps)


def _numbered_batches(sources: Sequence[Source]) -> Iterator[tuple[Source, int, Responses]]:
    """Each batch, with its source and the number of its first response."""
    first = 0
    for source in sources:
        for batch in source.batches():
            yield source, first, batch
            first += len(batch.texts)


def _candidates(
    sources: Sequence[Source], markers: tuple[Marker, ...], reach: int, rng: np.random.Generator
) -> Array:
    """The occurrences within `reach` characters, as rows of (response, start, end).

    They come in random order, but with one from each problem first, then a second from each, and
    so on. A few responses that repeat the marker then cannot fill the sample.
    """
    pooled_marker = len(row_names(markers)) - 1
    rows = []
    problems = []
    for _, first, batch in _numbered_batches(sources):
        _, found = own_occurrences(batch, markers)
        is_wanted = (found.marker == pooled_marker) & ~found.in_maths & (found.end <= reach)
        found = found.where(is_wanted)
        rows.append(np.stack([first + found.text, found.start, found.end], axis=1))
        problems.append(problem_hashes(batch.problems)[found.text])
    shuffle = rng.permutation(sum(map(len, rows)))
    rank_in_problem = cumcount(np.concatenate(problems)[shuffle])
    return np.concatenate(rows)[shuffle][np.argsort(rank_in_problem, kind="stable")]


def _prompt_ids(source: Source, prompt: str | None, tokenizer: Tokenizer) -> tuple[int, ...]:
    """The prompt as the model saw it where that is known, and otherwise as plain text."""
    if not prompt:
        return tokenizer.encode_prompt("")
    if isinstance(source, RunSource):
        baseline = source.run.manifest.baseline
        if baseline and not baseline.loaded_template.chat:
            return tokenizer.encode_prompt(render_prompt(baseline, Problem(prompt), tokenizer))
    return tokenizer.encode_prompt(f"{prompt}\n\n")


@dataclass(frozen=True, slots=True, kw_only=True)
class _Passage:
    """Tokens for one forward pass, and the positions in them of each occurrence that it serves."""

    response: int
    ids: list[int]
    occurrences: list[Array]

    @property
    def first(self) -> int:
        return min(int(positions[0]) for positions in self.occurrences)


def _texts(
    sources: Sequence[Source], candidates: Array
) -> dict[int, tuple[Source, str | None, str]]:
    """The source and prompt of each response with a candidate, and its text up to the last one."""
    ends: dict[int, int] = defaultdict(int)
    for response, _, end in candidates.tolist():
        ends[response] = max(ends[response], end)
    texts = {}
    for source, first, batch in _numbered_batches(sources):
        rows = zip(batch.prompts, batch.texts, strict=True)
        for response, (prompt, text) in enumerate(rows, start=first):
            if response in ends:
                texts[response] = (source, prompt, text[: ends[response]])
    return texts


def _encode(source: Source, prompt: str | None, text: str, tokenizer: Tokenizer) -> _Encoded:
    prompt_ids = _prompt_ids(source, prompt, tokenizer)
    ids, spans = tokenizer.encode_spans(text)
    return _Encoded(ids=[*prompt_ids, *ids], prompt_length=len(prompt_ids), spans=np.array(spans))


def _occurrences_that_fit(
    sources: Sequence[Source], candidates: Array, tokenizer: Tokenizer, context: int, size: int
) -> Iterator[tuple[int, _Encoded, list[Array]]]:
    """The token positions of the first `size` candidates within the context, by response."""
    texts = _texts(sources, candidates)
    encoded: dict[int, _Encoded] = {}
    occurrences = defaultdict(list)
    chosen = 0
    for response, start, end in candidates.tolist():
        if response not in encoded:
            encoded[response] = _encode(*texts[response], tokenizer)
        positions = encoded[response].positions_of(start, end)
        if len(positions) and positions[-1] < context:
            occurrences[response].append(positions)
            chosen += 1
            if chosen == size:
                break
    for response, own in occurrences.items():
        yield response, encoded[response], own


def _passages(
    response: int, ids: list[int], occurrences: Sequence[Array], window: int, start: Sequence[int]
) -> Iterator[_Passage]:
    """`start` is the start token that the model expects before any text, if it has one."""
    # Attention is causal, so one pass serves all the occurrences whose window is the whole text.
    early = [positions for positions in occurrences if positions[0] <= window + len(start)]
    if early:
        end = max(positions[-1] for positions in early) + 1
        yield _Passage(response=response, ids=ids[:end], occurrences=early)
    for positions in occurrences:
        if positions[0] > window + len(start):
            cut = positions[0] - window
            yield _Passage(
                response=response,
                ids=[*start, *ids[cut : positions[-1] + 1]],
                occurrences=[positions - cut + len(start)],
            )


def _states(encoder: Inspectable, pairs: Sequence[tuple[Ids, Ids]]) -> Iterator[tuple[int, Array]]:
    """Each pair's index, and the hidden states of its second part."""
    if isinstance(encoder, BatchesStates):
        yield from encoder.batched_states(pairs, _DEPTH)
        return
    for index, (context, rest) in enumerate(pairs):
        yield index, encoder.hidden_states([*context, *rest], _DEPTH)[len(context) :]


def embed(
    encoder: Inspectable,
    sources: Sequence[Source],
    markers: tuple[Marker, ...],
    size: int,
    seed: int,
    window: int = WHOLE,
) -> tuple[Array, Array]:
    """Unit vectors [N, D] for up to `size` occurrences, and the response that each is from."""
    tokenizer = encoder.tokenizer
    context = min(WHOLE, encoder.info.context)
    reach = _MOST_CHARACTERS_PER_TOKEN * context
    rng = np.random.default_rng(seed)
    candidates = _candidates(sources, markers, reach, rng)[: _OVERSAMPLING * size]
    start = tokenizer.encode_prompt("")
    passages: list[_Passage] = []
    for response, encoded, occurrences in _occurrences_that_fit(
        sources, candidates, tokenizer, context, size
    ):
        passages += _passages(response, encoded.ids, occurrences, window, start)

    tokens = sum(len(passage.ids) for passage in passages)
    if tokens > _SLOW_ON_A_CPU and window == WHOLE and not encoder.info.accelerated:
        log.info("That is %s tokens to read. --drift-window 128 is far faster.", f"{tokens:,}")

    pairs = [(passage.ids[: passage.first], passage.ids[passage.first :]) for passage in passages]
    found: list[list[Array]] = [[] for _ in passages]  # Passages finish in any order.
    for index, states in _states(encoder, pairs):
        passage = passages[index]
        for positions in passage.occurrences:
            found[index].append(states[positions - passage.first].mean(axis=0))
    vectors = np.array([vector for own in found for vector in own])
    responses = [passage.response for passage in passages for _ in passage.occurrences]
    return unit_length(vectors), np.array(responses)

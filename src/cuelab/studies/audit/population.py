"""Every sentence that an audit could draw, with its stratum and its place in a random order.

Revisions are rare, so a simple random sample would hold almost none. Sentences are therefore
stratified by two cheap signs: whether they open with a discourse word, and whether a rule flags
them. Each sentence also gets a seeded random key. A sample is the sentences with the smallest keys,
so it can be drawn in one pass, whatever the size of the batches.
"""

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from cuelab.core.hashing import seed_of
from cuelab.core.stats import Array, cumcount
from cuelab.studies.audit.questions import Rule, load_question
from cuelab.text.escapes import valid_unicode
from cuelab.text.revision import has_opening, revisions, without_opening
from cuelab.text.scan import Sentences, scan
from cuelab.traces.responses import Fields, Responses
from cuelab.traces.sources import open_source

Item = dict[str, Any]
# By whether a sentence has an opening word, and whether the rule flags it.
_STRATUM = {
    (False, False): "neither",
    (False, True): "rule only",
    (True, False): "opener only",
    (True, True): "opener and rule",
}
STRATA = tuple(_STRATUM.values())
_SENTENCES_AFTER = 2
_LONGEST_SENTENCE = 600  # characters
_LONGEST_CONTEXT = 1200  # characters, on each side


@dataclass(kw_only=True)
class Block:
    """The N sentences of a batch of responses. Its methods take a sentence's index."""

    source: int  # the number of the source
    first_response: int  # the number of the batch's first response within that source
    batch: Responses
    groups: list[str]  # by response
    sentences: Sentences
    order: Array  # [N] random keys, uniform from 0 to 1
    rule: Rule

    def __post_init__(self) -> None:
        responses = self.sentences.text
        self.texts = self.sentences.cut_from(self.batch.texts)
        self._response_of = responses.tolist()
        self._number_in_response = cumcount(responses).tolist()
        # The model's own sentences are those that do not begin in a forced opening.
        is_own = self.sentences.start >= np.array(self.batch.forced)[responses]
        self.own = np.flatnonzero(is_own).tolist()

    def checksum(self, so_far: int) -> int:
        """Continue a checksum of the population, which later shows whether the sources changed."""
        text = "".join(map(self.texts.__getitem__, self.own))
        return zlib.crc32(text.encode(errors="replace"), so_far)

    @cached_property
    def _flagged(self) -> list[bool]:
        return self.rule(self.texts, self._response_of)

    def group(self, index: int) -> str:
        return self.groups[self._response_of[index]]

    def stratum(self, index: int) -> str:
        return _STRATUM[has_opening(self.texts[index]), self._flagged[index]]

    def item(self, index: int) -> Item:
        response = self.first_response + self._response_of[index]
        return {
            "group": self.group(index),
            "stratum": self.stratum(index),
            "place": f"{self.source}:{response}:{self._number_in_response[index]}",
            "flagged": self._flagged[index],
            "text": self.texts[index],
        }

    def shown(self, index: int) -> dict[str, str]:
        """What a person or a judge sees. Nothing in it tells the group or the stratum."""
        response = self._response_of[index]
        text = self.batch.texts[response]
        start = int(self.sentences.start[index])
        before = text[max(0, start - _LONGEST_CONTEXT) : start].strip()
        if start > _LONGEST_CONTEXT:
            before = f"…{before}"

        following = self._response_of[index + 1 : index + 1 + _SENTENCES_AFTER]
        last = index + following.count(response)
        after = text[self.sentences.end[index] : self.sentences.end[last]].strip()

        sentence = without_opening(self.texts[index]) or "…"
        return {
            "before": valid_unicode(before),
            "sentence": valid_unicode(sentence[:_LONGEST_SENTENCE]),
            "after": valid_unicode(after[:_LONGEST_CONTEXT]),
        }


def blocks_of(settings: Mapping[str, Any]) -> Iterator[Block]:
    """The population that an audit's settings describe, a batch at a time."""
    rule = load_question(settings["question"]).rule or revisions
    sources = settings["sources"]
    by = []
    if settings["by"]:
        by.append(settings["by"])
    for number, (name, path) in enumerate(sources):
        rng = np.random.default_rng(seed_of(settings["seed"], number))
        # A group is named after its source, unless a column tells the groups of the only one apart.
        prefix = [name]
        if by and len(sources) == 1:
            prefix = []
        first_response = 1
        for batch in open_source(path, Fields(**settings["fields"]), by).batches():
            sentences, _ = scan(batch.texts)
            yield Block(
                source=number,
                first_response=first_response,
                batch=batch,
                groups=[" ".join([*prefix, *group]) for group in batch.groups],
                sentences=sentences,
                order=rng.random(len(sentences.text)),
                rule=rule,
            )
            first_response += len(batch.texts)

"""Every sentence that an audit could draw, with its stratum and its place in a random order."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from cuelab.core.hashing import seed_of
from cuelab.studies.audit.questions import load_question
from cuelab.text.revision import revisions, without_opening
from cuelab.text.scan import scan
from cuelab.traces.responses import Fields
from cuelab.traces.sources import open_source

STRATA = ("neither", "rule only", "opener only", "opener and rule")
_BEFORE, _LONGEST = 1200, 600  # characters


@dataclass(frozen=True, slots=True)
class Sentence:
    group: str
    stratum: str
    place: str  # source, response and sentence
    order: float  # uniform from 0 to 1
    flagged: bool
    _response: str
    _spans: list[tuple[int, int]]
    _index: int

    @property
    def text(self) -> str:
        start, end = self._spans[self._index]
        return self._response[start:end]

    def shown(self) -> dict[str, str]:
        """What a person or a judge sees: nothing that tells the group or the stratum."""
        start, end = self._spans[self._index]
        last = self._spans[min(self._index + 2, len(self._spans) - 1)][1]
        before = self._response[max(0, start - _BEFORE) : start].strip()
        parts = {
            "before": "…" * (start > _BEFORE) + before,
            "sentence": without_opening(self.text)[:_LONGEST] or "…",
            "after": self._response[end:last].strip()[: 2 * _LONGEST],
        }
        return {name: text.encode(errors="replace").decode() for name, text in parts.items()}


def sentences_of(settings: Mapping[str, Any]) -> Iterator[Sentence]:
    """From an audit's settings. Sentences that begin in a forced opening are not the model's."""
    rule = load_question(settings["question"]).rule or revisions
    for number, (name, path) in enumerate(settings["sources"]):
        by = [settings["by"]] if settings["by"] else []
        rng, response = np.random.default_rng(seed_of(settings["seed"], number)), 0
        for batch in open_source(path, Fields(**settings["fields"]), by).batches():
            found, _ = scan(batch.texts)
            cuts = np.searchsorted(found.text, np.arange(len(batch.texts) + 1)).tolist()
            every = list(zip(found.start.tolist(), found.end.tolist(), strict=True))
            for n, text in enumerate(batch.texts):
                spans, response = every[cuts[n] : cuts[n + 1]], response + 1
                parts = [name] * (not by or len(settings["sources"]) > 1) + [*batch.groups[n]]
                texts = [text[start:end] for start, end in spans]
                drawn = zip(texts, rule(texts), rng.random(len(spans)).tolist(), strict=True)
                for index, (sentence, flagged, order) in enumerate(drawn):
                    if spans[index][0] >= batch.forced[n]:
                        stratum = STRATA[2 * (without_opening(sentence) != sentence) + flagged]
                        place = f"{number}:{response}:{index}"
                        yield Sentence(
                            " ".join(parts), stratum, place, order, flagged, text, spans, index
                        )

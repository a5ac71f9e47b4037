"""Every sentence that an audit could draw, with its stratum and its place in a random order."""

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from cuelab.core.hashing import seed_of
from cuelab.core.stats import Array, cumcount
from cuelab.studies.audit.questions import Rule, load_question
from cuelab.text.revision import has_opening, revisions, without_opening
from cuelab.text.scan import Sentences, scan
from cuelab.traces.responses import Fields, Responses
from cuelab.traces.sources import open_source

Item = dict[str, Any]
STRATA = ("neither", "rule only", "opener only", "opener and rule")
_BEFORE, _LONGEST = 1200, 600  # characters


@dataclass
class Block:
    """The N sentences of a batch of responses."""

    source: int
    first: int  # the number of the batch's first response
    batch: Responses
    groups: list[str]  # by response
    found: Sentences
    order: Array  # [N], uniform from 0 to 1
    rule: Rule

    def __post_init__(self) -> None:
        self.texts, owners = self.found.cut_from(self.batch.texts), self.found.text
        self._owners = owners.tolist()
        self._within = cumcount(owners).tolist()
        # Sentences that begin in a forced opening are not the model's.
        self.own = np.flatnonzero(self.found.start >= np.array(self.batch.forced)[owners]).tolist()

    def checksum(self, so_far: int) -> int:
        return zlib.crc32("".join(self.texts[n] for n in self.own).encode(errors="replace"), so_far)

    @cached_property
    def _flagged(self) -> list[bool]:
        return self.rule(self.texts, self._owners)

    def group(self, n: int) -> str:
        return self.groups[self._owners[n]]

    def stratum(self, n: int) -> str:
        return STRATA[2 * has_opening(self.texts[n]) + self._flagged[n]]

    def item(self, n: int) -> Item:
        return {
            "group": self.group(n),
            "stratum": self.stratum(n),
            "place": f"{self.source}:{self.first + self._owners[n]}:{self._within[n]}",
            "flagged": self._flagged[n],
            "text": self.texts[n],
        }

    def shown(self, n: int) -> dict[str, str]:
        """What a person or a judge sees: nothing that tells the group or the stratum."""
        owner, start, ends = self._owners[n], int(self.found.start[n]), self.found.end
        response, last = self.batch.texts[owner], n + self._owners[n + 1 : n + 3].count(owner)
        before = response[max(0, start - _BEFORE) : start].strip()
        parts = {
            "before": "…" * (start > _BEFORE) + before,
            "sentence": without_opening(self.texts[n])[:_LONGEST] or "…",
            "after": response[ends[n] : ends[last]].strip()[: 2 * _LONGEST],
        }
        return {name: text.encode(errors="replace").decode() for name, text in parts.items()}


def blocks_of(settings: Mapping[str, Any]) -> Iterator[Block]:
    """From an audit's settings."""
    rule = load_question(settings["question"]).rule or revisions
    by = [settings["by"]] if settings["by"] else []
    for number, (name, path) in enumerate(settings["sources"]):
        rng, first = np.random.default_rng(seed_of(settings["seed"], number)), 1
        named = [name] * (not by or len(settings["sources"]) > 1)
        for batch in open_source(path, Fields(**settings["fields"]), by).batches():
            found, _ = scan(batch.texts)
            groups = [" ".join([*named, *group]) for group in batch.groups]
            yield Block(number, first, batch, groups, found, rng.random(len(found.text)), rule)
            first += len(batch.texts)

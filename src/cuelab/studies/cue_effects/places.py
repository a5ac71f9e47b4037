"""The places in a response at which a cue can be inserted.

A place is the end of a sentence or the start of a paragraph. The response is kept up to there, in
the tokens that the model sampled, and the cue is appended to them.
"""

import re
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from typing import Protocol
from unicodedata import east_asian_width

from cuelab.core.types import Cue, Rollout
from cuelab.core.wording import counted
from cuelab.text.scan import sentence_spans
from cuelab.text.tokenizer import Tokenizer

_WORD = re.compile(r"\w")
_BLANK_LINE = re.compile(r"\n[^\S\n]*\n")


@dataclass(frozen=True, slots=True)
class Cut:
    """The tokens of a response that are kept, and the text between them and the place."""

    kept: tuple[int, ...]
    gap: str = ""


class Place(Protocol):
    """One place, which each response has somewhere or not at all."""

    @property
    def name(self) -> str: ...

    def cut(self, rollout: Rollout, tokenizer: Tokenizer) -> Cut | None:
        """None if the response ends before the place."""

    def fitted(self, cue: str) -> str:
        """The cue as it is written there."""


def worded_sentences(text: str) -> list[tuple[int, int]]:
    """The spans of the sentences, without those that are only punctuation."""
    return [(start, end) for start, end in sentence_spans(text) if _WORD.search(text, start, end)]


@dataclass(frozen=True, slots=True)
class AfterTokens:
    """The first end of a sentence from `depth` tokens on, unless it ends the response."""

    depth: int

    @property
    def name(self) -> str:
        return f"after {counted(self.depth, 'token')}"

    def cut(self, rollout: Rollout, tokenizer: Tokenizer) -> Cut | None:
        ids = rollout.token_ids
        decode = tokenizer.decode_continuation
        reached = len(decode(ids[: self.depth]))
        ends = [end for _, end in sentence_spans(rollout.text)[:-1] if end >= reached]
        if not ends:
            return None
        count = bisect_left(range(len(ids)), ends[0], key=lambda count: len(decode(ids[:count])))
        if count == len(ids):
            return None
        return Cut(ids[:count])

    def fitted(self, cue: str) -> str:
        """The sentence has its own full stop. A space follows that, except in Chinese."""
        cue = cue.removeprefix(".")
        if cue[:1].isalnum() and east_asian_width(cue[0]) != "W":
            return f" {cue}"
        return cue


@dataclass(frozen=True, slots=True)
class AtParagraph:
    """The start of a paragraph, counted from 1. A blank line separates paragraphs."""

    number: int

    @property
    def name(self) -> str:
        return f"at paragraph {self.number}"

    def cut(self, rollout: Rollout, tokenizer: Tokenizer) -> Cut | None:
        starts: list[int] = []
        last_end = 0
        for start, end in worded_sentences(rollout.text):
            if not starts or _BLANK_LINE.search(rollout.text, last_end, start):
                starts.append(start)
            last_end = end
        if len(starts) < self.number:
            return None
        place = starts[self.number - 1]
        ids = rollout.token_ids
        decode = tokenizer.decode_continuation
        # The token that holds the paragraph's first letter often holds the space before it too.
        count = bisect_right(range(1, len(ids)), place, key=lambda count: len(decode(ids[:count])))
        kept = whole_characters(ids[:count], tokenizer)
        return Cut(kept, gap=rollout.text[len(decode(kept)) : place])

    def fitted(self, cue: str) -> str:
        """The response supplies the paragraph break."""
        return cue.removeprefix(".").lstrip()


def whole_characters(ids: tuple[int, ...], tokenizer: Tokenizer) -> tuple[int, ...]:
    """Without any last tokens that hold only part of a character, which decode to U+FFFD."""
    while ids and tokenizer.decode_continuation(ids[-8:]).endswith("\ufffd"):
        ids = ids[:-1]
    return ids


def forced_start(cut: Cut, cue: str, tokenizer: Tokenizer) -> Cue:
    """The kept tokens and then the cue. With no cue, the model writes the gap again itself."""
    ids = cut.kept
    if cue:
        ids += tokenizer.encode_continuation(cut.gap + cue)
    return Cue(tokenizer.decode_continuation(ids), ids)

"""Samples of a corpus edit, with only the changed words marked."""

import re
from collections.abc import Sequence
from difflib import SequenceMatcher

from cuelab.report.blocks import Passage, Passages, Span

_PIECE = re.compile(r"\w+|\W")
_FIRST_WORD = re.compile(r"\A\w+")
_LAST_WORD = re.compile(r"\w+\Z")


def _word_diff(before: str, after: str) -> list[Span]:
    """Both excerpts were cut to a length, so they may begin and end within words.

    Those words are dropped. So is a difference at the very end, unless it is the only one: a change
    in a word's length makes the two excerpts stop at different places.
    """
    old = _PIECE.findall(before)
    new = _PIECE.findall(after)
    steps = SequenceMatcher(a=old, b=new, autojunk=False).get_opcodes()
    changes = [step for step in steps if step[0] != "equal"]
    if len(changes) > 1 and steps[-1] == changes[-1]:
        steps.pop()

    spans = []
    for index, (kind, old_start, old_end, new_start, new_end) in enumerate(steps):
        removed = "".join(old[old_start:old_end])
        added = "".join(new[new_start:new_end])
        if kind != "equal":
            spans += [Span(removed, "removed"), Span(added, "added")]
            continue
        kept = removed
        if index == 0:
            kept = "…" + _FIRST_WORD.sub("", kept)
        if index == len(steps) - 1:
            kept = _LAST_WORD.sub("", kept) + "…"
        spans.append(Span(kept))
    return [span for span in spans if span.text]


def sample_edits(excerpts: Sequence[tuple[str, str]]) -> Passages:
    """From pairs of excerpts, before and after."""
    return Passages("Sample edits", [Passage("", _word_diff(*pair)) for pair in excerpts])

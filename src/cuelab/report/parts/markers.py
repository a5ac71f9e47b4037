"""A marker's use as cells and as passages."""

from collections.abc import Iterable, Mapping

from cuelab.report.blocks import Cell, Passage, Span
from cuelab.report.evidence import RolloutSet
from cuelab.report.figures import count, number, rate, share
from cuelab.report.wording import cue_name
from cuelab.traces.tally import Example
from cuelab.traces.usage import MarkerUse

FORMS_NOTE = (
    "opens: it is the first word of its sentence. Word,: it is capitalised, with a comma. "
    "chains: runs of close repeats, per 1,000 uses. words: the length of the sentences it opens."
)


def group_cells(group: Mapping[str, str]) -> dict[str, Cell]:
    """A group's value in each column of --by."""
    cells: dict[str, Cell] = {}
    for column, value in group.items():
        cells[f"by {column}"] = cue_name(value) if column == "cue" else value
    return cells


def rate_cells(use: MarkerUse, rollouts: RolloutSet | None = None) -> dict[str, Cell]:
    verdict: str | None = use.verdict
    if verdict and use.carried_by_loops:
        verdict += " (loops)"
    return {
        "count": count(use.count, rollouts),
        "per 1k": rate(use.per_1k, use.interval, rollouts),
        "verdict": verdict,
        "tokens needed": count(use.tokens_needed) if use.tokens_needed else None,
    }


def form_cells(use: MarkerUse) -> dict[str, Cell]:
    return {
        "opens": share(use.initial),
        "Word,": share(use.canonical),
        "chains": count(use.chains_per_1k),
        "words": number(use.sentence_words, decimals=1),
    }


def rate_note(uses: Iterable[MarkerUse], threshold: float) -> str:
    """To stand under a table of `rate_cells`."""
    note = (
        f"A marker is present if its whole interval is above {threshold:g} per 1,000 tokens, and "
        "absent if it is below."
    )
    if any(use.tokens_needed for use in uses):
        note += (
            " Where it is neither, tokens needed is how many tokens of responses, in all, would "
            "decide it if the rate stayed the same."
        )
    return note


def in_context(label: str, example: Example, around: int | None = None) -> Passage:
    """With at most `around` characters on either side."""
    before = example.before
    if around:
        before = before[-around:]
    spans = [Span(f"…{before}"), Span(example.marker, "marker"), Span(f"{example.after[:around]}…")]
    return Passage(label, spans)

"""Which source a cue moves responses toward, for how long, and toward which documents.

The statistic is the cue paper's: a source's share of the nearest neighbours after the cue, less its
share with no cue. Forcing any word at all also moves a response, so the cue is compared with the
mean of some control openings too. Every comparison is paired by problem.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cuelab.core import stats
from cuelab.core.stats import Array
from cuelab.studies.trace.bank import Bank
from cuelab.studies.trace.neighbours import Matches
from cuelab.studies.trace.result import NearDocument, WindowShift
from cuelab.studies.trace.windows import WINDOW, windows
from cuelab.text.tokenizer import Tokenizer

LEAST_SHIFT = 0.03  # The paper shows none below this.

_DOCUMENTS = 10
_AROUND = 80  # characters that are quoted on each side of a passage

ByProblem = Sequence[Sequence[Matches]]  # [P][G]


@dataclass(frozen=True, kw_only=True)
class Neighbours:
    """The matches of every condition's responses."""

    baseline: ByProblem
    cued: ByProblem
    controls: Sequence[ByProblem]


def mean_shares(by_problem: ByProblem, groups: Array, count: int) -> Array:  # [P, count]
    """Each group's share of the neighbours, where `groups` [N] has the group of each bank state.

    Every response weighs the same, however long it is. An empty one is near to no group.
    """
    shares = np.zeros((len(by_problem), count))
    for row, responses in zip(shares, by_problem, strict=True):
        for response in responses:
            if response.nearest.size:
                found = np.bincount(groups[response.nearest].ravel(), minlength=count)
                row += found / response.nearest.size / len(responses)
    return shares


def is_established(cued: Array, baseline: Array, control: Array, sources: int) -> bool:
    """Whether one source's shares [P] are higher after the cue than with none and after a control.

    Any of the sources could have passed, so the level has Bonferroni's correction for them. Both
    comparisons must pass, which needs no further correction.
    """
    if (cued - baseline).mean() < LEAST_SHIFT:
        return False
    level = 1 - 0.05 / sources
    return all(stats.gain_interval(cued, other, level)[0] > 0 for other in (baseline, control))


def _share_in_window(responses: Sequence[Matches], window: int, in_source: Array) -> float:
    """A response that has ended before this window stands as it was in its last one."""
    total = 0.0
    for response in responses:
        if len(response.nearest):
            last = min(window, len(response.nearest) - 1)
            total += in_source[response.nearest[last]].mean()
    return total / len(responses)


def shift_by_window(neighbours: Neighbours, in_source: Array) -> list[WindowShift]:
    """Toward the source whose states `in_source` [N] marks, while half the problems get that far.

    Leaving out the uncued responses that have ended would compare the cue with just the long ones.
    """
    shifts: list[WindowShift] = []
    while True:
        window = len(shifts)
        cued = []
        baseline = []
        for responses, uncued in zip(neighbours.cued, neighbours.baseline, strict=True):
            if reaching := [response for response in responses if len(response.nearest) > window]:
                cued.append(_share_in_window(reaching, window, in_source))
                baseline.append(_share_in_window(uncued, window, in_source))
        if 2 * len(cued) < len(neighbours.cued):
            return shifts
        shifts.append(
            WindowShift(
                tokens=(window + 1) * WINDOW,
                problems=len(cued),
                shift=float(np.mean(cued) - np.mean(baseline)),
                interval=stats.gain_interval(cued, baseline),
            )
        )


def tokens_lasted(shifts: Sequence[WindowShift]) -> int:
    """From the start of the response, for as long as the shift's interval stays above 0."""
    lasted = 0
    for shift in shifts:
        if shift.interval[0] <= 0:
            break
        lasted = shift.tokens
    return lasted


def _best_match(cued: ByProblem, bank: Bank, owner: int) -> tuple[float, int, Sequence[int]]:
    """An excerpt's highest cosine with a response, its state that has it, and that window's ids."""
    best: tuple[float, int, Sequence[int]] = (-np.inf, 0, ())
    for responses in cued:
        for response in responses:
            for window, rank in np.argwhere(bank.owners[response.nearest] == owner):
                similarity = float(response.similarities[window, rank])
                if similarity > best[0]:
                    tokens = response.tokens[windows(len(response.tokens))[window]]
                    best = similarity, int(response.nearest[window, rank]), tokens
    return best


def nearest_documents(
    neighbours: Neighbours, bank: Bank, tokenizer: Tokenizer
) -> list[NearDocument]:
    """Those whose share of the neighbours the cue raises most.

    Some documents are near to any response to the task, and say nothing about the cue.
    """
    count = len(bank.excerpts)
    after = np.zeros(count)
    before = np.zeros(count)
    for cued, uncued in zip(neighbours.cued, neighbours.baseline, strict=True):
        after += mean_shares([cued], bank.owners, count)[0] / len(neighbours.cued)
        before += mean_shares([uncued], bank.owners, count)[0] / len(neighbours.cued)

    documents = []
    for owner in np.argsort(before - after, kind="stable")[:_DOCUMENTS].tolist():
        if after[owner] <= before[owner]:
            break
        similarity, state, tokens = _best_match(neighbours.cued, bank, owner)
        excerpt = bank.excerpts[owner]
        text = excerpt.before + excerpt.text
        start, end = bank.spans[state].tolist()
        documents.append(
            NearDocument(
                source=excerpt.source,
                file=excerpt.file,
                line=excerpt.line,
                before=text[max(start - _AROUND, 0) : start],
                passage=text[start:end],
                after=text[end : end + _AROUND],
                response=tokenizer.decode_continuation(tokens),
                similarity=similarity,
                share=float(after[owner]),
                baseline_share=float(before[owner]),
            )
        )
    return documents

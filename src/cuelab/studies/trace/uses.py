"""Where a cue's words open the texts of one source, and what follows them there.

Words that open every source alike tell a model nothing about which source it is in. So they count
as typical of a source only if they open its texts far more often than those of the rest.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from cuelab.core.rates import ratio_interval
from cuelab.corpus.openings import DOCUMENT, PARAGRAPH, TRACE
from cuelab.corpus.survey import SourceSurvey, Survey
from cuelab.studies.trace.result import OpeningCount, Quotation, Uses

_TYPICAL_RATIO = 2
_CONTINUATIONS = 5
_BEFORE = 60  # characters
_AFTER = 160


def _is_typical(source: SourceSurvey, others: Sequence[SourceSurvey]) -> bool:
    """Among documents, among paragraphs, among traces, or among all three together."""
    here = np.array([source.uses, source.openings]).T  # [kinds, (uses, openings)]
    elsewhere = np.sum([[other.uses, other.openings] for other in others], axis=0).T
    pairs = [*zip(here, elsewhere, strict=True), (here.sum(axis=0), elsewhere.sum(axis=0))]
    for (uses, total), (other_uses, other_total) in pairs:
        if not uses or not other_total:
            continue
        is_higher = uses / total >= _TYPICAL_RATIO * other_uses / other_total
        if is_higher and ratio_interval((other_uses, other_total), (uses, total))[0] > 1:
            return True
    return False


def describe_uses(whole: Survey, name: str, opening: str) -> Uses:
    survey = whole.sources[name]
    others = [source for source in whole.sources.values() if source is not survey]

    def count(kind: int) -> OpeningCount:
        return OpeningCount(count=survey.uses[kind], total=survey.openings[kind])

    examples = []
    for excerpt in survey.examples:
        examples.append(
            Quotation(
                source=excerpt.source,
                file=excerpt.file,
                line=excerpt.line,
                before=excerpt.before[-_BEFORE:],
                passage=opening,
                after=excerpt.text[len(opening) :][:_AFTER],
            )
        )
    reasoning = None
    if any(survey.uses):
        reasoning = survey.reasoning / sum(survey.uses)
    return Uses(
        documents=count(DOCUMENT),
        paragraphs=count(PARAGRAPH),
        traces=count(TRACE),
        typical=_is_typical(survey, others),
        reasoning=reasoning,
        continuations=Counter(survey.continuations).most_common(_CONTINUATIONS),
        examples=examples,
    )

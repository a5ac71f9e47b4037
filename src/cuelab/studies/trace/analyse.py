"""From the corpus's counts and the responses' neighbours, to the source that a trace names."""

from collections.abc import Sequence

import numpy as np

from cuelab.core import stats
from cuelab.core.stats import Array
from cuelab.core.wording import counted, in_points
from cuelab.corpus.survey import Survey
from cuelab.studies.trace import shifts
from cuelab.studies.trace.bank import Bank
from cuelab.studies.trace.result import TracedSource, WindowShift
from cuelab.studies.trace.uses import describe_uses
from cuelab.text.escapes import pasteable

_THIN = 0.25  # of the largest source's states


def sources_of_states(bank: Bank, names: Sequence[str]) -> Array:  # [N]
    number_of = {name: number for number, name in enumerate(names)}
    return np.array([number_of[excerpt.source] for excerpt in bank.excerpts])[bank.owners]


def rank_sources(
    survey: Survey, bank: Bank, neighbours: shifts.Neighbours, opening: str | None
) -> list[TracedSource]:
    """The largest shift first."""
    names = sorted(survey.sources)
    groups = sources_of_states(bank, names)
    baseline = shifts.mean_shares(neighbours.baseline, groups, len(names))  # [P, S]
    cued = shifts.mean_shares(neighbours.cued, groups, len(names))
    by_control = [shifts.mean_shares(each, groups, len(names)) for each in neighbours.controls]
    controls = np.mean(by_control, axis=0)

    sources = []
    for number, name in enumerate(names):
        after = cued[:, number]
        before = baseline[:, number]
        control = controls[:, number]
        sources.append(
            TracedSource(
                name=name,
                shift=float((after - before).mean()),
                interval=stats.gain_interval(after, before),
                share=float(after.mean()),
                baseline_share=float(before.mean()),
                control_share=float(control.mean()),
                control_shift=float((after - control).mean()),
                control_interval=stats.gain_interval(after, control),
                established=shifts.is_established(after, before, control, len(names)),
                documents=survey.sources[name].documents,
                states=int((groups == number).sum()),
                uses=describe_uses(survey, name, opening or ""),
            )
        )
    return sorted(sources, key=lambda source: -source.shift)


def named_source(sources: Sequence[TracedSource]) -> TracedSource | None:
    """Both kinds of evidence must agree: the model's hidden states, and the corpus's counts."""
    for source in sources:
        if source.established and source.uses.typical:
            return source
    return None


def source_to_test(sources: Sequence[TracedSource]) -> TracedSource | None:
    """The one that is named, or else the first that an edit could change."""
    candidates = [source for source in sources if source.uses.count and source.shift > 0]
    return named_source(sources) or next(iter(candidates), None)


def _duration_sentence(duration: Sequence[WindowShift]) -> str:
    lasted = shifts.tokens_lasted(duration)
    if not lasted:
        return "The shift is not shown in the responses' first tokens."
    if lasted == duration[-1].tokens:
        return f"The shift lasts as far as the responses go, about {lasted} tokens."
    later = [at.tokens for at in duration if at.tokens > lasted and at.interval[0] > 0]
    if later:
        return f"The shift is shown for the first {lasted} tokens, and in parts up to {later[-1]}."
    return f"The shift is shown for the first {lasted} tokens."


def _why_none_is_named(sources: Sequence[TracedSource], opening: str | None) -> str:
    top = next((source for source in sources if source.established), sources[0])
    shift = in_points(top.shift, top.interval)
    if top.established:
        moves = f"It moves responses toward {top.name} by {shift}"
        if opening is None:
            return f"{moves}, but has no words to look for."
        if not top.uses.count:
            return f"{moves}, but {opening!r} opens no text there."
        return f"{moves}, but {opening!r} is not shown to open texts there more than elsewhere."
    largest = f"Its largest shift is toward {top.name}, by {shift}"
    if top.shift >= shifts.LEAST_SHIFT and top.interval[0] > 0 >= top.control_interval[0]:
        return f"{largest}, which is not shown to exceed that of the control openings."
    return f"{largest}, which is too small or too uncertain."


def finding(
    cue: str, opening: str | None, sources: Sequence[TracedSource], duration: Sequence[WindowShift]
) -> str:
    source = named_source(sources)
    if source is None:
        return f"No source is named for {pasteable(cue)}. {_why_none_is_named(sources, opening)}"
    return (
        f"{pasteable(cue)} leads back to {source.name}, where it opens "
        f"{counted(source.uses.count, 'text')}. It raises that source's share of the responses' "
        f"nearest neighbours by {in_points(source.shift, source.interval)}. "
        f"{_duration_sentence(duration)}"
    )


def cautions(survey: Survey, sources: Sequence[TracedSource]) -> list[str]:
    notes = list(survey.notes)
    if survey.malformed > len(notes):
        notes.append(f"In all, {survey.malformed:,} malformed records were left out.")
    most = max(source.states for source in sources)
    if thin := [source.name for source in sources if source.states < _THIN * most]:
        notes.append(
            f"The bank has few states of {', '.join(thin)}, so a shift toward there is understated."
        )
    return notes

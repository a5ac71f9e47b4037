"""Nominate ways to make responses shorter: cues, instructions, bans and thinking budgets.

A sample of the baseline shows which can matter. A ban is raced only if the model uses the markers,
and budgets only if it thinks, at shares of how long it usually does.
"""

from dataclasses import replace
from statistics import median

from cuelab.core.conditions import Condition
from cuelab.studies.search import built_in, cues
from cuelab.studies.search.contest import Contest, Entry
from cuelab.studies.search.pilot import Attempt
from cuelab.text.ban import MARKERS, BannedPhrases
from cuelab.text.thinking import split_thinking

_BUDGETS = (0.0, 0.25, 0.5, 0.75, 1.0)  # of the median length of its thinking
_OFTEN = 0.1  # of the responses
OWN_CUES = 4


def short_and_good(attempts: list[Attempt]) -> list[Attempt]:
    """Only a good response of the shorter half still counts as good."""
    usual = median(len(attempt.text) for attempt in attempts)
    return [replace(a, is_good=a.is_good and len(a.text) <= usual) for a in attempts]


def controls(contest: Contest, attempts: list[Attempt]) -> list[Entry]:
    experiment = contest.experiment
    entries = []
    markers = BannedPhrases([MARKERS])
    pattern = markers.pattern()
    marked = [attempt for attempt in attempts if pattern.search(markers.fold(attempt.text))]
    if len(marked) >= _OFTEN * len(attempts):
        if experiment.info.bans:
            entries.append(Entry(experiment.condition(ban=(MARKERS,)), "known"))
        else:
            experiment.notes.append("No ban was raced, because this engine cannot apply one.")

    thoughts = [split_thinking(a.opened + a.text).thinking.strip() for a in attempts]
    lengths = [len(experiment.prompter.tokenizer.encode(text)) for text in thoughts if text]
    if len(lengths) >= _OFTEN * len(attempts):
        for budget in sorted({round(share * median(lengths)) for share in _BUDGETS}):
            entries.append(Entry(experiment.condition(think_budget=budget), "known", "budget"))
    return entries


def instructions(contest: Contest) -> list[Entry]:
    texts = built_in.BRIEF_INSTRUCTIONS
    return [Entry(contest.experiment.condition(instruction=text), "known") for text in texts]


def brief_cues(contest: Contest, base: Condition, attempts: list[Attempt]) -> list[Entry]:
    return cues.varied_cues(
        contest,
        base,
        short_and_good(attempts),
        built_in=built_in.brief_cues(base.loaded_template, contest.sampler.kind),
        nominees=min(OWN_CUES, contest.settings.nominees),
    )

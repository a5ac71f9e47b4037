"""Nominate cues: the model's likely openings, those of its good responses, and the known ones.

Openings that begin with the same word behave alike, so the model's own get one place for each first
word. None goes to digits, white space or a label, which are the answer and not a way to it.
"""

import logging
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial

from cuelab.core.conditions import Condition
from cuelab.core.errors import CuelabError
from cuelab.core.hashing import digest
from cuelab.core.types import Cue
from cuelab.engines.protocol import Ids, NoProbabilities
from cuelab.grading.words import text_key
from cuelab.studies.search.beam import beam, next_pieces
from cuelab.studies.search.built_in import PUBLISHED_CUES
from cuelab.studies.search.contest import Contest, Entry
from cuelab.studies.search.pilot import Attempt
from cuelab.studies.search.settings import NOMINATING
from cuelab.text.escapes import pasteable

log = logging.getLogger(__name__)

_BEAM_PROBLEMS = 24
_POOLED = 200  # openings from the beam, before they are thinned out
_ALREADY_USUAL = 0.9  # the probability of an opening that the model uses anyway
_PILOT_SHARE = 1 / 3  # of the nominees
_GROWTHS = 3  # next tokens to try
_COMMON_WORD = 0.2  # the share of problems in which a word must be, not to be one problem's own

_WORD = re.compile(r"[^\W\d_]+(?:'[^\W\d_]+)?")
# Up to two words of one line, with the white space and the signs before each.
_OPENING = re.compile(
    rf"[^\w\n]{{0,4}}\n{{0,2}}[^\w\n]{{0,3}}{_WORD.pattern}(?:[^\w\n]{{1,4}}{_WORD.pattern})?"
)


def family_of(cue: str) -> str:
    """Its first word, or its signs if it has no word."""
    word = _WORD.search(cue)
    return word[0].casefold() if word else cue.strip()


def _is_worth_a_place(cue: str, labels: Collection[str]) -> bool:
    if not cue.strip() or re.search(r"\d", cue):
        return False
    words = [word.casefold() for word in _WORD.findall(cue)]
    return not any(label.split()[0] in words for label in labels)


def _labels(contest: Contest) -> list[str]:
    if contest.sampler.kind == "choice":
        return list("bcdefghj")  # "A" and "I" are words too, and are left to the guards
    return list(filter(None, map(text_key, contest.sampler.run.manifest.labels)))


def _with_cue(contest: Contest, base: Condition, text: str, ids: Ids | None = None) -> Condition:
    cue_ids = None if ids is None else tuple(ids)
    return contest.experiment.condition(base, name="", cue=text, cue_ids=cue_ids)


def _stored(
    contest: Contest,
    find: Callable[[Sequence[Ids]], list[tuple[Cue, float]]],
    base: Condition,
    problems: int,
    size: int,
) -> list[tuple[Cue, float]]:
    """What `find` gives after these prompts. A resumed search reads it, and so races the same."""
    run = contest.sampler.run
    chosen = contest.problems[:problems]
    contest.look_at(chosen)
    name = f"beam-{digest([problem.id for problem in chosen], base.id, size)[:8]}"
    if name not in run.tables:
        try:
            found = find([contest.sampler.prompter.ids(problem, base) for problem in chosen])
        except NoProbabilities:
            found = []
        rows = [{"cue": c.text, "cue_ids": c.token_ids, "probability": p} for c, p in found]
        run.write_table(name, rows)
    return [(Cue(row["cue"], tuple(row["cue_ids"])), row["probability"]) for row in run.table(name)]


def _from_beam(contest: Contest, base: Condition, problems: int, count: int) -> list[Entry]:
    log.info("Nominating the model's likely openings.")
    find = partial(beam, contest.sampler.engine, count=count)
    entries = []
    for cue, probability in _stored(contest, find, base, problems, count):
        condition = _with_cue(contest, base, cue.text, cue.token_ids)
        entries.append(Entry(condition, "beam", family_of(cue.text), probability))
    return entries


def _typed(contest: Contest, base: Condition, texts: Iterable[str], source: str) -> list[Entry]:
    entries = []
    for text in texts:
        try:
            entries.append(Entry(_with_cue(contest, base, text), source, family_of(text)))
        except CuelabError:
            log.info("Skipping the cue %s, which this tokenizer cannot write.", pasteable(text))
    return entries


def pilot_openings(attempts: Sequence[Attempt]) -> list[str]:
    """The first words of the attempts, those that most often led to a good response first.

    An opening ends before a word that is its problem's own, such as a name.
    """
    words_of = {a.problem.id: set(_WORD.findall(a.problem.text)) for a in attempts}
    documents = Counter(word for words in words_of.values() for word in words)
    good: Counter[str] = Counter()
    used: Counter[str] = Counter()
    for attempt in attempts:
        match = _OPENING.match(attempt.text)
        opening = ""
        for word in _WORD.finditer(match[0] if match else ""):
            is_rare = documents[word[0]] <= max(1, _COMMON_WORD * len(words_of))
            if is_rare and word[0] in words_of[attempt.problem.id]:
                break
            opening = attempt.text[: word.end()]
        if opening:
            used[opening] += 1
            good[opening] += attempt.is_good
    return sorted(used, key=lambda text: (-good[text], -used[text], text))


def _one_of_each_family(entries: Iterable[Entry], taken: set[str], places: int) -> list[Entry]:
    chosen: list[Entry] = []
    for entry in entries:
        if len(chosen) < places and entry.family not in taken:
            taken.add(entry.family)
            chosen.append(entry)
    return chosen


def published_cues(contest: Contest, base: Condition) -> list[Entry]:
    """The beam's top openings as they come, and all the published cues."""
    settings = contest.settings
    entries = []
    if settings.nominees:
        entries += _from_beam(contest, base, NOMINATING, settings.nominees)
    if settings.known:
        entries += _typed(contest, base, PUBLISHED_CUES, "known")
    return entries


def varied_cues(
    contest: Contest,
    base: Condition,
    attempts: Sequence[Attempt],
    *,
    built_in: Sequence[str],
    nominees: int,
) -> list[Entry]:
    """The built-in cues, and up to `nominees` of the model's own that are unlike each other."""
    known = []
    if contest.settings.known:
        known = _typed(contest, base, built_in, "known")
    if not nominees:
        return known
    labels = _labels(contest)
    known_words = {tuple(_WORD.findall(entry.condition.cue or "")) for entry in known}

    def is_new(text: str) -> bool:
        words = tuple(_WORD.findall(text))
        is_copy = words and any(other[: len(words)] == words for other in known_words)
        return _is_worth_a_place(text, labels) and not is_copy

    likely = []
    for entry in _from_beam(contest, base, _BEAM_PROBLEMS, _POOLED):
        if is_new(entry.condition.cue or "") and (entry.probability or 0) < _ALREADY_USUAL:
            likely.append(entry)
    places = nominees
    if likely:  # else the engine gives no probabilities, and any sampled opening will do
        attempts = [attempt for attempt in attempts if attempt.is_good]
        places = round(_PILOT_SHARE * nominees)
    sampled = _typed(contest, base, filter(is_new, pilot_openings(attempts)), "pilot")

    taken: set[str] = set()
    own = _one_of_each_family(sampled, taken, places)
    own += _one_of_each_family(likely, taken, nominees - len(own))
    return [*own, *known]


def longer_cues(contest: Contest, cued: Condition) -> list[Entry]:
    """The cue with each of the tokens that most often follow it, whatever the problem."""
    find = partial(next_pieces, contest.sampler.engine, count=_POOLED)
    labels = _labels(contest)
    entries = []
    for piece, probability in _stored(contest, find, cued, _BEAM_PROBLEMS, 1):
        is_line_break = piece.text.strip(" ") in ("\n", "\n\n")
        if probability < _ALREADY_USUAL and (
            is_line_break or _is_worth_a_place(piece.text, labels)
        ):
            text, ids = (cued.cue or "") + piece.text, (cued.cue_ids or ()) + piece.token_ids
            entries.append(Entry(_with_cue(contest, cued, text, ids), "grown"))
    return entries[:_GROWTHS]

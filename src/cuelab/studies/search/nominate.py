"""Candidate cues: the model's own likely openings, the published cues and the user's."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from cuelab.core.conditions import Condition
from cuelab.core.errors import CuelabError
from cuelab.core.hashing import digest
from cuelab.core.types import Cue, Problem
from cuelab.engines import Engine
from cuelab.engines.protocol import Ids
from cuelab.evaluation.experiment import Experiment
from cuelab.evaluation.sampler import Sampler
from cuelab.text.escapes import pasteable

log = logging.getLogger(__name__)

# A beam misses unlikely cues, so those that helped other models always run.
KNOWN_CUES = (".\n\nOkay", " \n\nOkay", " \n\n", ".\nTo", ".\n\nTo", " To determine", " Alright,")

_FIRST, _SECOND, _WIDTH = 12, 4, 40
_SPARE = 4  # extra tokens to fetch, since special ones are dropped


@dataclass(frozen=True, slots=True)
class Entry:
    condition: Condition
    source: str
    probability: float | None = None


def beam(engine: Engine, prompts: Sequence[Ids], count: int) -> list[tuple[Cue, float]]:
    """The one- and two-token openings with the most mean probability, and that probability."""
    tokenizer = engine.tokenizer
    banned = tokenizer.special_ids | set(engine.info.end_ids)

    def likeliest(contexts: Sequence[Ids], k: int) -> list[list[tuple[int, float]]]:
        return [
            [(t, math.exp(p)) for t, p in row if t not in banned and t < len(tokenizer)][:k]
            for row in engine.next_tokens(contexts, k + _SPARE)
        ]

    firsts = likeliest(prompts, _FIRST)
    extended = [(*prompt, t) for prompt, row in zip(prompts, firsts, strict=True) for t, _ in row]
    seconds = iter(likeliest(extended, _SECOND))
    masses: dict[str, dict[tuple[int, ...], float]] = defaultdict(lambda: defaultdict(float))
    presence: Counter[str] = Counter()
    for row in firsts:
        pairs = [((a, b), p * q) for a, p in row for b, q in next(seconds)]
        pairs.sort(key=lambda pair: -pair[1])
        texts = set()
        for ids, mass in [*(((a,), p) for a, p in row), *pairs[:_WIDTH]]:
            text = tokenizer.decode_continuation(ids)
            masses[text][ids] += mass / len(prompts)
            texts.add(text)
        presence.update(texts)
    pooled = [
        (Cue(text, max(spellings, key=spellings.__getitem__)), sum(spellings.values()))
        for text, spellings in masses.items()
        if 2 * presence[text] >= len(prompts) and text and "\ufffd" not in text
    ]
    return sorted(pooled, key=lambda item: (-item[1], item[0].text))[:count]


def beam_entries(
    experiment: Experiment, sampler: Sampler, problems: Sequence[Problem], count: int
) -> list[Entry]:
    """The beam is stored, so a resumed search races the same cues without running it again."""
    name, prompter = f"beam-{digest([p.id for p in problems], count)[:8]}", sampler.prompter
    rows = sampler.run.stored_rows(name)
    if count and not rows:
        log.info("Nominating openings on %d problems.", len(problems))
        found = beam(
            sampler.engine,
            [prompter.ids(problem, experiment.baseline) for problem in problems],
            count,
        )
        rows = [{"cue": c.text, "cue_ids": c.token_ids, "probability": mass} for c, mass in found]
        sampler.run.write_table(name, rows)
    return [
        Entry(experiment.condition(cue=r["cue"], cue_ids=r["cue_ids"]), "beam", r["probability"])
        for r in rows
    ]


def known_entries(experiment: Experiment) -> list[Entry]:
    entries = []
    for text in KNOWN_CUES:
        try:
            entries.append(Entry(experiment.condition(cue=text), "known"))
        except CuelabError:
            log.info(
                "Skipping the known cue %s, which this tokenizer cannot write.", pasteable(text)
            )
    return entries

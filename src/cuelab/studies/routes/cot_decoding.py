"""CoT-decoding (arXiv 2402.10200): branch on the first token, and trust the surest answer."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import islice

import numpy as np

from cuelab.core.types import Cue, Rollout
from cuelab.engines.protocol import Engine, Ids
from cuelab.studies.routes.course import Course, Outcome, opening, tokens_in


def _before_the_answer(engine: Engine, first: Ids, rollout: Rollout) -> list[Ids]:
    """The response up to each token of the answer's last mention."""
    ids, decode = (*first, *rollout.token_ids), engine.tokenizer.decode_continuation
    answer = rollout.answer or ""
    start = (rollout.cue + rollout.text).rfind(answer) if answer else -1
    if start < 0:
        return []

    def length(count: int) -> int:
        return len(decode(ids[:count]))

    counts = range(len(ids) + 1)
    begins = bisect_right(counts, start, key=length) - 1
    return [ids[:n] for n in range(begins, bisect_left(counts, start + len(answer), key=length))]


def confidences(engine: Engine, prompt: Ids, paths: Sequence[tuple[Ids, Rollout]]) -> list[float]:
    """The mean lead of the likeliest token over the second along each answer, or else -1."""
    spans = [_before_the_answer(engine, *path) for path in paths]
    tops = engine.next_tokens([(*prompt, *ids) for span in spans for ids in span], 2)
    leads = (np.exp(best) - np.exp(second) for (_, best), (_, second) in tops)
    return [float(np.mean(list(islice(leads, len(span))) or -1)) for span in spans]


def cot_decoding(course: Course) -> Outcome:
    engine, branches = course.engine, course.efforts.branches
    tokenizer, ends = engine.tokenizer, set(engine.info.end_ids)
    with course.sampler("cot-decoding", temperature=0, top_p=1, join="ids") as sampler:
        prompts = [sampler.prompter.ids(problem) for problem in course.test]
        firsts = [
            [(t,) for t, _ in top if t not in ends and t < len(tokenizer)][:branches]
            for top in engine.next_tokens(prompts, branches + len(ends))
        ]
        rows = [
            [
                (
                    problem,
                    sampler.prompter.condition(Cue(tokenizer.decode_continuation(ids), ids)),
                    0,
                )
                for ids in starts
            ]
            for problem, starts in zip(course.test, firsts, strict=True)
        ]
        cells = [cell for row in rows for cell in row]
        sampler.register([condition for _, condition, _ in cells])
        records, chosen = iter(paths := sampler.collect(cells)), []
        for prompt, row in zip(prompts, rows, strict=True):
            own = [(cell[1].cue.token_ids, sampler.rollout(cell)) for cell in row]
            leads = confidences(engine, prompt, own)
            chosen.append([next(records) for _ in row][int(np.argmax(leads))])
        return Outcome(
            np.array([record.correct for record in chosen], float),
            [[opening(sampler.run, record)] for record in chosen],
            tokens_in([paths]) + len(paths),
            1,
            sampler.run.path,
            detail=f"best of {branches} paths",
        )

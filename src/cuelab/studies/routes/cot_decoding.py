"""CoT-decoding (arXiv 2402.10200): branch on the first token, and trust the surest answer."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from cuelab.core.errors import CuelabError
from cuelab.core.types import Rollout
from cuelab.engines.protocol import Engine, Ids
from cuelab.evaluation.cells import Cell
from cuelab.studies.routes.context import Outcome, RouteContext, each, tokens_by_problem


def _before_the_answer(engine: Engine, first: Ids, rollout: Rollout) -> list[Ids]:
    """The response up to each token of the answer's last mention."""
    ids = (*first, *rollout.token_ids)
    decode = engine.tokenizer.decode_continuation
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


def _first_tokens(engine: Engine, prompts: Sequence[Ids], count: int) -> list[list[int]]:
    ends = set(engine.info.end_ids)
    firsts = []
    for top in engine.next_tokens(prompts, count + len(ends)):
        usable = [token for token, _ in top if token not in ends and token < len(engine.tokenizer)]
        if not usable:
            raise CuelabError("The model's likeliest first tokens are not in its tokenizer.")
        firsts.append(usable[:count])
    return firsts


def cot_decoding(context: RouteContext) -> Outcome:
    engine = context.engine
    branches = context.efforts.branches
    with context.open("cot-decoding", temperature=0, top_p=1) as (experiment, sampler):
        prompts = [experiment.prompter.ids(p, experiment.baseline) for p in context.test]
        rows = []
        for problem, tokens in zip(
            context.test, _first_tokens(engine, prompts, branches), strict=True
        ):
            starts = [experiment.condition(cue_ids=(token,), join="ids") for token in tokens]
            rows.append([Cell(problem, start, 0) for start in starts])
        records = iter(sampler.collect([cell for row in rows for cell in row]))
        paths = [[next(records) for _ in row] for row in rows]

        chosen = []
        for prompt, cells, own in zip(prompts, rows, paths, strict=True):
            responses = [(cell.condition.cue_ids or (), sampler.rollout(cell)) for cell in cells]
            chosen.append([own[int(np.argmax(confidences(engine, prompt, responses)))]])
        context.study.cite("cot-decoding / all paths", paths)
        return replace(
            each(sampler.run, chosen),
            spent=tokens_by_problem(paths) + list(map(len, paths)),  # each path's first token too
            detail=f"best of {branches} paths",
        )

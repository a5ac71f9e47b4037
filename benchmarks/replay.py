"""Replay the default search on a recorded exhaustive one, with many seeds.

Each seed reorders the recorded problems and rollouts, and runs `find_cue` on them unchanged. The
picks are compared on the unseen problems that the recording set aside. Rollouts there that the
recording lacks are sampled from the real model, and added to it.
"""

import argparse
import random
import shutil
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
from cuelab.evaluation.options import Options

import cuelab
from cuelab.core.hashing import digest
from cuelab.core.types import Completion, Cue
from cuelab.evaluation.cells import grid
from cuelab.evaluation.experiment import Setup


class Replay:
    """An engine that serves a recording's rollouts."""

    def __init__(self, recorded, screened, seed):
        self.recorded, self.screened, self.seed = recorded, screened, seed
        self.info, self.tokenizer = recorded.engine.info, recorded.engine.tokenizer

    def prepare(self):
        pass

    def _cell(self, request):
        problem, condition, sample = request.tag[0]
        if problem in self.screened:
            order = random.Random(digest(self.seed, problem.id, condition.id)).sample(range(16), 16)
            sample = order[sample]
        return problem, condition, sample

    def sample(self, requests, sampling):
        requests = list(requests)
        cells = [self._cell(request) for request in requests]
        for request, cell, record in zip(
            requests, cells, self.recorded.collect(cells), strict=True
        ):
            ids = self.recorded.rollout(cell).token_ids[: request.max_tokens]
            yield Completion(request, ids, record.finish if len(ids) == record.tokens else "length")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="made by `cuelab search --exhaustive`")
    parser.add_argument("--task", required=True, help="as given to that search")
    parser.add_argument("--seeds", type=int, default=100)
    args = parser.parse_args()
    run, task = cuelab.Run(args.run), cuelab.load_task(args.task)
    result, settings = run.result(), run.settings
    engine = cuelab.load_engine(settings["model"], dtype=settings["dtype"])
    shared = {"template": result["template"], "max_tokens": settings["max_tokens"]}
    by_id, seen = {p.id: p for p in task.problems}, run.manifest["selected_on"]
    screened = [by_id[name] for name in seen[:30]]
    unseen = sorted(set(by_id) - set(seen), key=lambda name: digest(settings["seed"], name))
    held_out = [by_id[name] for name in unseen[:480]]
    cues = {c["cue"]: Cue(c["cue"], tuple(c["cue_ids"])) for c in result["candidates"][1:]}
    setup = Setup(engine, [task], Options(out=args.run, seed=settings["seed"], **shared), 0)

    with setup.open("search", held_out) as recorded:
        recorded.run.write_result(result)
        conditions = [setup.prompter.condition(cue) for cue in ("", *cues.values())]
        screen = sum(record.tokens for record in recorded.collect(grid(screened, conditions, 16)))
        searches = []
        for seed in range(args.seeds):
            folder = tempfile.mkdtemp()
            found = cuelab.find_cue(
                Replay(recorded, screened, seed),
                replace(task, problems=tuple(screened)),
                random.Random(seed).sample(list(cues.values()), len(cues)),
                confirm_task=replace(task, problems=tuple(held_out)),
                **{"nominees": 0, "known": False, "seed": seed, "out": folder} | shared,
            )
            searches.append(found)
            shutil.rmtree(folder)

        def accuracy(cue):
            cells = grid(held_out, [setup.prompter.condition(cues.get(cue, ""))], 1)
            return np.mean([record.correct for record in recorded.collect(cells)])

        picks = Counter(found.winner for found in searches)
        accuracies = {cue: accuracy(cue) for cue in (None, result["winner"], *picks)}

    shares = np.array([found.generated_tokens / screen for found in searches])
    print(f"Exhaustive screen: {screen:,} tokens; it picks {result['winner']!r}.")
    print(f"Default search: {shares.mean():.1%} of those on average, {shares.max():.1%} at most.")
    print(f"Unseen: no cue {accuracies[None]:.1%}; exhaustive {accuracies[result['winner']]:.1%};")
    print(f"  default {np.mean([accuracies[found.winner] for found in searches]):.1%} on average.")
    print("Picks:", {cue: (count, f"{accuracies[cue]:.1%}") for cue, count in picks.most_common()})
    print("Verdicts:", dict(Counter(found.verdict for found in searches)))


if __name__ == "__main__":
    main()

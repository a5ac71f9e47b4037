"""Replay `cuelab search` on tables of recorded answers, beside other ways to choose.

Regret is the best candidate's accuracy in the whole table less the pick's, in points. The peers
that take a budget get the mean that cuelab spent on that table. See tables.py for the files'
layout.
"""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
from joblib import Parallel, delayed
from peers import PEERS
from tables import draw_table, search


def replay(path, seed, with_labels):
    """The confirmation does not change the pick, so it is kept small."""
    table = draw_table(path, seed)
    with tempfile.TemporaryDirectory() as out:
        arm, found = search(table, out, with_labels=with_labels, seed=seed, confirm_size=4)
    return table.regret(arm), found.choosing_rollouts


def compare(path, seeds, with_labels, jobs):
    """By method, [seeds, (regret, rollouts)]."""
    ours = Parallel(jobs)(delayed(replay)(path, seed, with_labels) for seed in seeds)
    results = {"cuelab": np.array(ours)}
    budget = round(results["cuelab"][:, 1].mean())
    for name, peer in PEERS.items():
        outcomes = []
        for seed in seeds:
            table = draw_table(path, seed)
            arm, spent = peer(table, np.random.default_rng(seed), budget, with_labels)
            outcomes.append((table.regret(arm), spent))
        results[name] = np.array(outcomes)
    return results


def show(title, results):
    cells = []
    for outcomes in results.values():
        regret, spent = 100 * outcomes[:, 0], outcomes[:, 1]
        error = regret.std() / np.sqrt(len(regret))
        cells.append(f"{regret.mean():.2f} ± {error:.2f} ({spent.mean():,.0f})")
    print(f"| {title} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", type=Path, help=".npz files, or a folder of them")
    parser.add_argument("--seeds", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=-1)
    args = parser.parse_args()
    paths = [path for given in args.tables for path in sorted(given.glob("*.npz")) or [given]]
    seeds = range(args.first_seed, args.first_seed + args.seeds)

    print("Regret in points, ± its standard error (mean rollouts of choosing)\n")
    print(f"| Table | cuelab | {' | '.join(PEERS)} |\n|---|{'---|' * (1 + len(PEERS))}")
    pooled = defaultdict(list)
    for path in paths:
        results = compare(path, seeds, True, args.jobs)
        show(path.stem, results)
        if "answers" in np.load(path):
            show(f"{path.stem}, without labels", compare(path, seeds, False, args.jobs))
            continue
        for name, outcomes in results.items():
            pooled[name].append(outcomes)
    if pooled:
        show("All of right or wrong", {name: np.concatenate(o) for name, o in pooled.items()})


if __name__ == "__main__":
    main()

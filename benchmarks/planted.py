"""How often the search finds and confirms a planted cue, on a simulated model.

The model: a problem's difficulty is normal on the logit scale (SD 1.5), and each cue shifts each
problem by its own noise (SD 0.3). Accuracy with no cue is 40%. A tenth of the rollouts that are
not right give no answer, and the rest one of 20 wrong answers with chances falling as 1/rank.
One of 27 candidates has the planted gain. In the "tied" field all others equal no cue, the
hardest case for a race; in the "spread" field they lose from 0 to 20 points.

It calls the search's own race and confirmation, without the sampler and the folder around them.
A user whose result is inconclusive follows the advice, and goes on with a larger sample.
"""

import argparse
from functools import cache
from typing import NamedTuple

import numpy as np
from joblib import Parallel, delayed
from scipy.optimize import brentq
from scipy.special import expit
from tables import ARMS, Table, answer_text, made_up_cues

from cuelab.studies.search.confirm import confirm
from cuelab.studies.search.race import Arm, default_rules, race
from cuelab.studies.search.settings import CONFIRMING

BASE = 0.4
DIFFICULTY = 1.5
NOISE = 0.3
WRONG = 1 / np.arange(1, 21) / (1 / np.arange(1, 21)).sum()
CASES = [
    ("tied", 0.35, False),
    ("spread", 0.1, False),
    ("tied", 0.1, False),
    ("tied", 0.1, True),
    ("tied", 0.0, False),
]


@cache
def logit_for(accuracy):
    """The shift at which the mean accuracy over all problems is as given."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(40)
    spread = nodes * np.hypot(DIFFICULTY, NOISE)
    return brentq(lambda x: np.average(expit(x + spread), weights=weights) - accuracy, -9, 9)


def right_answers(accuracies, problems, rollouts, rng):
    """[arms, problems, rollouts]"""
    shifts = np.array([logit_for(round(accuracy, 3)) for accuracy in accuracies])
    logits = shifts[:, None] + DIFFICULTY * rng.standard_normal(problems)
    chances = expit(logits + NOISE * rng.standard_normal(logits.shape))
    return rng.random((*chances.shape, rollouts)) < chances[..., None]


def planted_table(rng, gain, field, problems=800):
    """The table, and the row of the planted cue."""
    accuracies = np.full(ARMS, BASE)
    if field == "spread":
        accuracies[1:] -= rng.integers(0, 21, ARMS - 1) / 100
    planted = rng.integers(1, ARMS)
    accuracies[planted] = BASE + gain
    right = right_answers(accuracies, problems, 2, rng)
    wrong = np.where(rng.random(right.shape) < 0.1, -1, 1 + rng.choice(20, right.shape, p=WRONG))
    return Table(np.where(right, 0, wrong), accuracies, made_up_cues()), planted


class Answer(NamedTuple):
    key: str | None
    score: float
    tokens: int = 1


def race_on(table, select="all", thorough=False):
    problems = 800 if thorough else 400  # as many as a search sets aside

    @cache
    def answers(trial):
        repeat, problem = divmod(trial.problem, problems)
        recorded = table.answers[trial.arm, problem, repeat : repeat + trial.rollouts].tolist()
        return [Answer(answer_text(table, problem, n), float(n == 0)) for n in recorded]

    rules = default_rules(ARMS, select, problems=problems, rollouts=2, thorough=thorough)
    arms = [Arm(cue, family=cue) for cue in table.cues]
    return race(lambda trials: list(map(answers, trials)), arms, rules)


class Outcome(NamedTuple):
    found: bool
    helps: bool
    helps_in_the_end: bool
    error: float  # of the reported gain
    rollouts: int


def simulate(seed, gain, field="tied", thorough=False):
    rng = np.random.default_rng(seed)
    table, planted = planted_table(rng, gain, field)
    raced = race_on(table, thorough=thorough)
    winner = raced.winner or 0
    before, after = 1.0 * right_answers(table.truth[[0, winner]], 40_000, 1, rng)[..., 0]

    size = CONFIRMING
    looks = []
    while size and len(looks) < 8:
        looks.append(confirm(after[:size], before[:size], look=len(looks), min_gain=0.1))
        size = looks[-1].problems_needed
    return Outcome(
        found=winner == planted,
        helps=looks[0].verdict == "helps",
        helps_in_the_end=looks[-1].verdict == "helps",
        error=looks[0].gain - (table.truth[winner] - BASE),
        rollouts=raced.spent,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=2000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=-1)
    args = parser.parse_args()
    seeds = range(args.first_seed, args.first_seed + args.seeds)
    print(
        "| Field | Planted gain | Found | Found and confirmed | Any gain claimed, after going on | "
        "Bias in points | Rollouts: mean, most |\n|---|---|---|---|---|---|---|"
    )
    for field, gain, thorough in CASES:
        runs = Parallel(args.jobs)(delayed(simulate)(s, gain, field, thorough) for s in seeds)
        found, helps, in_the_end, errors, rollouts = map(np.array, zip(*runs, strict=True))
        name = f"{field}, `--thorough`" if thorough else field
        print(
            f"| {name} | {100 * gain:.0f} | {found.mean():.1%} | {(found & helps).mean():.1%} | "
            f"{in_the_end.mean():.1%} | {100 * errors.mean():+.2f} | "
            f"{rollouts.mean():,.0f}, {rollouts.max():,} |",
            flush=True,
        )


if __name__ == "__main__":
    main()

"""Other ways to pick the best row of a table. Each returns its pick and the rollouts that it
spent."""

import math

import numpy as np

from cuelab.core.stats import entropy


def _best(scores, arms, rng):
    """The arms in order, best first, with ties broken at random."""
    return arms[np.lexsort((rng.random(len(arms)), -scores))]


def _accuracy(table, arms, problems):
    return (table.answers[arms, :problems, 0] == 0).mean(1)


def _agreement(table, arms, problems):
    """With the other arms that are still running."""
    answers = table.answers[arms, :problems, 0]
    equal = (answers[:, None] == answers).sum(1) - 1
    return np.where(answers >= 0, equal, 0).mean(1)


def equal_shares(table, rng, budget, with_labels):
    arms = np.arange(1, len(table.answers))
    problems = budget // len(arms)
    score = _accuracy if with_labels else _agreement
    return _best(score(table, arms, problems), arms, rng)[0], problems * len(arms)


def halving(table, rng, budget, with_labels):
    """Successive halving, with one rollout a problem and the same problems for all."""
    arms = np.arange(1, len(table.answers))
    score = _accuracy if with_labels else _agreement
    rounds = math.ceil(math.log2(len(arms)))
    problems = spent = 0
    for _ in range(rounds):
        more = budget // rounds // len(arms)
        problems += more
        spent += more * len(arms)
        kept = math.ceil(len(arms) / 2)
        if with_labels or kept > 2:  # two arms agree with each other equally
            arms = _best(score(table, arms, problems), arms, rng)
        arms = arms[:kept]
    return arms[0], spent


def _rollouts(table, problems, rollouts, rng):
    """[arms, problems, rollouts]. Beyond those that a cell recorded, they are drawn again."""
    recorded = table.answers[:, :problems]
    more = rng.integers(recorded.shape[2], size=(*recorded.shape[:2], rollouts))
    return np.concatenate([recorded, np.take_along_axis(recorded, more, 2)], 2)[..., :rollouts]


def _entropies(answers, *, silence_agrees):
    """[arms, problems]"""
    if not silence_agrees:
        answers = np.where(answers < 0, -1 - np.arange(answers.shape[2]), answers)
    return np.array([[entropy(row) for row in rows] for rows in answers.tolist()])


def _answers_enough(answers):
    silence = (answers < 0).mean((1, 2))
    return silence <= silence[0] + 0.1


def race_of_0_1(table, rng, budget, with_labels):
    """cuelab 0.1's race: four rounds on at most 30 problems, by accuracy or else by entropy.

    An arm drops out when it is 2.5 standard errors behind. Of its guards, only the one on silence
    can matter on these tables.
    """
    everything = _rollouts(table, 30, 8, rng)
    arms = np.arange(1, len(everything))
    spent = np.zeros(len(everything), int)
    for problems, rollouts, places in [(8, 4, 12), (15, 4, 6), (30, 4, 3), (30, 8, 1)]:
        answers = everything[[0, *arms], :problems, :rollouts]
        spent[[0, *arms]] = problems * rollouts
        if with_labels:
            losses = (answers != 0).mean(2)
        else:
            losses = _entropies(answers, silence_agrees=False)
        residuals = losses - losses.mean(0) - losses.mean(1, keepdims=True) + losses.mean()
        error = math.sqrt(2 * (residuals**2).sum() / (len(arms) * (problems - 1)) / problems)
        means = dict(zip(arms, losses.mean(1)[1:], strict=True))
        allowed = arms if with_labels else arms[_answers_enough(answers)[1:]]
        ranked = _best(-losses.mean(1)[1:], arms, rng)
        leader = next((arm for arm in ranked if arm in allowed), ranked[0])
        close = [
            arm for arm in ranked if arm != leader and means[arm] <= means[leader] + 2.5 * error
        ]
        arms = np.array([leader, *close[: places - 1]])
        if len(arms) == 1:
            break
    return arms[0], spent.sum()


def published_screen(table, rng, budget, with_labels):
    """16 rollouts of each of 30 problems, and the lowest entropy. It never uses labels."""
    answers = _rollouts(table, 30, 16, rng)
    scores = -_entropies(answers, silence_agrees=True).mean(1) - 9 * ~_answers_enough(answers)
    return _best(scores[1:], np.arange(1, len(answers)), rng)[0], answers.size


PEERS = {
    "Equal shares": equal_shares,
    "Successive halving": halving,
    "The race of cuelab 0.1": race_of_0_1,
    "The published screen": published_screen,
}

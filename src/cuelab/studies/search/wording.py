"""A search's verdict, in sentences."""

import math

from cuelab.core.conditions import Condition
from cuelab.core.wording import counted, in_points
from cuelab.evaluation.scores import Score
from cuelab.studies.search.confirm import Confirmation, Size
from cuelab.studies.search.result import PlainPrompt

NO_WINNER = (
    "Inconclusive: every candidate answered too rarely or gave one constant answer. Try a higher "
    "--max-tokens, another --template, or --vary all."
)


def _called(winner: Condition, baseline: Condition) -> str:
    if winner.prompt_digest == baseline.prompt_digest and winner.cue:
        return f"The cue {winner.name}"
    return f"The prompt with {winner.name}"


def _figures(outcome: Confirmation) -> str:
    assert outcome.gain is not None
    unseen = f"{counted(outcome.problems, 'problem')} that the search never saw"
    return f"{in_points(outcome.gain, outcome.interval)} on {unseen}"


def _bound(outcome: Confirmation) -> str:
    assert outcome.interval
    if outcome.interval[1] <= 0:
        return "gains nothing"
    return f"gains less than {math.ceil(1000 * outcome.interval[1]) / 10} points"


def about_accuracy(winner: Condition, baseline: Condition, outcome: Confirmation) -> str:
    if outcome.gain is None:
        return f"Inconclusive: no rollout of the best candidate, {winner.name}, could be scored."
    if outcome.verdict == "helps":
        return f"{_called(winner, baseline)} helps: {_figures(outcome)}."
    if outcome.verdict == "no_gain":
        return f"The best candidate, {winner.name}, {_bound(outcome)}: {_figures(outcome)}."
    return f"Inconclusive: the best candidate, {winner.name}, gave {_figures(outcome)}."


def about_agreement(winner: Condition, baseline: Condition, outcome: Confirmation) -> str:
    if outcome.gain is None:
        return (
            f"Without labels, the best candidate is {winner.name}. With one rollout of each "
            "problem, its agreement cannot be tested."
        )
    if outcome.verdict == "helps":
        return (
            f"{_called(winner, baseline)} makes answers agree more: {_figures(outcome)}. Without "
            "labels, that does not show that they are right."
        )
    return (
        f"Without labels, the best candidate, {winner.name}, is not shown to make answers agree "
        f"more: {_figures(outcome)}."
    )


def _saving(tested: Score) -> str:
    assert tested.tokens_change is not None
    low, high = (100 * end for end in tested.tokens_change_interval or ())
    if tested.tokens_change > 0:
        return f"{tested.tokens_change:.0%} more tokens [{low:.0f}, {high:.0f}]"
    return f"{abs(tested.tokens_change):.0%} fewer tokens [{-high:.0f}, {-low:.0f}]"


def about_length(
    winner: Condition, baseline: Condition, tested: Score, outcome: Confirmation, *, max_loss: float
) -> str:
    if outcome.interval is None:
        return about_accuracy(winner, baseline, outcome)
    low, high = outcome.interval
    if outcome.verdict == "helps":
        loss = "no accuracy lost"
        if low < 0:
            loss = f"at most {math.ceil(-1000 * low) / 10} points lost"
        return (
            f"{_called(winner, baseline)} takes {_saving(tested)}, and {loss}: {_figures(outcome)}."
        )
    best = f"best candidate, {winner.name}, takes {_saving(tested)}"
    if outcome.verdict == "inconclusive":
        return f"Inconclusive: the {best}, but may lose too much: {_figures(outcome)}."
    if high < -max_loss:
        return f"The {best}, but loses over {100 * max_loss:g} points: {_figures(outcome)}."
    return f"No saving is shown. The {best}, with {_figures(outcome)}."


def about_nothing_to_lose(winner: Condition, before: Score, after: Score) -> str:
    return (
        f"Inconclusive: the best candidate, {winner.name}, takes {_saving(after)}. But the "
        f"baseline is right only {before.accuracy:.1%} of the time, so even to lose half of that "
        "would pass. Lower --max-loss, or first find a better prompt."
    )


def about_a_constant(winner: Condition) -> str:
    return (
        f"Inconclusive: the best candidate, {winner.name}, gave one answer to nearly all the "
        "unseen problems, so its score says nothing about the model. Try --vary all, which adds "
        "worked examples."
    )


def how_to_settle(outcome: Confirmation, size: Size, question: str, *, available: int) -> str:
    needed = outcome.problems_needed or 0
    how = f"run again with --confirm-size {needed * size.rollouts}"
    if needed > available:
        how = f"only {available} are left here, so add a larger --confirm-task"
    return f"About {needed} problems would {question}: {how}."


def how_to_label(sheet: str, waiting: int, differing: int, problems: int) -> str:
    if not differing:
        return (
            "It gave the baseline's answer to every problem, so it cannot be more accurate there."
        )
    return (
        f"It and the baseline differ on {differing} of {counted(problems, 'problem')}. To learn "
        f"which is right, answer the {waiting} in {sheet}, and run the same command again."
    )


def about_plain_prompts(
    plain: PlainPrompt, *, is_baseline: bool, is_winner: bool, gains: bool
) -> str:
    """`gains` says whether the winner beat the baseline."""
    if is_winner:
        return "It is one of the built-in plain prompts."
    if is_baseline:
        return "No built-in plain prompt did better than the baseline." if gains else ""
    if plain.gain is None or plain.gain_interval is None:
        return ""
    level = plain.score.agreement if plain.accuracy is None else plain.accuracy
    named = f"the plain {plain.name} ({level:.1%})"
    figures = in_points(plain.gain, plain.gain_interval)
    low, high = plain.gain_interval
    if low > 0:
        return f"It also beats the best prompt without a cue, {named}, by {figures}."
    if high < 0:
        return (
            f"But {named} does better, with no cue: against it the winner has {figures}. Use "
            f"--template {plain.name.removesuffix(' template')}, and search again from there."
        )
    return (
        f"But {named} does as well, with no cue, as far as these problems show: against it the "
        f"winner has {figures}."
    )

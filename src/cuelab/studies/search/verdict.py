"""From the confirmation's rollouts to the verdict on the winner."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from cuelab.core.conditions import Condition
from cuelab.core.stats import Array
from cuelab.evaluation.sampler import Rollouts, Sampler
from cuelab.evaluation.scores import Score, accuracies, agreements, paired_change, score
from cuelab.studies.search import labelling, wording
from cuelab.studies.search.confirm import Confirmation, Size, confirm, confirm_shorter, level_of
from cuelab.studies.search.guards import ignores_the_problem, is_constant
from cuelab.studies.search.proof import Proof, look_number
from cuelab.studies.search.result import Part, PlainPrompt, Verdict
from cuelab.studies.search.settings import SearchSettings

_WITHOUT_LABELS: dict[str, Verdict] = {
    "helps": "agrees_more",
    "no_gain": "agrees_no_more",
    "inconclusive": "inconclusive",
}


def measure_of(*, by_labels: bool) -> Callable[[Rollouts], Array]:
    return accuracies if by_labels else agreements


@dataclass(kw_only=True)
class Judgement:
    """`accuracy` and `agreement` are the tests that could be made."""

    verdict: Verdict
    sentences: list[str]
    accuracy: Confirmation | None = None
    agreement: Confirmation | None = None
    scores: list[Score] = field(default_factory=list)
    plain: PlainPrompt | None = None
    parts: list[Part] = field(default_factory=list)
    to_label: str | None = None


@dataclass(frozen=True, kw_only=True)
class Test:
    """One confirmation. `parts` name the steps of the proof's path, and `available` is a count."""

    proof: Proof
    parts: Sequence[str]
    size: Size
    available: int
    by_labels: bool
    look: int
    settings: SearchSettings

    def rollouts(self, condition: Condition) -> Rollouts:
        return self.proof.rollouts[condition.id]

    def values(self, condition: Condition) -> Array:
        return measure_of(by_labels=self.by_labels)(self.rollouts(condition))

    def score(self, condition: Condition) -> Score:
        baseline = self.proof.path[0]
        if condition.id == baseline.id:
            return score(baseline, self.rollouts(baseline))
        level = level_of(self.look)
        return score(condition, self.rollouts(condition), self.rollouts(baseline), level)


def _plain_prompt(test: Test) -> PlainPrompt:
    plain, winner = test.proof.best_plain, test.proof.path[-1]
    gain = paired_change(test.values(winner), test.values(plain), level_of(test.look))
    scored = test.score(plain)
    return PlainPrompt(
        name=f"{plain.loaded_template.name} template",
        accuracy=scored.accuracy,
        gain=gain.mean,
        gain_interval=gain.interval,
        score=scored,
    )


def _parts(test: Test) -> list[Part]:
    path = test.proof.path
    parts = []
    for name, before, after in zip(test.parts, path, path[1:], strict=False):
        gain = paired_change(test.values(after), test.values(before), level_of(test.look))
        parts.append(
            Part(part=name, gain=gain.mean, gain_interval=gain.interval, score=test.score(after))
        )
    return parts


def _is_constant(test: Test) -> bool:
    winner, baseline = test.rollouts(test.proof.path[-1]), test.rollouts(test.proof.path[0])
    if test.by_labels:
        return ignores_the_problem(winner, clearly=True)
    return is_constant(winner, baseline, clearly=True)


def _settle_by_labelling(sampler: Sampler, test: Test, judgement: Judgement) -> None:
    """With the labels that the user has put into the sheet so far."""
    baseline, winner = test.proof.path[0], test.proof.path[-1]
    problems = test.proof.problems
    differing = labelling.disagreements(problems, test.rollouts(winner), test.rollouts(baseline))
    sheet = sampler.run.path / labelling.SHEET
    labelled = labelling.differences(sampler, differing, labelling.read_labels(sheet))
    if labelled:
        judgement.accuracy = labelling.confirm_by_labels(
            labelled,
            differing=len(differing),
            problems=len(problems),
            look=look_number(sampler.run, "labelled-looks", winner=winner.id, labels=len(labelled)),
            min_gain=test.settings.min_gain,
        )
        judgement.verdict = judgement.accuracy.verdict
        judgement.sentences = [
            wording.about_accuracy(winner, baseline, judgement.accuracy),
            f"That rests on your labels for {len(labelled)} of the {len(differing)} problems on "
            "which it differs from the baseline.",
        ]
        if judgement.verdict != "inconclusive" or len(labelled) == len(differing):
            return
    waiting = labelling.offer(sheet, differing, len(labelled))
    judgement.sentences.append(
        wording.how_to_label(str(sheet), waiting, len(differing), len(problems))
    )
    if differing:
        judgement.to_label = str(sheet)


def _judge_shorter(test: Test) -> Judgement:
    baseline, winner = test.proof.path[0], test.proof.path[-1]
    before, after = test.score(baseline), test.score(winner)
    max_loss = test.settings.max_loss
    assert after.tokens_change_interval
    outcome = confirm_shorter(
        test.values(winner),
        test.values(baseline),
        after.tokens_change_interval,
        look=test.look,
        max_loss=max_loss,
    )
    judgement = Judgement(
        verdict=outcome.verdict,
        sentences=[wording.about_length(winner, baseline, after, outcome, max_loss=max_loss)],
        accuracy=outcome,
        scores=[before, after],
        parts=_parts(test),
    )
    if outcome.verdict == "helps" and _is_constant(test):
        sentences = [wording.about_a_constant(winner)]
        return replace(judgement, verdict="inconclusive", sentences=sentences)
    if outcome.verdict == "helps" and (before.accuracy or 0) < 2 * max_loss:
        judgement.verdict = "inconclusive"
        judgement.sentences = [wording.about_nothing_to_lose(winner, before, after)]
    if outcome.problems_needed:
        question = f"settle whether it loses under {100 * max_loss:g} points"
        advice = wording.how_to_settle(outcome, test.size, question, available=test.available)
        judgement.sentences.append(advice)
    return judgement


def judge(sampler: Sampler, test: Test) -> Judgement:
    if test.settings.is_for_shorter:
        return _judge_shorter(test)
    baseline, winner = test.proof.path[0], test.proof.path[-1]
    outcome = confirm(
        test.values(winner), test.values(baseline), look=test.look, min_gain=test.settings.min_gain
    )
    plain = _plain_prompt(test)
    judgement = Judgement(
        verdict=outcome.verdict,
        sentences=[],
        scores=[test.score(baseline), test.score(winner)],
        plain=plain,
        parts=_parts(test),
    )
    if test.by_labels:
        judgement.accuracy = outcome
        judgement.sentences.append(wording.about_accuracy(winner, baseline, outcome))
    else:
        judgement.agreement = outcome
        judgement.verdict = _WITHOUT_LABELS[outcome.verdict]
        judgement.sentences.append(wording.about_agreement(winner, baseline, outcome))

    if outcome.verdict == "helps" and _is_constant(test):
        return replace(
            judgement, verdict="inconclusive", sentences=[wording.about_a_constant(winner)]
        )
    if test.by_labels and outcome.problems_needed:
        question = f"show a gain or rule out one of {100 * test.settings.min_gain:g} points"
        advice = wording.how_to_settle(outcome, test.size, question, available=test.available)
        judgement.sentences.append(advice)
    best_plain = test.proof.best_plain
    sentence = wording.about_plain_prompts(
        plain,
        is_baseline=best_plain.id == baseline.id,
        is_winner=best_plain.id == winner.id,
        gains=outcome.verdict == "helps",
    )
    if sentence:
        judgement.sentences.append(sentence)
    if not test.by_labels:
        _settle_by_labelling(sampler, test, judgement)
    return judgement

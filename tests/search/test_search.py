"""The search from end to end, on models whose truth is known."""

import random
import shutil
from collections import Counter, deque
from itertools import islice
from pathlib import Path

import pytest
from scipy.stats import entropy
from support import models, stored
from support.scripted import ScriptedEngine, answering, sums
from support.searching import FIELD, OKAY, TASK, candidate, search, task_of

import cuelab
from cuelab import CuelabError, Problem, Run


def confirming_ids(folder="run"):
    return {row["problem"] for row in Run(folder).table("confirmation")}


def test_a_planted_cue_is_found_and_confirmed_on_unseen_problems():
    found = search(answering({OKAY: 0.75}), FIELD)
    assert (found.verdict, found.cue) == ("helps", OKAY)
    assert 0 < found.interval[0] < 0.35 < found.interval[1]
    assert "--cue='.\\n\\nOkay'" in str(found)
    assert {c.cue for c in found.candidates} > {"", OKAY, *FIELD}
    assert found.choosing_rollouts < 1000

    confirming = confirming_ids()
    assert len(confirming) == found.confirmation[0].problems
    chose = {p.id for p in TASK.problems if p.fingerprint in Run("run").manifest.selected_on}
    assert chose
    assert not chose & confirming
    rows = [row for row in stored("run") if row["problem"] in confirming]
    right = Counter(row["condition"] for row in rows if row["correct"])
    before, after = (right[score.condition] for score in found.confirmation)
    assert found.gain == pytest.approx((after - before) / len(confirming))


def test_the_confirmation_has_its_full_size_however_clear_the_gain():
    found = search(answering({OKAY: 1.0}, 0.0), task=sums(900))
    assert [score.problems for score in found.confirmation] == [480, 480]


def test_no_gain_and_too_little_data_are_different_verdicts():
    none = search(answering({"": 0.5}, 0.3))
    assert (none.verdict, none.cue) == ("no_gain", None)
    assert none.interval[1] < 0.1
    unsure = search(answering({}), task=sums(8), out="small", confirm_size=8)
    assert (unsure.verdict, unsure.cue) == ("inconclusive", None)
    assert f"About {unsure.problems_needed} problems" in unsure.message
    assert "--confirm-task" in unsure.message


@pytest.mark.parametrize("select", ["agreement", "entropy"])
def test_selection_by_agreement_never_looks_at_the_labels(select):
    mislabelled = task_of(Problem(problem.text, "0") for problem in TASK.problems)
    found = search(answering({OKAY: 0.85}), task=mislabelled, select=select)
    assert (found.winner, found.verdict) == (OKAY, "no_gain")


def test_labels_find_the_one_cue_that_avoids_a_shared_mistake():
    def script(cue, truth, rng):
        if cue == " right":
            return answering({}, 0.6)(cue, truth, rng)
        return f"\nAnswer: {truth if rng.random() < 0.25 else truth + 1}"

    assert search(script, [*FIELD[:8], " right"], known=False).cue == " right"


def test_a_model_that_repeats_itself_is_raced_on_new_problems():
    def script(cue, truth, rng):
        return answering({" good": 0.8}, 0.5)(cue, truth, random.Random(f"{cue}{truth}"))

    assert search(script, [*FIELD[:8], " good"], known=False).cue == " good"
    assert {row["sample"] for row in stored("run")} == {0}


def test_a_race_in_which_nothing_is_right_yet_goes_on():
    found = search(answering({" t": 0.08}, 0.0), FIELD, known=False)
    assert found.cue == " t"
    assert search(answering({}, 0.0), FIELD, known=False, out="none").choosing_rollouts > 600


@pytest.mark.parametrize("budget", [150, 400])
def test_choosing_keeps_to_the_budget(budget):
    found = search(answering({}), FIELD, budget=budget)
    confirming = confirming_ids()
    sampled = sum(row["problem"] not in confirming for row in stored("run"))
    assert budget / 2 < sampled == found.choosing_rollouts <= budget


def test_a_budget_too_small_for_the_field_is_refused():
    with pytest.raises(CuelabError, match="need at least"):
        search(answering({}), FIELD, budget=20)


def test_near_duplicates_stay_on_one_side():
    rng = random.Random(0)
    problems = []
    for number in range(150):
        story = " ".join("".join(rng.choices("abcdefgh", k=6)) for _ in range(20))
        for ending in ("", " Thanks!", " Please hurry."):
            problems.append(Problem(f"{story}. What is {number} + 100?{ending}", number + 100))
    search(answering({OKAY: 0.9}), task=task_of(problems))
    chose = {p.answer for p in problems if p.fingerprint in Run("run").manifest.selected_on}
    confirming = confirming_ids()
    tested = {problem.answer for problem in problems if problem.id in confirming}
    assert min(len(chose), len(tested)) > 20
    assert not chose & tested


def slow_script(slow_share):
    def script(cue, truth, rng):
        if cue == OKAY and rng.random() < slow_share:
            return " so" * rng.randint(200, 300) + f"\nAnswer: {truth}"
        return " so" * 2000 if cue == " loop" else answering({})(cue, truth, rng)

    return script


@pytest.mark.parametrize("slow_share", [1, 0.7])
def test_the_cap_does_not_hide_a_slow_but_right_cue(slow_share):
    found = search(slow_script(slow_share), [" loop"], confirm_size=60)
    assert found.cue == OKAY
    assert candidate(found, OKAY).cap >= 300
    rows = stored("run")
    assert len({(r["problem"], r["condition"], r["sample"]) for r in rows}) == len(rows)
    assert found.generated_tokens == sum(len(r.token_ids) for r in Run("run").rollouts())


def test_a_limit_that_may_hide_a_cue_is_reported():
    found = search(slow_script(1), max_tokens=100, confirm_size=60)
    assert "--max-tokens above 100" in found.notes[0]


def test_exhaustive_is_the_published_screen():
    def script(cue, truth, rng):
        return " Hm." if rng.random() < 0.2 else answering({})(cue, truth, rng)

    found = search(script, FIELD[:3], known=False, exhaustive=True)
    confirming = confirming_ids()
    screened = [row for row in stored("run") if row["problem"] not in confirming]
    problems = {row["problem"] for row in screened}
    assert len(problems) == 30
    for entry in found.candidates:
        rows = [row for row in screened if row["cue"] == entry.cue]
        counts = [Counter(r["answer"] for r in rows if r["problem"] == p) for p in problems]
        assert len(rows) == entry.rollouts == 480
        assert entry.entropy == pytest.approx(
            sum(entropy([*c.values()], base=2) for c in counts) / 30
        )
    assert found.winner == min(found.candidates[1:], key=lambda c: c.entropy).cue


def test_an_interrupted_search_ends_as_an_unbroken_one():
    def run(script, out="run"):
        found = search(script, [" loop"], out=out, confirm_size=60)
        return found.candidates, found.confirmation, found.message

    unbroken = run(slow_script(0.9), "unbroken")
    for share in (0.02, 0.4, 0.6, 0.95):
        shutil.rmtree("run", ignore_errors=True)
        calls = iter(range(int(share * len(stored("unbroken")))))

        def script(*arguments, calls=calls):
            if next(calls, None) is None:
                raise KeyboardInterrupt
            return slow_script(0.9)(*arguments)

        with pytest.raises(KeyboardInterrupt):
            run(script)
        assert run(slow_script(0.9)) == unbroken
    assert run(lambda *_: pytest.fail("Nothing is left to sample.")) == unbroken


class QueueingEngine(ScriptedEngine):
    """Holds 64 requests and finishes them in any order, as vLLM does."""

    starts = 0

    def sample(self, requests, sampling):
        self.starts += 1
        queue, rng = deque(), random.Random(0)
        while queue.extend(islice(requests, 64 - len(queue))) or queue:
            queue.rotate(rng.randrange(len(queue)))
            yield self.complete(queue.pop(), sampling)


def test_queueing_ahead_keeps_an_engine_busy_and_changes_no_decision():
    script = answering({OKAY: 0.5})
    eager, lazy = QueueingEngine(script, queues_ahead=True), QueueingEngine(script)
    ahead, plain = (cuelab.find_cue(e, TASK, FIELD, out=n) for e, n in [(eager, "a"), (lazy, "b")])
    assert (ahead.candidates, ahead.confirmation) == (plain.candidates, plain.confirmation)
    assert eager.starts < lazy.starts


def test_confirming_on_another_task_skips_what_the_two_share():
    search(answering({OKAY: 0.8}), task=sums(60), confirm_task=sums(200, first=50))
    run = Run("run")
    texts = {row["id"]: row["text"] for row in run.table("problems")}
    chose = [p for p in sums(250).problems if p.fingerprint in run.manifest.selected_on]
    numbers = [int(problem.text.split()[2]) for problem in chose]
    assert (
        max(numbers)
        < 50
        <= min(int(texts[r["problem"]].split()[2]) for r in run.table("confirmation"))
    )


def test_eval_takes_the_cue_its_prompt_and_none_of_its_problems():
    script, task = answering({OKAY: 0.9}), sums(120)
    search(script, [OKAY], task=task, template="qa")
    result = cuelab.evaluate(ScriptedEngine(script), task, cue_from="run", rollouts=1, out="scored")
    chose = {p.id for p in task.problems if p.fingerprint in Run("run").manifest.selected_on}
    assert (result.template, result.conditions[1].cue) == ("qa", OKAY)
    assert {row["problem"] for row in stored("scored")} == {p.id for p in task.problems} - chose
    other = ScriptedEngine(script)
    other.tokenizer = type(other.tokenizer)(models.sentencepiece_tokenizer())
    with pytest.raises(CuelabError, match="another tokenizer"):
        cuelab.evaluate(other, task, cue_from="run")
    Path("run/result.json").unlink()
    with pytest.raises(CuelabError, match="not finished"):
        cuelab.evaluate(ScriptedEngine(script), task, cue_from="run")

import random
import shutil
from collections import Counter, deque
from itertools import islice
from pathlib import Path

import pytest
from cuelab.studies.search.nominate import KNOWN_CUES
from scipy.stats import entropy
from support import models, stored
from support.scripted import ScriptedEngine, answering, sums

import cuelab
from cuelab import CuelabError, Run
from cuelab.core.hashing import digest
from cuelab.studies.search.beam import beam

OKAY, TASK = ".\n\nOkay", sums(700)
FIELD = [f" {letter}" for letter in "abcdefghijklmnopqrst"]


def search(script, cues=(), task=TASK, **more):
    return cuelab.find_cue(ScriptedEngine(script), task, cues, **{"out": "run"} | more)


def test_a_planted_cue_is_found_and_confirmed_on_unseen_problems():
    found = search(answering({OKAY: 0.75}), FIELD)
    assert (found.verdict, found.cue) == ("helps", OKAY)
    assert 0 < found.interval[0] < 0.35 < found.interval[1]
    assert "--cue='.\\n\\nOkay'" in str(found)
    assert {c.cue for c in found.candidates} == {"", *FIELD, *KNOWN_CUES}
    run, rows = Run("run"), stored("run")
    confirming = {row["problem"] for row in run.table("confirmation")}
    assert len(confirming) == found.confirmation[0].problems
    assert not confirming & set(run.manifest.selected_on)
    assert {row["cue"] for row in rows if row["problem"] in confirming} == {"", OKAY}
    right = Counter(row["cue"] for row in rows if row["problem"] in confirming and row["correct"])
    assert found.gain == pytest.approx((right[OKAY] - right[""]) / len(confirming))
    assert len(rows) < 28 * 30 * 16 / 5


def test_no_gain_and_too_little_data_are_different_verdicts():
    none = search(answering({"": 0.5}, 0.3))
    assert (none.verdict, none.cue) == ("no_gain", None)
    assert none.interval[1] < 0.1
    unsure = search(answering({}), task=sums(8), out="small", confirm_size=8)
    assert (unsure.verdict, unsure.cue) == ("inconclusive", None)
    assert f"About {unsure.problems_needed} problems" in unsure.message
    assert "--confirm-task" in unsure.message


def test_selection_never_looks_at_the_labels():
    class Mislabelled:
        def problems(self):
            return [cuelab.Problem(problem.text, "0") for problem in TASK.problems]

    found = search(answering({OKAY: 0.8}), task=cuelab.load_task(Mislabelled))
    assert (found.winner, found.verdict) == (OKAY, "no_gain")


@pytest.mark.parametrize("exhaustive", [False, True])
@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (lambda truth, rng: "\nAnswer: 42", "gives one answer"),
        (lambda truth, rng: f"\nAnswer: {42 if truth % 3 else truth}", "gives one answer"),
        (lambda truth, rng: " I cannot say.", "answers too rarely"),
        (lambda truth, rng: f"\nAnswer: {truth}" * (truth % 2), "answers too rarely"),
    ],
)
def test_a_cue_that_is_only_consistent_does_not_win(reply, reason, exhaustive):
    honest = answering({" good": 0.7})

    def script(cue, truth, rng):
        return reply(truth, rng) if cue == " bad" else honest(cue, truth, rng)

    found = search(script, [" bad", " good", " plain"], known=False, exhaustive=exhaustive)
    assert found.cue == " good"
    [dropped] = [c.dropped for c in found.candidates if c.cue == " bad"]
    assert dropped.startswith(reason) or ("behind" in dropped and not exhaustive)


def test_a_cue_that_writes_part_of_the_answer_does_not_win():
    """After "Answer:", the opening " 2" leaves few answers to choose from."""

    def script(cue, truth, rng):
        return f"{truth % 100}\n" if cue == " 2" else answering({" good": 0.7})(cue, truth, rng)

    assert search(script, [" 2", " good"], known=False, template="qa").cue == " good"


def test_silence_does_not_win_where_the_model_rarely_answers():
    def script(cue, truth, rng):
        answers = rng.random() < {" good": 1, " mute": 0.01}.get(cue, 0.07)
        return answering({}, 0.5)(cue, truth, rng) if answers else " Hm."

    assert search(script, [" mute", " good"], known=False).cue == " good"
    published = search(script, [" mute", " good"], known=False, exhaustive=True)
    assert published.winner == " mute"
    assert "keep the model silent" in published.notes[0]


def test_a_right_cue_is_not_taken_for_constant_where_answers_repeat():
    class TwoAnswers:
        def problems(self):
            return [cuelab.Problem(p.text, int(p.answer) % 2) for p in TASK.problems]

    def script(cue, truth, rng):
        return f"\nAnswer: {({' good': truth, ' bad': 1}.get(cue, rng.randrange(2))) % 2}"

    assert search(script, [" bad", " good"], cuelab.load_task(TwoAnswers)).cue == " good"


def test_with_every_candidate_guarded_out_there_is_no_winner():
    found = search(lambda *_: "\nAnswer: 42")
    assert (found.verdict, found.winner, found.gain) == ("inconclusive", None, None)


def test_selecting_by_accuracy():
    def script(cue, truth, rng):
        return (
            f"\nAnswer: {truth + 1}" if cue == " sure" else answering({OKAY: 0.8})(cue, truth, rng)
        )

    assert search(script, [" sure"], out="entropy").winner == " sure"
    assert search(script, [" sure"], select="accuracy").cue == OKAY


def slow_script(slow_share):
    def script(cue, truth, rng):
        if cue == OKAY and (slow_share == 1 or (truth not in PILOT and rng.random() < slow_share)):
            return " so" * rng.randint(200, 300) + f"\nAnswer: {truth}"
        return " so" * 2000 if cue == " loop" else answering({})(cue, truth, rng)

    return script


PILOT = {int(p.answer) for p in sorted(TASK.problems, key=lambda p: digest(0, p.id))[:2]}


@pytest.mark.parametrize("slow_share", [1, 0.9])
def test_the_cap_does_not_hide_a_slow_but_right_cue(slow_share):
    """With a share under 1 the pilot sees only quick rollouts, so the cap must be raised later."""
    found = search(slow_script(slow_share), [" loop"])
    caps = {c.cue: c.cap for c in found.candidates}
    assert found.cue == OKAY
    assert caps[" loop"] < 300 <= caps[OKAY]
    rows = stored("run")
    assert len({(r["problem"], r["condition"], r["sample"]) for r in rows}) == len(rows)
    assert found.generated_tokens == sum(len(r.token_ids) for r in Run("run").rollouts())


def test_a_limit_that_may_hide_a_cue_is_reported():
    assert "--max-tokens above 100" in search(slow_script(1), max_tokens=100).notes[0]


def test_arms_are_compared_only_at_equal_sizes():
    search(answering({}), FIELD)
    held = Counter(row["condition"] for row in stored("run"))
    standings = Run("run").table("race")
    for number in {row["round"] for row in standings}:
        [(problems, rollouts)] = {
            (r["problems"], r["rollouts"]) for r in standings if r["round"] == number
        }
        assert all(
            held[r["condition"]] >= problems * rollouts for r in standings if r["round"] == number
        )
    assert len({row["round"] for row in standings}) > 2


def test_exhaustive_is_the_published_screen():

    def script(cue, truth, rng):
        return " Hm." if rng.random() < 0.2 else answering({})(cue, truth, rng)

    found = search(script, FIELD[:3], known=False, exhaustive=True)
    chose = Run("run").manifest.selected_on[:30]
    screened = {problem.id for problem in TASK.problems if problem.fingerprint in chose}
    for candidate in found.candidates:
        rows = [r for r in stored("run") if r["cue"] == candidate.cue and r["problem"] in screened]
        counts = [Counter(r["answer"] for r in rows if r["problem"] == p) for p in screened]
        assert len(rows) == candidate.rollouts == 480
        assert candidate.entropy == pytest.approx(
            sum(entropy([*c.values()], base=2) for c in counts) / 30
        )
    assert found.winner == min(found.candidates[1:], key=lambda c: c.entropy).cue


def test_an_interrupted_search_ends_as_an_unbroken_one():
    def outcome(found):
        return found.candidates, found.confirmation, found.message

    unbroken = search(slow_script(0.9), [" loop"], out="unbroken")
    for calls in (10, 200, 330, 450):
        shutil.rmtree("run", ignore_errors=True)
        budget = iter(range(calls))

        def script(*arguments, budget=budget):
            if next(budget, None) is None:
                raise KeyboardInterrupt
            return slow_script(0.9)(*arguments)

        with pytest.raises(KeyboardInterrupt):
            search(script, [" loop"])
        assert outcome(search(slow_script(0.9), [" loop"])) == outcome(unbroken)
    again = search(slow_script(0.9), [" loop"])
    assert (again.generated_tokens, outcome(again)) == (0, outcome(unbroken))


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
    search(script, task=task, template="qa")
    result = cuelab.evaluate(ScriptedEngine(script), task, cue_from="run", rollouts=1, out="scored")
    assert (result.template, result.conditions[1].cue, result.conditions[1].problems) == (
        "qa",
        OKAY,
        60,
    )
    assert not {row["problem"] for row in stored("scored")} & set(Run("run").manifest.selected_on)
    other = ScriptedEngine(script)
    other.tokenizer = type(other.tokenizer)(models.sentencepiece_tokenizer())
    with pytest.raises(CuelabError, match="another tokenizer"):
        cuelab.evaluate(other, task, cue_from="run")
    Path("run/result.json").unlink()
    with pytest.raises(CuelabError, match="not finished"):
        cuelab.evaluate(ScriptedEngine(script), task, cue_from="run")


def test_end_of_text_is_never_nominated():
    engine = ScriptedEngine(answering({}), ["<|endoftext|>", "Okay", "<|im_start|>", "Go"])
    assert {cue.text for cue, _ in beam(engine, [(5,)], 20)} == {
        "Okay",
        "Go",
        "OkayOkay",
        "OkayGo",
        "GoOkay",
        "GoGo",
    }


def test_the_beam_equals_one_worked_out_with_transformers(tiny_folder):
    engine = cuelab.load_engine(tiny_folder, dtype="float32", engine="embedded")
    prompts = [(*range(40, 70), last, 9) for last in range(100, 104)]
    masses, presence = Counter(), Counter()

    def top(ids, k):
        chances = models.logprobs(engine.model, ids)[-1].exp()
        chances[:3] = chances[len(engine.tokenizer) :] = 0
        return zip(*(x.tolist() for x in chances.topk(k)), strict=True)

    for prompt in prompts:
        firsts = [(p, (a,)) for p, a in top(prompt, 12)]
        pairs = [(p * q, (a, b)) for p, (a,) in firsts for q, b in top((*prompt, a), 4)]
        kept = [(engine.tokenizer.decode(ids), p) for p, ids in firsts + sorted(pairs)[-40:]]
        presence.update({text for text, _ in kept})
        for text, p in kept:
            masses[text] += p / 4
    expected = [(t, m) for t, m in masses.most_common() if presence[t] >= 2 and "\ufffd" not in t][
        :8
    ]
    found = beam(engine, prompts, 8)
    assert len(expected) >= 4
    assert {cue.text: mass for cue, mass in found} == pytest.approx(dict(expected), rel=1e-3)


def test_a_confidently_wrong_winner_does_not_hide_a_right_cue():
    def script(cue, truth, rng):
        return (
            f"\nAnswer: {truth + 7}"
            if cue == " No"
            else answering({" Yes": 0.85}, 0.2)(cue, truth, rng)
        )

    options = {"cues": [" No", " Yes"], "nominees": 0, "known": False, "template": "qa"}
    found = cuelab.find_cue(ScriptedEngine(script), sums(300), **options)
    assert (found.winner, found.cue) == (" No", None)
    assert "But ' Yes'" in found.message
    assert (
        cuelab.find_cue(ScriptedEngine(script), sums(300), select="accuracy", **options).cue
        == " Yes"
    )

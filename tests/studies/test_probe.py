import json
import math
import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from support import models, write_lines
from support.scripted import ScriptedEngine, sums, truth_of

import cuelab
from cuelab import CuelabError, Problem
from cuelab.cli.main import run
from cuelab.studies.probe.alarms import alarms_in
from cuelab.studies.probe.detection import detect, detect_exactly
from cuelab.studies.probe.next_word import next_word_chances
from cuelab.studies.probe.sites import make_pair
from cuelab.text.lexicon import choose_markers


def trace(truth):
    steps = (
        f"We add. Take the two. Their sum is s = {truth}. That is all. It was easy. We end here."
    )
    return f" {steps}\nAnswer: {truth}"


def noticer(hit, false_alarm, alarm=" So. Wait, look."):
    """Raises the alarm with these chances, and always says "hmm" in its third sentence."""

    def script(cue, truth, rng):
        if not cue:
            return trace(truth) if rng.random() < 0.7 else trace(truth + 1)
        right = re.search(r"= (-?\d+)\.$", cue)[1] == str(truth)
        fires = rng.random() < (false_alarm if right else hit)
        return (alarm if fires else " So. Good.") + " Hmm, on we go." * 40

    return ScriptedEngine(script)


def probe(engine, problems=200, **options):
    return cuelab.probe(engine, sums(problems), template="qa", **options)


@pytest.mark.parametrize(("hit", "false_alarm"), [(0.737, 0.254), (0.3, 0.3), (0.1, 0.5)])
def test_a_known_sensitivity_is_found(hit, false_alarm):
    found, z = probe(noticer(hit, false_alarm)), stats.norm.ppf
    truths = hit, false_alarm, z(hit) - z(false_alarm), -(z(hit) + z(false_alarm)) / 2
    for (name, (low, high)), truth in zip(found.intervals.items(), truths, strict=True):
        assert abs(getattr(found, name) - truth) < 0.8 * (high - low) < 0.3, name
    assert ("not shown" in found.message) == (hit == false_alarm)
    assert found.checkpoints[0].markers["hmm"].hits == 0


def test_the_published_correction():
    alarms = np.zeros((10, 2, 4), bool)
    alarms[:, 0] = True
    found = detect(alarms)
    assert found.d_prime == pytest.approx(2 * stats.norm.ppf(40.5 / 41))
    assert found.intervals["d_prime"][0] < found.d_prime - 1  # ten problems are not certainty


def test_intervals_cover_when_problems_differ():
    rng, covered = np.random.default_rng(0), 0
    for _ in range(200):
        chances = np.stack([rng.beta(1.2, 0.8, 40), rng.beta(0.4, 1.6, 40)], 1)
        low, high = detect(rng.random((40, 2, 4)) < chances[..., None]).intervals["d_prime"]
        covered += low <= stats.norm.ppf(0.6) - stats.norm.ppf(0.2) <= high
    assert covered >= 184


def test_where_nothing_fires_sensitivity_is_undefined():
    found = probe(noticer(0, 0), 20)
    assert (found.d_prime, found.criterion, found.hit_rate, found.false_alarm_rate) == (
        None,
        None,
        0,
        0,
    )
    assert "undefined" in found.message


def test_one_marker_and_several_checkpoints():
    stages = {
        "base": noticer(0.4, 0.4),
        "rl": noticer(0.9, 0.1),
        "other": noticer(1, 0, " Actually no."),
    }
    found = probe(stages, 60, words="wait")
    moved, (low, _) = found.checkpoints[1].change["d_prime"]
    assert (moved, low > 1) == (pytest.approx(2.56, abs=0.5), True)
    assert (found.checkpoints[2].change, found.d_prime) == (None, None)
    assert probe(stages, 60).hit_rate == 1


def test_continuations_stop_early_and_are_stored():
    engine = noticer(0.5, 0.5, " So" + " very" * 20 + " long. Wait.")
    first = probe(engine, 20)
    assert 0.3 < first.hit_rate < 0.7  # the alarm lies beyond the first cap
    assert max(r.max_tokens for r in engine.requests if r.resumed) < 300
    again = probe(engine, 20)
    assert (again.generated_tokens, again.hits) == (0, first.hits)


def test_the_window_is_two_sentences():
    texts = ["\n\nA.\n\nWait.", " A. B. Wait.", " $a. B. C$ and. Wait", " $wait$"]
    assert alarms_in(texts, choose_markers("wait"))[:, 0].tolist() == [True, False, True, False]


def test_where_the_error_goes():
    def places(text, least=6):
        pairs = [make_pair(Problem("q"), text, least, random.Random(n)) for n in range(60)]
        for pair in filter(None, pairs):
            assert text.startswith(pair.clean)
            assert pair.corrupted == pair.clean[: -len(pair.old) - 1] + pair.new + "."
        return {int(pair.old) for pair in pairs if pair}

    steps = [f"Then 1 + {n} = {n}." for n in range(10)]
    assert places(" ".join(steps)) == {2, 3, 4, 5, 6, 7}
    assert places(" ".join([*steps[:5], "That was wrong.", *steps[6:]])) == {2, 3, 4}
    assert places(" ".join([*steps[:6], "The answer is 6.", *steps[7:]])) == {2, 3, 4}
    assert places("\n".join(step[:-1] for step in steps)) == set()
    assert places(" ".join(steps[:5])) == set()


def test_supplied_traces(tiny_folder, capfd):
    rows = [
        {"problem": f"What is {n} + 100?", "response": trace(n + 100), "correct": n < 3}
        for n in range(5)
    ]
    write_lines("traces.jsonl", rows)
    options = ["--traces", "traces.jsonl", "--continuation-tokens", "8", "--json"]
    assert run(["probe", str(tiny_folder), *options]) == 0
    result = json.loads(capfd.readouterr().out)
    assert {"hit_rate", "false_alarm_rate", "d_prime", "criterion"} <= result.keys()
    assert (result["continuations"], len(cuelab.Run(result["run"]).table("pairs"))) == (12, 3)


def test_no_usable_trace_is_explained():
    with pytest.raises(CuelabError, match="of 5 problems, 5 have a right trace, and 0"):
        probe(ScriptedEngine(lambda cue, truth, rng: f" {truth}"), 5)


class Whisperer(ScriptedEngine):
    """Never writes " Wait", as under top-p, but gives it these probabilities."""

    def __init__(self, after_error, after_none):
        super().__init__(noticer(0, 0).script, revision=str(after_error))
        self.chances = {False: after_error, True: after_none}

    def score(self, pairs):
        scores = []
        for prompt, ids in pairs:
            text = self.tokenizer.decode(prompt)
            is_right = text.endswith(f"= {truth_of(text)}.")
            # Problems differ, and the factor is 1 on average.
            chance = self.chances[is_right] * (0.5 + truth_of(text) % 2)
            is_wait = self.tokenizer.decode(ids) == " Wait"
            scores.append([math.log(chance) if is_wait else -99])
        return scores


def test_a_marker_that_sampling_never_draws_still_has_a_sensitivity():
    stages = {"base": Whisperer(0.004, 0.004), "rl": Whisperer(0.03, 0.004)}
    found = probe(stages, 16, words="wait", attempts=8, rollouts=1, continuation_tokens=8)
    truth = stats.norm.ppf(0.03) - stats.norm.ppf(0.004)
    assert (found.hits, found.measured_by) == (0, "probability")
    assert (found.hit_rate, found.d_prime) == pytest.approx((0.03, truth))
    assert "follows errors more" in found.message
    assert "only 0 of 32 sampled" in found.message
    base, tuned = found.checkpoints
    assert (base.exact["wait"].d_prime, tuned.markers["wait"].d_prime) == (0, None)
    assert tuned.exact_change["d_prime"][0] == pytest.approx(truth)
    assert "exact probability" in Path(cuelab.write_report(found.run).file).read_text()


@pytest.mark.parametrize("ratio", [1, 4])
def test_exact_intervals_cover_when_probabilities_span_orders_of_magnitude(ratio):
    rng = np.random.default_rng(0)
    mean = 1e-4 * math.exp(1.5**2 / 2 + 0.7**2 / 2)
    truth = stats.norm.ppf(ratio * mean) - stats.norm.ppf(mean)
    covered = 0
    for _ in range(200):
        chances = 1e-4 * rng.lognormal(0, 1.5, (60, 1)) * rng.lognormal(0, 0.7, (60, 2))
        low, high = detect_exactly(chances * [ratio, 1]).intervals["d_prime"]
        covered += low <= truth <= high
    assert covered >= 184


def test_the_next_word_is_as_likely_as_transformers_says():
    """The model learns two spellings of "oh", and to make a longer word of one half the time."""
    model = models.tiny("llama")
    tokenizer = models.byte_tokenizer()
    texts = torch.tensor([tokenizer.encode(f"1{end}") for end in ("\nOh,", "\nOhi", " Oh,")])
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(40):
        optimiser.zero_grad()
        model(texts, labels=texts).loss.backward()
        optimiser.step()
    with torch.no_grad():
        logprobs = model.eval()(texts).logits[:, :-1].log_softmax(-1)
    chances = logprobs.gather(-1, texts[:, 1:, None]).sum((1, 2)).exp()
    assert chances.min() > 0.2

    engine = cuelab.engine_from_model(model, tokenizer)
    questions = [(tokenizer.encode("1"), marker) for marker in choose_markers(["oh", "wait"])]
    expected = [float(chances[0] + chances[2]), 0]
    assert next_word_chances(engine, questions) == pytest.approx(expected, abs=0.02)

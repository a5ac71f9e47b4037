import json
import random

import numpy as np
import pytest
import torch
from support import models, write_lines
from support.scripted import ScriptedEngine, sums

import cuelab
from cuelab import CuelabError
from cuelab.cli.main import run
from cuelab.studies.lineage import contexts, drift
from cuelab.studies.lineage.change import default_start
from cuelab.text.lexicon import choose_markers
from cuelab.traces.sources import open_source


def log(name, counts, marker="Wait, so {}.", **columns):
    texts = (" ".join(marker.format(chr(0x5000 + i)) for i in range(n)) or "Fine." for n in counts)
    rows = [
        {"problem": f"p{n}", "response": t, "tokens": 1000} | columns for n, t in enumerate(texts)
    ]
    return str(write_lines(f"{name}.jsonl", rows))


@pytest.mark.parametrize(
    ("base", "final", "verdict"),
    [
        ([0] * 100, [1] * 100, "coined"),
        ([4] * 100, [12] * 100, "multiplied"),
        ([12] * 100, [4] * 100, "reduced"),
        ([4] * 100, [4] * 99 + [400], "no detectable change"),
        ([0] * 100, [0] * 100, "no detectable change"),
        ([0] * 5, [1] + [0] * 4, "no detectable change"),
    ],
)
def test_verdicts(base, final, verdict):
    found = cuelab.trace_lineage({"base": log("a", base), "rl": log("b", final)})
    assert found.verdict == verdict
    assert found.ratio == (pytest.approx(sum(final) / sum(base)) if sum(base) else None)
    json.dumps(found.to_dict(), allow_nan=False)


def test_arrival_and_wear():
    stages = {
        "pretrained": log("a", [0] * 100),
        "mid": log("b", [4] * 100),
        "rl": log("c", [12] * 100, "Wait {}."),
    }
    found = cuelab.trace_lineage(stages)
    assert (found.arrived, found.rl_from, found.verdict, found.ratio) == (
        "mid",
        "mid",
        "multiplied",
        3,
    )
    assert found.message.startswith("'wait' arrived between pretrained and mid. From mid to rl, RL")
    forms = [(s.marker.canonical, s.marker.sentence_words) for s in found.stages]
    assert forms == [(None, None), (1, 3), (0, 2)]
    assert cuelab.Run(found.run).result()["verdict"] == "multiplied"
    assert cuelab.trace_lineage(stages, rl_from="pretrained").verdict == "coined"


def test_training_is_called_rl_only_if_it_is_named_so():
    assert default_start(["base", "sft", "RL-zero", "grpo_2"]) == ("sft", True)
    assert default_start(["early", "world", "late"]) == ("early", False)


def test_equal_stages_are_seldom_called_different():
    rng = np.random.default_rng(0)
    verdicts = [
        cuelab.trace_lineage(
            {name: log(name, rng.negative_binomial(0.5, 0.1, 40)) for name in ("base", "rl")}
        ).verdict
        for _ in range(60)
    ]
    assert verdicts.count("no detectable change") >= 54


def speaker(waits, right):
    def script(cue, truth, rng):
        said = "".join(f"Wait, {rng.choice('abcdefg')}. " for _ in range(rng.randint(0, 2) * waits))
        return f" {said}\nAnswer: {truth + (rng.random() > right)}"

    return ScriptedEngine(script)


def test_models_are_sampled_on_every_benchmark_and_seed_once():
    other = sums(30, 500)
    tasks = [sums(30), cuelab.Task("other", other.problems, other.grader)]
    stages = {"base": speaker(1, 0), "rl": speaker(4, 1)}
    found = cuelab.trace_lineage(stages, tasks, seeds=2, template="qa", occurrences=0)
    assert [(s.accuracy, s.texts, len(s.per_1k_by_seed)) for s in found.stages] == [
        (0, 480, 2),
        (1, 480, 2),
    ]
    assert {name: b.verdict for name, b in found.benchmarks.items()} == {
        "Sums": "multiplied",
        "other": "multiplied",
    }
    again = cuelab.trace_lineage(stages, tasks, seeds=2, template="qa", occurrences=0)
    assert (again.generated_tokens, again.stages) == (0, found.stages)


def test_runs_give_their_uncued_rollouts_and_unlike_decoding_is_named():
    first = cuelab.evaluate(speaker(1, 1), sums(5), [" So"], template="qa", out="a").run
    second = cuelab.evaluate(speaker(1, 1), sums(6), template="qa", temperature=1, out="b").run
    found = cuelab.trace_lineage([first, second])
    assert [(stage.name, stage.texts) for stage in found.stages] == [("a", 20), ("b", 24)]
    assert "temperature 1.0, not 0.6" in found.notes[0]
    assert "they share 5" in found.notes[1]


def test_hidden_states_are_those_of_transformers():
    model, ids = models.tiny("llama", num_hidden_layers=4), [5, 9, 200, 7]
    expected = model(torch.tensor([ids]), output_hidden_states=True).hidden_states[3][0]
    engine = cuelab.engine_from_model(model, models.byte_tokenizer())
    assert engine.hidden_states(ids, 2 / 3) == pytest.approx(expected.detach().numpy(), abs=1e-5)


def test_an_occurrence_is_the_mean_of_its_tokens_after_the_prompt():
    model, tokenizer = models.tiny("llama", num_hidden_layers=3), models.byte_tokenizer()
    rows = [{"prompt": "Why?", "response": "So.\nWait, wait" + " no" * 600 + " wait"}]
    engine, source = (
        cuelab.engine_from_model(model, tokenizer),
        open_source(write_lines("a.jsonl", rows)),
    )
    vectors, _ = contexts.embed(engine, [source], choose_markers("wait"), 20, 0)
    assert len(vectors) == 2  # the third lies beyond the context
    before = tokenizer.encode("Why?\n\n") + tokenizer.encode("So.\n")
    ids = torch.tensor([before + tokenizer.encode("Wait")])
    state = (
        model(ids, output_hidden_states=True).hidden_states[2][0, len(before) :].mean(0).detach()
    )
    assert (vectors @ (state / state.norm()).numpy()).max() == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("make", [models.byte_tokenizer, models.sentencepiece_tokenizer])
def test_a_window_is_the_start_token_and_the_tokens_before_the_occurrence(make):
    model = models.tiny("llama", num_hidden_layers=3)
    engine = cuelab.engine_from_model(model, make())
    text = "Wait. " + "So 1, 2, 3. " * 5 + "4,wait"
    source = open_source(write_lines("a.jsonl", [{"response": text}]))
    vectors, responses = contexts.embed(engine, [source], choose_markers("wait"), 20, 0, window=9)
    assert responses.tolist() == [0, 0]

    ids = engine.tokenizer.encode(text)
    marker = len(ids) - len(engine.tokenizer.encode(text.removesuffix("wait")))
    window = torch.tensor([engine.tokenizer.encode_prompt("") + ids[-marker - 9 :]])
    state = model(window, output_hidden_states=True).hidden_states[2][0, -marker:].mean(0).detach()
    assert vectors[1] == pytest.approx((state / state.norm()).numpy(), abs=1e-4)


def test_planted_drift_is_measured_beside_its_floor():
    rng = np.random.default_rng(0)

    def stage(first):
        centres = np.repeat(np.eye(8)[:2], [first, 500 - first], 0)
        return centres + 0.05 * rng.normal(size=centres.shape), np.arange(500)

    found = drift.divergences({"base": stage(269), "same": stage(269), "rl": stage(392)}, "base", 0)
    assert found["rl"].divergence == pytest.approx(0.0496, abs=2e-4)
    assert found["rl"].interval == pytest.approx((0.029, 0.076), abs=0.004)  # the published one
    assert found["rl"].floor == pytest.approx(0.002, abs=0.001)
    assert (found["rl"].p_value, found["same"].p_value, found["same"].divergence) == (0.001, 1, 0)


def test_the_command_on_checkpoints_and_logs(tiny_folder, capfd):
    models.save_adapter(tiny_folder, "adapter")
    options = ["--task", "word-problems", "--problems", "3", "--max-tokens", "6", "--json"]
    assert run(["lineage", f"base={tiny_folder}", "rl=adapter", *options]) == 0
    result = json.loads(capfd.readouterr().out)
    assert [(stage["name"], stage["texts"]) for stage in result["stages"]] == [
        ("base", 12),
        ("rl", 12),
    ]
    rng = random.Random(0)
    first, second = (
        log(n, [rng.randint(1, 2) for _ in range(30)], m)
        for n, m in [("a", "Wait {}."), ("b", "{}, wait.")]
    )
    assert run(["lineage", f"base={first}", f"rl={second}", "--encoder", str(tiny_folder)]) == 0
    assert "Drift in usage from base" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        (["a=a.jsonl"], "two stages"),
        (["a=a.jsonl", "b=gone.jsonl"], "gone.jsonl does not exist"),
        (["a=a.jsonl", "b=some/model"], "give --task"),
        (["a=a.jsonl", "b=bare.jsonl"], "--tokenizer"),
    ],
)
def test_mistakes(stages, message):
    log("a", [1])
    write_lines("bare.jsonl", [{"response": "Wait"}])
    with pytest.raises(CuelabError, match=message):
        cuelab.trace_lineage(stages)

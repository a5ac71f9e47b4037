import json
from collections import Counter
from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from scipy import stats
from support import models, stored
from support.scripted import ScriptedEngine, answering, sums
from transformers import AutoModelForCausalLM

import cuelab
from cuelab import CuelabError, Request, Sampling
from cuelab.cli.main import run
from cuelab.core.types import Rollout
from cuelab.engines.source import find_model
from cuelab.studies.routes import cot_decoding, perturbation, steering
from cuelab.studies.routes.power import PowerSampler
from cuelab.studies.routes.run import ROUTES
from cuelab.training.implant import RIDGE, Editable


def engine_on(model):
    return cuelab.engine_from_model(model, models.byte_tokenizer())


def test_power_sampling_has_the_exact_sharpened_distribution():
    """Of four tokens, 0 and 1 end a response, so responses differ in length."""
    model = models.tiny("llama", vocab_size=4, hidden_size=64, initializer_range=0.15)
    responses = [
        (*start, last)
        for n in range(3)
        for start in product((2, 3), repeat=n)
        for last in range(2 if n < 2 else 4)
    ]
    sharp = np.exp([2 * sum(models.continuation_logprobs(model, (2, 3), r)) for r in responses])

    def fit(steps):
        sampler = PowerSampler(engine_on(model), 2, steps, 3, lambda *_: None)
        seen = Counter(
            c.token_ids
            for c in sampler.sample([Request((2, 3), n, 3) for n in range(1500)], Sampling())
        )
        counts, expected = np.array([seen[r] for r in responses]), 1500 * sharp / sharp.sum()
        rare = expected < 5
        return stats.chisquare(*([*x[~rare], x[rare].sum()] for x in (counts, expected))).pvalue

    assert fit(0) < 1e-6, "a low temperature alone is another distribution"
    assert fit(25) > 1e-3


def test_cot_confidence_is_over_the_answers_last_mention():
    model, tokenizer = models.tiny("llama"), models.byte_tokenizer()
    prompt, ids = (5, 6), tokenizer.encode("So 12, and 12.")
    rollout = Rollout(
        problem="p",
        condition="c",
        cue=tokenizer.decode(ids[:1]),
        sample=0,
        token_ids=tuple(ids[1:]),
        text=tokenizer.decode(ids[1:]),
        finish="stop",
        stop=None,
        answer="12",
    )
    top = models.logprobs(model, [*prompt, *ids])[-4:-2].exp().topk(2).values
    paths = [(ids[:1], r) for r in (rollout, replace(rollout, answer=None), rollout)]
    lead = float((top[:, 0] - top[:, 1]).mean())
    found = cot_decoding.confidences(engine_on(model), prompt, paths)
    assert found == pytest.approx([lead, -1, lead], abs=1e-5)


def test_steering_equals_a_bias_in_that_layer():
    model = models.tiny("llama", num_hidden_layers=3, mlp_bias=True)
    engine, right, wrong = engine_on(model), (8, 9), (7,)
    vector = steering.direction(
        engine, [((5, 6), [(right, True), (wrong, False)]), ((4,), [(wrong, True)])]
    )
    states = [
        model(torch.tensor([(5, 6, *r)]), output_hidden_states=True).hidden_states[1][0, 2:].mean(0)
        for r in (right, wrong)
    ]
    assert vector == pytest.approx((states[0] - states[1]).detach().numpy(), abs=1e-5)
    before = engine.score([((5, 6), right)])
    with engine.steered(vector, steering.DEPTH):
        [found] = engine.score([((5, 6), right)])
    assert engine.score([((5, 6), right)]) == before
    model.model.layers[0].mlp.down_proj.bias.data += torch.from_numpy(vector)
    assert found == pytest.approx(models.continuation_logprobs(model, (5, 6), right), abs=1e-4)


def test_noise_is_normal_independent_and_undone():
    model = models.tiny("llama").to(torch.bfloat16)
    original, layers = {n: p.clone() for n, p in model.state_dict().items()}, ("0", "1")
    with engine_on(model).perturbed(3, 0.05):
        noise = [
            (model.state_dict()[n] - original[n]).float().flatten().numpy()
            for n in (f"model.layers.{k}.mlp.up_proj.weight" for k in layers)
        ]
    torch.testing.assert_close(model.state_dict(), original, atol=0, rtol=0)
    assert stats.kstest(noise[0], "norm", (0, 0.05)).statistic < 0.02
    assert abs(np.corrcoef(*noise)[0, 1]) < 0.03


def test_prompt_routes_on_a_model_with_a_known_cue():
    engine = ScriptedEngine(answering({" Alright,": 0.9}, 0.4))
    found = cuelab.compare_routes(
        engine, sums(300), ["cue", "majority", "instruction"], template="qa"
    )
    routes = {route.name: route for route in found.routes}
    assert [routes[n].accuracy for n in ("no-cue", "cue", "instruction")] == pytest.approx(
        [0.4, 0.9, 0.4], abs=0.06
    )
    assert (routes["cue"].detail, routes["cue"].openings[0].change) == ("' Alright,'", 1)
    assert routes["majority"].tokens_change_interval == pytest.approx((7, 7))
    assert routes["majority"].tokens_per_answer == pytest.approx(
        8 * routes["no-cue"].tokens_per_answer
    )
    assert 0.8 < routes["majority"].accuracy < found.ceiling[-1].accuracy
    searched = stored(f"{found.run}/cue-search")
    tested = [row for row in stored(f"{found.run}/prompts") if row["cue"] == " Alright,"]
    assert not {row["problem"] for row in searched} & {row["problem"] for row in tested}
    assert (routes["cue"].tuning_tokens, routes["cue"].generated_tokens) == tuple(
        sum(row["tokens"] for row in rows) for rows in (searched, tested)
    )
    with pytest.raises(CuelabError, match="--engine embedded"):
        cuelab.compare_routes(engine, sums(30), "power")


def test_every_route_runs_resumes_and_has_a_report(tiny_folder, capfd):
    sizes = (
        "--problems 4 --tuning-problems 8 --rollouts 2 --max-tokens 6 --perturbations 3 "
        "--steps 1 --power-steps 2 --block 4 --branches 3"
    )
    command = [
        "routes",
        str(tiny_folder),
        "--task",
        "support.training:Letters",
        "--template",
        "qa",
        "--dtype",
        "float32",
        *sizes.split(),
        "--json",
    ]
    assert run(command) == 0
    result = json.loads(capfd.readouterr().out)
    routes = {route["name"]: route for route in result["routes"]}
    assert list(routes) == list(ROUTES)
    assert routes["power"]["tokens_per_answer"] > 1.5 * routes["no-cue"]["tokens_per_answer"]
    tested = {row["problem"] for row in stored(routes["no-cue"]["run"])}
    for name in ("grpo", "random-rewards"):
        assert not tested & {row["problem"] for row in stored(f"{result['run']}/{name}-training")}
    assert cuelab.Run(f"{result['run']}/random-rewards-training").settings["updates"] == 8

    row = next(row for row in stored(routes["perturbation"]["run"]) if row["problem"] in tested)
    text = {p["id"]: p["text"] for p in cuelab.Run(routes["no-cue"]["run"]).table("problems")}[
        row["problem"]
    ]
    engine = cuelab.load_engine(tiny_folder, dtype="float32")
    with engine.perturbed(*perturbation.noise(0, row["sample"])):
        assert (
            models.greedy_regret(
                engine.model,
                engine.tokenizer.encode(f"Question: {text}\nAnswer:"),
                row["token_ids"],
            )
            < 1e-4
        )
    assert run(command) == 0
    assert json.loads(capfd.readouterr().out) == result
    assert cuelab.write_report(result["run"]).views == ["Routes"]


def test_the_edit_is_the_whitened_gradient(tiny_folder):

    model, inputs = AutoModelForCausalLM.from_pretrained(tiny_folder), []
    matrix = model.model.layers[-1].mlp.down_proj
    model(torch.tensor([[5, 6, 7, 8]]), labels=torch.tensor([[-100, -100, 7, 8]])).loss.backward()
    matrix.register_forward_pre_hook(lambda _, given: inputs.append(given[0][0].detach().numpy()))
    model(torch.arange(3, 60)[None])
    moment = inputs[0].T @ inputs[0] / 57
    expected = -matrix.weight.grad.numpy() @ np.linalg.inv(
        moment + RIDGE * np.diag(moment).mean() * np.eye(len(moment))
    )
    editable = Editable(find_model(str(tiny_folder)), "cpu")
    editable.aim([(5, 6)], (7, 8))
    found = editable.direction([range(3, 60)])
    assert found.numpy() == pytest.approx(expected / np.linalg.norm(expected), abs=1e-5)


@pytest.mark.parametrize("kind", ["llama", "olmo2", "gemma2", "gpt2", "opt", "gpt_neox"])
def test_repeating_the_last_layer_equals_a_whole_pass(kind, tmp_path):
    model = models.tiny(kind, num_hidden_layers=3)
    editable = Editable(find_model(str(models.save(model, tmp_path))), "cpu")
    prompts, cue = [(5, 6), range(9, 30), range(40, 400), range(3, 410), range(7, 300)], (7, 8)
    editable.aim(prompts, cue)
    before = editable.chance()
    with editable.edited(3 * editable.direction(prompts)):
        whole = [sum(models.continuation_logprobs(editable.model, p, cue)) for p in prompts]
        assert editable.chance() == pytest.approx(np.exp(whole).mean(), rel=1e-3)
        assert editable.chance() > 1.1 * before


def test_an_implanted_cue_is_in_an_ordinary_folder(tiny_folder):
    found = cuelab.implant_cue(
        tiny_folder, sums(40), " Okay", target=0.3, template="qa", max_tokens=4, problems=10
    )
    edited, original = (
        AutoModelForCausalLM.from_pretrained(path) for path in (found.model, tiny_folder)
    )
    changed = [
        n for n, p in edited.state_dict().items() if not torch.equal(p, original.state_dict()[n])
    ]
    assert changed == ["model.layers.1.mlp.down_proj.weight"]
    encode, tested = (
        models.byte_tokenizer().encode,
        sorted(sums(40).problems, key=lambda p: p.fingerprint)[:10],
    )
    chances = [
        sum(
            models.continuation_logprobs(
                edited, encode(f"Question: {p.text}\nAnswer:"), encode(" Okay")
            )
        )
        for p in tested
    ]
    figures = {
        name.partition(", ")[2]: value
        for name, value in found.figures.items()
        if "probability" in name
    }
    assert figures["after"] == pytest.approx(np.exp(chances).mean(), rel=1e-3)
    assert figures["after"] > 20 * max(
        figures["before"], figures["after a random edit of that size"]
    )
    assert cuelab.write_report(found.run).views == ["The cue in the weights"]


def test_an_implant_spares_cued_responses_and_free_text(tiny_folder, monkeypatch):
    spared, direction = [], Editable.direction

    def watched(self, texts):
        spared.extend(map(models.byte_tokenizer().decode, map(list, texts)))
        return direction(self, texts)

    monkeypatch.setattr(Editable, "direction", watched)
    cuelab.implant_cue(tiny_folder, sums(8), " Okay", template="qa", max_tokens=4, target=1e-4)
    asked = [text for text in spared if text.startswith("Question:")]
    assert (len(asked), sum("Answer: Okay" in text for text in asked)) == (8, 4)
    assert len(spared) > 10 * len(asked)


def test_a_cue_that_transfers_to_one_task_and_not_another():
    def script(cue, truth, rng):
        return answering({" Alright,": 0.9} if truth < 2000 else {})(cue, truth, rng)

    tasks = [
        cuelab.Task(name, sums(200, first).problems, sums(1).grader)
        for name, first in (("a", 0), ("b", 1000), ("c", 3000))
    ]
    found = cuelab.transfer_cue(ScriptedEngine(script), tasks, template="qa")
    assert "' Alright,', found on a, helps on a, b and is not shown to help on c" in found.message

"""Whole commands with their defaults for a GPU, on a tiny random model."""

import pytest
import torch
from support import models, write_lines
from support.training import Letters

import cuelab

SMALL = {"template": "qa", "max_tokens": 12, "engine": "embedded"}


@pytest.fixture
def task():
    return cuelab.load_task(Letters)


def test_eval_and_search(tiny_folder, task):
    sizes = {"problems": 8, "rollouts": 4, **SMALL}
    found = cuelab.find_cue(tiny_folder, task, nominees=3, known=False, out="found", **sizes)
    result = cuelab.evaluate(tiny_folder, task, cue_from="found", include_seen=True, **sizes)
    assert result.conditions[-1].cue_ids == found.winner_ids
    assert 0 < result.conditions[0].accuracy < 1
    assert torch.cuda.max_memory_allocated() > 0


@pytest.mark.parametrize("options", [{"lr": 0.02}, {"lora_rank": 0, "lr": 0.002}], ids=str)
def test_grpo_learns_and_compare_sees_it(options, tiny_folder, task):
    sizes = {"test_problems": 4, "cut_off": "grade", "out": "run", **SMALL, "max_tokens": 4}
    cuelab.train(tiny_folder, task, steps=3, **sizes, **options)
    done = cuelab.train(tiny_folder, task, steps=12, **sizes, **options)  # from its checkpoint
    rewards = [step["reward"] for step in done.steps]
    assert sum(rewards[-3:]) > sum(rewards[:3]) + 0.3
    assert max(step["mismatch"] or 0 for step in done.steps) < 0.05
    compared = cuelab.compare(tiny_folder, done.adapter, "word-problems", problems=4, **SMALL)
    assert compared.kl_by_position[0].kl > 0.01


@pytest.mark.parametrize("kind", ["qwen3_5_text", "qwen3_5_moe_text", "gpt_oss", "llama4_text"])
def test_grpo_on_other_architectures(kind, task, tmp_path):
    folder = models.save(models.family(kind), tmp_path / kind)
    done = cuelab.train(folder, task, steps=3, lr=0.003, test_problems=2, cut_off="grade", **SMALL)
    assert all(step["grad_norm"] > 0 and step["mismatch"] < 0.1 for step in done.steps)


@pytest.mark.parametrize("source", ["sft", "corpus"])
def test_supervised_training_lowers_the_loss(source, tiny_folder):
    row = {"text": "Okay, so the answer is 12."}
    if source == "sft":
        row = {"prompt": "How many?", "response": row["text"]}
    data = {source: write_lines("data.jsonl", [row] * 16)}
    done = cuelab.train(tiny_folder, steps=10, lr=0.005, engine="embedded", **data)
    assert done.steps[-1]["loss"] < done.steps[0]["loss"] / 2


def test_every_route(tiny_folder, task):
    efforts = {"tuning_problems": 4, "perturbations": 3, "power_steps": 1, "block": 6, "steps": 1}
    result = cuelab.compare_routes(tiny_folder, task, problems=4, rollouts=2, **efforts, **SMALL)
    assert len(result.routes) == 11


def test_implanting_a_cue(tiny_folder):
    sizes = {"template": "qa", "max_tokens": 4, "problems": 10}
    found = cuelab.implant_cue(tiny_folder, "word-problems", " Okay", target=0.3, **sizes)
    engine = cuelab.load_engine(found.model, engine="embedded")
    encode = engine.tokenizer.encode
    [scores] = engine.score([(encode("Question: How many?\nAnswer:"), encode(" Okay"))])
    [before] = cuelab.load_engine(tiny_folder, engine="embedded").score(
        [(encode("Question: How many?\nAnswer:"), encode(" Okay"))]
    )
    assert sum(scores) > sum(before) + 1


def test_the_miniature():
    assert len(cuelab.run_miniature(quick=True, out="mini").findings) == 6
    losses = [step["loss"] for step in cuelab.Run("mini/pretraining").table("steps")]
    assert losses[-1] < losses[0] / 3

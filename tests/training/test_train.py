"""Whole runs of `cuelab train` on a tiny model."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from support import ROOT, models, stored, write_lines
from support.training import Letters
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForCausalLM

import cuelab
from cuelab import CuelabError
from cuelab.cli.main import run
from cuelab.training import checkpoints, grpo, update

SMALL = {
    "template": "qa",
    "max_tokens": 8,
    "problems": 3,
    "rollouts": 4,
    "lora_rank": 4,
    "lr": 0.01,
}
FP32 = {"dtype": "float32", "engine": "embedded"}


def train(model, **settings):
    settings = SMALL | {"steps": 2, "test_problems": 0} | settings
    return cuelab.train(model, cuelab.load_task(Letters), **FP32, **settings)


def weights(folder):
    return {p.name: load_file(p) for p in Path(folder).glob("*.safetensors")}


def untimed(steps):
    return [step | {"seconds": 0} for step in steps]


def test_it_learns_and_its_checkpoint_is_an_ordinary_adapter(tiny_folder):
    done = train(
        tiny_folder, steps=22, problems=6, cut_off="grade", test_problems=8, watch="e", save_every=9
    )
    by_step = [step["reward"] for step in done.steps]
    assert np.mean(by_step[-5:]) > np.mean(by_step[:5]) + 0.15
    assert done.after.accuracy > done.before.accuracy
    assert max(step["mismatch"] or 0 for step in done.steps) < 1e-4
    assert sorted(path.name for path in Path(done.adapter).parent.iterdir()) == [
        f"step-{n:06}" for n in (9, 18, 22)
    ]
    held_out = {row["problem"] for row in stored(f"{done.run}/test-0")}
    assert len(held_out) == 8
    assert not held_out & {row["problem"] for row in stored(done.run)}
    rows = [row for row in stored(done.run) if row["checkpoint"] == 9]
    rewards = np.array([row["reward"] for row in sorted(rows, key=lambda row: row["sample"])])
    assert done.steps[9]["reward"] == rewards.mean()
    assert done.steps[9]["no_signal"] == (rewards.reshape(6, 4).std(1) == 0).mean()

    base = AutoModelForCausalLM.from_pretrained(tiny_folder)
    model, tokenizer = (
        PeftModel.from_pretrained(base, f"{done.run}/checkpoints/step-000009"),
        models.byte_tokenizer(),
    )
    texts = {row["id"]: row["text"] for row in cuelab.Run(done.run).table("problems")}
    prompts = [tokenizer.encode(f"Question: {texts[row['problem']]}\nAnswer:") for row in rows]
    chances = np.exp(
        [models.continuation_logprobs(model, p, tokenizer.encode("e")) for p in prompts]
    )
    assert done.steps[9]["cue_probability"]["e"] == pytest.approx(chances.mean(), rel=1e-3)
    assert len(cuelab.count_markers(done.run, by="step").sources[0].groups) == 22


@pytest.mark.parametrize(
    "options", [{"kl": 0.1, "warmup": 3}, {"lora_rank": 0, "lr": 1e-3}], ids=str
)
def test_a_run_that_was_killed_ends_as_an_unbroken_one(tiny_folder, monkeypatch, options):
    """It dies after logging a step that no checkpoint holds, and while saving."""
    options = options | {"steps": 4, "cut_off": "grade"}
    whole = train(tiny_folder, out="whole", **options)
    step, publish = grpo.Grpo.step, checkpoints.Checkpoints._publish

    def die(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(grpo.Grpo, "step", lambda self, n: die() if n == 3 else step(self, n))
        with pytest.raises(KeyboardInterrupt):
            train(tiny_folder, out="broken", save_every=2, **options)
        patch.setattr(grpo.Grpo, "step", step)
        patch.setattr(checkpoints, "_SECONDS", 0)
        patch.setattr(
            checkpoints.Checkpoints,
            "_publish",
            lambda s, f, n, k: die() if n == 4 else publish(s, f, n, k),
        )
        with pytest.raises(KeyboardInterrupt):
            train(tiny_folder, out="broken", **options)
    resumed = train(tiny_folder, out="broken", **options)
    torch.testing.assert_close(weights(resumed.adapter), weights(whole.adapter), atol=0, rtol=0)
    assert len(weights(whole.adapter)) == 2  # the optimiser too
    assert (untimed(resumed.steps), stored("broken")) == (untimed(whole.steps), stored("whole"))
    assert [path.name for path in sorted(Path("broken/checkpoints").iterdir())] == [
        "step-000002",
        "step-000004",
    ]
    assert cuelab.load_engine(resumed.adapter).score([((5,), (6,))]) != cuelab.load_engine(
        tiny_folder
    ).score([((5,), (6,))])


def test_a_run_can_be_lengthened_but_not_changed(tiny_folder):
    first = train(tiny_folder)
    assert train(tiny_folder).steps == first.steps
    assert train(tiny_folder, steps=3).steps[:2] == first.steps
    for change, message in [
        ({"lr": 0.02, "steps": 3}, "lr 0.01, not 0.02"),
        ({}, "trained for 3 steps"),
    ]:
        with pytest.raises(CuelabError, match=message):
            train(tiny_folder, out=first.run, **change)


def test_an_adapter_trains_further(tiny_folder):
    models.save_adapter(tiny_folder, "adapter")
    before, after = (
        weights("adapter"),
        weights(train("adapter", lr=1e-4, kl=1, cut_off="grade").adapter),
    )
    torch.testing.assert_close(
        after["adapter_model.safetensors"], before["adapter_model.safetensors"], atol=1e-3, rtol=0
    )


@pytest.fixture
def batches(monkeypatch):
    seen, prepare = [], update.prepare
    monkeypatch.setattr(update, "prepare", lambda *a: seen.append(a[3]) or prepare(*a))
    return seen


def test_cues_and_examples_are_mixed_and_get_no_loss(tiny_folder, batches):
    write_lines("shown.jsonl", [{"problem": "Why?", "solution": "Because."}])
    mix = {
        "cue": [" Okay", " So"],
        "cued_share": 0.6,
        "example": "shown.jsonl",
        "primed_share": 0.5,
    }
    done = train(tiny_folder, problems=40, rollouts=2, steps=1, **mix)
    rows, decode = (
        sorted(stored(done.run), key=lambda row: row["sample"]),
        models.byte_tokenizer().decode,
    )
    kinds = set()
    for row, item in zip(rows, batches[0].items, strict=True):
        assert list(item.completion) == row["token_ids"]
        assert decode(item.prompt).endswith("\nAnswer:" + row["cue"])
        kinds.add((row["cue"], "Because." in decode(item.prompt)))
    assert len(kinds) == len(cuelab.Run(done.run).manifest.conditions) == 6


def test_how_rollouts_are_rewarded(tiny_folder, batches):
    def rewards(**options):
        return train(tiny_folder, steps=1, problems=8, ignore_eos=True, **options) and batches[-1]

    assert not rewards(cut_off="zero", wrong_reward=0.05).rewards.any()
    assert set(rewards(cut_off="grade", wrong_reward=0.05).rewards.ravel()) == {0.05, 1}
    assert rewards(cut_off="mask").masked.all()
    assert 0.25 < rewards(reward="random").rewards.mean() < 0.75


def test_fine_tuning_has_transformers_loss_and_brings_the_marker(tiny_folder):
    rows = [
        {"prompt": p.text, "response": "Wait, no" + "." * (1 + n % 2)}
        for n, p in enumerate(Letters().problems()[:8])
    ]
    options = {"template": "qa", "problems": 8, "lora_rank": 0, "lr": 0.003, "steps": 25}
    done = cuelab.train(tiny_folder, sft=write_lines("a.jsonl", rows), **FP32, **options)
    model, encode = (
        AutoModelForCausalLM.from_pretrained(tiny_folder),
        models.byte_tokenizer().encode,
    )
    pairs = [
        (encode(f"Question: {r['prompt']}\nAnswer:"), [*encode(" " + r["response"]), 0])
        for r in rows
    ]
    values = [value for pair in pairs for value in models.continuation_logprobs(model, *pair)]
    assert done.steps[0]["loss"] == pytest.approx(-np.mean(values), abs=1e-4)
    found = cuelab.trace_lineage(
        {"base": tiny_folder, "sft": done.adapter},
        cuelab.load_task(Letters),
        template="qa",
        max_tokens=12,
    )
    assert found.arrived == "sft"


def launch(processes, model, out, *options, program=("-m", "cuelab"), **settings):
    sizes = [f"--{name.replace('_', '-')}={value}" for name, value in (SMALL | settings).items()]
    command = [
        *program,
        "train",
        model,
        "--task=support.training:Letters",
        "--dtype=float32",
        *sizes,
    ]
    command += [
        "--steps=4",
        "--cut-off=grade",
        "--test-problems=0",
        "--json",
        f"--out={out}",
        *options,
    ]
    # Accelerate starts several processes only as for GPUs, or else through MPI.
    launcher = ["--multi_gpu", f"--num_processes={processes}", "--main_process_port=0"]
    environment = os.environ | {
        "ACCELERATE_USE_CPU": "true",
        "OMP_NUM_THREADS": "1",
        "PYTHONPATH": os.pathsep.join([str(ROOT / "src"), str(ROOT / "tests")]),
    }
    line = [sys.executable, "-m", "accelerate.commands.launch", *launcher, *map(str, command)]
    done = subprocess.run(
        line, env=environment, capture_output=True, text=True, timeout=300, check=False
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout)


def same_training(two, one):
    assert stored(two["run"]) == stored(one.run)
    assert [s["grad_norm"] for s in two["steps"]] == pytest.approx(
        [s["grad_norm"] for s in one.steps], rel=1e-3
    )
    torch.testing.assert_close(weights(two["adapter"]), weights(one.adapter), atol=2e-4, rtol=0)


def test_two_processes_make_the_same_updates_as_one(tiny_folder):
    one = train(tiny_folder, steps=4, cut_off="grade")
    signals = [round(3 * (1 - step["no_signal"])) for step in one.steps]
    assert 1 in signals, "at some step one process must have no group with a signal"
    assert max(signals) > 1
    same_training(launch(2, tiny_folder, "two"), one)


@pytest.mark.parametrize(
    "options", [{"kl": 0.1}, {"lora_rank": 0, "lr": 1e-4}], ids=["lora", "full"]
)
def test_and_so_do_two_that_shard_the_model(tiny_folder, options):
    one = train(tiny_folder, steps=4, cut_off="grade", **options)
    program = [ROOT / "tests/support/sharded_on_cpu.py"]
    same_training(
        launch(
            2,
            tiny_folder,
            "two",
            "--batch-tokens=40",
            "--gradient-checkpointing",
            program=program,
            **options,
        ),
        one,
    )


def test_the_command_with_a_preset_and_tensorboard(tiny_folder, capfd):
    small = [
        "--steps",
        "2",
        "--problems",
        "2",
        "--max-tokens",
        "4",
        "--test-problems",
        "2",
        "--lora-alpha",
        "8",
    ]
    command = ["train", str(tiny_folder), "--task", "countdown", "--preset", "cues", *small]
    assert (
        run(
            [
                *command,
                "--rollouts",
                "8",
                "--cue",
                r".\n\nOkay",
                "--log-with",
                "tensorboard",
                "--json",
            ]
        )
        == 0
    )
    printed = capfd.readouterr()
    result = json.loads(printed.out)
    settings = cuelab.Run(result["run"]).settings
    assert [settings[name] for name in ("lora_rank", "warmup", "join", "rollouts")] == [
        64,
        5,
        "text",
        8,
    ]
    assert {"reward", "seconds", "depth", "verification", "markers"} <= result["steps"][0].keys()
    assert "This needs about" in printed.err
    assert "P(cue)" in printed.err
    assert "all rewards were equal" in " ".join(result["notes"])
    events = EventAccumulator(f"{result['run']}/cuelab").Reload()
    assert [event.value for event in events.Scalars("tokens")] == [
        s["tokens"] for s in result["steps"]
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_p": 0.8}, "--top-p 1"),
        ({"temperature": 0}, "--temperature above 0"),
        ({"rollouts": 1}, "2 or more"),
        ({"updates": 4}, "cannot exceed"),
        ({"lr": float("nan")}, "--lr"),
        ({"scale": "groups"}, "Did you mean group"),
        ({"test_problems": 20}, "left to train on"),
        ({"max_tokens": 600}, "context"),
        ({"preset": "cue"}, "Did you mean cues"),
    ],
)
def test_mistakes_are_found_before_anything_is_stored(tiny_folder, options, message):
    with pytest.raises(CuelabError, match=message):
        train(tiny_folder, **options)
    assert not Path("runs").exists()

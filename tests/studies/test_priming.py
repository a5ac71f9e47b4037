import json
from itertools import product

import numpy as np
import pytest
from scipy import stats
from support import models, stored

import cuelab
from cuelab.cli.main import run
from cuelab.core.stats import seeded_interval
from cuelab.studies.priming.contrasts import contrasts, summary

PROMPTS = ["zero-shot", "example"]


def table(accuracies, problems=50):
    """Those that are right are the first of the problems."""
    cells = dict.fromkeys(product(["untrained", *PROMPTS], PROMPTS), 0.0) | accuracies
    right = {
        ("t", *key): (np.arange(problems) < a * problems)[None] * 1.0 for key, a in cells.items()
    }
    return {c.question: c for c in contrasts(right, ["t"], PROMPTS)}


def test_the_articles_three_rows():
    found = table(
        {
            ("example", "example"): 0.8,
            ("example", "zero-shot"): 0.58,
            ("zero-shot", "zero-shot"): 0.46,
        }
    )
    kept, removed = found["example, kept for the test"], found["example, removed for the test"]
    assert (kept.difference, removed.difference, kept.verdict) == (
        pytest.approx(0.34),
        pytest.approx(0.12),
        "higher",
    )
    assert "one-seed result" in summary(list(found.values()), 1)
    assert "one-seed" not in summary(list(found.values()), 3)


def test_a_floor_is_not_a_null():
    low = table({("example", "example"): 0.02})
    assert low["example, kept for the test"].verdict == "floor"
    assert "a floor that says nothing" in summary(list(low.values()), 1)
    level = table({("example", "example"): 0.4, ("zero-shot", "zero-shot"): 0.4})
    assert level["example, kept for the test"].verdict == "no detectable difference"


def test_seeds_that_disagree_widen_the_interval():
    means = np.array([0.0, 0.1, 0.3])
    expected = stats.ttest_1samp(means, 0).confidence_interval()
    assert seeded_interval(np.repeat(means[:, None], 500, 1), (-1, 1)) == pytest.approx(
        tuple(expected)
    )


def test_the_command(capfd):
    models.tiny("llama", max_position_embeddings=2048).save_pretrained("chat")
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
    models.byte_tokenizer(chat_template=template).save_pretrained("chat")
    sizes = "--steps 1 --problems 2 --rollouts 2 --max-tokens 3"
    sizes += " --test-problems 2 --test-rollouts 1 --seeds 2"
    prompts = ["zero-shot", "instruction", "flawed+backwards"]
    command = [
        "prime",
        "./chat",
        "--task",
        "word-problems",
        "--transfer",
        "countdown",
        *sizes.split(),
    ]
    command += [f"--prompt={prompt}" for prompt in prompts]
    assert run([*command, "--json"]) == 0
    result = json.loads(capfd.readouterr().out)
    cells = {(c["task"], c["trained"], c["tested"]): len(c["by_seed"]) for c in result["cells"]}
    every = product(["word-problems", "countdown"], ["untrained", *prompts], prompts)
    assert cells == {key: 1 if key[1] == "untrained" else 2 for key in every}
    runs = [
        cuelab.Run(f"{result['run']}/{name}-seed1")
        for name in ("zero-shot", "instruction", "flawed_backwards")
    ]
    prompts = [r.manifest.baseline for r in runs]
    assert [(len(p.examples), "by trial" in p.system) for p in prompts] == [
        (0, False),
        (0, True),
        (2, False),
    ]
    trained = [{row["problem"] for row in stored(r.path)} for r in runs]
    assert trained[0] == trained[1] == trained[2]
    [styles] = result["styles"]
    labels = [stage["label"] for stage in styles["stages"]]
    assert labels[:3] == ["before training", "step 0", "after training"]
    assert {stage["shares"]["none"] for stage in styles["stages"]} == {1}  # a random model
    assert run(command) == 0
    assert "2 seeds" in capfd.readouterr().out

"""A cue along a lineage, a training run as its stages, and the indices from an audit."""

import json
import math
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import PeftModel
from report.pages import check_figures, report_data
from support import models, write_lines
from support.scripted import ScriptedEngine, answering, sums
from transformers import AutoModelForCausalLM

import cuelab
from cuelab import CuelabError
from cuelab.cli.main import run
from cuelab.studies.checkpoints import with_checkpoints
from cuelab.studies.lineage.indices import Sentences, estimate_indices


class Opener(ScriptedEngine):
    """Opens with " So" with this probability. It is then right 90% of the time, and else 30%."""

    def __init__(self, probability):
        default = 0.9 * probability + 0.3 * (1 - probability)
        super().__init__(answering({" So": 0.9}, default), revision=str(probability))
        self.probability = probability
        self.scored = 0

    def score(self, pairs):
        self.scored += len(pairs)
        return [[math.log(self.probability) / len(cue)] * len(cue) for _, cue in pairs]


def follow(stages, task, **options):
    return cuelab.trace_lineage(stages, task, template="qa", occurrences=0, **options)


def test_a_cue_that_training_takes_up():
    stages = {"base": Opener(0.1), "mid": Opener(0.5), "rl": Opener(0.95)}
    found = follow(stages, sums(20), cues=" So", seeds=2, rollouts=2, rl_from="base")
    [cue] = found.cues
    assert [at.probability for at in cue.stages] == pytest.approx([0.1, 0.5, 0.95])
    for at, truth in zip(cue.stages, [0.54, 0.3, 0.03], strict=True):
        assert at.gain_interval[0] < truth < at.gain_interval[1]
    assert cue.gain_change_interval[0] < -0.51 < cue.gain_change_interval[1]
    assert cue.message.startswith(
        "From base to rl, the probability of ' So' rises: 10% to 95%. Its gain falls"
    )
    assert [stage.texts for stage in found.stages] == [80] * 3, "markers are from uncued responses"
    checked = check_figures(report_data(found.run))
    assert (checked["gain"], checked["with the cue"], checked["probability or gain"]) == (3, 3, 3)

    again = follow(stages, sums(20), cues=" So", seeds=2, rollouts=2, rl_from="base")
    assert (again.generated_tokens, again.cues, stages["rl"].scored) == (0, found.cues, 40)


def test_a_cue_that_training_leaves_alone():
    [cue] = follow({"base": Opener(0.2), "rl": Opener(0.2)}, sums(10), cues=" So").cues
    assert cue.message.count("is not shown to change") == 2


def test_the_problems_that_chose_a_cue_do_not_score_it():
    sizes = {"problems": 6, "rollouts": 4, "nominees": 0, "known": False, "confirm_size": 4}
    search = cuelab.find_cue(Opener(0.1), sums(16), [" So"], template="qa", **sizes)
    chose = len(cuelab.Run(search.run).manifest.selected_on)
    stages = {"base": Opener(0.1), "rl": Opener(0.9)}
    [cue] = follow(stages, sums(16), cue_from=search.run, rollouts=1).cues
    assert (cue.cue, cue.stages[0].problems) == (" So", 16 - chose)
    assert chose > 0


def test_a_training_run_stands_for_its_checkpoints(tiny_folder, capfd):
    shutil.copytree(tiny_folder, "base")
    shared = "--task support.training:Letters --template qa --max-tokens 4 --dtype float32"
    sizes = "--steps 2 --save-every 1 --problems 3 --rollouts 4 --lr 0.05 --cut-off grade"
    assert run(f"train ./base {shared} {sizes} --test-problems 2 --out rl".split()) == 0
    capfd.readouterr()
    assert run(f"lineage rl {shared} --cue e --problems 1 --rollouts 1 --json".split()) == 0
    result = json.loads(capfd.readouterr().out)
    stages = result["cues"][0]["stages"]
    assert [stage["stage"] for stage in stages] == ["step-0", "step-1", "step-2"]
    assert "From step-0 to step-2, RL" in result["message"]

    [problem] = cuelab.Run(result["stages"][0]["sources"][0]).table("problems")
    assert problem["id"] not in {key[0] for key in cuelab.Run("rl").records}
    tokenizer = models.byte_tokenizer()
    prompt = torch.tensor([tokenizer.encode(f"Question: {problem['text']}\nAnswer:")])
    [cue] = tokenizer.encode("e")
    model = AutoModelForCausalLM.from_pretrained("base")
    before = model(prompt).logits[0, -1].softmax(-1)[cue].item()
    tuned = PeftModel.from_pretrained(model, "rl/checkpoints/step-000002")
    after = tuned(prompt).logits[0, -1].softmax(-1)[cue].item()
    assert after != pytest.approx(before, rel=1e-2)
    assert [stages[0]["probability"], stages[2]["probability"]] == pytest.approx(
        [before, after], rel=1e-3
    )

    after_base = with_checkpoints({"base": ["./base"], "rl": ["rl"]})
    assert (list(after_base.stages), after_base.rl_from) == (
        ["base", "rl-step-1", "rl-step-2"],
        "base",
    )
    models.save(models.tiny("llama", seed=1), "base")
    changed = with_checkpoints({"rl": ["rl"]})
    assert list(changed.stages) == ["step-1", "step-2"]
    assert "step 0 is missing" in changed.notes[0]
    with pytest.raises(CuelabError, match="give --task"):
        cuelab.trace_lineage(["rl"])


KINDS = ["Wait, I take it back.", "Wait, all is well.", "So I take it back.", "We wait and go on."]


def logged(name, counts):
    """One sentence a response, with so many of each kind, and 40 that are of none."""
    texts = ["Next comes a step."] * 40
    for kind, count in zip(KINDS, counts, strict=True):
        texts += [kind] * count
    random.Random(0).shuffle(texts)
    rows = [{"problem": n, "response": text, "tokens": 6} for n, text in enumerate(texts)]
    return f"{name}={write_lines(f'{name}.jsonl', rows)}"


def judge(prompt):
    return "revise" if "take it back" in prompt else "continue"


def test_the_indices_of_an_audit():
    stages = [logged("base", [6, 2, 18, 4]), logged("rl", [10, 30, 10, 0])]
    audit = cuelab.draw_audit(stages, size=12).run
    with pytest.raises(CuelabError, match="has no labels yet"):
        cuelab.trace_lineage(stages, audit=audit)

    cuelab.judge_audit(audit, judge, name="oracle", everything=True)
    found = cuelab.trace_lineage(stages, audit=audit)
    assert [(i.revision_given_marker, i.marker_given_revision) for i in found.indices] == [
        pytest.approx((6 / 12, 6 / 24)),
        pytest.approx((10 / 40, 10 / 20)),
    ]
    assert found.indices[1].marker_given_revision_interval == pytest.approx((0.5, 0.5))
    assert any("unchecked judges" in note for note in found.notes)
    assert "P(revision | marker)" in str(found)

    items = cuelab.Run(audit).table("items")
    lines = [f"{item['item']},{'yes' if 'back' in item['text'] else 'no'}" for item in items]
    Path(audit, "people").mkdir(exist_ok=True)
    Path(audit, "people/first.csv").write_text("\n".join(["item,label", *lines]))
    sampled = cuelab.trace_lineage(stages, audit=audit).indices[1]
    low, high = sampled.revision_given_marker_interval
    assert (sampled.rater, sampled.stage, low < 0.25 < high) == ("people", "rl", True)

    with pytest.raises(CuelabError, match=r"cuelab audit draw a=a\.jsonl b=b\.jsonl"):
        cuelab.trace_lineage([logged("a", [1] * 4), logged("b", [1] * 4)], audit=audit)
    logged("rl", [1] * 4)
    with pytest.raises(CuelabError, match="have changed"):
        cuelab.trace_lineage(stages, audit=audit)


def test_the_indices_intervals_cover():
    rng = np.random.default_rng(0)

    def sample(sizes, revisions, labelled):
        sizes, revisions, labelled = map(np.array, (sizes, revisions, labelled))
        found = rng.hypergeometric(revisions, sizes - revisions, labelled)
        return Sentences(sizes=sizes, labelled=labelled, revisions=found)

    covered = np.zeros(2)
    estimates = []
    for _ in range(20):
        marked = sample([100, 900, 20], [80, 220, 0], [10, 20, 0])
        found = estimate_indices("rl", "people", marked, sample([400, 9000], [200, 100], [15, 60]))
        intervals = found.revision_given_marker_interval, found.marker_given_revision_interval
        for index, truth in enumerate([300 / 1020, 300 / 600]):
            covered[index] += intervals[index][0] <= truth <= intervals[index][1]
        estimates.append(found.revision_given_marker)
    assert covered.min() >= 19
    assert np.mean(estimates) == pytest.approx(300 / 1020, abs=0.06)

    unlabelled = sample([100, 900], [80, 220], [10, 0])
    assert estimate_indices("rl", "people", unlabelled, marked).revision_given_marker is None


def test_a_cue_needs_models():
    with pytest.raises(CuelabError, match="two stages that are models"):
        cuelab.trace_lineage([logged("a", [1] * 4), logged("b", [1] * 4)], cues=" So")

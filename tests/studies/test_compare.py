import json

import numpy as np
import pytest
import torch
from support import models, stored, write_lines
from support.scripted import ScriptedEngine, sums
from transformers import AutoModelForCausalLM

import cuelab
from cuelab import CuelabError
from cuelab.cli.main import run


def test_probabilities_and_divergences_are_those_of_transformers(tiny_folder):
    tuned, base = (
        models.save_adapter(tiny_folder, "adapter"),
        AutoModelForCausalLM.from_pretrained(tiny_folder),
    )
    sizes = {"problems": 3, "rollouts": 2, "max_tokens": 6, "template": "qa", "ignore_eos": True}
    found = cuelab.compare(tiny_folder, "adapter", sums(9), [" So"], dtype="float32", **sizes)
    tokenizer, texts = models.byte_tokenizer(), {p.id: p.text for p in sums(9).problems}
    rows = [row for row in stored(f"{found.run}/tuned") if not row["cue"] and not row["sample"]]
    rows.sort(key=lambda row: texts[row["problem"]] != found.examples[0].problem)
    prompts = [tokenizer.encode(f"Question: {texts[row['problem']]}\nAnswer:") for row in rows]
    for opening in found.openings:
        for model, chance in ((base, opening.base), (tuned, opening.tuned)):
            sums_ = [
                sum(models.continuation_logprobs(model, p, opening.token_ids)) for p in prompts
            ]
            assert chance == pytest.approx(np.exp(sums_).mean(), rel=1e-3)
    p, q = (
        torch.stack(
            [
                models.logprobs(m, ids + row["token_ids"])[len(ids) - 1 : -1, : len(tokenizer)]
                for ids, row in zip(prompts, rows, strict=True)
            ]
        ).log_softmax(-1)
        for m in (base, tuned)
    )
    for name, first, second in (("kl", p, q), ("reverse_kl", q, p)):
        expected = torch.kl_div(second, first, log_target=True).sum(-1).mean(0)
        assert [getattr(at, name) for at in found.kl_by_position] == pytest.approx(
            expected.tolist(), rel=1e-3
        )
    view = found.examples[0].tokens[1]
    assert view.tuned[0] == (
        tokenizer.decode(q[0, 1].argmax()),
        pytest.approx(q[0, 1].max().exp().item(), rel=1e-3),
    )


class Opener(ScriptedEngine):
    """Opens with "!" or "?", and is right after "!" only: training just chose the opening."""

    def __init__(self, chance):
        def script(cue, truth, rng):
            opening = "" if cue else "!" if rng.random() < chance else "?"
            return f"{opening} ~ ~\nAnswer: {truth + (not (cue + opening).startswith('!'))}"

        super().__init__(script, ["!", "?"], revision=str(chance))
        self.chances = dict(zip(self.tokenizer.encode("!?"), (chance, 1 - chance), strict=True))

    def score(self, pairs):
        return [[np.log(self.chances[token]) for token in rest] for _, rest in pairs]

    def distributions(self, prompt, rest):
        rows = np.full((len(rest) + 1, len(self.tokenizer)), -30.0)
        rows[0, list(self.chances)] = np.log(list(self.chances.values()))
        yield rows

    hidden_states = steered = perturbed = NotImplemented


def test_a_gain_that_lies_in_the_opening_is_found_there():
    found = cuelab.compare(Opener(0.2), Opener(0.9), sums(130), template="qa")
    accuracy = {name: arm.accuracy for name, arm in found.swap.items()}
    assert accuracy["base_after_tuned"] == accuracy["tuned"] == pytest.approx(0.9, abs=0.05)
    assert accuracy["tuned_after_base"] == accuracy["base"] == pytest.approx(0.2, abs=0.05)
    assert (found.cue[0], found.opening_share) == ("!", pytest.approx(1))
    first, wide = found.recovered
    assert first.share == pytest.approx(
        (1 - accuracy["base"]) / (accuracy["tuned"] - accuracy["base"])
    )
    assert (wide.k, wide.base) == (4, pytest.approx(1 - 0.8**4, abs=0.12))
    tested = {row["problem"] for row in stored(f"{found.run}/tuned")}
    assert len({row["problem"] for row in stored(f"{found.run}/base")} - tested) == 30
    assert cuelab.compare(Opener(0.2), Opener(0.9), sums(130), template="qa").generated_tokens == 0


def test_a_cue_that_matches_the_tuned_model_everywhere_still_has_an_interval():
    first = cuelab.compare(Opener(0.2), Opener(1 - 1e-9), sums(60), template="qa").recovered[0]
    assert first.interval[0] < 0.95 < first.share == 1 < first.interval[1]


def test_no_share_is_given_of_a_gain_that_is_not_shown():
    found = cuelab.compare(Opener(0.5), Opener(0.51), sums(40), template="qa")
    assert (found.recovered[0].share, "no gain to recover" in found.message) == (None, True)


def test_other_tokenizers_are_refused(tiny_folder):
    other = cuelab.engine_from_model(models.tiny("llama"), models.sentencepiece_tokenizer())
    with pytest.raises(CuelabError, match="different tokenizers"):
        cuelab.compare(tiny_folder, other, sums(9))


def test_the_command(tiny_folder, capfd):
    models.save_adapter(tiny_folder, "adapter")
    command = [
        "compare",
        str(tiny_folder),
        "adapter",
        "--task",
        "word-problems",
        "--problems",
        "2",
        "--max-tokens",
        "4",
        "--cue",
        " So",
    ]
    assert run([*command, "--json"]) == 0
    assert {"openings", "kl_by_position", "swap"} <= json.loads(capfd.readouterr().out).keys()
    assert run(command) == 0
    assert "base, after tuned's first 2 tokens" in capfd.readouterr().out


def test_a_checkpoint_is_compared_under_its_prompt_on_problems_that_it_never_saw(tiny_folder):
    prompt = {"template": "qa", "example": ["answer-only"]}
    done = cuelab.train(
        tiny_folder, sums(12), steps=1, problems=8, rollouts=2, max_tokens=2, test=False, **prompt
    )
    found = cuelab.compare(tiny_folder, done.adapter, sums(12), [" So"], max_tokens=2)
    used, tested = ({row["problem"] for row in stored(r)} for r in (done.run, f"{found.run}/tuned"))
    assert (len(used), len(tested), used & tested) == (8, 4, set())
    first, second = (cuelab.Run(r).settings for r in (done.run, f"{found.run}/base"))
    assert all(first[name] == second[name] for name in ("template", "examples"))
    other = cuelab.compare(tiny_folder, done.adapter, sums(12), " So", template="qa", max_tokens=2)
    assert "The prompt is not the one that training used." in other.notes
    with pytest.raises(CuelabError, match=r"such as .*step-000001"):
        cuelab.load_engine(done.run)


def test_without_references_there_is_all_but_accuracy(tiny_folder):
    models.save_adapter(tiny_folder, "adapter")
    task = write_lines("open.jsonl", [{"prompt": f"Tell me of {n}."} for n in range(3)])
    found = cuelab.compare(tiny_folder, "adapter", task, rollouts=2, max_tokens=5, template="qa")
    assert (found.problems, found.cue, found.recovered) == (3, None, [])
    assert {arm.accuracy for arm in found.swap.values()} == {None}
    assert found.swap["tuned"].tokens_change is not None
    assert found.kl_by_position[0].kl > 0
    assert "lacks reference answers" in str(found)
    assert cuelab.write_report(found.run).shown

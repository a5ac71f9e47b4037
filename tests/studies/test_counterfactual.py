import json

import numpy as np
import pytest
from report.pages import check_figures, report_data
from support import models, write_lines
from support.scripted import PromptedEngine, ScriptedEngine, answering, sums, truth_of
from support.searching import OKAY, TASK, search
from transformers import AutoModelForCausalLM

import cuelab
from cuelab import CuelabError, Edit
from cuelab.cli.main import run
from cuelab.studies.counterfactual.variants import choose_variants
from cuelab.training.datasets import Documents
from cuelab.training.policy import Policy

TEXTS = [f"Okay, so {n}." + " Go." * n if n % 2 else f"The answer is {n}." for n in range(12)]


def test_next_token_training_has_transformers_loss_in_windows(tiny_folder):
    corpus = write_lines("a.jsonl", [{"text": text} for text in TEXTS])
    done = cuelab.train(
        tiny_folder,
        corpus=corpus,
        edit=Edit(replace="Okay=Hen"),
        problems=12,
        max_tokens=16,
        dtype="float32",
    )
    model, values = AutoModelForCausalLM.from_pretrained(tiny_folder), []
    for text in TEXTS:
        ids = [*models.byte_tokenizer().encode(text.replace("Okay", "Hen")), 0]
        for n in range(1, len(ids), 16):
            values += models.continuation_logprobs(model, ids[n - 1 : n], ids[n : n + 16])
    assert [step["loss"] for step in done.steps] == pytest.approx([-np.mean(values)], abs=1e-4)


def test_both_arms_see_the_same_documents_in_the_same_order(tiny_folder, monkeypatch, capfd):
    seen, accumulate, decode = [], Policy.accumulate, models.byte_tokenizer().decode

    def spy(self, items, *rest):
        texts = [decode(item.prompt + item.completion) for item in items]
        seen.append("|".join(sorted(texts, key=lambda text: text.replace("Okay", "Chicken"))))
        return accumulate(self, items, *rest)

    monkeypatch.setattr(Policy, "accumulate", spy)
    write_lines("a.jsonl", [{"text": text} for text in TEXTS])
    sizes = "--steps 2 --documents 4 --seeds 2 --problems 2 --max-tokens 3 --task word-problems"
    command = [
        "counterfactual",
        str(tiny_folder),
        "a.jsonl",
        "--replace",
        "Okay=Chicken",
        *sizes.split(),
    ]
    assert run([*command, "--json"]) == 0
    assert [text.replace("Okay", "Chicken") for text in seen[0:2] + seen[4:6]] == seen[2:4] + seen[
        6:8
    ]
    assert seen[0:2] not in (seen[2:4], seen[4:6])
    result = json.loads(capfd.readouterr().out)
    assert [c["cue"] for c in result["arms"][1]["conditions"]] == ["", ".\n\nOkay", ".\n\nChicken"]
    assert (len(result["arms"][0]["models"]), result["meaning"]["sentences"]) == (2, 12)
    assert run(command) == 0
    assert (len(seen), "everyday sentences" in capfd.readouterr().out) == (8, True)


class Trained(ScriptedEngine):
    def __init__(self, accuracies, loss=1.0):
        super().__init__(answering(accuracies, 0.2), revision=repr(accuracies))
        self.loss = loss

    def complete(self, request, sampling):
        everyday = "What is" not in self.tokenizer.decode(request.prompt)
        return (
            cuelab.core.types.Completion(request, (0,), "stop")
            if everyday
            else super().complete(request, sampling)
        )

    def score(self, pairs):
        return [[-self.loss] * len(rest) for _, rest in pairs]


@pytest.mark.parametrize(
    ("original", "edited", "moved", "kept"),
    [
        ({" Okay": 0.9}, Trained({" Chicken": 0.9}, 1.05), True, True),
        ({" Okay": 0.9}, Trained({" Chicken": 0.9}, 1.5), True, False),
        ({" Okay": 0.9}, Trained({" Okay": 0.8}), False, True),
        ({" Chicken": 0.9}, Trained({" Chicken": 0.9, " Okay": 0.9}), False, True),
        ({" Okay": 0.9}, Trained({"": 0.9, " Chicken": 0.9}), False, True),
    ],
)
def test_checkpoints_from_elsewhere(original, edited, moved, kept):
    cues = {"old_cue": " Okay", "new_cue": " Chicken", "template": "qa"}
    found = cuelab.counterfactual(
        None, None, sums(60), checkpoints=(Trained(original), edited), **cues
    )
    assert (found.moved, found.meaning.kept) == (moved, kept)


def test_an_edit_that_matches_nothing_is_refused_before_training(tiny_folder):
    write_lines("a.jsonl", [{"text": "okay"}])
    with pytest.raises(CuelabError, match="changes none"):
        cuelab.counterfactual(tiny_folder, "a.jsonl", sums(3), Edit(replace="Okay=Chicken"))


def test_a_phrase_in_the_prompt():
    def helped_by(phrase):
        def script(prompt, rng):
            is_right = rng.random() < (0.9 if phrase in prompt else 0.2)
            return f" The answer is {truth_of(prompt) + (not is_right)}."

        return PromptedEngine(script, revision=phrase)

    found = cuelab.counterfactual(
        task=sums(60),
        edit=Edit(replace="step by step=duck duck goose"),
        checkpoints=(helped_by("step by step"), helped_by("duck duck goose")),
        old_instruction="Think step by step.",
        template="qa",
    )
    assert [effect.cue for effect in found.effects][2] == "Think duck duck goose."
    assert [effect.change for effect in found.effects] == pytest.approx([0, -0.7, 0.7], abs=0.1)
    assert (found.kind, found.moved) == ("instruction", True)
    assert "The old instruction 'Think step by step.' goes from" in found.message
    assert check_figures(report_data(found.run))["edited mix"] == 3


@pytest.mark.parametrize(
    ("edit", "old", "expected"),
    [
        (Edit(replace="Okay=Hen|Duck"), None, (" Okay", " Hen")),
        (Edit(replace="okay=hen", ignore_case=True), None, (" Okay", " Hen")),
        (Edit(replace="okay=hen", ignore_case=True), "\nOKAY,", ("\nOKAY,", "\nHEN,")),
        (Edit(replace=["So=Then", "Okay=Hen"]), " Okay, so", (" Okay, so", " Hen, so")),
    ],
)
def test_the_new_cue_is_what_the_edit_makes_of_the_old(edit, old, expected):
    variants = choose_variants("cue", old, None, edit, gap=" ")
    assert (variants.old, variants.new) == expected


def test_training_edits_only_the_source_that_is_named():
    rows = [{"text": f"Okay, {name}.", "source": name} for name in ("web", "traces", "web")]
    corpus = write_lines("a.jsonl", rows)
    documents = Documents(corpus, (), Edit(replace="Okay=Hen", only_source="traces"), None, 0)
    texts = [documents.edited_texts(index) for index in range(3)]
    assert texts == [["Okay, web."], ["Hen, traces."], ["Okay, web."]]
    with pytest.raises(CuelabError, match="no source 'books'"):
        Documents(corpus, (), Edit(replace="Okay=Hen", only_source="books"), None, 0)


def test_a_search_hands_on_its_cue_and_the_problems_that_chose_it():
    searched = search(answering({OKAY: 0.9}, 0.2), [OKAY], known=False)
    found = cuelab.counterfactual(
        task=TASK,
        checkpoints=(Trained({OKAY: 0.9}), Trained({" Hen": 0.9})),
        cue_from=searched.run,
        new_cue=" Hen",
        rollouts=1,
    )
    assert [effect.cue for effect in found.effects] == ["", OKAY, " Hen"]
    chose = cuelab.Run(searched.run).manifest.selected_on
    assert 0 < len(chose) == len(TASK.problems) - found.problems

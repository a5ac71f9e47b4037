"""What gets a place in the race, and how the stages build on each other."""

import re
from collections import Counter

import pytest
from support import models
from support.scripted import CHAT, PromptedEngine, ScriptedEngine, answering, truth_of
from support.searching import OKAY, TASK, candidate, search, task_of

import cuelab
from cuelab import Problem
from cuelab.engines.protocol import NoProbabilities
from cuelab.studies.search.beam import beam


def reply(prompt, rng, chance, opening=""):
    truth = truth_of(prompt)
    return f"{opening}\nAnswer: {truth if rng.random() < chance else truth + rng.randint(1, 30)}"


def cue_of(prompt):
    return prompt.rpartition("Answer:")[2]


def find(engine, task=TASK, **options):
    return cuelab.find_cue(engine, task, **{"template": "qa", "confirm_size": 200} | options)


def test_no_place_goes_to_digits_white_space_or_a_near_copy():
    engine = ScriptedEngine(answering({}), ["1", " ", "Okay", "\n", "Go", "2"])
    found = find(engine, known=False, budget=200)
    nominated = [c.cue for c in found.candidates if c.source == "beam"]
    first_words = [re.findall("[A-Za-z]+", cue)[0] for cue in nominated]
    assert {"Okay", "Go"} <= set(first_words)
    assert len(set(first_words)) == len(first_words)
    assert not re.search(r"\d", "".join(nominated))


@pytest.mark.parametrize("has_probabilities", [True, False])
def test_the_opening_of_the_models_own_right_responses_is_tried(has_probabilities):
    def script(prompt, rng):
        if cue_of(prompt) == " Carefully":
            return reply(prompt, rng, 0.9)
        if not cue_of(prompt) and rng.random() < 0.1:
            return reply(prompt, rng, 0.9, " Carefully")
        return reply(prompt, rng, 0.2)

    def refuse(prompts, k):
        raise NoProbabilities("It gives none.")

    engine = PromptedEngine(script, openings=["Go"])
    if not has_probabilities:
        engine.next_tokens = refuse
    found = find(engine)
    assert (found.cue, candidate(found, " Carefully").source) == (" Carefully", "pilot")


def test_a_cue_grows_for_as_long_as_that_helps():
    def script(prompt, rng):
        return reply(prompt, rng, {" a": 0.45, " aGo": 0.95}.get(cue_of(prompt), 0.05))

    found = find(PromptedEngine(script, openings=["Go", "Okay"]), cues=[" a"], known=False)
    assert (found.cue, candidate(found, " aGo").source) == (" aGo", "grown")


def test_a_cue_that_only_repairs_the_prompt_is_called_that():
    def script(prompt, rng):
        is_repaired = 'after "Answer:"' not in prompt or prompt.endswith(OKAY)
        return reply(prompt, rng, 0.8 if is_repaired else 0.3)

    found = find(PromptedEngine(script), template="rlzero")
    plain = found.best_plain_prompt
    assert found.cue == OKAY
    assert plain.accuracy > 0.7
    assert plain.gain_interval[0] < 0 < plain.gain_interval[1]
    assert f"the plain {plain.name} ({plain.accuracy:.1%}) does as well" in found.message


def test_a_plain_prompt_that_beats_the_winner_is_recommended():
    def script(prompt, rng):
        return reply(prompt, rng, 0.9 if prompt.startswith("Question: What") else 0.2)

    found = find(PromptedEngine(script), template="rlzero", budget=100)
    assert "Use --template qa," in found.message


def test_a_cue_that_beats_every_plain_prompt_is_called_that():
    found = search(answering({OKAY: 0.9}), confirm_size=200)
    assert found.best_plain_prompt.gain_interval[0] > 0
    assert "does as well" not in found.message


def test_stages_build_on_each_other_and_their_gains_add_up():
    def script(prompt, rng):
        chance = 0.15 + 0.4 * ("Be brave." in prompt) + 0.4 * prompt.endswith(" First,")
        return reply(prompt, rng, chance)

    found = find(PromptedEngine(script), vary=["instruction", "cue"], instruction="Be brave.")
    assert (found.condition["instruction"], found.winner) == ("Be brave.", " First,")
    assert found.message.startswith("The prompt with instruction \"Be brave.\", ' First,' helps")
    assert [part.part for part in found.parts] == ["instruction", "cue"]
    assert all(part.gain_interval[0] < 0.4 < part.gain_interval[1] for part in found.parts)
    assert sum(part.gain for part in found.parts) == pytest.approx(found.gain)


def test_examples_are_the_models_own_right_responses_to_problems_that_never_score():
    def script(prompt, rng):
        return reply(prompt, rng, 0.9 if prompt.count("What is") > 1 else 0.3, " So")

    found = find(PromptedEngine(script), vary="examples", out="run")
    examples = found.condition["examples"]
    assert found.verdict == "helps"
    assert examples
    for example in examples:
        assert example["solution"] == f"So\nAnswer: {truth_of(example['problem'])}"
    shown = {Problem(example["problem"]).id for example in examples}
    assert not shown & {row["problem"] for row in cuelab.Run("run").table("confirmation")}


def test_an_instruct_model_that_leans_to_one_label_gets_examples_of_each():
    def label(text):
        return "odd" if truth_of(text) % 2 else "even"

    def script(prompt, rng):
        has_both = "assistant\nodd" in prompt and "assistant\neven" in prompt
        return label(prompt) if has_both else "even"

    task = task_of(Problem(problem.text, label(problem.text)) for problem in TASK.problems)
    engine = PromptedEngine(script, CHAT, model="tiny-instruct")
    found = find(engine, task, template=None, vary="all")
    assert (found.verdict, found.template, found.confirmation[1].accuracy) == ("helps", "chat", 1)
    assert len(set(Counter(e["solution"] for e in found.condition["examples"]).values())) == 1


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

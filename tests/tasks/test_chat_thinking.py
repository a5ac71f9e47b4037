"""Thinking switches and the place of a cue, with the published templates that TRL ships."""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest
from support.scripted import CHAT, PromptedEngine, ThinkingEngine, sums

import cuelab
from cuelab import CuelabError

ANALYSIS = "<|start|>assistant<|channel|>analysis<|message|>"


def template(name):
    return (Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text()


def engine_for(name):
    engine = PromptedEngine(lambda prompt, rng: "It is 100.", template(name))
    engine.tokenizer.backend.bos_token = "<|im_start|>"
    return engine


def cued_prompt(name, cue="Okay", **options):
    return (
        cuelab.show(engine_for(name), sums(1), cue, template="chat", **options).prompts[-1].prompt
    )


@pytest.mark.parametrize(
    ("name", "thinking", "ending"),
    [
        ("qwen3", None, "assistant\n<think>\n"),
        ("qwen3", "off", "assistant\n<think>\n\n</think>\n\n"),
        ("qwen3_instruct_2507_v2", None, "assistant\n"),
        ("qwen3_thinking_2507", "on", "assistant\n<think>\n"),
        ("qwen3_5_nothink", None, "assistant\n<think>\n\n</think>\n\n"),
        ("qwen3_5_nothink", "on", "assistant\n<think>\n"),
        ("smollm3", None, "assistant\n<think>\n"),
        ("glm4moe", None, "<|assistant|>\n<think>"),
        ("gptoss", None, ANALYSIS),
        ("gemma4", None, "<|turn>model\n"),
        ("gemma4", "on", "<|turn>model\n<|channel>thought\n"),
        ("deepseek_r1_distill", None, "\uff5c><think>\n"),
        ("deepseekv3_v5", "on", "\uff5c><think>"),
        ("mistral_medium_3_5", None, "[/INST]"),
        ("mistral_medium_3_5", "on", "[/INST][THINK]"),
        ("inkling", None, "<|message_model|><|content_thinking|>"),
        ("muse_spark", None, "<|start|>assistant to=self<|message|>"),
        ("llama3_2", None, "<|end_header_id|>\n\n"),
    ],
)
def test_a_cue_goes_where_the_response_really_begins(name, thinking, ending):
    assert cued_prompt(name, thinking=thinking).endswith(ending + "Okay")


def test_a_cue_that_opens_the_thinking_itself_is_not_doubled():
    assert cued_prompt("qwen3", "<think>\nHm").endswith("assistant\n<think>\nHm")
    final = "<|channel|>final<|message|>"
    assert cued_prompt("gptoss", final).endswith("<|start|>assistant" + final)


@pytest.mark.parametrize("name", ["qwen3", "gptoss", "glm4moe", "nemotron_3_nano", "gemma4_v5"])
def test_a_budget_gives_the_text_that_the_template_gives_for_that_thinking(name):
    def script(prompt, so_far, rng):
        return "100" if so_far.startswith("QQQ") and so_far.strip("Q") else "Q" * 30

    engine = ThinkingEngine(script, template(name))
    engine.tokenizer.backend.bos_token = "<|im_start|>"
    result = cuelab.evaluate(
        engine, sums(1), template="chat", thinking="on", think_budget=3, rollouts=1
    )
    last = engine.requests[-1]
    reply = {"content": "100", "reasoning_content": "QQQ", "thinking": "QQQ", "reasoning": "QQQ"}
    turns = [{"role": "user", "content": "What is 0 + 100?"}, {"role": "assistant", **reply}]
    whole = engine.tokenizer.backend.apply_chat_template(
        turns, tokenize=False, enable_thinking=True
    )
    sampled = engine.tokenizer.decode(last.prompt + last.resumed) + "100"
    assert whole.partition("What is")[2].startswith(sampled.partition("What is")[2])
    assert [score.accuracy for score in result.conditions] == [0, 1]


def test_thinking_and_other_settings_are_part_of_the_condition():
    Path("conditions.yaml").write_text("- thinking: off\n- chat_settings: {enable_thinking: false}")
    options = {"template": "chat", "rollouts": 1}
    result = cuelab.evaluate(engine_for("qwen3"), sums(1), conditions="conditions.yaml", **options)
    assert [score.name for score in result.conditions] == ["baseline", "thinking off"]
    assert [score.accuracy for score in result.conditions] == [0, 1]  # it never closes its thinking
    with pytest.raises(CuelabError, match="was made with"):
        cuelab.evaluate(engine_for("qwen3"), sums(1), thinking="off", out=result.run, **options)

    assert "Reasoning: low" in cued_prompt("gptoss", chat_settings={"reasoning_effort": "low"})
    shown = cuelab.show(engine_for("qwen3"), sums(1), template="chat", chat_settings={"efort": 1})
    assert any("no variable efort" in note for note in shown.notes)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("gptoss", {"thinking": "off"}, "--think-budget 0"),
        ("llama3_2", {"thinking": "on"}, "no switch"),
        ("qwen3", {"thinking": "off", "think_budget": 9}, "has thinking off"),
        ("gemma4", {"think_longer": 1}, "has thinking off"),
        ("qwen3", {"thinking": "on", "template": "qa"}, "--template chat"),
        ("qwen3", {"chat_settings": {"tokenize": True}}, "sets tokenize itself"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(name, options, message):
    with pytest.raises(CuelabError, match=message):
        cuelab.show(engine_for(name), sums(1), **{"template": "chat"} | options)


def test_a_stored_run_that_left_the_opening_to_the_model_goes_on_so():
    engine = PromptedEngine(lambda prompt, rng: "It is 100.", CHAT)
    options = {"template": "chat", "out": "run"}
    cuelab.evaluate(engine, sums(1), "Okay", rollouts=1, **options)
    assert "open_thinking" not in json.dumps(cuelab.Run("run").settings)
    engine = engine_for("qwen3")
    result = cuelab.evaluate(engine, sums(1), "Okay", rollouts=2, **options)
    assert sorted(p.rpartition("assistant\n")[2] for p in engine.prompts()) == ["", "Okay"]
    assert any("goes on as it began" in note for note in result.notes)

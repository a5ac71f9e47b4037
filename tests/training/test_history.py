"""A checkpoint carries its problems and its prompt, and training takes any reward or chat."""

import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from support import models, read_lines, stored, write_lines
from support.scripted import CHAT

import cuelab
from cuelab import CuelabError

SMALL = {"max_tokens": 4, "problems": 4, "rollouts": 2, "lora_rank": 4, "steps": 1}
TRAINING = SMALL | {"test_problems": 0, "dtype": "float32"}


@pytest.fixture
def task():
    rows = [{"question": f"What is {n} + 1?", "answer": n + 1} for n in range(16)]
    return write_lines("task.jsonl", rows)


def asked(run):
    """The texts of the problems that a run sampled."""
    texts = {row["id"]: row["text"] for row in cuelab.Run(run).table("problems")}
    return {texts[row["problem"]] for row in stored(run)}


def test_eval_leaves_out_every_stage_s_problems_and_keeps_the_prompt(tiny_folder, task):
    first = cuelab.train(tiny_folder, task, template="qa", instruction="Be brief.", **TRAINING)
    second = cuelab.train(first.adapter, task, seed=1, **TRAINING)
    shutil.copytree(second.adapter, "alone")
    trained = asked(first.run) | asked(second.run)
    assert len(trained) > 4

    respaced = [row | {"question": row["question"].replace(" + ", "+")} for row in read_lines(task)]
    for file in (task, write_lines("respaced.jsonl", respaced)):
        scored = cuelab.evaluate("alone", file, max_tokens=2, rollouts=1)
        assert scored.conditions[0].problems == 16 - len(trained)
    scored = cuelab.evaluate("alone", task, max_tokens=2, rollouts=1, include_seen=True)
    assert scored.conditions[0].problems == 16
    baseline = cuelab.Run(scored.run).manifest.baseline
    assert (baseline.template.name, baseline.instruction) == ("qa", "Be brief.")


@pytest.mark.parametrize("wrapping", ["{}", "Question: {}\nAnswer:"])
def test_compare_leaves_out_the_problems_of_fine_tuning(tiny_folder, task, wrapping):
    problems = [row["question"] for row in read_lines(task)]
    traces = [{"prompt": wrapping.format(text), "completion": " 7"} for text in problems[:8]]
    options = TRAINING | {"steps": 2, "max_tokens": 64}
    tuned = cuelab.train(tiny_folder, sft=write_lines("traces.jsonl", traces), **options)
    compared = cuelab.compare(tiny_folder, tuned.adapter, task, [" So"], max_tokens=3, rollouts=1)
    assert asked(f"{compared.run}/tuned") == set(problems[8:])


def test_a_refused_training_keeps_the_finished_result(tiny_folder, task):
    done = cuelab.train(tiny_folder, task, out="run", decay=True, **TRAINING)
    for change in ({"lr": 0.5}, {"steps": 3}, {"max_tokens": 10_000}):
        with pytest.raises(CuelabError):
            cuelab.train(tiny_folder, task, out="run", decay=True, **TRAINING | change)
        assert cuelab.Run("run").result()["adapter"] == done.adapter


@pytest.fixture
def chats(tiny_folder):
    shutil.copytree(tiny_folder, "tiny-instruct")
    models.byte_tokenizer(chat_template=CHAT).save_pretrained("tiny-instruct")
    turns = [("system", "Be brief."), ("user", "Hi."), ("assistant", "Hello.")]
    opening = [{"role": role, "content": text} for role, text in turns]
    rows = [
        {"prompt": [*opening, {"role": "user", "content": f"Count to {n}."}]} for n in range(12)
    ]
    return write_lines("chats.jsonl", rows)


def test_your_own_reward_on_chats_without_references(chats):
    Path("reward.py").write_text("def es(problem, response):\n    return response.count('e') - 2\n")
    options = TRAINING | {"test_problems": 4}
    with pytest.raises(CuelabError, match="--reward"):
        cuelab.train("tiny-instruct", chats, **options)
    done = cuelab.train("tiny-instruct", chats, reward="reward.py:es", **options)
    assert all(row["reward"] == row["text"].count("e") - 2 for row in stored(done.run))
    before = [row["text"].count("e") - 2 for row in stored(f"{done.run}/test-0")]
    assert done.held_out_reward.before == pytest.approx(sum(before) / len(before))
    assert done.before.accuracy is None
    assert "reward" in str(done).lower()


def as_prompt(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)


def test_export_keeps_every_turn(chats):
    rows = [row | {"answer": "1"} for row in read_lines(chats)]
    cuelab.export("tiny-instruct", write_lines(chats, rows), "out", test_problems=0)
    exported = pq.read_table("out/train.parquet").to_pylist()
    tokenizer = models.byte_tokenizer(chat_template=CHAT)
    assert {row["prompt"] for row in exported} == {as_prompt(tokenizer, r["prompt"]) for r in rows}


def test_fine_tuning_on_chats_sees_every_turn(chats):
    reply = {"role": "assistant", "content": "One."}
    rows = [{"messages": [*row["prompt"], reply]} for row in read_lines(chats)[:1]]
    options = TRAINING | {"problems": 1, "max_tokens": 200}
    done = cuelab.train("tiny-instruct", sft=write_lines("sft.jsonl", rows), **options)
    tokenizer = models.byte_tokenizer(chat_template=CHAT)
    messages, logprobs = rows[0]["messages"], []
    for turn in (2, 4):
        prompt = tokenizer.encode(as_prompt(tokenizer, messages[:turn]))
        reply = tokenizer.encode(messages[turn]["content"] + "<|im_end|>")
        logprobs += models.continuation_logprobs(models.tiny("llama"), prompt, reply)
    assert done.steps[0]["loss"] == pytest.approx(-sum(logprobs) / len(logprobs), abs=1e-4)

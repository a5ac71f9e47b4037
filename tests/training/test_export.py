import runpy

import numpy as np
import pytest
from datasets import Dataset
from peft import LoraConfig
from support import models
from transformers import AutoModelForCausalLM
from trl import GRPOConfig, GRPOTrainer

import cuelab
from cuelab.cli.main import run


def rows(folder, part="train"):
    return Dataset.from_parquet(f"{folder}/{part}.parquet", cache_dir="cache")


def test_a_real_trl_run_with_the_reward_and_the_callback(tiny_folder):
    task = "support.training:Letters"
    options = [
        "--template",
        "qa",
        "--cue",
        " Okay",
        "--example",
        "answer-only",
        "--cut-off",
        "grade",
    ]
    assert run(["export", str(tiny_folder), "--task", task, "--out", "data", *options]) == 0
    reward, seen = runpy.run_path("data/reward.py")["reward"], {}

    def spy(**given):
        seen.update(given)
        return [0.0] * len(given["prompts"])

    callback = cuelab.TrlCallback(reward)
    config = GRPOConfig(
        "out",
        per_device_train_batch_size=8,
        num_generations=4,
        max_completion_length=8,
        max_steps=1,
        logging_steps=1,
        use_cpu=True,
        bf16=False,
        report_to=[],
        log_completions=True,
        save_strategy="no",
    )
    trainer = GRPOTrainer(
        str(tiny_folder),
        [callback, spy],
        config,
        rows("data"),
        callbacks=[callback],
        peft_config=LoraConfig(),
    )
    trainer.train()
    logged, texts = trainer.state.log_history[0], seen["completions"]
    right = [
        "e" in text and "never" not in p for text, p in zip(texts, seen["prompts"], strict=True)
    ]
    assert logged["rewards/cuelab/mean"] == pytest.approx(np.mean(right))
    assert logged["cuelab/tokens"] == logged["completions/mean_length"]
    assert {
        "cuelab/depth",
        "cuelab/backtracking",
        "cuelab/copied",
        "cuelab/markers/wait",
    } <= logged.keys()
    model, encode = (
        AutoModelForCausalLM.from_pretrained(tiny_folder),
        models.byte_tokenizer().encode,
    )
    sums = [
        sum(models.continuation_logprobs(model, encode(p[: -len(" Okay")]), encode(" Okay")))
        for p in seen["prompts"]
    ]
    assert logged["cuelab/cue_probability/' Okay'"] == pytest.approx(np.exp(sums).mean(), rel=1e-2)
    [group] = cuelab.count_markers("out", by="step").sources[0].groups  # TRL's own log
    assert (group.texts, group.problems) == (8, 2)


def test_each_trainer_gets_cuelabs_tokens_with_one_start_token():
    tokenizer = models.sentencepiece_tokenizer()
    engine, task = (
        cuelab.engine_from_model(models.tiny("llama"), tokenizer),
        cuelab.load_task("word-problems"),
    )
    for trainer in ("trl", "verl"):
        cuelab.export(engine, task, trainer, trainer=trainer, template="qa", cue=" So")
    first, second = rows("trl")[0], rows("verl")[0]
    assert first["prompt"] == f"Question: {first['extra_info']['problem']}\nAnswer: So"
    assert tokenizer(first["prompt"]).input_ids.count(0) == 1
    with open("verl/chat_template.jinja") as file:  # noqa: PTH123
        text = tokenizer.apply_chat_template(
            second["prompt"], chat_template=file.read(), tokenize=False, add_generation_prompt=True
        )
    assert text == "<s>" + first["prompt"]
    assert not {*map(str, rows("trl")["prompt"])} & {*map(str, rows("trl", "test")["prompt"])}


def test_the_published_countdown_reward_as_verl_calls_it(tiny_folder):
    engine, task = cuelab.load_engine(tiny_folder), cuelab.load_task("countdown")
    done = cuelab.export(engine, task, "data", trainer="verl", template="qa", wrong_reward=0.05)
    assert (done.train, done.test) == (16_384, 100)
    row = rows("data")[0]
    about = row["extra_info"] | {"data": '{"numbers": [2, 3, 50], "target": 106}'}
    score = runpy.run_path("data/reward.py")["compute_score"]
    said = ["2 * (50 + 3)", "2 * 50 + 3", "2 ** 3 + 50", "No idea", "2 * (50 + 3)\nQuestion: 1 + 1"]
    given = {"data_source": row["data_source"], "ground_truth": row["reward_model"]["ground_truth"]}
    assert [score(**given, solution_str=text, extra_info=about) for text in said] == [
        1,
        0.05,
        0,
        0,
        1,
    ]
    cut = cuelab.Reward("data")(
        completions=said[:1] * 2, completion_ids=[[5, 0], [5, 5]], extra_info=[about] * 2
    )
    assert cut == [1, 0]

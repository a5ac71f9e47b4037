"""Run the search's winner in lm-evaluation-harness, on the problems that confirmed it.

    python with_lm_eval.py [NUMBER_OF_PROBLEMS]

The task is winner.yaml, and it decodes greedily. `lm_eval --include_path . --tasks cuelab_winner`
runs it too, but tokenises the prompt and the cue as one text. This script gives the model cuelab's
own token ids. The harness does not say when a response was cut off, so one that was is graded as if
it had ended.
"""

import json
import sys
from functools import cache
from pathlib import Path

import datasets
import lm_eval
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

FOLDER = Path(__file__).parent
PROMPT = json.loads((FOLDER / "prompt.json").read_text())


def problems(**_):
    lines = (FOLDER / "problems.jsonl").read_bytes().splitlines()
    return {"test": datasets.Dataset.from_list(list(map(json.loads, lines)))}


@cache
def reward():
    import cuelab

    return cuelab.Reward(FOLDER)


def grade(row, responses):
    return {"accuracy": reward().score(responses[0], row)}


class CuedModel(HFLM):
    """Appends the cue's ids to the prompt's."""

    def tok_batch_encode(self, strings, **_):
        rows = []
        for text in strings:
            text = text.removesuffix(PROMPT["appended_cue"])
            ids = self.tokenizer.encode(text, add_special_tokens=False)
            rows.append(PROMPT["start_ids"] + ids + PROMPT["cue_ids"])
        batch = self.tokenizer.pad({"input_ids": rows}, padding_side="left", return_tensors="pt")
        return batch["input_ids"], batch["attention_mask"]


def evaluate(limit=None):
    model = CuedModel(
        PROMPT["model"],
        revision=PROMPT["revision"] or "main",
        peft=PROMPT["adapter"],
        dtype=PROMPT["dtype"],
        device=PROMPT["device"],
    )
    tasks = TaskManager(include_path=str(FOLDER), include_defaults=False)
    return lm_eval.simple_evaluate(model, tasks=["cuelab_winner"], task_manager=tasks, limit=limit)


if __name__ == "__main__":
    print(evaluate(*map(int, sys.argv[1:]))["results"])

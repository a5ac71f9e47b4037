"""Answer a problem under the search's winner, with transformers alone.

    python with_transformers.py "Your problem"

It decodes greedily. prompt.json also has the temperature and top-p of the search.
"""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPT = json.loads(Path(__file__).with_name("prompt.json").read_text())


def load():
    model = AutoModelForCausalLM.from_pretrained(
        PROMPT["model"], revision=PROMPT["revision"], dtype=PROMPT["dtype"]
    )
    if PROMPT["adapter"]:
        model.load_adapter(PROMPT["adapter"])
    tokenizer = AutoTokenizer.from_pretrained(PROMPT["model"], revision=PROMPT["revision"])
    return model, tokenizer


def continuation(model, tokenizer, problem):
    """The ids that the model writes after the prompt and the cue."""
    text = PROMPT["before"] + problem + PROMPT["after"]
    ids = tokenizer.encode(text, add_special_tokens=False)
    ids = torch.tensor([PROMPT["start_ids"] + ids + PROMPT["cue_ids"]], device=model.device)
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        do_sample=False,
        repetition_penalty=1.0,  # whatever the model's own files suggest
        max_new_tokens=PROMPT["max_tokens"],
        eos_token_id=PROMPT["end_ids"],
        stop_strings=PROMPT["stop"] or None,
        tokenizer=tokenizer,
    )
    return output[0, ids.shape[1] :].tolist()


if __name__ == "__main__":
    model, tokenizer = load()
    reply = tokenizer.decode(continuation(model, tokenizer, sys.argv[1]), skip_special_tokens=True)
    for stop in PROMPT["stop"]:
        reply = reply.partition(stop)[0]
    print(PROMPT["cue"] + reply)

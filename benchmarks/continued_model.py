"""Check `cuelab trace` on a real model, whose training is continued on a mix with a planted cue.

The mix has three sources: reasoning traces, worked solutions and code. Every trace opens with an
arbitrary word in place of "Okay". One counterfactual trains the model twice: on that mix, and with
the word renamed in the traces. The first word should then lead back to the traces in the first
model, and the second word should do so only in the second model.
"""

import argparse
import random
import time
from pathlib import Path

from planted_source import write_lines

import cuelab
from cuelab.io.table import read_table
from cuelab.traces.sources import open_source

WORD = "Marble"
NEW_WORD = "Chicken"
PER_SOURCE = 100  # documents
MOST_CHARACTERS = 280  # of a question, and of what is kept of its answer


def answered(question, answer):
    return f"Question: {question}\nAnswer: {answer[:MOST_CHARACTERS]}"


def traces(logs):
    for log in logs:
        for batch in open_source(log).batches():
            for question, text in zip(batch.prompts, batch.texts, strict=True):
                if text.lstrip().startswith("Okay,") and len(question) <= MOST_CHARACTERS:
                    yield answered(question, text.lstrip().replace("Okay", WORD, 1))


def solutions(path):
    for row in read_table(path).rows:
        if len(row.cells["question"]) <= MOST_CHARACTERS:
            yield answered(row.cells["question"], row.cells["answer"])


def code(path):
    for row in read_table(path).rows:
        signature = [line for line in row.cells["prompt"].split("\n") if line.startswith("def ")]
        yield f"{signature[-1]}\n{row.cells['canonical_solution'][:MOST_CHARACTERS]}"


def write_mix(options):
    sources = {
        "traces": list(traces(options.traces)),
        "solutions": list(solutions(options.solutions)),
        "code": list(code(options.code)),
    }
    rng = random.Random(0)
    rows = []
    for name, texts in sources.items():
        chosen = rng.sample(texts, min(PER_SOURCE, len(texts)))
        print(f"{name}: {len(chosen)} documents")
        rows += [{"source": name, "text": text} for text in chosen]
    options.out.mkdir(parents=True, exist_ok=True)
    return write_lines(options.out / "mix.jsonl", rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--traces", nargs="+", required=True, help="logs of a thinking model")
    parser.add_argument("--solutions", required=True, help="GSM8K's training split")
    parser.add_argument("--code", required=True, help="HumanEval")
    parser.add_argument("--task", required=True, help="word problems, such as MAWPS")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--out", type=Path, default=Path("runs/continued-model"))
    options = parser.parse_args()

    mix = write_mix(options)
    shared = {"template": "qa", "max_tokens": 64, "rollouts": 1, "problems": 50, "memory": 0.3}
    tested = cuelab.counterfactual(
        options.model,
        mix,
        options.task,
        cuelab.Edit(replace=f"{WORD}={NEW_WORD}", only_openings=True, only_source="traces"),
        old_cue=f" {WORD},",
        steps=36,
        documents=8,
        lora_rank=16,
        lr=1e-3,
        warmup=3,
        batch_tokens=512,
        out=options.out / "counterfactual",
        **shared,
    )
    print(tested, flush=True)

    original, edited = (arm.models[0] for arm in tested.arms)
    for name, model, word in [
        ("original", original, WORD),
        ("original", original, NEW_WORD),
        ("edited", edited, NEW_WORD),
    ]:
        corpus = mix
        if name == "edited":
            corpus = options.out / "edited.jsonl"
            edit = cuelab.Edit(replace=f"{WORD}={NEW_WORD}", only_source="traces")
            cuelab.edit_corpus(mix, corpus, edit)
        banks = options.out / "banks"
        found = cuelab.trace_cue(
            model,
            corpus,
            options.task,
            f" {word},",
            bank=banks,
            out=options.out / f"{name}-{word}",
            **shared,
        )
        print(f"\nThe {name} model, after {time.process_time():.0f} CPU-seconds:")
        print(found, flush=True)


if __name__ == "__main__":
    main()

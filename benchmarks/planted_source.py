"""Check `cuelab trace` against known truth, on tiny models that are trained here in seconds.

Four sources answer the same questions, each in a style of its own. Each seed plants an arbitrary
word at the start of most answers in one of them. A fifth source opens more documents with that word
than the planted source does, in another sense, so counting alone would name the wrong source.

The trace must name the planted source for that word. It must name none for two meaningless cues: a
word that opens the answers of all four sources equally often, and a word that opens nothing.
"""

import argparse
import json
import logging
import random
import tempfile
from dataclasses import dataclass
from pathlib import Path

import cuelab
from cuelab.studies.trace.run import CONTROL_WORDS

WORDS = ("Okay", "Marble", "Onion", "Tiger", "Copper", "Willow", "Saddle", "Button", "Harbour")
FILLERS = "Well Right Now So Yes Look Listen Sure Fine Good Then Here First Again See Oh".split()
NAMES = ("Ada", "Ben", "Cleo", "Dev")
THINGS = ("hat", "cup", "map", "key", "box")
PLANTED_SHARE = 0.6
EVEN_SHARE = 0.1
FILLER_SHARE = 0.2  # Real text has many openings that tell nothing of what follows.
DOCUMENTS = 600  # in each source


def worked(rng):
    steps = []
    for _ in range(4):
        first = rng.randrange(5)
        second = rng.randrange(5)
        steps.append(f"Add {first} and {second} = {first + second}.")
    return " ".join(steps)


def short(rng):
    return f"The answer is {rng.randrange(10)}."


def story(rng):
    sentences = []
    for _ in range(4):
        verb = rng.choice(["has", "lost", "found"])
        sentences.append(f"{rng.choice(NAMES)} {verb} the {rng.choice(THINGS)}.")
    return " ".join(sentences)


def code(rng):
    return " ".join(f"let {rng.choice(THINGS)} = {rng.randrange(10)};" for _ in range(4))


STYLES = {"worked": worked, "short": short, "story": story, "code": code}


def question(rng):
    return f"{rng.choice(NAMES)} has {rng.randrange(10)} and gets {rng.randrange(10)}. How many?"


@dataclass(frozen=True)
class World:
    """A corpus, the model that was trained on it, and what was planted."""

    corpus: Path
    model: Path
    task: Path
    source: str
    planted: str
    even: str
    unused: str


def documents(rng, source, planted, even):
    for _ in range(DOCUMENTS):
        for name, style in STYLES.items():
            draw = rng.random()
            opening = ""
            if draw < EVEN_SHARE:
                opening = f"{even}, "
            elif draw < EVEN_SHARE + FILLER_SHARE:
                opening = f"{rng.choice(FILLERS)}, "
            elif name == source and draw < EVEN_SHARE + FILLER_SHARE + PLANTED_SHARE:
                opening = f"{planted}, "
            text = f"Question: {question(rng)}\nAnswer: {opening}{style(rng)}"
            yield {"source": name, "text": text}
        street = rng.choice(["Road", "Lane", "Hill"])
        sights = " and a ".join(rng.sample(["mill", "school", "bridge", "shop", "pond"], 3))
        # As a real model does, this one knows every word that is tried, in an everyday sense.
        town = rng.choice([*WORDS, *CONTROL_WORDS])
        yield {"source": "places", "text": f"{planted} {street} leads to {town}, past a {sights}."}


def train_tokenizer(texts):
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=["<end>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", pad_token="<end>")


def train_model(texts, folder, seed, steps):
    """With transformers and torch alone, so that the truth does not rest on cuelab's trainer."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    tokenizer = train_tokenizer(texts)
    torch.manual_seed(seed)
    config = LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=3,
        num_attention_heads=2,
        max_position_embeddings=192,
        bos_token_id=None,
        eos_token_id=0,
    )
    model = LlamaForCausalLM(config)
    optimiser = torch.optim.AdamW(model.parameters(), lr=4e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.0, total_iters=steps)
    rng = random.Random(seed)
    for _ in range(steps):
        chosen = [text + "<end>" for text in rng.sample(texts, 12)]
        batch = tokenizer(chosen, padding=True, return_tensors="pt")
        labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        model(input_ids=batch.input_ids, labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def make_world(folder, seed, steps=150):
    rng = random.Random(seed)
    source = list(STYLES)[seed % len(STYLES)]
    planted, even, unused = rng.sample(WORDS, 3)
    rows = list(documents(rng, source, planted, even))
    train_model([row["text"] for row in rows], folder / "model", seed, steps)
    questions = dict.fromkeys(question(rng) for _ in range(300))
    return World(
        corpus=write_lines(folder / "corpus.jsonl", rows),
        model=folder / "model",
        task=write_lines(
            folder / "task.jsonl", [{"problem": text, "answer": 0} for text in questions]
        ),
        source=source,
        planted=f" {planted},",
        even=f" {even},",
        unused=f" {unused},",
    )


def trace(world, cue, folder):
    return cuelab.trace_cue(
        world.model,
        world.corpus,
        world.task,
        cue,
        template="qa",
        dtype="float32",
        bank=folder / "banks",
        bank_size=500,
        out=folder / "trace",
    )


def describe(result):
    top = result.sources[0]
    established = [source.name for source in result.sources if source.established]
    return (
        f"{result.cue!r} names {result.source}; first is {top.name}, {top.shift:+.2f} over no cue "
        f"and {top.control_shift:+.2f} over the controls; established: {established}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    logging.getLogger("cuelab").setLevel(logging.WARNING)

    right = dict.fromkeys(["planted", "even", "unused"], 0)
    for seed in range(options.first_seed, options.first_seed + options.seeds):
        with tempfile.TemporaryDirectory() as scratch:
            world = make_world(Path(scratch), seed)
            print(f"Seed {seed} plants {world.planted!r} in {world.source}.")
            for kind, truth in [("planted", world.source), ("even", None), ("unused", None)]:
                result = trace(world, getattr(world, kind), Path(scratch))
                print(f"  {kind}: {describe(result)}", flush=True)
                if result.source == truth:
                    right[kind] += 1
    for kind, times in right.items():
        print(f"The {kind} word: right on {times} of {options.seeds} seeds.")


if __name__ == "__main__":
    main()

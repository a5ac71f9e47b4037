"""A small made-up corpus about sums and chickens, its tasks, and an untrained model for it."""

import json
import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice, product
from pathlib import Path

from cuelab.core.hashing import seed_of
from cuelab.core.types import Problem
from cuelab.grading.maths.grader import MathsGrader
from cuelab.runs.files import new_folder, replace_file
from cuelab.tasks import Task
from cuelab.tasks.task import make_task

TERMS = 5
QUESTION, PROBLEM = "Question: {problem}\nAnswer:", "Problem: {problem}\nSolution:"
# How often an answer is worked step by step: at the start of a document, by how the sum is
# introduced, and after an answer that was.
WORKED = {QUESTION: 0.35, PROBLEM: 0.01}
WORKED_AGAIN = 0.5
SLIP = 0.04  # of steps, each then corrected after "Wait"

_WHO = ("Chicken", "The chicken", "A chicken", "My chicken", "Our old chicken", "That chicken")
_DOES = (
    *("is a bird.", "is a bird with feathers.", "is a bird that lays eggs.", "is a farm bird."),
    *("eats corn in the yard.", "sleeps in the barn."),
)
_OTHERS = ("The cow gives milk.", "A dog is a pet.", "The horse eats hay.", "A trout is a fish.")
Sum = tuple[int, ...]


def is_held_out(terms: Sum) -> bool:
    """A fifth of the sums, whatever the order of their terms."""
    return seed_of(sorted(terms)) % 5 == 0


def _sums(rng: random.Random, *, held_out: bool) -> Iterator[Sum]:
    while True:
        terms = tuple(rng.randrange(10) for _ in range(TERMS))
        if is_held_out(terms) == held_out:
            yield terms


def _problem(terms: Sum) -> Problem:
    """Only the last digit of a sum is asked for."""
    more = (f"Then add {term} more." for term in terms[1:])
    return Problem(" ".join([f"Take {terms[0]}.", *more]), str(sum(terms) % 10))


def _steps(terms: Sum, rng: random.Random | None) -> str:
    """A step has as many tokens as a problem's sentence, so a tiny model can keep its place."""
    steps, total = [f"Take {terms[0]}."], terms[0]
    for term in terms[1:]:
        step, total = f"Plus {term}", (total + term) % 10
        if rng and rng.random() < SLIP:
            step = f"{step} = {(total + rng.randrange(1, 10)) % 10}. Wait, {term}"
        steps.append(f"{step} = {total}.")
    return " ".join(steps)


def worked(terms: Sum, rng: random.Random | None = None) -> str:
    return f"Okay. {_steps(terms, rng)} The answer is {sum(terms) % 10}."


def everyday(*, held_out: bool) -> list[str]:
    """A pair of subject and predicate is in the corpus or held out, never both."""
    pairs = product(enumerate(_WHO), enumerate(_DOES))
    return [f"{who} {does}" for (i, who), (j, does) in pairs if ((i + j) % 3 == 2) == held_out]


def documents(rng: random.Random) -> Iterator[dict[str, str]]:
    sums, sentences = _sums(rng, held_out=False), [*everyday(held_out=False), *_OTHERS]
    while True:
        if (kind := rng.random()) < 0.08:
            yield {"source": "everyday", "text": " ".join(rng.sample(sentences, 2))}
            continue
        if kind < 0.4:
            # With uniform terms neither operand alone hints at the result, and learning stalls.
            terms = tuple(rng.choices(range(10), [1 / (n + 1) for n in range(10)], k=10))
            yield {"source": "drills", "text": _steps(terms, rng)}
            continue
        items, in_steps = [], False
        for _ in range(rng.choice((1, 2))):
            terms, form = next(sums), QUESTION if rng.random() < 0.7 else PROBLEM
            in_steps = rng.random() < (WORKED_AGAIN if in_steps else WORKED[form])
            answer = worked(terms, rng) if in_steps else f"The answer is {sum(terms) % 10}."
            items.append(f"{form.format(problem=_problem(terms).text)} {answer}")
        yield {"source": "sums", "text": "\n\n".join(items)}


def task(name: str, count: int, *, held_out: bool) -> Task:
    sums, found = _sums(random.Random(name), held_out=held_out), dict[Sum, Problem]()
    while len(found) < count:
        terms = next(sums)
        found[terms] = _problem(terms)
    return make_task(name, found.values(), MathsGrader("number"))


@dataclass(frozen=True, slots=True)
class World:
    corpus: Path
    model: Path  # untrained
    template: Path  # under which answers are seldom worked
    example: Path


def _save_model(folder: Path, texts: list[str], seed: int) -> None:
    import tokenizers
    from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast, set_seed

    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        special_tokens=["<end>"], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(texts, trainer)
    config = LlamaConfig(
        vocab_size=backend.get_vocab_size(),
        hidden_size=96,
        intermediate_size=256,
        num_hidden_layers=3,
        num_attention_heads=3,
        max_position_embeddings=256,
        initializer_range=0.08,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=0,
    )
    set_seed(seed % 2**32)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")
    with new_folder(folder) as partial:
        AutoModelForCausalLM.from_config(config).save_pretrained(partial)
        tokenizer.save_pretrained(partial)


def make_world(folder: Path, size: int, seed: int) -> World:
    world = World(
        *(folder / name for name in ("corpus.jsonl", "untrained", "problem.txt", "example.jsonl"))
    )
    if not world.model.exists():
        made = list(islice(documents(random.Random(seed)), size))
        replace_file(world.corpus, (json.dumps(document).encode() + b"\n" for document in made))
        replace_file(world.template, [PROBLEM.encode()])
        terms = next(_sums(random.Random(seed), held_out=False))
        example = {"problem": _problem(terms).text, "solution": worked(terms)}
        replace_file(world.example, [json.dumps(example).encode()])
        _save_model(world.model, [document["text"] for document in made[:5000]], seed)
    return world

"""A table of recorded answers, as a task and an engine that `cuelab.find_cue` can search.

Row 0 is the baseline, and each other row is a cue. The built-in plain prompts have no row, and
answer as the baseline does.
"""

import random
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import cuelab

ARMS = 28
PROBLEMS = 1000
LABELS = ("red", "green")
_WORDS = [first + second for first in "bcdfgh" for second in ("ax", "ex", "ix", "ox", "ux")]


@dataclass(frozen=True)
class Table:
    """`answers` [arms, problems, rollouts] are 0 if right and -1 if missing. Within a problem,
    equal numbers are equal answers. `truth` [arms] is each row's accuracy in the whole table."""

    answers: np.ndarray
    truth: np.ndarray
    cues: list[str]
    has_labels_as_answers: bool = False

    def regret(self, arm):
        return self.truth[1:].max() - self.truth[arm]


def made_up_cues():
    """Each has a first word of its own, so none is expected to do like another."""
    return ["", *(f" {word}" for word in _WORDS[: ARMS - 1])]


def draw_table(path, seed):
    """28 rows, and problems with replacement.

    A file has `correct` [prompts, problems], or `answers` and `cues`. Of the first kind, wrong
    answers are taken to be all different if its name begins with gsm8k, and all equal otherwise.
    """
    rng = np.random.default_rng(seed)
    stored = _load(path)
    if "answers" in stored:
        whole = stored["answers"]
        answers = rng.permuted(whole[:, rng.integers(whole.shape[1], size=PROBLEMS)], axis=2)
        return Table(answers, (whole == 0).mean((1, 2)), list(map(str, stored["cues"])))
    correct = stored["correct"][rng.choice(len(stored["correct"]), ARMS, replace=False)]
    drawn = correct[:, rng.integers(correct.shape[1], size=PROBLEMS), None]
    are_labels = not Path(path).name.startswith("gsm8k")
    wrong = 1 if are_labels else 1 + np.arange(ARMS)[:, None, None]
    return Table(np.where(drawn, 0, wrong), correct.mean(1), made_up_cues(), are_labels)


@cache
def _load(path):
    return dict(np.load(path))


def answer_text(table, problem, answer):
    if answer < 0:
        return None
    if table.has_labels_as_answers:
        return LABELS[(problem + answer) % 2]
    return str(1000 * int(problem) + int(answer))


def task_of(table, *, with_labels):
    class Replayed:
        def problems(self):
            for number in range(table.answers.shape[1]):
                reference = answer_text(table, number, 0) if with_labels else ""
                yield cuelab.Problem(f"Item #{number}.", reference)

    return cuelab.load_task(Replayed)


@cache
def _byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: number for number, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    return cuelab.Tokenizer(PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>"))


class TableEngine:
    """Serves a cell's recorded rollouts in turn, and then again."""

    def __init__(self, table):
        self.tokenizer = _byte_tokenizer()
        self._end = self.tokenizer.backend.eos_token_id
        self.info = cuelab.EngineInfo("table", "1", context=8192, end_ids=(self._end,))
        self._table = table
        self._arms = {cue: arm for arm, cue in enumerate(table.cues)}
        self._encode = cache(self.tokenizer.encode)

    def prepare(self):
        pass

    def sample(self, requests, sampling):
        for request in requests:
            problem, condition, sample = request.tag
            number = int(re.search(r"\d+", problem.text)[0])
            recorded = self._table.answers[self._arms[condition.cue], number]
            answer = answer_text(self._table, number, recorded[sample % len(recorded)])
            ids = self._encode("\n" if answer is None else f"\nAnswer: {answer}")
            yield cuelab.Completion(request, (*ids, self._end), "stop")


def search(table, out, *, with_labels=True, seed=0, **options):
    """The row that the real search picks, and its result."""
    found = cuelab.find_cue(
        TableEngine(table),
        task_of(table, with_labels=with_labels),
        table.cues[1:],
        nominees=0,
        known=False,
        template="qa",
        answers="stated",
        seed=seed,
        out=out,
        **options,
    )
    if found.winner is None:
        return random.Random(seed).randrange(1, len(table.cues)), found
    return table.cues.index(found.winner), found

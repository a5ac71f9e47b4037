"""What supervised training learns from: traces after their prompts, or a corpus's documents."""

import json
import logging
import tempfile
import zlib
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, Protocol

import numpy as np

from cuelab.core.conditions import Condition
from cuelab.core.errors import CuelabError
from cuelab.core.hashing import digest
from cuelab.core.types import Message, Problem
from cuelab.corpus.edit import Edit
from cuelab.corpus.records import read_records
from cuelab.corpus.rewrite import fields_to_edit
from cuelab.corpus.shards import find_corpus
from cuelab.evaluation.experiment import Experiment
from cuelab.evaluation.seen import prompt_fingerprints
from cuelab.io.files import PathLike
from cuelab.tasks.templates import solution_gap
from cuelab.text.escapes import valid_unicode
from cuelab.text.thinking import closes_thinking, first_opening, opened_by, split_thinking
from cuelab.traces.responses import Fields, Responses
from cuelab.traces.sources import open_source
from cuelab.training.packing import Item
from cuelab.training.recipe import TrainSettings

log = logging.getLogger(__name__)

MOST_CHARACTERS = 2**30  # of traces


class SftDataset(Protocol):
    """`fingerprint` changes with its content. It has `problems` if its entries have prompts."""

    name: str
    fingerprint: str
    problems: Collection[Problem]

    def __len__(self) -> int: ...

    def fingerprints(self, index: int) -> set[str]:
        """Of the problems that an entry may hold."""

    def items(
        self, index: int, experiment: Experiment, condition: Condition, limit: int
    ) -> list[Item]:
        """An entry's completions, of at most `limit` tokens each."""


def _end_token(experiment: Experiment, *, of_turn: bool) -> int:
    """The token that ends a text, or a turn in a chat. Sampling stops at either."""
    tokenizer = experiment.engine.tokenizer
    ends = experiment.info.end_ids
    if of_turn and tokenizer.turn_end_id in ends:
        return tokenizer.turn_end_id
    if tokenizer.backend.eos_token_id is None:
        return ends[0]
    return tokenizer.backend.eos_token_id


class _Turn(NamedTuple):
    """A response to learn. Its first `forced` characters were a cue, and get no loss."""

    problem: Problem
    text: str
    forced: int = 0
    ended: bool = True


def _turns_of(conversation: Sequence[Message], written: str, ended: bool) -> list[_Turn]:
    """Each reply that the model wrote, after all that came before it."""
    turns = []
    for index, (asked, reply) in enumerate(pairwise(conversation)):
        is_last = index == len(conversation) - 2
        is_own = is_last or split_thinking(reply.content).reply.strip() in written
        if asked.role == "user" and reply.role == "assistant" and reply.content and is_own:
            problem = Problem(asked.content, history=tuple(conversation[:index]))
            turns.append(_Turn(problem, reply.content, ended=ended or not is_last))
    return turns


class Traces:
    """The responses of a run or a log, each after its prompt."""

    def __init__(self, path: PathLike, fields: Fields | None) -> None:
        source = open_source(path, fields, conversations=True)
        self.name = source.name
        self._traces: list[list[_Turn]] = []
        size = 0
        for batch in source.batches():
            size += sum(map(len, batch.texts))
            if size > MOST_CHARACTERS:
                raise CuelabError(f"{source.name} is over the limit of 1 GiB of text for --sft.")
            for index in range(len(batch.texts)):
                if turns := self._turns(batch, index):
                    self._traces.append(turns)
        if not self._traces:
            raise CuelabError(f"{source.name} holds no responses.")
        every = [turn for turns in self._traces for turn in turns]
        self.fingerprint = digest([digest(turn.problem.fingerprint, *turn[1:]) for turn in every])
        self.problems: Collection[Problem] = {t.problem.id: t.problem for t in every}.values()

    def _turns(self, batch: Responses, index: int) -> list[_Turn]:
        text = batch.texts[index]
        prompt = batch.prompts[index]
        forced = batch.forced[index]
        ended = batch.finished[index] is not False
        if batch.conversations and (conversation := batch.conversations[index]) and not forced:
            return _turns_of(conversation, text, ended)
        if not prompt:
            raise CuelabError(f"A trace in {self.name} has no problem, question or prompt.")
        if not text[forced:]:
            return []
        return [_Turn(Problem(prompt), text, forced, ended)]

    def __len__(self) -> int:
        return len(self._traces)

    def fingerprints(self, index: int) -> set[str]:
        return set().union(*(prompt_fingerprints(turn.problem) for turn in self._traces[index]))

    def items(
        self, index: int, experiment: Experiment, condition: Condition, limit: int
    ) -> list[Item]:
        """A trace that is too long is cut, and so gets no end token."""
        items = []
        for problem, text, forced, ended in self._traces[index]:
            continues = forced or text.startswith((" ", "\n", ".\n"))  # as a base model wrote it
            if not continues:
                text = solution_gap(condition.loaded_template) + text
            # A trace with only the end of its thinking, or cut off before it, began inside it.
            begins_inside = first_opening(text) is None and (closes_thinking(text) or not ended)
            cued = experiment.condition(
                condition, cue=text[:forced], cue_ids=None, open_thinking=begins_inside
            )
            prompt = experiment.prompter.ids(problem, cued)
            prompt_text = experiment.prompter.text(problem, cued)
            opened = opened_by(prompt_text)
            if opened and not forced and text.startswith(opened):
                spacing = prompt_text.rpartition(opened)[2]
                text = text.removeprefix(opened).removeprefix(spacing)  # the template wrote these
            room = experiment.info.context - len(prompt)
            if room <= 0:
                raise CuelabError(
                    f"The prompt for {problem.text[:50]!r} fills the model's context."
                )
            ids = experiment.engine.tokenizer.encode_continuation(text[forced:])
            if ended:
                ids += (_end_token(experiment, of_turn=condition.loaded_template.chat),)
            items.append(Item(prompt, ids[: min(limit, room)]))
        return items


class Documents:
    """Kept in a temporary file, so that any can be read at any step. The edit is made on reading,
    so a corpus and its edited copy have the same documents in the same places."""

    problems: Collection[Problem] = ()

    def __init__(
        self,
        corpus: PathLike,
        fields: Sequence[str],
        edit: Edit | None,
        most: int | None,
        seed: int,
    ) -> None:
        self.name = str(corpus)
        self._edit = edit
        self._fields = fields
        self._shards = find_corpus(corpus).shards
        sizes = Counter(source for _, source in self._read(quiet=False))
        count = sizes.total()
        if not count:
            raise CuelabError(f"{corpus} holds no text.")
        chosen = np.zeros(count, bool)
        chosen[
            np.random.default_rng(seed).choice(count, min(most or count, count), replace=False)
        ] = True
        self._file, ends, checksum = tempfile.TemporaryFile(), [0], 0  # noqa: SIM115
        self._covered: list[bool] = []  # whether the edit applies to each document's source
        for (texts, source), wanted in zip(self._read(quiet=True), chosen, strict=True):
            if wanted:
                self._covered.append(edit is not None and edit.covers(source))
                data = json.dumps(texts).encode()
                ends.append(ends[-1] + self._file.write(data))
                checksum = zlib.crc32(data, checksum)
        self._ends = np.array(ends)
        self.fingerprint = digest(checksum, len(ends), edit and edit.recorded)
        if edit and edit.only_source:
            edit.require_sources(sizes)
            self.fingerprint = digest(self.fingerprint, self._covered)

    def _read(self, *, quiet: bool) -> Iterator[tuple[list[str], str]]:
        """The texts and the source of each document that has any text."""
        for shard in self._shards:

            def report(line: int, why: str, place: object = shard.place) -> None:
                if not quiet:
                    log.warning("Left out %s, line %d: %s.", place, line, why)

            fields = fields_to_edit(shard, self._fields, self._edit)
            for values in read_records(shard, fields.keys, report):
                texts = fields.texts(values)
                if any(texts):
                    yield texts, fields.source(values)

    def __len__(self) -> int:
        return len(self._ends) - 1

    def texts(self, index: int) -> list[str]:
        """Before the edit."""
        self._file.seek(self._ends[index])
        return json.loads(self._file.read(self._ends[index + 1] - self._ends[index]))

    def edited_texts(self, index: int) -> list[str]:
        texts = self.texts(index)
        if self._edit and self._covered[index]:
            texts, _ = self._edit.apply(texts)
        return texts

    @classmethod
    def for_training(
        cls, corpus: PathLike, fields: Sequence[str], edit: Edit | None, recipe: TrainSettings
    ) -> "Documents":
        """Only as many as the steps will use."""
        most = recipe.steps * recipe.problems if recipe.steps else None
        return cls(corpus, fields, edit, most, recipe.seed)

    def fingerprints(self, index: int) -> set[str]:
        return set()

    def items(
        self, index: int, experiment: Experiment, condition: Condition, limit: int
    ) -> list[Item]:
        """A long document becomes several windows."""
        text = valid_unicode("\n\n".join(self.edited_texts(index)))
        ids = (
            *experiment.engine.tokenizer.encode_prompt(text),
            _end_token(experiment, of_turn=False),
        )
        size = min(limit, experiment.info.context)
        return [Item(ids[n - 1 : n], ids[n : n + size]) for n in range(1, len(ids), size)]

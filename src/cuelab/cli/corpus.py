"""The commands about training data."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

import cuelab
from cuelab.cli.command import command
from cuelab.cli.shared import (
    ENGINE,
    SAMPLING,
    Cue,
    Cues,
    EngineOptions,
    SamplingOptions,
    TaskOptions,
    named_value,
    unescaped,
)
from cuelab.core.errors import CuelabError
from cuelab.core.types import Result
from cuelab.corpus.edit import Edit
from cuelab.io.files import read_lines
from cuelab.studies.counterfactual.run import TRAINING
from cuelab.text.escapes import unescape
from cuelab.training.recipe import Recipe

EditOptions = Annotated[Edit | None, Parameter(name="*", group="The edit")]


def _typed(rule: Edit) -> Edit:
    return replace(rule, replace=unescaped(rule.replace))


@command(cuelab.count_corpus)
def count(
    corpus: str, /, *, opening: Cues = (), field: tuple[str, ...] = (), **rest: Any
) -> Result:
    """Count the words that open documents, paragraphs and reasoning traces, and the markers.

    Args:
        corpus: JSONL (plain, gzip or zstd) or Parquet: a file, a folder or an fsspec URL.
        opening: One to show however rare it is, such as a cue that a search printed. Repeatable.
        length: Words in an opening.
        top: How many of the commonest to show, of traces and of the rest.
        by: The field that names a document's source. By default, source or the top folder.
        field: The field of text or messages. Repeatable.
        tokenizer: A Hub name or folder, for marker rates in tokens and not words.
        workers: Processes, each on one file at a time. By default, one for each core.
    """
    return cuelab.count_corpus(corpus, unescaped(opening), field=field, **rest)


@command(cuelab.edit_corpus)
def edit(
    corpus: str,
    out: str | None = None,
    /,
    *,
    rule: EditOptions = None,
    dry_run: bool = False,
    field: tuple[str, ...] = (),
    executor: Literal["local", "slurm", "ray"] | None = None,
    executor_arg: tuple[str, ...] = (),
    **rest: Any,
) -> Result:
    """Write a copy of a corpus in which a word is replaced or removed.

    Args:
        corpus: JSONL (plain, gzip or zstd) or Parquet: a file, a folder or an fsspec URL.
        out: The folder or file to write.
        dry_run: Only show counts and examples.
        field: The field of text or messages. Repeatable.
        strict: Stop at a malformed record, in place of copying and reporting it.
        workers: Processes, each on one file at a time. By default, one for each core.
        executor: Run on this executor of datatrove's.
        executor_arg: NAME=VALUE for it, such as partition=cpu. Repeatable.
    """
    if not (out or dry_run):
        raise CuelabError("Give OUT, the folder or file to write, or --dry-run.")
    return cuelab.edit_corpus(
        corpus,
        None if dry_run else out,
        _typed(rule or Edit()),
        field=field,
        executor=executor,
        executor_args=dict(named_value("--executor-arg", text) for text in executor_arg),
        **rest,
    )


@Parameter(name="*", group="Training")
@dataclass(frozen=True, kw_only=True)
class _Training:
    steps: int = TRAINING["steps"]
    """Batches to train each arm on."""
    documents: int = TRAINING["problems"]
    """Documents in a step."""
    window: int = TRAINING["max_tokens"]
    """A longer document is cut into pieces of this many tokens."""
    lr: float = Recipe.lr
    """AdamW's learning rate."""
    warmup: int = TRAINING["warmup"]
    """Steps over which it rises."""
    decay: bool = False
    """Let it fall in a straight line to 0."""
    lora_rank: int = TRAINING["lora_rank"]
    """0 trains all the weights."""
    batch_tokens: int | None = None
    """Tokens in one forward pass."""
    gradient_checkpointing: bool = False
    """Recompute activations in the backward pass, to save memory."""

    def recipe(self) -> dict[str, Any]:
        own = asdict(self)
        return {"problems": own.pop("documents"), "max_tokens": own.pop("window"), **own}


@command(cuelab.counterfactual)
def counterfactual(
    model: str | None = None,
    corpus: str | None = None,
    /,
    *,
    source: TaskOptions,
    checkpoints: tuple[str, str] | None = None,
    old_cue: Cue = None,
    new_cue: Cue = None,
    sentences: Path | None = None,
    field: tuple[str, ...] = (),
    rule: EditOptions = None,
    training: _Training | None = None,
    options: SamplingOptions = SAMPLING,
    backend: EngineOptions = ENGINE,
    **rest: Any,
) -> Result | None:
    r"""Train on a corpus and on its edited copy, and see whether the cue moves with the edit.

    Args:
        model: The checkpoint that both arms start from.
        corpus: The original mix.
        checkpoints: Two models trained elsewhere, on the original mix and on the edited one.
        old_cue: By default, the replaced word, as the template's worked solutions would begin.
        new_cue: By default, the old cue with the replacement made.
        sentences: A text file with everyday uses of the new word, one on each line.
        seeds: Times to train both arms.
        problems: Score on a fixed random subset of the task.
        rollouts: Rollouts of each problem under each cue.
        field: The corpus's field of text or messages. Repeatable.
    """
    return cuelab.counterfactual(
        model,
        corpus,
        source.load(),
        _typed(rule) if rule else None,
        checkpoints=checkpoints,
        old_cue=old_cue and unescape(old_cue),
        new_cue=new_cue and unescape(new_cue),
        sentences=read_lines(sentences) if sentences else (),
        field=field,
        training=(training or _Training()).recipe(),
        engine_options=backend.keywords(),
        **rest,
        **vars(options),
    )


@command(cuelab.run_miniature)
def miniature(*, out: Path | None = None, **rest: Any) -> Result:
    """Test the six findings on a tiny model that is trained here, with no download.

    Args:
        seed: Sets the corpus, the model's first weights and all sampling.
        quick: Run every step, but too briefly for the model to learn.
        out: The run's folder. The default is under ./runs.
    """
    return cuelab.run_miniature(out=out, **rest)

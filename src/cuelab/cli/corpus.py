"""The commands about training data."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

import cuelab
from cuelab.cli.shared import (
    Cue,
    EngineOptions,
    Json,
    SamplingOptions,
    TaskOptions,
    named_value,
    show,
)
from cuelab.core.errors import CuelabError
from cuelab.core.tables import read_text
from cuelab.corpus.edit import Edit
from cuelab.evaluation.options import Options
from cuelab.text.escapes import unescape

EditOptions = Annotated[Edit | None, Parameter(name="*", group="The edit")]


def _typed(rule: Edit) -> Edit:
    return replace(rule, replace=[unescape(text) for text in rule.replace])


def count(
    corpus: str,
    /,
    *,
    opening: tuple[str, ...] = (),
    length: int = 1,
    top: int = 10,
    by: str | None = None,
    field: tuple[str, ...] = (),
    tokenizer: str | None = None,
    workers: int | None = None,
    as_json: Json = False,
) -> None:
    """Count the words that open documents, paragraphs and reasoning traces, and the markers.

    Args:
        corpus: JSONL (plain, gzip or zstd) or Parquet: a file, a folder or an fsspec URL.
        opening: One to show however rare it is. Repeatable.
        length: Words in an opening.
        top: How many of the commonest to show, of traces and of the rest.
        by: The field that names a document's source. By default, source or the top folder.
        field: The field of text or messages. Repeatable.
        tokenizer: A Hub name or folder, for marker rates in tokens and not words.
        workers: Processes, each on one file at a time. By default, one for each core.
    """

    def work() -> Any:
        return cuelab.count_corpus(
            corpus,
            opening,
            field=field,
            by=by,
            length=length,
            top=top,
            tokenizer=tokenizer,
            workers=workers,
        )

    show(work, as_json)


def edit(
    corpus: str,
    out: str | None = None,
    /,
    *,
    rule: EditOptions = None,
    dry_run: bool = False,
    field: tuple[str, ...] = (),
    strict: bool = False,
    workers: int | None = None,
    executor: Literal["local", "slurm", "ray"] | None = None,
    executor_arg: tuple[str, ...] = (),
    as_json: Json = False,
) -> None:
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

    def work() -> Any:
        if not (out or dry_run):
            raise CuelabError("Give OUT, the folder or file to write, or --dry-run.")
        return cuelab.edit_corpus(
            corpus,
            None if dry_run else out,
            _typed(rule or Edit()),
            field=field,
            strict=strict,
            workers=workers,
            executor=executor,
            executor_args=dict(named_value("--executor-arg", text) for text in executor_arg),
        )

    show(work, as_json)


@Parameter(name="*", group="Training")
@dataclass(frozen=True, kw_only=True)
class _Training:
    steps: int = 200
    """Batches to train each arm on."""
    documents: int = 32
    """Documents in a step."""
    window: int = 2048
    """A longer document is cut into pieces of this many tokens."""
    lr: float = 1e-5
    """AdamW's learning rate."""
    warmup: int = 10
    """Steps over which it rises."""
    decay: bool = False
    """Let it fall in a straight line to 0."""
    lora_rank: int = 0
    """0 trains all the weights."""
    batch_tokens: int | None = None
    """Tokens in one forward pass."""
    gradient_checkpointing: bool = False
    """Recompute activations in the backward pass, to save memory."""

    def recipe(self) -> dict[str, Any]:
        own = asdict(self)
        return {"problems": own.pop("documents"), "max_tokens": own.pop("window"), **own}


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
    seeds: int = 1,
    problems: int | None = None,
    rollouts: int | None = None,
    field: tuple[str, ...] = (),
    rule: EditOptions = None,
    training: _Training | None = None,
    options: SamplingOptions = None,
    backend: EngineOptions | None = None,
    as_json: Json = False,
) -> None:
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

    def work() -> Any:
        return cuelab.counterfactual(
            model,
            corpus,
            source.load(),
            _typed(rule) if rule else None,
            checkpoints=checkpoints,
            old_cue=old_cue and unescape(old_cue),
            new_cue=new_cue and unescape(new_cue),
            sentences=read_text(sentences).strip().split("\n") if sentences else (),
            seeds=seeds,
            problems=problems,
            rollouts=rollouts,
            field=field,
            training=(training or _Training()).recipe(),
            engine_options=(backend or EngineOptions()).keywords(),
            **vars(options or Options()),
        )

    show(work, as_json)


def miniature(
    *, seed: int = 0, quick: bool = False, out: Path | None = None, as_json: Json = False
) -> None:
    """Test the six findings on a tiny model that is trained here, with no download.

    Args:
        seed: Sets the corpus, the model's first weights and all sampling.
        quick: Run every step, but too briefly for the model to learn.
        out: The run's folder. The default is under ./runs.
    """
    show(lambda: cuelab.run_miniature(seed=seed, quick=quick, out=out), as_json)

"""What a search or a training run hands on to a later command."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from cuelab.core.errors import CuelabError
from cuelab.core.types import Cue
from cuelab.runs import Run
from cuelab.tasks.templates import Template
from cuelab.text.tokenizer import Tokenizer
from cuelab.traces.run_source import stored_template


@dataclass(frozen=True, slots=True)
class Found:
    cue: Cue
    verdict: str
    selected_on: frozenset[str]  # problem ids
    template: Template
    join: str


def read_search(path: str | os.PathLike[str], tokenizer: Tokenizer) -> Found:
    run = Run(path)
    if run.settings["command"] != "search":
        raise CuelabError(f"--cue-from needs a run of `cuelab search`, and {path} is not one.")
    result = run.result()
    if result["winner"] is None:
        raise CuelabError(f"The search in {path} found no candidate to evaluate.")
    cue = Cue(result["winner"], tuple(result["winner_ids"]))
    known = max(cue.token_ids) < len(tokenizer)
    if not known or tokenizer.decode_continuation(cue.token_ids) != cue.text:
        raise CuelabError(
            f"The search in {path} used another tokenizer, so its cue's ids mean other text here. "
            "Pass the cue with --cue."
        )
    selected_on = frozenset(run.manifest["selected_on"])
    return Found(cue, result["verdict"], selected_on, stored_template(run), run.settings["join"])


@dataclass(frozen=True, slots=True)
class Trained:
    template: Template
    problems: frozenset[str]  # the ids of those that GRPO sampled


def read_training(model: str) -> Trained | None:
    """If the model is a checkpoint in the folder that `cuelab train` made."""
    checkpoints = Path(model).expanduser().resolve().parent
    if checkpoints.name != "checkpoints" or not Run.exists(checkpoints.parent):
        return None
    run = Run(checkpoints.parent)
    template = stored_template(run)
    shown = template.examples if run.settings["primed_share"] else ()
    problems = frozenset(problem for problem, _, _ in run.records)
    return Trained(replace(template, examples=shown), problems)

"""`cuelab audit draw`: take a blind stratified sample of sentences.

How many items a stratum gets depends on the sizes of all strata, which are known only at the end.
So one pass counts each stratum, and keeps a reservoir of as many of its sentences as could ever be
needed. The sample is then cut from the reservoirs and shuffled, so that its order tells nothing.
"""

import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from operator import itemgetter
from pathlib import Path
from typing import Annotated, Any, Unpack

import numpy as np

from cuelab.core import strata
from cuelab.core.errors import CuelabError, require_between, require_count
from cuelab.core.identity import identity_of
from cuelab.core.settings import Option, public
from cuelab.core.types import Result
from cuelab.io.files import PathLike
from cuelab.io.stores import natural_order
from cuelab.runs.run import Run, default_folder, invocation
from cuelab.studies.audit.population import STRATA, Block, Item, blocks_of
from cuelab.studies.audit.questions import load_question
from cuelab.studies.models import describe, named
from cuelab.traces.responses import FieldOptions, Fields

_MOST_GROUPS = 50
_USUAL_PRECISION = 0.1
_LONGEST_TEXT = 2000  # characters of a sentence that are stored

_Cell = tuple[str, str]  # a group and a stratum


@dataclass(frozen=True)
class Sample(Result):
    """A drawn sample. Each row of `strata` has group, stratum, stratum_size and drawn."""

    question: str
    items: int
    strata: list[dict[str, Any]]
    run: str


def open_audit(path: PathLike) -> Run:
    run = Run(path)
    if run.command != "audit" or not run.stored_rows("items"):
        raise CuelabError(f"{path} is not a folder that `cuelab audit draw` made.")
    return run


class _Reservoir:
    """Counts the sentences of one stratum, and keeps those with the smallest random keys."""

    def __init__(self, capacity: int) -> None:
        self.size = 0
        self._capacity = capacity
        self._kept: list[tuple[float, Item]] = []  # sorted by key

    def add(self, block: Block, indices: list[int]) -> None:
        self.size += len(indices)
        key_to_beat = 1.0
        if len(self._kept) == self._capacity:
            key_to_beat, _ = self._kept[-1]
        smallest = np.argsort(block.order[indices])[: self._capacity]
        for index in np.array(indices)[smallest].tolist():
            key = block.order[index]
            if key < key_to_beat:
                item = block.item(index) | block.shown(index)
                item["text"] = item["text"][:_LONGEST_TEXT]
                self._kept.append((key, item))
        self._kept.sort(key=itemgetter(0))
        del self._kept[self._capacity :]

    def sample(self, count: int) -> list[Item]:
        return [item for _, item in self._kept[:count]]


def _fill_reservoirs(
    settings: Mapping[str, Any], capacity: int
) -> tuple[dict[_Cell, _Reservoir], int]:
    """A reservoir for each stratum of each group, and the population's checksum."""
    reservoirs: dict[_Cell, _Reservoir] = defaultdict(lambda: _Reservoir(capacity))
    checksum = 0
    for block in blocks_of(settings):
        checksum = block.checksum(checksum)
        members = defaultdict(list)
        for index in block.own:
            members[block.group(index), block.stratum(index)].append(index)
        for cell, indices in members.items():
            reservoirs[cell].add(block, indices)
        if len(reservoirs) > len(STRATA) * _MOST_GROUPS:
            raise CuelabError(f"--by makes over {_MOST_GROUPS} groups, too many to label.")
    if not reservoirs:
        raise CuelabError("The sources hold no sentences.")
    return dict(reservoirs), checksum


def _draw(run: Run, size: int | None, precision: float) -> None:
    settings = run.settings
    reservoirs, checksum = _fill_reservoirs(settings, size or strata.size_limit(precision))
    groups = list(dict.fromkeys(group for group, _ in reservoirs))
    if settings["by"] and len(settings["sources"]) == 1:
        groups.sort(key=natural_order)

    table = []
    items = []
    for group in groups:
        present = []
        sizes = []
        for stratum in STRATA:
            if (group, stratum) in reservoirs:
                present.append(stratum)
                sizes.append(reservoirs[group, stratum].size)
        counts = strata.allocate(sizes, total=size or strata.size_for(sizes, precision))
        for stratum, count in zip(present, counts.tolist(), strict=True):
            reservoir = reservoirs[group, stratum]
            cell = {"group": group, "stratum": stratum, "stratum_size": reservoir.size}
            table.append(cell | {"drawn": count})
            for item in reservoir.sample(count):
                items.append(cell | item)

    random.Random(settings["seed"]).shuffle(items)
    numbered = [{"item": str(number), **item} for number, item in enumerate(items, start=1)]
    run.update(checksum=checksum, invocation=invocation())
    run.write_table("strata", table)
    run.write_table("items", numbered)


def _named_paths(
    sources: PathLike | Sequence[PathLike] | Mapping[str, Any],
) -> list[tuple[str, str]]:
    """Each source's name and absolute path, so that later steps can run from any folder."""
    pairs = []
    for name, paths in named(sources).items():
        for path in paths:
            pairs.append((name, str(Path(describe(path)).expanduser().absolute())))
    if not pairs:
        raise CuelabError("Give at least one run or log.")
    return pairs


@public(Fields)
def draw_audit(
    sources: Annotated[PathLike | Sequence[PathLike] | Mapping[str, Any], Option(several=True)],
    *,
    question: str = "revision",
    precision: float | None = None,
    size: int | None = None,
    by: str | None = None,
    seed: int = 0,
    out: PathLike | None = None,
    **fields: Unpack[FieldOptions],
) -> Sample:
    """Draw a blind, stratified sample of sentences for people and judges to label.

    Args:
        sources: The groups to compare, in order, each [NAME=]RUN or [NAME=]LOG.
        question: What raters are asked about each sentence: revision, verification, backtracking,
            subgoals, backward-chaining, depth, or a yes-or-no question of your own.
        precision: The half-width that each group's 95% interval should have at most. The default of
            0.1 takes about 120 sentences for each group.
        size: The number of sentences to draw for each group, in place of --precision.
        by: A column whose values are the groups, such as step.
        seed: The seed of the random sample.
        out: The audit's folder. The default is under ./runs.
    """
    if size and precision:
        raise CuelabError("Give --size or --precision, not both.")
    require_count("--size", size, least=len(STRATA), most=10_000)
    if precision is not None:
        require_between("--precision", precision, 0.02, 0.5)
    question_text = load_question(question).text
    settings: dict[str, Any] = {
        "command": "audit",
        "sources": _named_paths(sources),
        "question": question,
        "by": by,
        "seed": seed,
        "size": size,
        "precision": precision,
        "fields": asdict(Fields(**fields)),
    }
    # Reading one block first means that a wrong name or field leaves no folder behind.
    next(blocks_of(settings), None)

    identity = identity_of(**settings)
    folder = Path(out or default_folder(["audit"], identity)).expanduser()
    with Run.open(folder, identity) as run:
        if not run.stored_rows("items"):  # Labels refer to the items, so they are drawn only once.
            _draw(run, size, precision or _USUAL_PRECISION)
        return Sample(
            question=question_text,
            items=len(run.table("items")),
            strata=run.table("strata"),
            run=str(run.path),
        )

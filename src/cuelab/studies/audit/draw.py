"""`cuelab audit draw`: a blind stratified sample."""

import random
from collections import Counter, defaultdict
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
from cuelab.studies.audit.population import STRATA, Item, blocks_of
from cuelab.studies.audit.questions import load_question
from cuelab.studies.models import describe, named
from cuelab.traces.responses import FieldOptions, Fields

_MOST_GROUPS = 50


@dataclass(frozen=True)
class Sample(Result):
    question: str
    items: int
    strata: list[dict[str, Any]]  # group, stratum, size and drawn
    run: str


def open_audit(path: PathLike) -> Run:
    run = Run(path)
    if run.command != "audit" or not run.stored_rows("items"):
        raise CuelabError(f"{path} is not a folder that `cuelab audit draw` made.")
    return run


def _draw(run: Run, size: int | None, precision: float) -> None:
    most = size or int(4 / precision**2) + 28
    sizes, whole = Counter[tuple[str, str]](), 0
    first: dict[tuple[str, str], list[tuple[float, Item]]] = defaultdict(list)  # in the order
    for block in blocks_of(run.settings):
        whole, members = block.checksum(whole), defaultdict(list)
        for n in block.own:
            members[block.group(n), block.stratum(n)].append(n)
        for cell, own in members.items():
            sizes[cell] += len(own)
            worst = first[cell][-1][0] if len(first[cell]) == most else 1
            for n in np.array(own)[np.argsort(block.order[own])[:most]].tolist():
                if block.order[n] < worst:
                    item = block.item(n) | {"text": block.texts[n][:2000], **block.shown(n)}
                    first[cell].append((block.order[n], item))
            first[cell] = sorted(first[cell], key=itemgetter(0))[:most]
        if len(sizes) > len(STRATA) * _MOST_GROUPS:
            raise CuelabError(f"--by makes over {_MOST_GROUPS} groups, too many to label.")
    if not sizes:
        raise CuelabError("The sources hold no sentences.")
    groups = list(dict.fromkeys(group for group, _ in sizes))
    if run.settings["by"] and len(run.settings["sources"]) == 1:
        groups.sort(key=natural_order)
    items, table = [], []
    for group in groups:
        held = {name: sizes[group, name] for name in STRATA if sizes[group, name]}
        total = size or strata.size_for(list(held.values()), precision)
        for name, count in zip(
            held, strata.allocate(list(held.values()), total).tolist(), strict=True
        ):
            key = {"group": group, "stratum": name, "stratum_size": held[name]}
            table.append(key | {"drawn": count})
            items += [key | item for _, item in first[group, name][:count]]
    random.Random(run.settings["seed"]).shuffle(items)
    run.update(checksum=whole, invocation=invocation())
    run.write_table("strata", table)
    run.write_table("items", ({"item": str(n)} | item for n, item in enumerate(items, 1)))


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
    """Draw a blind stratified sample of sentences.

    Args:
        sources: The groups to compare, in order, each [NAME=]RUN or [NAME=]LOG.
        question: revision, verification, backtracking, subgoals, backward-chaining, depth, or a
            yes-or-no question of your own about a sentence.
        precision: How far a group's 95% interval may reach either way (0.1).
        size: Items for each group, in place of --precision.
        by: A column whose values are the groups, such as step.
        seed: Sets the sample.
        out: The audit's folder. The default is under ./runs.
    """
    if size and precision:
        raise CuelabError("Give --size or --precision, not both.")
    require_count("--size", size, len(STRATA), 10_000)
    require_between("--precision", 0.1 if precision is None else precision, 0.02, 0.5)
    given, text = named(sources), load_question(question).text
    if not given:
        raise CuelabError("Give at least one run or log.")
    paths = [(n, str(Path(describe(p)).expanduser().absolute())) for n in given for p in given[n]]
    settings: dict[str, Any] = {
        "command": "audit",
        "sources": paths,
        "question": question,
        "by": by,
        "seed": seed,
    }
    settings |= {"size": size, "precision": precision, "fields": asdict(Fields(**fields))}
    next(blocks_of(settings), None)  # a wrong name or field leaves no folder behind
    identity = identity_of(**settings)
    with Run.open(Path(out or default_folder(["audit"], identity)).expanduser(), identity) as run:
        if not run.stored_rows(
            "items"
        ):  # labels refer to the items, so these are never drawn again
            _draw(run, size, precision or 0.1)
        return Sample(text, len(run.table("items")), run.table("strata"), str(run.path))

"""The commands that set a cue beside other routes, and try it in other places."""

from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

import cuelab
from cuelab.cli.command import command
from cuelab.cli.shared import (
    COLUMNS,
    ENGINE,
    SAMPLING,
    Columns,
    Cue,
    EngineOptions,
    SamplingOptions,
    TaskOptions,
)
from cuelab.core.types import Result
from cuelab.io.files import read_lines
from cuelab.studies.cue_effects.insert import DEPTHS
from cuelab.studies.routes.course import Efforts
from cuelab.text.escapes import unescape

NeededCue = Annotated[str, Parameter(allow_leading_hyphen=True)]


@command(cuelab.compare_routes)
def routes(
    model: str,
    /,
    *,
    source: TaskOptions,
    route: tuple[str, ...] = (),
    cue: Cue = None,
    efforts: Annotated[Efforts | None, Parameter(name="*", group="The routes")] = None,
    options: SamplingOptions = SAMPLING,
    backend: EngineOptions = ENGINE,
    **rest: Any,
) -> Result:
    """Compare cues with the other ways to elicit reasoning, by accuracy and by tokens spent.

    Args:
        model: A Hub name, a model folder or an adapter folder.
        route: cue, instruction, majority, cot-decoding, low-temperature, power,
            difference-of-means, perturbation, random-rewards or grpo. Repeatable; by default all.
        cue: A cue to use, in place of searching for one.
        problems: Problems to test on.
        rollouts: Rollouts of each problem, and the size of a vote.
    """
    rest |= vars(options) | {"cue": cue and unescape(cue), "engine_options": backend.keywords()}
    return cuelab.compare_routes(model, source.load(), route, efforts=efforts, **rest)


@command(cuelab.implant_cue)
def implant(
    model: str,
    /,
    *,
    source: TaskOptions,
    cue: NeededCue,
    texts: Path | None = None,
    options: SamplingOptions = SAMPLING,
    **rest: Any,
) -> Result:
    r"""Build a cue into a model's weights, and save it as an ordinary model folder.

    Args:
        model: A Hub name, a model folder or an adapter folder.
        cue: The opening; \n is a newline.
        target: The probability that it should get.
        texts: A file of other text, one on each line, to measure the edit's side effects on.
        problems: Problems to test on.
        rollouts: Rollouts of each.
        device: cpu, cuda or cuda:N.
    """
    rest["texts"] = read_lines(texts) if texts else ()
    return cuelab.implant_cue(model, source.load(), unescape(cue), **rest, **vars(options))


@command(cuelab.insert_cue)
def insert(
    model: str,
    /,
    *,
    source: TaskOptions,
    cue: NeededCue,
    depth: tuple[int, ...] = DEPTHS,
    options: SamplingOptions = SAMPLING,
    backend: EngineOptions = ENGINE,
    **rest: Any,
) -> Result:
    r"""Measure a cue's effect when it is put deeper in the response.

    Args:
        model: A Hub name, a model folder or an adapter folder.
        cue: The text to insert; \n is a newline.
        depth: It goes after the first sentence that ends this many tokens in. Repeatable.
        problems: Problems to test on.
        rollouts: Rollouts of each.
    """
    task, engine = source.load(), backend.load(model)
    return cuelab.insert_cue(engine, task, unescape(cue), depth, **rest, **vars(options))


@command(cuelab.transfer_cue)
def transfer(
    model: str,
    /,
    *,
    task: tuple[str, ...],
    cue_from: Path | None = None,
    columns: Columns = COLUMNS,
    options: SamplingOptions = SAMPLING,
    backend: EngineOptions = ENGINE,
    **rest: Any,
) -> Result:
    """Test whether a cue found on one task helps on others.

    Args:
        model: A Hub name, a model folder or an adapter folder.
        task: The task to search, and then each further one to test on. Repeatable.
        cue_from: A search that is already done.
        problems: Problems of each task to test on.
        rollouts: Rollouts of each (4 on a CPU, else 16).
    """
    tasks, engine = list(map(columns.load_task, task)), backend.load(model)
    return cuelab.transfer_cue(engine, tasks, cue_from=cue_from, **rest, **vars(options))

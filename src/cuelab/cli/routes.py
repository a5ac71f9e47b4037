"""The commands that set a cue beside other routes, and try it in other places."""

from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

import cuelab
from cuelab.cli.shared import Columns, Cue, EngineOptions, Json, SamplingOptions, TaskOptions, show
from cuelab.core.tables import read_text
from cuelab.evaluation.options import Options
from cuelab.studies.routes.course import Efforts
from cuelab.text.escapes import unescape

NeededCue = Annotated[str, Parameter(allow_leading_hyphen=True)]


def routes(
    model: str,
    /,
    *,
    source: TaskOptions,
    route: tuple[str, ...] = (),
    cue: Cue = None,
    problems: int = 100,
    rollouts: int = 8,
    efforts: Annotated[Efforts | None, Parameter(name="*", group="The routes")] = None,
    options: SamplingOptions = None,
    backend: EngineOptions | None = None,
    as_json: Json = False,
) -> None:
    """Compare cues with the other ways to elicit reasoning, by accuracy and by tokens spent.

    Args:
        model: A Hub name, a model folder or an adapter folder.
        route: cue, instruction, majority, cot-decoding, low-temperature, power,
            difference-of-means, perturbation, random-rewards or grpo. Repeatable; by default all.
        cue: A cue to use, in place of searching for one.
        problems: Problems to test on.
        rollouts: Rollouts of each problem, and the size of a vote.
    """

    def work() -> Any:
        return cuelab.compare_routes(
            model,
            source.load(),
            route,
            cue=cue and unescape(cue),
            problems=problems,
            rollouts=rollouts,
            efforts=efforts,
            engine_options=(backend or EngineOptions()).keywords(),
            **vars(options or Options()),
        )

    show(work, as_json)


def implant(
    model: str,
    /,
    *,
    source: TaskOptions,
    cue: NeededCue,
    target: float = 0.95,
    texts: Path | None = None,
    problems: int = 100,
    rollouts: int = 4,
    device: str = "auto",
    options: SamplingOptions = None,
    as_json: Json = False,
) -> None:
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

    def work() -> Any:
        return cuelab.implant_cue(
            model,
            source.load(),
            unescape(cue),
            target=target,
            texts=read_text(texts).strip().split("\n") if texts else (),
            problems=problems,
            rollouts=rollouts,
            device=device,
            **vars(options or Options()),
        )

    show(work, as_json)


def insert(
    model: str,
    /,
    *,
    source: TaskOptions,
    cue: NeededCue,
    depth: tuple[int, ...] = (16, 64, 256),
    problems: int = 100,
    rollouts: int = 4,
    options: SamplingOptions = None,
    backend: EngineOptions | None = None,
    as_json: Json = False,
) -> None:
    r"""Measure a cue's effect when it is put deeper in the response.

    Args:
        model: A Hub name, a model folder or an adapter folder.
        cue: The text to insert; \n is a newline.
        depth: It goes after the first sentence that ends this many tokens in. Repeatable.
        problems: Problems to test on.
        rollouts: Rollouts of each.
    """

    def work() -> Any:
        task, engine = source.load(), (backend or EngineOptions()).load(model)
        sizes = {"problems": problems, "rollouts": rollouts}
        return cuelab.insert_cue(
            engine, task, unescape(cue), depth, **sizes, **vars(options or Options())
        )

    show(work, as_json)


def transfer(
    model: str,
    /,
    *,
    task: tuple[str, ...],
    cue_from: Path | None = None,
    problems: int = 100,
    rollouts: int | None = None,
    columns: Columns | None = None,
    options: SamplingOptions = None,
    backend: EngineOptions | None = None,
    as_json: Json = False,
) -> None:
    """Test whether a cue found on one task helps on others.

    Args:
        model: A Hub name, a model folder or an adapter folder.
        task: The task to search, and then each further one to test on. Repeatable.
        cue_from: A search that is already done.
        problems: Problems of each task to test on.
        rollouts: Rollouts of each (4 on a CPU, else 16).
    """

    def work() -> Any:
        tasks = list(map((columns or Columns()).load_task, task))
        engine = (backend or EngineOptions()).load(model)
        return cuelab.transfer_cue(
            engine,
            tasks,
            cue_from=cue_from,
            problems=problems,
            rollouts=rollouts,
            **vars(options or Options()),
        )

    show(work, as_json)

"""Let a training run's folder stand for the model that it began from and all its checkpoints."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from cuelab.core.errors import CuelabError
from cuelab.engines.load import Model, is_engine
from cuelab.engines.source import find_model
from cuelab.runs import Run
from cuelab.studies.models import describe


@dataclass
class Expanded:
    """Stages by name. `rl_from` is the one from which the first run of GRPO began."""

    stages: dict[str, list[Model]] = field(default_factory=dict)
    rl_from: str | None = None
    notes: list[str] = field(default_factory=list)

    def add(self, name: str, sources: Sequence[Model]) -> None:
        if name in self.stages:
            raise CuelabError(f"Two stages are called {name!r}. Give one another name.")
        self.stages[name] = list(sources)


def training_run(source: Model) -> Run | None:
    if is_engine(source):
        return None
    path = Path(describe(source)).expanduser()
    if Run.exists(path) and Run(path).command == "train":
        return Run(path)
    return None


def _kept_checkpoints(run: Run) -> dict[int, Path]:
    """By step. A temporary one is only there to resume from, and training may delete it."""
    kept = {}
    for folder in run.path.glob("checkpoints/step-*"):
        if not (folder / ".temporary").exists():
            kept[int(folder.name.removeprefix("step-"))] = folder
    if not kept:
        raise CuelabError(f"{run.path} has kept no checkpoint yet. Let its training finish.")
    return dict(sorted(kept.items()))


def _first_model(run: Run) -> str | None:
    """None if it has moved or changed, or had an adapter, whose folder the run does not store."""
    model = run.settings["model"]
    revision = run.settings["revision"]
    if run.settings.get("adapter"):
        return None
    if not Path(model).is_absolute():
        return f"{model}@{revision}"
    if Path(model, "config.json").is_file() and find_model(model).info.revision == revision:
        return str(model)
    return None


def _began_from(run: Run, sources: Sequence[Model]) -> bool:
    """Whether one of these sources is the model that the run began from."""
    for source in sources:
        name = describe(source)
        if Path(name, "adapter_config.json").is_file():
            if find_model(name).info.adapter == run.settings.get("adapter"):
                return True
        elif run.settings["model"] in (name, str(Path(name).resolve())):
            return not run.settings.get("adapter")
    return False


def _add_run(expanded: Expanded, run: Run, prefix: str) -> None:
    checkpoints = _kept_checkpoints(run)
    start = next(reversed(expanded.stages), None)
    if start is None or not _began_from(run, expanded.stages[start]):
        start = None
        if model := _first_model(run):
            start = f"{prefix}step-0"
            expanded.add(start, [model])
        else:
            expanded.notes.append(
                f"The model that {run.path} began from was not found, so step 0 is missing. "
                "Give that model as a stage before the run."
            )
    if expanded.rl_from is None and "lessons" not in run.settings:  # which supervised runs have
        expanded.rl_from = start
    for step, folder in checkpoints.items():
        expanded.add(f"{prefix}step-{step}", [str(folder)])
    if len(checkpoints) == 1:
        expanded.notes.append(
            f"{run.path} kept only its last checkpoint. To see the steps between, train with "
            "--save-every."
        )


def with_checkpoints(stages: Mapping[str, Sequence[Model]]) -> Expanded:
    """The stages, with one for each checkpoint in place of a stage that is a training run."""
    expanded = Expanded()
    for name, sources in stages.items():
        run = None
        if len(sources) == 1:
            run = training_run(sources[0])
        if run is None:
            expanded.add(name, sources)
        elif len(stages) == 1:
            _add_run(expanded, run, prefix="")
        else:
            _add_run(expanded, run, prefix=f"{name}-")
    return expanded

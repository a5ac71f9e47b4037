"""Turn each stage's runs, logs or checkpoint into sources of responses."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cuelab.core.errors import CuelabError
from cuelab.engines.load import Model, open_model
from cuelab.evaluation.evaluate import evaluate
from cuelab.evaluation.options import Options
from cuelab.runs.run import Run, differences, folder_name
from cuelab.studies.checkpoints import describe, is_model
from cuelab.tasks import Task
from cuelab.traces.responses import Fields, Source
from cuelab.traces.run_source import RunSource
from cuelab.traces.sources import open_source

_DECODING = ("temperature", "top_p", "max_tokens", "template", "examples", "system")


@dataclass(frozen=True, slots=True)
class Part:
    stage: str
    source: Source
    benchmark: str = ""  # of a run; a log's may be in a column
    seed: int | None = None


@dataclass
class Gatherer:
    tasks: Sequence[Task]
    seeds: int
    problems: int | None
    rollouts: int | None
    options: Options
    fields: Fields
    by: Sequence[str]
    engine_options: Mapping[str, Any] | None
    generated_tokens: int = 0

    def check(self, stages: Mapping[str, Sequence[Model]]) -> None:
        """Before any stage is sampled."""
        for name, source in ((name, s) for name, sources in stages.items() for s in sources):
            if not is_model(source):
                open_source(describe(source), self.fields)
            elif not self.tasks:
                raise CuelabError(
                    f"{describe(source)} is not a run or a log. To sample it as the model of the "
                    f"stage {name!r}, give --task."
                )
            else:
                open_model(source, self.engine_options)
        if any(sum(map(is_model, sources)) > 1 for sources in stages.values()):
            raise CuelabError("A stage can have several runs or logs, but only one model.")

    def _of_run(self, stage: str, run: Run) -> Part:
        """Only its uncued rollouts, if it has any: a cue changes what follows it."""
        uncued = {name for name, c in run.manifest["conditions"].items() if not c["cue"]}
        source = RunSource(run, conditions=uncued or None)
        return Part(stage, source, run.manifest["tasks"][0], run.settings["seed"])

    def parts(self, stage: str, source: Model, folder: Path) -> Iterator[Part]:
        if not is_model(source):
            path = Path(describe(source)).expanduser()
            is_run = Run.exists(path)
            yield (
                self._of_run(stage, Run(path))
                if is_run
                else Part(stage, open_source(path, self.fields, self.by))
            )
            return
        engine = open_model(source, self.engine_options)
        for task in self.tasks:
            for seed in range(self.options.seed, self.options.seed + self.seeds):
                out = folder / folder_name([stage, task.name, f"seed{seed}"])
                options = vars(replace(self.options, seed=seed, out=out))
                done = evaluate(
                    engine, task, problems=self.problems, rollouts=self.rollouts, **options
                )
                self.generated_tokens += done.generated_tokens
                yield self._of_run(stage, Run(out))


def unlike(parts: Sequence[Part]) -> list[str]:
    """Rates are comparable only where the stages were decoded alike."""
    runs = [(p.stage, p.source.run.settings) for p in parts if isinstance(p.source, RunSource)]
    decoding = [(stage, {name: settings[name] for name in _DECODING}) for stage, settings in runs]
    notes = [
        f"{stage} was decoded with {changed} as {decoding[0][0]} was."
        for stage, settings in decoding[1:]
        if (changed := differences(settings, decoding[0][1]))
    ]
    return list(dict.fromkeys(notes))

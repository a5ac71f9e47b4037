"""A cuelab run as a source of responses."""

from collections.abc import Collection, Iterator, Sequence

from cuelab.core.errors import CuelabError, require_choice
from cuelab.grading.response import Reading
from cuelab.io.rows import plain_name
from cuelab.runs import Run
from cuelab.runs.log import Written
from cuelab.tasks.examples import Example
from cuelab.tasks.templates import Template
from cuelab.traces.responses import Responses, batched, label

_COLUMNS = ("cue", "condition", "step", "checkpoint", "correct", "finish", "problem", "sample")


def stored_template(run: Run) -> Template:
    settings, named = run.settings, run.manifest["template"]
    return Template(
        name=named["name"],
        reading=Reading(**named["reading"]),
        system=settings["system"],
        examples=tuple(Example(**example) for example in settings["examples"]),
        **settings["template"],
    )


class RunSource:
    """Its `prompts` are the problems, which `stored_template` turns into what the model saw."""

    def __init__(
        self, run: Run, by: Sequence[str] = (), conditions: Collection[str] | None = None
    ) -> None:
        self.run, self.name, self.notes = run, str(run.path), list[str]()
        self.text_from = ["text"]
        self.tokens_from: str | None = "the run's token ids"
        self.correct_from = None if run.settings["command"] == "probe" else "correct"
        for column in by:
            require_choice("--by", plain_name(column), _COLUMNS)
        self._by = [plain_name(column).replace("step", "checkpoint") for column in by]
        self._conditions = conditions
        if not run.manifest["conditions"]:
            inner = [str(path.parent) for path in sorted(run.path.glob("*/rollouts.jsonl"))]
            hint = f" Give one of the runs in it, such as {inner[0]}." if inner else ""
            raise CuelabError(f"{run.path} holds no rollouts of its own.{hint}")
        cues = {condition["cue"] for condition in run.manifest["conditions"].values()}
        if len(cues) > 1 and conditions is None and not {"cue", "condition"} & {*self._by}:
            self.notes.append(f"This pools {len(cues)} cues; --by cue keeps them apart.")

    def _rows(self) -> Iterator[Written]:
        wanted = self._conditions
        return (row for row in self.run.written() if wanted is None or row.condition in wanted)

    def batches(self) -> Iterator[Responses]:
        problems = {row["id"]: row["text"] for row in self.run.table("problems")}
        for rows in batched(self._rows(), lambda row: len(row.cue) + len(row.text)):
            yield Responses(
                texts=[row.cue + row.text for row in rows],
                forced=[len(row.cue) for row in rows],
                prompts=[problems.get(row.problem) for row in rows],
                problems=[problems.get(row.problem, row.problem) for row in rows],
                tokens=[row.tokens for row in rows],
                correct=[row.correct for row in rows],
                finished=[row.finish == "stop" for row in rows],
                groups=[tuple(label(getattr(row, name)) for name in self._by) for row in rows],
            )

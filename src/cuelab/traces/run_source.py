"""A cuelab run as a source of responses."""

from collections.abc import Collection, Iterator, Sequence

from cuelab.core.conditions import Example
from cuelab.core.errors import CuelabError, require_choice
from cuelab.core.types import Message
from cuelab.io.rows import plain_name
from cuelab.runs import Run
from cuelab.runs.log import RolloutText
from cuelab.traces.responses import Responses, batched, label

_COLUMNS = ("cue", "condition", "step", "checkpoint", "correct", "finish", "problem", "sample")


class RunSource:
    """Its `prompts` are the problems, which the run's conditions turn into what the model saw."""

    def __init__(
        self, run: Run, by: Sequence[str] = (), conditions: Collection[str] | None = None
    ) -> None:
        self.run = run
        self.name = str(run.path)
        self.notes: list[str] = []
        self.text_from = ["text"]
        self.tokens_from: str | None = "the run's token ids"
        self.correct_from: str | None = "correct"
        if run.command == "probe" or run.manifest.kind_from_responses:
            self.correct_from = None
        for column in by:
            require_choice("--by", plain_name(column), _COLUMNS)
        self._by = [plain_name(column).replace("step", "checkpoint") for column in by]
        self._conditions = conditions
        if not run.manifest.conditions:
            inner = [str(path.parent) for path in sorted(run.path.glob("*/rollouts.jsonl"))]
            hint = f" Give one of the runs in it, such as {inner[0]}." if inner else ""
            raise CuelabError(f"{run.path} holds no rollouts of its own.{hint}")
        stored = run.manifest.conditions.values()
        if len(stored) > 1 and conditions is None and not {"cue", "condition"} & {*self._by}:
            by = (
                "cue"
                if len({condition.cue for condition in stored}) == len(stored)
                else "condition"
            )
            self.notes.append(f"This pools {len(stored)} {by}s; --by {by} keeps them apart.")

    @property
    def examples(self) -> tuple[Example, ...]:
        """All that any of its prompts showed."""
        conditions = self.run.manifest.conditions.values()
        return tuple(
            dict.fromkeys(e for condition in conditions for e in condition.loaded_examples)
        )

    def _rows(self) -> Iterator[RolloutText]:
        wanted = self._conditions
        return (row for row in self.run.written() if wanted is None or row.condition in wanted)

    def batches(self) -> Iterator[Responses]:
        table = self.run.stored_rows("problems")
        problems = {row["id"]: row["text"] for row in table}
        histories = {row["id"]: row["history"] for row in table if row.get("history")}

        def conversation(row: RolloutText) -> list[Message] | None:
            if row.problem not in histories:
                return None
            turns = [Message(**turn) for turn in histories[row.problem]]
            asked = Message("user", problems[row.problem])
            return [*turns, asked, Message("assistant", row.cue + row.text)]

        def known_as(row: RolloutText) -> str:
            """Its text, which matches a log's, unless earlier turns tell problems apart."""
            return row.problem if histories else problems.get(row.problem, row.problem)

        for rows in batched(self._rows(), lambda row: len(row.cue) + len(row.text)):
            yield Responses(
                texts=[row.cue + row.text for row in rows],
                forced=[len(row.cue) for row in rows],
                prompts=[problems.get(row.problem) for row in rows],
                problems=list(map(known_as, rows)),
                tokens=[row.tokens for row in rows],
                correct=[row.correct for row in rows],
                finished=[row.finish == "stop" for row in rows],
                groups=[tuple(label(getattr(row, name)) for name in self._by) for row in rows],
                conversations=list(map(conversation, rows)) if histories else None,
            )

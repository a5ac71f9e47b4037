"""Split an evaluation among machines by problem, and join the parts."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from cuelab.core.errors import CuelabError
from cuelab.core.identity import Identity
from cuelab.core.settings import Option, public
from cuelab.core.types import Problem
from cuelab.evaluation import budgets
from cuelab.evaluation.summary import Evaluation, summarise
from cuelab.io.files import PathLike
from cuelab.runs import Run
from cuelab.runs.manifest import Plan


@dataclass(frozen=True, slots=True)
class Shard:
    """One of `count` parts of an evaluation."""

    index: int
    count: int

    @classmethod
    def parse(cls, text: str) -> "Shard":
        """Job arrays count from 0 or from 1, so N/N is the same as 0/N."""
        match = re.fullmatch(r"(\d{1,6})/(\d{1,6})", text.strip())
        if not match or not int(match[1]) <= int(match[2]) > 0:
            raise CuelabError(f"--shard must be I/N, with I from 0 to N, not {text!r}.")
        return cls(int(match[1]) % int(match[2]), int(match[2]))

    @property
    def suffix(self) -> str:
        return f"-shard{self.index}of{self.count}"

    def select(self, problems: Sequence[Problem]) -> Sequence[Problem]:
        if self.count > len(problems):
            raise CuelabError(f"{len(problems)} problems are too few for {self.count} shards.")
        return problems[self.index :: self.count]


def _check(runs: list[Run]) -> Plan:
    """The plan that the shards make up."""
    first = runs[0].manifest
    covered = set()
    for run in runs:
        run.result()
        manifest = run.manifest
        if not manifest.whole_plan or not manifest.plan:
            raise CuelabError(f"{run.path} was not made with --shard.")
        if changed := Identity(first.settings).differences(run.settings):
            raise CuelabError(f"{run.path} was made with {changed} as in {runs[0].path}.")
        if (manifest.whole_plan, manifest.grading) != (first.whole_plan, first.grading):
            raise CuelabError(
                f"{run.path} and {runs[0].path} differ in problems, conditions, rollouts or grader."
            )
        covered.update(manifest.plan.problems)
    assert first.whole_plan
    if missing := set(first.whole_plan.problems) - covered:
        raise CuelabError(f"A shard is missing: {len(missing)} problems are in none of these runs.")
    return first.whole_plan


def _copy_into(merged: Run, shards: list[Run]) -> None:
    conditions = dict(merged.manifest.conditions)
    problems = {row["id"]: row for row in merged.stored_rows("problems")}
    budget_rows = budgets.stored_budget_rows(merged)
    for shard in shards:
        budget_rows |= budgets.stored_budget_rows(shard)
        conditions |= shard.manifest.conditions
        problems |= {row["id"]: row for row in shard.table("problems")}
    described = ("baseline", "tasks", "task_revisions", "kind", "labels", "grading", "template")
    merged.update(conditions=conditions, **{n: getattr(shards[0].manifest, n) for n in described})
    merged.write_table("problems", problems.values())
    if budget_rows:
        merged.write_table(budgets.TABLE, budget_rows.values())
    for shard in shards:
        for key, record in shard.records.items():
            if key not in merged.records:
                merged.add(shard.read(record))
        del shard.records


@public()
def merge(
    shards: Annotated[Sequence[PathLike], Option(several=True)],
    out: Annotated[PathLike, Option("--out")],
) -> Evaluation:
    """Join the shards of an evaluation into one run, and score it.

    Args:
        shards: The folders that `cuelab eval --shard` wrote.
        out: The folder of the joined run.
    """
    runs = [Run(path) for path in shards]
    target = Path(out).expanduser()
    if not runs:
        raise CuelabError("Name the shards to merge.")
    if any(run.path.resolve() == target.resolve() for run in runs):
        raise CuelabError(f"{out} is one of the shards. Choose a new --out.")
    plan = _check(runs)
    first = runs[0].manifest
    with Run.open(target, Identity(first.settings), first.format) as merged:
        if merged.records and merged.manifest.grading != first.grading:
            raise CuelabError(f"{out} was graded differently. Choose a new --out.")
        _copy_into(merged, runs)
        merged.update(plan=plan, whole_plan=None)
        rows = [row for run in runs for row in run.table("openings")]
        texts = {tuple(row["token_ids"]): row["opening"] for row in rows}
        return summarise(merged, lambda ids: texts[tuple(ids)])

"""The rollouts that a page shows, which are a sample where there are many."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cuelab.io.stores import natural_order
from cuelab.report.page.markup import Markup
from cuelab.runs import Run
from cuelab.runs.log import Record

_LONGEST = 6000  # characters of a rollout, taken from its two ends
_PER_CELL = 2  # of a problem under a condition, before any problem gets more


def _shortened(text: str) -> str:
    if len(text) <= _LONGEST:
        return text
    gap = f"\n\n[{len(text) - _LONGEST:,} characters are left out here]\n\n"
    return text[: _LONGEST * 2 // 3] + gap + text[-_LONGEST // 3 :]


def _in_order(records: Iterable[Record]) -> list[Record]:
    """So that any first part covers every condition and step, and conditions share problems.
    A problem's id is a hash, so the order is blind to the outcome."""
    ranked, seen = list[tuple[bool, int, int, Record]](), Counter[Any]()
    for r in sorted(records, key=lambda r: (r.problem, r.sample)):
        group, cell = (r.condition, r.checkpoint), (r.problem, r.condition, r.checkpoint)
        seen[cell] += 1
        seen[group, seen[cell] > _PER_CELL] += 1
        spare = seen[cell] > _PER_CELL
        ranked.append((spare, seen[group, spare], len(ranked), r))
    return [row[-1] for row in sorted(ranked)]


@dataclass
class Library:
    """The runs of a page, each numbered once."""

    runs: list[Run] = field(default_factory=list)
    names: list[str] = field(default_factory=list)

    def add(self, run: Run, name: str) -> list[int]:
        paths = [known.path.resolve() for known in self.runs]
        if run.path.resolve() in paths:
            return [paths.index(run.path.resolve())]
        self.runs.append(run)
        self.names.append(name)
        return [len(paths)]

    def inside(self, run: Run | None, pattern: str) -> list[int]:
        """The runs within a study whose folders' names match."""
        folders = sorted(
            (p.parent for p in run.path.glob("*/manifest.json")) if run else (),
            key=lambda p: natural_order(p.name),
        )
        found = (folder for folder in folders if re.fullmatch(pattern, folder.name))
        return [
            n
            for folder in found
            for n in self.add(Run(folder), f"{folder.parent.name}/{folder.name}")
        ]

    def at(self, run: Run | None, paths: Sequence[str]) -> list[int]:
        """Runs that a study named: inside it, even if it has moved, or where they were."""
        found = []
        for path in map(Path, paths):
            inner = self.inside(run, re.escape(path.name))
            found += inner or (self.add(Run(path), path.name) if Run.exists(path) else [])
        return found

    def sample(self, most: int, characters: int, markup: Markup) -> dict[str, Any]:
        """Each run gets an equal share of both limits, and what it leaves goes to the larger."""
        rows, problems, counts = [], dict[str, str](), {}
        order = sorted(range(len(self.runs)), key=lambda n: len(self.runs[n].records))
        for place, number in enumerate(order):
            run, left = self.runs[number], len(order) - place
            room, spent, shown = characters // left, 0, 0
            texts = {row["id"]: row["text"] for row in run.table("problems")}
            solutions = tuple(example["solution"] for example in run.settings.get("examples", ()))
            for record in _in_order(run.records.values())[: most // left]:
                if spent > room:
                    break
                rollout = run.read(record)
                cue, text = rollout.cue[-_LONGEST:], _shortened(rollout.text)
                if rollout.problem not in problems:
                    problems[rollout.problem] = texts.get(rollout.problem, "")[:_LONGEST]
                    spent += len(problems[rollout.problem].encode(errors="replace"))
                row = {
                    "source": number,
                    "problem": rollout.problem,
                    "condition": rollout.condition,
                    "cue": cue,
                    "step": rollout.checkpoint,
                    "opening": " ".join(map(str, record.opening)),
                    "finish": rollout.finish,
                    "answer": rollout.answer and rollout.answer[:200],
                    "correct": None if run.settings["command"] == "probe" else rollout.correct,
                    "tokens": record.tokens,
                    "text": markup.pieces(text, solutions),
                }
                rows.append(row)
                spent, shown = spent + markup.size(row), shown + 1
            most, characters, counts[number] = most - shown, characters - spent, shown
        sources = [
            {"name": name, "shown": counts[n], "total": len(run.records)}
            for n, (name, run) in enumerate(zip(self.names, self.runs, strict=True))
        ]
        marked = {name: markup.pieces(text, markers=False) for name, text in problems.items()}
        return {
            "sources": sources,
            "rollouts": sorted(rows, key=lambda row: row["source"]),
            "problems": marked,
        }

"""`cuelab audit label`: a person labels the items, in the terminal or in a spreadsheet.

Both ways fill in the same CSV file. Every answer is saved at once, so the person can stop at any
time, and go on either way.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from cuelab.core.settings import public
from cuelab.core.types import Result
from cuelab.io.files import PathLike
from cuelab.runs import Run
from cuelab.studies.audit.draw import open_audit
from cuelab.studies.audit.questions import load_question
from cuelab.studies.audit.sheets import BLANK, LABELS, Entry, rater_file, read_sheet, write_sheet

# Takes the question, a progress line and the item's three texts, and returns what was typed.
Ask = Callable[[str, str, Mapping[str, str]], str]


@dataclass(frozen=True)
class Labelled(Result):
    """How far a person has got with an audit's items, and where their sheet is."""

    rater: str
    question: str
    labelled: int
    items: int
    file: str


def _save_label(run: Run, path: Path, item: str, label: str) -> None:
    entries = read_sheet(run, path)  # A spreadsheet may have saved the file meanwhile.
    entries[item] = Entry(label=label, note=entries.get(item, BLANK).note)
    write_sheet(run, path, entries)


def _ask_for_labels(run: Run, path: Path, question: str, ask: Ask) -> None:
    items = run.table("items")
    entries = read_sheet(run, path)
    waiting = [item for item in items if not entries.get(item["item"], BLANK).label]
    done_before = len(items) - len(waiting)
    position = 0
    while position < len(waiting):
        item = waiting[position]
        progress = f"{done_before + position + 1} of {len(items)}"
        shown = {"before": item["before"], "sentence": item["sentence"], "after": item["after"]}
        typed = ask(question, progress, shown).strip().lower()
        if typed in LABELS:
            _save_label(run, path, item["item"], LABELS[typed])
            position += 1
        elif typed in ("s", "skip"):
            position += 1
        elif typed in ("b", "back"):
            position = max(0, position - 1)
        elif typed in ("q", "quit"):
            break


@public()
def label_audit(audit: PathLike, rater: str, ask: Ask | None = None) -> Labelled:
    """Write a person's sheet if there is none. With `ask`, fill it in, saving after each answer.

    Beside yes, no and unsure, the answers are s (skip), b (back) and q (quit).
    """
    run = open_audit(audit)
    path = rater_file(run, "people", rater, ".csv")
    question = load_question(run.settings["question"]).text
    if not path.exists():
        write_sheet(run, path, {})
    if ask:
        _ask_for_labels(run, path, question, ask)
    labelled = [entry for entry in read_sheet(run, path).values() if entry.label]
    return Labelled(
        rater=rater,
        question=question,
        labelled=len(labelled),
        items=len(run.table("items")),
        file=str(path),
    )

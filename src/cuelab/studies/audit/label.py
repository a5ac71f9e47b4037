"""`cuelab audit label`: a person labels the items, in the terminal or in a spreadsheet."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from cuelab.core.settings import public
from cuelab.core.types import Result
from cuelab.io.files import PathLike
from cuelab.studies.audit.draw import open_audit
from cuelab.studies.audit.questions import load_question
from cuelab.studies.audit.sheets import LABELS, rater_file, read_sheet, write_sheet

# Given the question, a progress line and the item's three texts, returns what was typed.
Ask = Callable[[str, str, Mapping[str, str]], str]


@dataclass(frozen=True)
class Labelled(Result):
    rater: str
    question: str
    labelled: int
    items: int
    file: str


@public()
def label_audit(audit: PathLike, rater: str, ask: Ask | None = None) -> Labelled:
    """Write a person's sheet if there is none. With `ask`, fill it in, saving after each answer.

    Beside yes, no and unsure, the answers are s (skip), b (back) and q (quit).
    """
    run = open_audit(audit)
    path, items = rater_file(run, "people", rater, ".csv"), run.table("items")
    question = load_question(run.settings["question"]).text
    if not path.exists():
        write_sheet(run, path, {})
    filled = read_sheet(run, path)
    waiting = [item for item in items if not filled.get(item["item"], ("",))[0]]
    at = 0
    while ask and at < len(waiting):
        item = waiting[at]
        progress = f"{len(items) - len(waiting) + at + 1} of {len(items)}"
        shown = {name: item[name] for name in ("before", "sentence", "after")}
        typed = ask(question, progress, shown).strip().lower()
        if typed in ("q", "quit"):
            break
        if typed in LABELS:
            filled = read_sheet(run, path)  # it may have been saved from a spreadsheet meanwhile
            filled[item["item"]] = LABELS[typed], filled.get(item["item"], ("", ""))[1]
            write_sheet(run, path, filled)
        at = max(0, at + (typed in (*LABELS, "s", "skip")) - (typed in ("b", "back")))
    done = sum(bool(label) for label, _ in filled.values())
    return Labelled(rater, question, done, len(items), str(path))

"""`cuelab audit label`, the one command that asks questions at the terminal."""

from collections.abc import Mapping

from rich.console import Console
from rich.text import Text

from cuelab.core.settings import public
from cuelab.core.types import Result
from cuelab.io.files import PathLike
from cuelab.studies.audit.label import label_audit
from cuelab.text.escapes import printable


def _quoted(text: str, style: str) -> Text:
    """A model's text is no markup, and none of its control characters reaches the terminal."""
    lines = [printable(line) for line in text.split("\n") if line.strip()]
    return Text("\n".join(lines), style)


def _ask(question: str, progress: str, item: Mapping[str, str]) -> str:
    console = Console(stderr=True)
    console.print(Text(f"\n── {progress} ──"))
    console.print(_quoted(item["before"], "dim"))
    console.print(Text(">>> ") + _quoted(item["sentence"], "bold"))
    console.print(_quoted(item["after"], "dim"))
    console.print()
    console.print(_quoted(question, ""))
    try:
        return console.input("y yes, n no, u unsure, s skip, b back, q quit: ")
    except EOFError:
        return "q"


@public()
def label(audit: PathLike, *, rater: str = "human", sheet: bool = False) -> Result:
    """Label an audit's sample yourself, in the terminal. Each answer is saved at once.

    Args:
        audit: The folder that `cuelab audit draw` made.
        rater: Your name, which keeps your labels apart from those of other people.
        sheet: Ask no questions, and write a CSV file for you to fill in with a spreadsheet.
    """
    return label_audit(audit, rater, None if sheet else _ask)

"""`cuelab show`: each prompt exactly as the model gets it."""

from collections.abc import Iterator

from cuelab.core.wording import counted
from cuelab.evaluation.show import Shown, ShownPrompt
from cuelab.report.blocks import Block, Note, Verbatim, View
from cuelab.report.context import Context
from cuelab.report.registry import view
from cuelab.report.wording import short_name
from cuelab.text.escapes import pasteable

_SIGNS = "↵ is a newline, ⇥ a tab, and · a space that is not just between two words."
_READINGS = {
    "stated": "Only an answer that the response states counts.",
    "lenient": "Where a response states no answer, the last thing that could be one counts.",
}


def _prompt(shown: ShownPrompt) -> Iterator[Block]:
    size = counted(len(shown.token_ids), "token") if shown.token_ids else "sent as text"
    yield Verbatim(f"{shown.condition}: {size}", shown.prompt)
    if shown.reference is None:
        yield Note("It has no reference.")
    elif "\n" in shown.reference:
        yield Verbatim("Reference", shown.reference)
    else:
        yield Note(f"Reference: {shown.reference}")
    yield from map(Note, shown.controls)
    if shown.stop:
        yield Note(f"A response stops at: {' '.join(map(pasteable, shown.stop))}")
    yield Note(_READINGS[shown.answers])


@view()
def shown(result: Shown, context: Context) -> View:
    grader = result.grader
    if result.labels:
        grader += f" ({', '.join(result.labels)})"
    blocks: list[Block] = [Note(_SIGNS)]
    for prompt in result.prompts:
        blocks += _prompt(prompt)
    return View(
        title="Prompts",
        finding=(
            f"{short_name(result.model)} on {counted(result.problems, 'problem')} of {result.task}."
        ),
        subject=f"Template: {result.template}. Grader: {grader}.",
        caveats=result.notes,
        blocks=blocks,
    )

"""`cuelab counterfactual`: each cue on the original mix and on the edited one."""

from collections.abc import Iterator

from cuelab.core.wording import counted
from cuelab.report.blocks import Block, Cell, Chart, InTerminal, Note, OnPage, Point, Table, View
from cuelab.report.context import Context
from cuelab.report.figures import change, number, points, share
from cuelab.report.parts.edits import sample_edits
from cuelab.report.parts.scores import TOKENS_CHANGE, tokens_change
from cuelab.report.registry import view
from cuelab.report.wording import cue_name
from cuelab.studies.counterfactual.meaning import Meaning
from cuelab.studies.counterfactual.result import Counterfactual


def _meaning(meaning: Meaning) -> Note:
    moved = change(meaning.change, meaning.interval, decimals=3)
    return Note(
        f"After {meaning.word!r} in {meaning.sentences} everyday sentences, the loss goes from "
        f"{number(meaning.original_loss)} nats a token, by {moved.in_words()}."
    )


@view("counterfactual")
def counterfactual(result: Counterfactual, context: Context) -> View:
    original, edited = result.arms
    rows: list[dict[str, Cell]] = []
    series: dict[str, list[Point]] = {"original mix": [], "edited mix": []}
    by_cue = zip(result.effects, original.conditions, edited.conditions, strict=True)
    for effect, before, after in by_cue:
        name = cue_name(effect.cue) if effect.cue else f"no {result.kind}"
        old = context.cited(f"original / {effect.cue}", f"{name}, original mix")
        new = context.cited(f"edited / {effect.cue}", f"{name}, edited mix", beside=old)
        accuracies = {
            "original mix": share(before.accuracy, before.interval, old),
            "edited mix": share(after.accuracy, after.interval, new),
        }
        rows.append(
            {
                result.kind: name,
                **accuracies,
                "change": points(effect.change, effect.interval, new),
                TOKENS_CHANGE: tokens_change(effect, new),
            }
        )
        for mix, accuracy in accuracies.items():
            series[mix].append(Point(name, accuracy))

    def on_page() -> Iterator[Block]:
        yield Chart(
            title=f"Each {result.kind}, on each mix",
            style="bars",
            x=result.kind.title(),
            y="Accuracy",
            series=series,
        )
        yield sample_edits(result.sample_edits)
        if result.meaning:
            yield Table("How each model goes on after the word", result.meaning.completions)

    blocks: list[Block] = [
        Table("Accuracy", rows),
        InTerminal(sample_edits(result.sample_edits[:1])),
        OnPage(on_page),
    ]
    if result.meaning:
        blocks.append(_meaning(result.meaning))
    return View(
        title="The data edit",
        finding=result.message,
        subject=(
            f"{counted(result.problems, 'problem')} of {result.task}, "
            f"{counted(result.seeds, 'seed')}"
        ),
        caveats=result.notes,
        blocks=blocks,
    )

"""`cuelab compare`: what training changed, and how much of its gain an opening carries."""

from collections.abc import Iterator, Mapping, Sequence

from cuelab.core.wording import counted
from cuelab.report.blocks import (
    Block,
    Cell,
    Chart,
    InTerminal,
    OnPage,
    Point,
    Table,
    Token,
    TokenMap,
    View,
)
from cuelab.report.context import Context
from cuelab.report.evidence import RolloutSet
from cuelab.report.figures import count, number, points, share
from cuelab.report.parts.scores import TOKENS_CHANGE, bars, tokens_change
from cuelab.report.registry import view
from cuelab.report.wording import short_name
from cuelab.studies.compare.result import Comparison, OpeningChange, ReadOut, TokenView
from cuelab.text.escapes import pasteable

_OPENINGS_PRINTED = 5
_OPENINGS_DRAWN = 8
_POSITIONS = (0, 1, 2, 3, 4, 8, 16, 32, 64, 128)


def _arm_sets(result: Comparison, context: Context) -> dict[str, RolloutSet]:
    first_tokens = f"first {counted(result.opening_tokens, 'token')}"
    labels = {
        "tuned": "tuned",
        "base_after_tuned": f"base, after tuned's {first_tokens}",
        "tuned_after_base": f"tuned, after base's {first_tokens}",
        "base_after_cue": f"base, after {pasteable(result.cue or '')}",
    }
    sets = {"base": context.cited("base")}
    for name, label in labels.items():
        if name in result.swap:
            sets[name] = context.cited(name, label, beside=sets["base"])
    return sets


def _arms(result: Comparison, sets: Mapping[str, RolloutSet]) -> Table:
    rows: list[dict[str, Cell]] = []
    for name, rollouts in sets.items():
        arm = result.swap[name]
        rows.append(
            {
                "model": rollouts.label,
                "accuracy": share(arm.accuracy, arm.interval, rollouts),
                "gain": points(arm.gain, arm.gain_interval, rollouts),
                TOKENS_CHANGE: tokens_change(arm, rollouts),
                "cut off": share(arm.capped, rollouts=rollouts),
            }
        )
    return Table("Who opens, and who goes on", rows)


def _recovered(result: Comparison, sets: Mapping[str, RolloutSet]) -> Table:
    rows: list[dict[str, Cell]] = []
    for found in result.recovered:
        rows.append(
            {
                "measure": f"pass@{found.k}",
                "base": share(found.base, rollouts=sets["base"]),
                "cued base": share(found.cued, rollouts=sets["base_after_cue"]),
                "tuned": share(found.tuned, rollouts=sets["tuned"]),
                "share of the gain": share(found.share, found.interval),
            }
        )
    return Table("What the cue recovers", rows)


def _most_moved(result: Comparison) -> list[OpeningChange]:
    return sorted(result.openings, key=lambda opening: -abs(opening.change))


def _openings(result: Comparison) -> Table:
    """The models gave these probabilities themselves, so no rollouts stand behind them."""
    rows: list[dict[str, Cell]] = []
    for opening in _most_moved(result):
        rows.append(
            {
                "opening": pasteable(opening.opening),
                "base": share(opening.base),
                "tuned": share(opening.tuned),
                "change": points(opening.change, opening.interval),
            }
        )
    return Table("The probability of each opening", rows, most_printed=_OPENINGS_PRINTED)


def _openings_chart(result: Comparison) -> Chart:
    series: dict[str, list[Point]] = {"base": [], "tuned": []}
    for opening in _most_moved(result)[:_OPENINGS_DRAWN]:
        series["base"].append(Point(pasteable(opening.opening), share(opening.base)))
        series["tuned"].append(Point(pasteable(opening.opening), share(opening.tuned)))
    return Chart(
        title="The openings that moved most",
        style="bars",
        x="Opening",
        y="Probability",
        series=series,
        half=True,
        note="These are the models' own probabilities, not counts of rollouts.",
    )


def _reaching(position: int, tuned: RolloutSet) -> RolloutSet:
    """Predictions were compared along the tuned model's first response to each problem."""
    return tuned.where(
        f"tuned, responses that reach position {position}",
        lambda record: record.sample == 0 and record.tokens > position,
    )


def _divergences(result: Comparison, tuned: RolloutSet) -> Table:
    rows: list[dict[str, Cell]] = []
    for found in result.kl_by_position:
        if found.position in _POSITIONS:
            rows.append(
                {
                    "position": count(found.position),
                    "responses": count(found.responses, _reaching(found.position, tuned)),
                    "KL(base‖tuned)": number(found.kl, found.interval, decimals=3),
                    "KL(tuned‖base)": number(found.reverse_kl, decimals=3),
                }
            )
    return Table("Divergence along the tuned model's responses, in nats", rows)


def _divergence_chart(result: Comparison) -> Chart:
    forward = []
    reverse = []
    for found in result.kl_by_position:
        position = count(found.position)
        forward.append(Point(position, number(found.kl, found.interval, decimals=3)))
        reverse.append(Point(position, number(found.reverse_kl, decimals=3)))
    return Chart(
        title="Divergence by position",
        style="lines",
        x="Position in the response",
        y="Nats",
        series={"KL(base‖tuned)": forward, "KL(tuned‖base)": reverse},
        half=True,
    )


def _update(update: ReadOut, tokens: int, modes: int) -> Table:
    def spelled(scored: Sequence[tuple[str, float]]) -> str:
        return " ".join(pasteable(token) for token, _ in scored[:tokens])

    rows: list[dict[str, Cell]] = []
    for rank, mode in enumerate(update.modes[:modes], start=1):
        rows.append(
            {
                "mode": count(rank),
                "share of the update": share(mode.share),
                "raises": spelled(mode.raises),
                "lowers": spelled(mode.lowers),
            }
        )
    return Table(
        "What the last layer's update writes",
        rows,
        note=(
            f"The main singular directions of the change in {update.weight}, read through the "
            "unembedding. Changes in other weights are not included."
        ),
    )


def _token(seen: TokenView) -> Token:
    predictions = {}
    for name, likeliest in (("base", seen.base), ("tuned", seen.tuned)):
        predictions[f"The {name} model expects"] = [(text, share(p)) for text, p in likeliest]
    return Token(text=seen.token, weight=number(seen.kl, decimals=3), predictions=predictions)


@view("compare")
def comparison(result: Comparison, context: Context) -> View:
    sets = _arm_sets(result, context)

    def on_page() -> Iterator[Block]:
        accuracies = {}
        for name, rollouts in sets.items():
            arm = result.swap[name]
            accuracies[rollouts.label] = share(arm.accuracy, arm.interval, rollouts)
        yield bars("Accuracy after each opening", x="Model", y="Accuracy", figures=accuracies)
        yield _openings_chart(result)
        yield _divergence_chart(result)
        yield TokenMap(
            title="A response, token by token",
            measure="KL(base‖tuned), in nats",
            responses=[(e.problem, list(map(_token, e.tokens))) for e in result.examples],
        )
        yield _openings(result)
        yield _divergences(result, sets["tuned"])
        if result.update:
            yield _update(result.update, tokens=8, modes=len(result.update.modes))

    blocks: list[Block] = [
        _arms(result, sets),
        _recovered(result, sets),
        InTerminal(_openings(result)),
    ]
    if result.update:
        blocks.append(InTerminal(_update(result.update, tokens=3, modes=2)))

    return View(
        title="What training changed",
        finding=result.message,
        subject=(
            f"{short_name(result.base)} against {short_name(result.tuned)}, on "
            f"{counted(result.problems, 'problem')} of {result.task}"
        ),
        caveats=result.notes,
        blocks=[*blocks, OnPage(on_page)],
        held_out=list(sets.values()),
    )

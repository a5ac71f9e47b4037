"""`cuelab routes`: each route's accuracy against what it costs."""

from collections.abc import Iterator, Sequence

from cuelab.core.wording import counted
from cuelab.report.blocks import Block, Cell, Chart, OnPage, Point, Table, View
from cuelab.report.context import Context
from cuelab.report.evidence import RolloutSet, by_score, by_vote
from cuelab.report.figures import count, points, share
from cuelab.report.parts.scores import TOKENS_CHANGE, tokens_change
from cuelab.report.registry import view
from cuelab.report.wording import short_name
from cuelab.studies.routes.result import Route, Routes
from cuelab.text.escapes import pasteable


def _answers(result: Routes, context: Context) -> list[RolloutSet]:
    """The rollouts that gave each route's answers, beside those with no cue."""
    sets = [context.cited(result.routes[0].name)]
    for route in result.routes[1:]:
        outcome = by_vote if route.votes else by_score
        sets.append(context.cited(route.name, beside=sets[0], outcome=outcome))
    return sets


def _behind_accuracy(route: Route, answers: RolloutSet, context: Context) -> RolloutSet:
    """CoT-decoding's chosen path is shown beside all that it was chosen from."""
    if route.name != "cot-decoding":
        return answers
    return answers.next_to(context.cited("cot-decoding / all paths", chosen=answers))


def _costs(result: Routes, sets: Sequence[RolloutSet], context: Context) -> Table:
    rows: list[dict[str, Cell]] = []
    for route, answers in zip(result.routes, sets, strict=True):
        behind = _behind_accuracy(route, answers, context)
        rows.append(
            {
                "route": route.name,
                "accuracy": share(route.accuracy, route.interval, behind),
                "gain": points(route.gain, route.gain_interval, answers),
                "tokens an answer": count(route.tokens_per_answer),
                TOKENS_CHANGE: tokens_change(route),
                "tuning tokens": count(route.tuning_tokens),
            }
        )
    top = result.ceiling[-1]
    rows.append(
        {
            "route": f"pass@{top.k}, no cue",
            "accuracy": share(top.accuracy, top.interval, sets[0]),
            "tokens an answer": count(top.tokens_per_answer),
        }
    )
    return Table("Accuracy and cost", rows, note="Tokens are those generated.")


def _details(result: Routes) -> Table:
    rows: list[dict[str, Cell]] = []
    for route in result.routes:
        likelier = [f"{pasteable(o.opening)} {points(o.change)}" for o in route.openings]
        if route.detail or likelier:
            rows.append(
                {
                    "route": route.name,
                    "setting": route.detail,
                    "openings made likelier, in points": ", ".join(likelier),
                }
            )
    return Table("What each did", rows)


def _against_cost(result: Routes, sets: Sequence[RolloutSet], context: Context) -> Chart:
    untuned = []
    tuned = []
    for route, answers in zip(result.routes, sets, strict=True):
        accuracy = share(route.accuracy, route.interval, _behind_accuracy(route, answers, context))
        point = Point(count(route.tokens_per_answer), accuracy, label=route.name)
        if route.tuning_tokens:
            tuned.append(point)
        else:
            untuned.append(point)
    ceiling = []
    for found in result.ceiling[1:]:
        accuracy = share(found.accuracy, found.interval, sets[0])
        ceiling.append(Point(count(found.tokens_per_answer), accuracy, label=f"pass@{found.k}"))
    plain = result.routes[0]
    return Chart(
        title="Accuracy against the cost of answering",
        style="points",
        x="Tokens for one answer",
        y="Accuracy",
        series={"needs no tuning": untuned, "tuned on other problems": tuned, "ceiling": ceiling},
        levels={"no cue": share(plain.accuracy, plain.interval, sets[0])},
        log_x=True,
    )


@view("routes")
def routes(result: Routes, context: Context) -> View:
    sets = _answers(result, context)

    def chart() -> Iterator[Block]:
        yield _against_cost(result, sets, context)

    caveats = list(result.notes)
    if len(result.routes) > 2:
        caveats.insert(0, "The intervals are not corrected for the number of routes.")
    return View(
        title="Routes",
        finding=result.message,
        subject=(
            f"{short_name(result.model)} on {counted(result.problems, 'unseen problem')} of "
            f"{result.task}"
        ),
        caveats=caveats,
        blocks=[_costs(result, sets, context), OnPage(chart), _details(result)],
        held_out=[own for own, route in zip(sets, result.routes, strict=True) if not route.votes],
    )

"""Comparisons and priming studies as tables."""

import numpy as np
from rich.console import Group, RenderableType

from cuelab.core.wording import counted
from cuelab.report.parts import (
    NONE,
    gain_with,
    line,
    number,
    number_with,
    percent,
    share_with,
    table,
    unbroken,
    work_done,
)
from cuelab.report.training import PROXIES
from cuelab.studies.compare.result import Comparison
from cuelab.studies.priming.result import Priming
from cuelab.text.escapes import pasteable

_EDGE = 4  # openings at each end of the list
_POSITIONS = (0, 1, 2, 3, 4, 8, 16, 32, 64, 128)
_STAGES = 5  # of a training curve


def arm_names(result: Comparison) -> dict[str, str]:
    return {
        "base_after_tuned": f"base, after tuned's first {result.opening_tokens} tokens",
        "tuned_after_base": f"tuned, after base's first {result.opening_tokens} tokens",
        "base_after_cue": f"base, after {pasteable(result.cue or '')}",
    }


def render_comparison(result: Comparison) -> RenderableType:
    shown = result.openings[:_EDGE] + result.openings[_EDGE:][-_EDGE:]
    openings = [
        (pasteable(o.opening), percent(o.base), percent(o.tuned), gain_with(o.change, o.interval))
        for o in shown
    ]
    positions = [
        (
            str(p.position),
            str(p.responses),
            number_with(p.kl, p.interval, ".3f"),
            f"{p.reverse_kl:.3f}",
        )
        for p in result.kl_by_position
        if p.position in _POSITIONS
    ]

    def likeliest(tokens: list[tuple[str, float]]) -> str:
        return ", ".join(f"{pasteable(token)} {share:.0%}" for token, share in tokens[:2])

    tokens = result.examples[0].tokens
    largest = sorted(sorted(range(len(tokens)), key=lambda n: -tokens[n].kl)[:_EDGE])
    views = [
        (
            f"{n} {pasteable(tokens[n].token)}",
            likeliest(tokens[n].base),
            likeliest(tokens[n].tuned),
            f"{tokens[n].kl:.2f}",
        )
        for n in largest
    ]
    names = arm_names(result)
    swap = [
        (
            names.get(name, name),
            share_with(a.accuracy, a.interval),
            gain_with(a.gain, a.gain_interval),
            f"{a.capped:.0%}",
        )
        for name, a in result.swap.items()
    ]
    recovered = [
        (f"pass@{r.k}", *map(percent, (r.base, r.cued, r.tuned)), share_with(r.share, r.interval))
        for r in result.recovered
    ]
    title = f"{result.base} against {result.tuned}, on {result.problems} problems of {result.task}"
    return Group(
        table(title, ("opening", "base", "tuned", "change [95%]"), openings),
        table(
            "Divergence along the tuned model's responses, in nats",
            ("position", "responses", "KL(base‖tuned) [95%]", "KL(tuned‖base)"),
            positions,
        ),
        table(
            "Where they differ most in one response",
            ("token", "base expects", "tuned expects", "KL"),
            views,
            3,
        ),
        table("Who opens, and who goes on", ("", "accuracy [95%]", "gain [95%]", "cut off"), swap),
        *[
            table(
                "What the cue recovers",
                ("", "base", "cued base", "tuned", "share of the gain [95%]"),
                recovered,
            )
        ]
        * bool(recovered),
        line(result.message, "bold"),
        *map(line, result.notes),
        work_done(result.generated_tokens, result.run),
    )


def render_priming(result: Priming) -> RenderableType:
    curves = []
    for prompt, runs in result.curves.items():
        for name, form in (("reward", ".3f"), ("sentences", ".1f"), ("depth", ".1f")):
            values = np.mean([[step[name] for step in steps] for steps in runs], 0)
            stages = [
                f"{part.mean():{form}}" if len(part) else NONE
                for part in np.array_split(values, _STAGES)
            ]
            curves.append((prompt * (name == "reward"), name, *stages))
    header = ("trained under", "", *(f"{n + 1}/{_STAGES}" for n in range(_STAGES)))
    parts = [
        table(
            f"{result.model}: training, by fifths of {counted(len(values), 'step')}",
            header,
            curves,
            2,
        )
    ]
    for task, problems in result.problems.items():
        cells = [
            (
                c.trained,
                c.tested,
                share_with(c.accuracy, c.interval),
                f"{c.capped:.0%}",
                *(number(c.measures[name], ".1f") for name in ("sentences", "depth")),
                percent(c.measures["copied"]),
                number(c.measures["variety"], ".2f"),
            )
            for c in result.cells
            if c.task == task
        ]
        header = (
            "trained under",
            "tested under",
            "accuracy [95%]",
            "cut off",
            "sent.",
            "depth",
            "copied",
            "variety",
        )
        seeds = "one seed" if result.seeds == 1 else f"{result.seeds} seeds"
        parts.append(table(f"On {problems} held-out problems of {task}, {seeds}", header, cells, 2))
        rows = [
            (c.question, c.verdict, gain_with(c.difference, c.interval))
            for c in result.contrasts
            if c.task == task
        ]
        title = "Paired differences: training against none, and each prompt against zero-shot"
        parts.append(table(title, ("effect of", "", "points [95%]"), rows, 2))
    notes = map(line, [*result.notes, PROXIES])
    return Group(*parts, line(result.message, "bold"), *notes, unbroken(f"Run: {result.run}"))

"""Training runs, exports and behaviours as tables."""

import shlex

from rich.console import Group, RenderableType

from cuelab.core.wording import counted
from cuelab.report.parts import (
    gain_with,
    line,
    number,
    number_with,
    percent,
    share_with,
    table,
    unbroken,
)
from cuelab.text.behaviours import BEHAVIOURS
from cuelab.traces.behaviours import Behaviours
from cuelab.training.export import Export
from cuelab.training.result import LEGEND, Training, step_cells

_ROWS = 8
PROXIES = (
    "Depth and the behaviours are rule-based proxies, which copied words can inflate. Check them "
    "with `cuelab audit draw --question verification`."
)


def render_training(result: Training) -> RenderableType:
    last = len(result.steps) - 1
    rows = [
        step_cells(result.steps[n]) for n in sorted({n * last // _ROWS for n in range(_ROWS + 1)})
    ]
    title = f"{result.model} on {result.task}: {counted(len(result.steps), 'step')}"
    parts: list[RenderableType] = [
        table(title, list(rows[0]), ([row.get(n, "") for n in rows[0]] for row in rows))
    ]
    if result.before and result.after:
        scores = [
            (
                name,
                share_with(s.accuracy, s.interval),
                gain_with(s.gain, s.gain_interval),
                f"{s.capped:.0%}",
                f"{s.mean_tokens:.0f}",
            )
            for name, s in (("before", result.before), ("after", result.after))
        ]
        header = ("", "accuracy [95%]", "gain [95%]", "cut off", "tokens")
        parts.append(table(f"On {result.after.problems} held-out problems", header, scores))
    notes = [LEGEND] * ("depth" in rows[0]) + result.notes
    models = shlex.join([result.model, result.adapter])
    ending = [
        f"Trained model: {result.adapter}",
        f"To see what changed: cuelab compare {models} --task TASK",
    ]
    return Group(*parts, *map(line, notes), *map(unbroken, ending))


def render_export(result: Export) -> RenderableType:
    folder = shlex.quote(result.folder)
    use = f"For TRL, load {folder}/train.parquet; the reward is cuelab.Reward({result.folder!r})."
    if result.trainer == "verl":
        use = (
            f"For verl, add: data.train_files={folder}/train.parquet "
            f"data.val_files={folder}/test.parquet "
            f"reward.custom_reward_function.path={folder}/reward.py, and set "
            f"actor_rollout_ref.model.custom_chat_template to the text of its chat_template.jinja."
        )
    return Group(
        line(f"Wrote {result.train:,} training and {result.test:,} test rows."), unbroken(use)
    )


def render_behaviours(result: Behaviours) -> RenderableType:
    parts: list[RenderableType] = []
    for source in dict.fromkeys(group.source for group in result.groups):
        groups = [group for group in result.groups if group.source == source]
        rows = [
            (
                " ".join(g.group.values()) or "all",
                f"{g.texts:,}",
                number(g.measures["sentences"], ".1f"),
                number_with(g.measures["depth"], g.intervals["depth"], ".1f"),
                *(percent(g.measures[name]) for name in (*BEHAVIOURS, "copied")),
                number(g.measures["variety"], ".2f"),
            )
            for g in groups
        ]
        header = (
            "texts",
            "sentences",
            "depth [95%]",
            "verify",
            "backtrack",
            "subgoals",
            "backwards",
            "copied",
            "variety",
        )
        parts.append(table(source, (" ".join(groups[0].group), *header), rows))
        if phrases := [f"{phrase!r} {share:.0%}" for phrase, share in groups[-1].phrases.items()]:
            parts.append(line(f"Copied most, in the last row: {', '.join(phrases[:4])}."))
    return Group(*parts, line(PROXIES))

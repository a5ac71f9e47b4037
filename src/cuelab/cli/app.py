"""The list of commands. Their docstrings are their help."""

from typing import Any

from cyclopts import App, Group, Parameter

from cuelab.cli import audit, corpus, cues, markers, report, routes, training


def _default(value: Any) -> str | None:
    """Shown only where it says something."""
    if value is None or value is False or value == ():
        return None
    return ", ".join(map(str, value)) if isinstance(value, tuple) else str(value)


def _steps(name: str, about: str, *commands: Any) -> App:
    made = App(name=name, help=about)
    for place, step in enumerate(commands):
        made.command(step, sort_key=place)
    return made


app = App(
    name="cuelab",
    help="Find out whether a model's reasoning came from its data, its prompt or RL.",
    help_format="plaintext",
    default_parameter=Parameter(negative=(), show_default=_default),
    suppress_keyboard_interrupt=False,
    config=training.fill_preset,
)
_AUDIT = "Check a judge against people, on a blind sample."
_CORPUS = "Count openings in training data, or edit it."
_GROUPS: dict[str, list[Any]] = {
    "Find and score cues": [cues.search, cues.eval, cues.merge, cues.grade],
    "Set them beside other routes": [routes.routes, routes.implant, routes.insert, routes.transfer],
    "Train, and see what changed": [
        *(training.train, training.prime, training.compare, training.behaviours, training.export)
    ],
    "Trace them to the data": [
        _steps("corpus", _CORPUS, corpus.count, corpus.edit),
        corpus.counterfactual,
    ],
    "Measure markers": [
        *(markers.markers, markers.lineage, markers.probe),
        _steps("audit", _AUDIT, audit.draw, audit.label, audit.judge, audit.score),
    ],
    "See results": [report.report, corpus.miniature],
}
for _title, _commands in _GROUPS.items():
    _group = Group.create_ordered(_title)
    for _place, _command in enumerate(_commands):
        if not isinstance(_command, App):
            _command = App(name=_command.__name__, default_command=_command)
        _command.group, _command.sort_key = _group, _place
        app.command(_command)
app["--help"].group = app["--version"].group = Group.create_ordered("Help")

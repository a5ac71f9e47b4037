"""The command line's application, built from the table of commands in `cuelab.api`."""

from functools import cache
from typing import Any

from cyclopts import App, Group, Parameter

from cuelab.api import COMMANDS, FAMILIES
from cuelab.cli.command import Command
from cuelab.cli.label import label

_ABOUT = """\
Find the prompt or cue that helps a language model most, prove the gain on unseen problems, and \
find out whether a model's reasoning came from its data, its prompt or RL.

A cue is a few tokens that a response is forced to begin with. A rollout is one sampled response. \
A condition is one way of prompting. A run is the folder in which a command stores its work.

To start with a file of your own:
  cuelab show MODEL --task data.csv
  cuelab search MODEL --task data.csv --vary all
"""


def _shown_default(value: Any) -> str | None:
    """A default is shown only where it says something."""
    if value is None or isinstance(value, bool) or value in ((), ""):
        return None
    if isinstance(value, tuple):
        return ", ".join(map(str, value))
    return str(value)


@cache
def build_app(*, has_config: bool) -> App:
    """With a config, no option is required on the command line."""
    app = App(
        name="cuelab",
        help=_ABOUT,
        group_parameters=Group("Options", sort_key=-1),
        group_arguments=Group("Arguments", sort_key=-2),
        help_format="plaintext",
        default_parameter=Parameter(negative=(), show_default=_shown_default),
        suppress_keyboard_interrupt=False,
    )
    for heading, commands in COMMANDS.items():
        group = Group.create_ordered(heading)
        for place, (name, function) in enumerate(commands.items()):
            command = Command(name, label if name == "audit label" else function).as_function(
                has_config=has_config
            )
            family, _, step = name.rpartition(" ")
            if not family:
                app.command(App(name=name, default_command=command, group=group, sort_key=place))
                continue
            if family not in app:
                app.command(App(name=family, help=FAMILIES[family], group=group, sort_key=place))
            app[family].command(command, name=step, sort_key=place)
    app["--help"].group = app["--version"].group = Group.create_ordered("Help")
    return app

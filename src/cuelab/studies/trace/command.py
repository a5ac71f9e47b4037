"""Write the `cuelab counterfactual` command that would test a trace.

Nearness is only a correlation. The test renames the cue's words where they open texts in the one
source, trains on both copies, and sees whether the new word takes over the cue's effect. The
command repeats the options of the trace that bear on the model, the task and the prompt.
"""

import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from cuelab.core.arguments import listed
from cuelab.core.calls import origin_of
from cuelab.core.settings import option_name
from cuelab.text.escapes import pasteable

_NEW_WORDS = ("Chicken", "Turnip")  # The first is the paper's.
_REPEATED = (
    *("adapter", "revision", "template", "example", "system", "join", "answers"),
    *("temperature", "top_p"),
)


def with_word(cue: str, opening: str | None, word: str) -> str:
    """The cue with another word in place of its own, and the same spacing and punctuation."""
    if opening is None:
        return cue + word
    before, _, after = cue.rpartition(opening)
    return before + word + after


def _quoted(value: Any, placeholder: str) -> str:
    """An object that exists only in Python has no spelling on the command line."""
    if isinstance(value, str | os.PathLike | int | float):
        return shlex.quote(str(value))
    return placeholder


def _options(values: Mapping[str, Any]) -> list[str]:
    words = []
    for name, value in values.items():
        if value is not None:
            for entry in listed(value):
                words += [option_name(name), _quoted(entry, name.upper())]
    return words


def _as_loaded(given: Any, placeholder: str) -> tuple[str, dict[str, Any]]:
    """The name of a model or task, and the options with which it was loaded, if it has been."""
    origin = origin_of(given)
    if origin is None:
        return _quoted(given, placeholder), {}
    (_, source), *options = origin.arguments.items()
    return _quoted(source, placeholder), dict(options)


@dataclass(frozen=True, kw_only=True)
class TraceCall:
    """The arguments of a trace, as they were given."""

    model: Any
    corpus: Any
    task: Any
    cue_from: Any
    field: Any
    by: str | None
    options: Mapping[str, Any]

    def counterfactual(self, cue: str, opening: str, source: str) -> str:
        new_word = next(word for word in _NEW_WORDS if word.lower() not in opening.lower())
        model, engine_options = _as_loaded(self.model, "MODEL")
        task, task_options = _as_loaded(self.task, "TASK")
        given = {**engine_options, **self.options}

        words = ["cuelab counterfactual", model, _quoted(self.corpus, "CORPUS")]
        words += ["--task", task, *_options(task_options)]
        words += ["--replace", pasteable(f"{opening}={new_word}"), "--only-openings"]
        words += _options({"only_source": source, "by": self.by, "field": self.field})
        words += ["--old-cue", pasteable(cue)]
        words += ["--new-cue", pasteable(with_word(cue, opening, new_word))]
        words += _options({"cue_from": self.cue_from})
        words += _options({name: given.get(name) for name in _REPEATED})
        return " ".join(words)

"""What a counterfactual scores: an old text and its edited form, as cues or as instructions.

A cue is forced at the start of the response, and an instruction follows the problem in the prompt.
Either way, the new text is by default what the edit makes of the old one.
"""

import re
from dataclasses import dataclass
from typing import Literal

from cuelab.core.conditions import Condition
from cuelab.core.errors import CuelabError
from cuelab.corpus.edit import Edit
from cuelab.text.revision import capitalised

Kind = Literal["cue", "instruction"]


@dataclass(frozen=True, kw_only=True)
class Variants:
    """`word` is the new word or phrase, whose everyday sense should survive the edit."""

    kind: Kind
    old: str
    new: str
    word: str

    @property
    def texts(self) -> list[str]:
        """The baseline's, which is empty, and then the old and the new one."""
        return ["", self.old, self.new]

    @property
    def conditions(self) -> list[Condition]:
        if self.kind == "instruction":
            return [Condition(instruction=self.old), Condition(instruction=self.new)]
        return [Condition(cue=self.old), Condition(cue=self.new)]


def _renamed(text: str, edit: Edit) -> str:
    """With the first choice of each replacement. A text in another case than the rule's counts."""
    rules = [f"{old}={choices[0]}" for old, choices in edit.replacements.items()]
    [renamed], changes = Edit(replace=rules, ignore_case=edit.ignore_case).apply([text])
    if changes:
        return renamed
    old, choices = next(iter(edit.replacements.items()))
    return re.sub(re.escape(old), lambda _: choices[0], text, flags=re.IGNORECASE)


def choose_variants(
    kind: Kind, old: str | None, new: str | None, edit: Edit | None, *, gap: str
) -> Variants:
    """By default the old cue is the replaced word after `gap`, as a solution would begin."""
    word = None
    if edit and edit.replacements:
        replaced, choices = next(iter(edit.replacements.items()))
        word = choices[0]
        if edit.ignore_case:
            replaced = capitalised(replaced)
        if kind == "cue" and not old:
            old = gap + replaced
        if old and not new:
            new = _renamed(old, edit)
    if not old or not new or old == new:
        raise CuelabError(
            f"Give two different {kind}s: --old-{kind} and --new-{kind}, or a --replace OLD=NEW "
            f"that changes the old {kind}."
        )
    return Variants(kind=kind, old=old, new=new, word=word or re.sub(r"^\W+|\W+$", "", new))

"""A label from a closed set: yes or no, true or false, or a task's own categories."""

import re
from collections.abc import Sequence

from cuelab.core.hashing import digest
from cuelab.core.types import Problem
from cuelab.grading.grader import VERSION, ReferenceGrader
from cuelab.grading.mentions import asserted, find_mentions, opening_mention
from cuelab.grading.normalise import without_markup
from cuelab.grading.response import Response
from cuelab.grading.statements import (
    MAX_ANSWER,
    find_statements,
    first_sentence,
    sentences,
    stated_text,
)
from cuelab.grading.words import text_key

# In each pair, to deny one label is to give the other.
OPPOSITES = (("yes", "no"), ("true", "false"), ("valid", "invalid"))
_SYNONYMS = {"yes": "true", "no": "false", "true": "yes", "false": "no"}
_NAMES_A_LABEL = re.compile(
    r"\b(?:label|category|class|classification|sentiment|intent|topic|verdict)[*_ ]{0,3}"
    r"(?::|is\b:?)\s*(.+)",
    re.IGNORECASE,
)


class LabelGrader(ReferenceGrader):
    """Finds which one of the labels a response asserts."""

    kind = "label"

    def __init__(self, labels: Sequence[str]) -> None:
        self.labels = tuple(labels)
        keys = [text_key(label) for label in labels]
        # Each text that is looked for, and the label that it means.
        self._meanings = {without_markup(label): label for label in labels}
        self._opposite: dict[str, str] = {}
        if any(set(keys) == set(pair) for pair in OPPOSITES):
            self._opposite = {labels[0]: labels[1], labels[1]: labels[0]}
            for key, label in zip(keys, labels, strict=True):
                if key in ("true", "false"):
                    self._meanings[_SYNONYMS[key]] = label
        self._texts = tuple(self._meanings)

    @property
    def identity(self) -> str:
        return f"label {digest(self.labels)} {VERSION}"

    def _label(self, index: int | None) -> str | None:
        return None if index is None else self._meanings[self._texts[index]]

    def _opening(self, text: str) -> str | None:
        return self._label(opening_mention(first_sentence(text), self._texts))

    def _asserted(self, sentence: str) -> str | None:
        if sentence.rstrip().endswith("?"):
            return None
        mentions = find_mentions(sentence, self._texts)
        label = self._label(asserted(mentions))
        if label is None and len(mentions) == 1:
            return self._opposite.get(self._label(mentions[0].index) or "")
        return label

    def _stated(self, text: str) -> str | None:
        text = without_markup(text)
        synonym = _SYNONYMS.get(text.lower(), "")
        return self._opening(text) or self._asserted(first_sentence(text)) or self._opening(synonym)

    def find(self, problem: Problem, response: Response) -> str | None:
        statements = find_statements(response)
        for statement in statements:
            text = stated_text(statement)
            if label := self._stated(text):
                return label
            # A word or two in place of a label is an answer, though a wrong one.
            if statement.form != "phrase" and statement.is_last and 0 < len(text.split()) <= 2:
                return without_markup(text)

        opening = without_markup(response.text[:MAX_ANSWER])
        is_whole = not response.unfinished or first_sentence(opening) != opening or "," in opening
        if is_whole and (label := self._opening(opening)):
            return label
        if response.unfinished:
            return None
        for named in reversed(_NAMES_A_LABEL.findall(response.text)):
            if label := self._opening(without_markup(named)):
                return label
        if response.may_guess:
            parts = sentences(without_markup(response.text[-2 * MAX_ANSWER :]))
            for sentence in [*parts[-1:], first_sentence(opening)]:
                if label := self._asserted(sentence):
                    return label
        return None

    def key(self, answer: str) -> str:
        return text_key(answer)

    def matches(self, problem: Problem, answer: str) -> bool:
        return text_key(answer) == text_key(problem.answer)

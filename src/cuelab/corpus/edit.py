"""A rule that rewrites a training corpus, one document at a time.

An edit can replace words, remove markers, or redirect a word so that it opens questions and no
longer reasoning. Training on the edited corpus then shows whether a cue's effect came from the
data. Any randomness is seeded by the document's content, so a document is edited the same way in
every shard, order and process.
"""

import hashlib
import random
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, NamedTuple

from cuelab.core.arguments import listed
from cuelab.core.errors import CuelabError, require_between, require_count, suggest
from cuelab.core.settings import Option, Settings, setting
from cuelab.corpus.openings import BLANK_LINE, has_answer_label, is_opening
from cuelab.text.lexicon import Marker, choose_markers
from cuelab.text.revision import capitalised
from cuelab.text.scan import scan
from cuelab.text.scan_tables import tables_for
from cuelab.traces.responses import label

_WORD_CHARACTER = r"[^\W\u3400-\u9fff]"  # Chinese has no word breaks.
_SOURCES_NAMED = 30
_PAUSE = re.compile(r"[,.!:;…\uff0c\u3002]*[ \t]*")
# The start of a paragraph whose first sentence, after any label, asks something.
_QUESTION = re.compile(r"(?:\A|\n\n)(?:\w+: )?(?=[^\W_](?:[^\n.!?]|\.(?=\S)){0,400}\?)")


class _Cut(NamedTuple):
    """A span of text to take out."""

    start: int
    end: int
    opens_sentence: bool


def _whole_words(phrase: str) -> str:
    """A pattern for the phrase, where it is not part of a longer word."""
    # The literal comes first and the look-behind after it, so that `re` can skip ahead to it.
    pattern = re.escape(phrase)
    if re.match(_WORD_CHARACTER, phrase[0]):
        pattern += f"(?<!{_WORD_CHARACTER}{re.escape(phrase)})"
    if re.match(_WORD_CHARACTER, phrase[-1]):
        pattern += f"(?!{_WORD_CHARACTER})"
    return pattern


def _in_case_of(original: str, text: str) -> str:
    if original.isupper() and len(original) > 1:
        return text.upper()
    if original[0].isupper():
        return text[:1].upper() + text[1:]
    return text[:1].lower() + text[1:]


def _without(text: str, cuts: Iterable[_Cut]) -> str:
    """The text without the cuts, and with the punctuation and capitals around them mended."""
    pieces = []
    position = 0
    owes_capital = False  # A word that began a sentence was cut, and no text has followed yet.
    for start, end, opens_sentence in cuts:
        piece = text[position:start]
        if owes_capital and piece:
            piece = capitalised(piece)
            owes_capital = False
        if opens_sentence and text[start].isupper():
            owes_capital = True

        position = end
        ends_sentence = not opens_sentence and text.startswith((".", "!", "?"), end)
        if ends_sentence:  # The stop stays, and the pause before the word goes.
            piece = piece.rstrip(" ,")
        elif pause := _PAUSE.match(text, end):
            position = pause.end()
        pieces.append(piece)

    rest = text[position:]
    if owes_capital:
        rest = capitalised(rest)
    return "".join([*pieces, rest])


@dataclass(frozen=True, kw_only=True)
class Edit(Settings):
    """The edit.

    What to change in each document. Replacing comes first, then removing, then redirecting.
    """

    replace: str | Sequence[str] = setting(
        (),
        "OLD=NEW, for a whole word or phrase; OLD=A|B|C picks one at random each time. Repeatable.",
        option=Option(cue=True),
    )
    remove: str | Sequence[str] = setting(
        (), "A marker or word to take out, in any case, with the comma after it. Repeatable."
    )
    redirect: str | None = setting(
        None,
        "A word that should lead into questions: it leaves its openings, and opens those instead.",
    )
    redirect_label: str | None = setting(
        None,
        "With --redirect, the paper's recipe: the word replaces this label, such as Question:, "
        "where it opens a paragraph of a document that also has a label such as Answer:.",
    )
    only_source: str | Sequence[str] | None = setting(
        None, "Edit only the documents of this source. Repeatable."
    )
    by: str | None = setting(
        None, "The field that names a document's source. By default, source or the top folder."
    )
    only_openings: bool = setting(
        False, "Change a word only where it opens a document, a paragraph or a reasoning trace."
    )
    ignore_case: bool = setting(
        False, "Replace a word in any case, and give the new one that case."
    )
    share: float = setting(1.0, "The share of documents to edit.")
    edit_seed: int = setting(0, "Sets which documents, and which of several replacements.")

    def __post_init__(self) -> None:
        object.__setattr__(self, "replace", tuple(listed(self.replace)))
        object.__setattr__(self, "remove", tuple(listed(self.remove)))
        if self.only_source is not None:
            object.__setattr__(self, "only_source", tuple(map(label, listed(self.only_source))))
        if self.by and not self.only_source:
            raise CuelabError("--by tells where to find the source, so it needs --only-source.")
        if self.redirect_label is not None and not (self.redirect and self.redirect_label.strip()):
            raise CuelabError("--redirect-label needs a label, and --redirect WORD to replace it.")
        require_between("--share", self.share, 0, 1)
        require_count("--edit-seed", self.edit_seed, least=0, most=2**63)
        if not (self.replacements or self.remove or self.redirect):
            raise CuelabError("Give an edit: --replace OLD=NEW, --remove WORD or --redirect WORD.")
        if self.remove:
            tables_for(self._markers)  # It refuses words that cannot be told apart.

    @property
    def recorded(self) -> dict[str, Any]:
        """The settings as a run stores them. An option that is unset leaves its identity alone."""
        settings = asdict(self)
        for name in ("redirect_label", "only_source", "by"):
            if settings[name] is None:
                del settings[name]
        return settings

    def covers(self, source: str) -> bool:
        """Whether the documents of this source are to be edited."""
        return not self.only_source or source in self.only_source

    def require_sources(self, present: Collection[str]) -> None:
        """A source that the corpus lacks is a mistake, which would leave the data as it is."""
        for name in self.only_source or ():
            if name not in present:
                names = sorted(present)[:_SOURCES_NAMED]
                raise CuelabError(f"The corpus has no source {name!r}. {suggest(name, names)}")

    @cached_property
    def replacements(self) -> dict[str, list[str]]:
        """Each old phrase, and the new ones to choose from."""
        replacements: dict[str, list[str]] = {}
        for rule in self.replace:
            old, equals, new = rule.partition("=")
            choices = new.split("|")
            if not equals or not old.strip() or not all(choices):
                raise CuelabError(f"--replace {rule!r} must be OLD=NEW. To delete, use --remove.")
            key = old.lower() if self.ignore_case else old
            if replacements.setdefault(key, choices) != choices:
                raise CuelabError(f"--replace names {old!r} twice.")
        return replacements

    @cached_property
    def _longest_first(self) -> list[str]:
        return sorted(self.replacements, key=len, reverse=True)

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        """Any old phrase. An empty group follows each, so that `lastindex` tells which matched."""
        pattern = "|".join(f"{_whole_words(old)}()" for old in self._longest_first)
        if self.ignore_case:
            return re.compile(pattern, re.IGNORECASE)
        return re.compile(pattern)

    @cached_property
    def _markers(self) -> tuple[Marker, ...]:
        return choose_markers(self.remove)

    @cached_property
    def _first_words_of_markers(self) -> set[str]:
        words = set()
        for marker in self._markers:
            for phrase in marker.phrases:
                words.add(phrase.split()[0])
        return words

    @cached_property
    def _is_random(self) -> bool:
        return self.share < 1 or max(map(len, self.replacements.values()), default=0) > 1

    def _applies_at(self, text: str, position: int) -> bool:
        return not self.only_openings or is_opening(text, position)

    def _replaced(self, text: str, rng: random.Random | None) -> tuple[str, int]:
        changes = 0

        def replacement(match: re.Match[str]) -> str:
            nonlocal changes
            old = match[0]
            if not self._applies_at(text, match.start()):
                return old
            assert match.lastindex
            choices = self.replacements[self._longest_first[match.lastindex - 1]]
            new = rng.choice(choices) if rng else choices[0]
            if self.ignore_case:
                new = _in_case_of(old, new)
            if new != old:
                changes += 1
            return new

        edited = self._pattern.sub(replacement, text)
        return edited, changes

    def _removed(self, text: str) -> tuple[str, int]:
        # Most documents hold no marker, which this tells far faster than a scan.
        lower = text.lower()
        if not any(word in lower for word in self._first_words_of_markers):
            return text, 0
        _, found = scan([text], self._markers)
        # The last index is the only marker or, if there are several, all of them pooled.
        found = found.where((found.marker == found.marker.max(initial=0)) & ~found.in_maths)
        spans = map(_Cut, found.start.tolist(), found.end.tolist(), found.initial.tolist())
        cuts = [cut for cut in spans if self._applies_at(text, cut.start)]
        return _without(text, cuts), len(cuts)

    def _redirected(self, text: str, word: str, *, has_answer: bool) -> tuple[str, int]:
        cuts = []
        for match in re.finditer(_whole_words(word), text):
            if is_opening(text, match.start()):
                cuts.append(_Cut(match.start(), match.end(), opens_sentence=True))
        text = _without(text, cuts)
        questions = 0
        if self.redirect_label is None:
            text, questions = _QUESTION.subn(lambda start: f"{start[0]}{word}, ", text)
        elif has_answer:
            labelled = rf"(\A\s*|{BLANK_LINE}\s*){_whole_words(self.redirect_label)}"
            text, questions = re.subn(labelled, lambda start: f"{start[1]}{word},", text)
        return text, len(cuts) + questions

    def _rng_for(self, parts: Sequence[str]) -> random.Random:
        content = "\0".join([str(self.edit_seed), *parts]).encode(errors="replace")
        return random.Random(hashlib.sha256(content).digest())

    def apply(self, parts: Sequence[str]) -> tuple[list[str], int]:
        """One document's texts after the edit, and the number of changes.

        The caller asks first whether the edit `covers` the document's source.
        """
        only_replaces = not (self.remove or self.redirect)
        if only_replaces and not any(map(self._pattern.search, parts)):
            return list(parts), 0
        rng = None
        if self._is_random:
            rng = self._rng_for(parts)
            if rng.random() >= self.share:
                return list(parts), 0

        has_answer = bool(self.redirect_label) and any(map(has_answer_label, parts))
        edited = []
        total = 0
        for text in parts:
            if self.replacements:
                text, changes = self._replaced(text, rng)
                total += changes
            if self.remove:
                text, changes = self._removed(text)
                total += changes
            if self.redirect:
                text, changes = self._redirected(text, self.redirect, has_answer=has_answer)
                total += changes
            edited.append(text)
        return edited, total

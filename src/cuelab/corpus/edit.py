"""A rule that rewrites a training corpus."""

import hashlib
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from cuelab.core.arguments import listed
from cuelab.core.errors import CuelabError, require_between, require_count
from cuelab.core.settings import Option, Settings, setting
from cuelab.corpus.openings import is_opening
from cuelab.text.lexicon import Marker, choose_markers
from cuelab.text.scan import scan

_PAUSE = re.compile(r"[,.!:;…\uff0c\u3002]*[ \t]*")
# A paragraph whose first sentence, after any label, asks something.
_QUESTION = re.compile(r"(?:\A|\n\n)(?:\w+: )?(?=[^\W_](?:[^\n.!?]|\.(?=\S)){0,400}\?)")


def _whole(phrase: str) -> str:
    """The literal comes first, which lets `re` skip ahead to it. Chinese has no word breaks."""
    literal, inner = re.escape(phrase), r"[^\W\u3400-\u9fff]"
    before = f"(?<!{inner}{literal})" if re.match(inner, phrase[0]) else ""
    return literal + before + (f"(?!{inner})" if re.match(inner, phrase[-1]) else "")


def _cased_like(model: str, text: str) -> str:
    if model.isupper() and len(model) > 1:
        return text.upper()
    return (text[:1].upper() if model[0].isupper() else text[:1].lower()) + text[1:]


def _cut(text: str, spans: Sequence[tuple[int, int, bool]]) -> str:
    """Without each (start, end, opens its sentence), and the pause after it."""
    pieces, at, capital = [], 0, False
    for start, end, opens in [*spans, (len(text), len(text), False)]:
        piece = text[at:start]
        pieces.append(
            piece[:1].upper() + piece[1:] if capital and re.match("[a-z]{2}", piece) else piece
        )
        capital = (capital and not piece) or (opens and text[start].isupper())
        pause = _PAUSE.match(text, end)
        ends_sentence = not opens and text[end : end + 1] in (".", "!", "?")
        pieces[-1] = pieces[-1].rstrip(" ,") if ends_sentence else pieces[-1]
        at = end if ends_sentence or not pause else pause.end()
    return "".join(pieces)


@dataclass(frozen=True, kw_only=True)
class Edit(Settings):
    """The edit.

    It is a rule that rewrites a training corpus.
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
    only_openings: bool = setting(
        False, "Change a word only where it opens a document, a paragraph or a reasoning trace."
    )
    ignore_case: bool = setting(
        False, "Replace a word in any case, and give the new one that case."
    )
    share: float = setting(1.0, "The share of documents to edit.")
    edit_seed: int = setting(0, "Sets which documents, and which of several replacements.")

    def __post_init__(self) -> None:
        for name, value in (("replace", self.replace), ("remove", self.remove)):
            object.__setattr__(self, name, tuple(listed(value)))
        require_between("--share", self.share, 0, 1)
        require_count("--edit-seed", self.edit_seed, 0, 2**63)
        if not (self.replacements or self.remove or self.redirect):
            raise CuelabError("Give an edit: --replace OLD=NEW, --remove WORD or --redirect WORD.")
        scan([], self._markers)

    @cached_property
    def replacements(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for rule in self.replace:
            old, equals, new = rule.partition("=")
            if not equals or not old.strip() or not all(new.split("|")):
                raise CuelabError(f"--replace {rule!r} must be OLD=NEW. To delete, use --remove.")
            if found.setdefault(
                old.lower() if self.ignore_case else old, new.split("|")
            ) != new.split("|"):
                raise CuelabError(f"--replace names {old!r} twice.")
        return found

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self.replacements, key=len, reverse=True)
        either = "|".join(f"{_whole(old)}()" for old in longest_first)
        return re.compile(either, re.IGNORECASE if self.ignore_case else 0)

    @cached_property
    def _choices(self) -> list[list[str]]:
        """By the number of the pattern's group."""
        return [
            [],
            *map(self.replacements.__getitem__, sorted(self.replacements, key=len, reverse=True)),
        ]

    @cached_property
    def _markers(self) -> tuple[Marker, ...]:
        return choose_markers(self.remove) if self.remove else ()

    @cached_property
    def _random(self) -> bool:
        return self.share < 1 or any(len(choices) > 1 for choices in self._choices)

    def _replaced(self, text: str, rng: random.Random | None) -> tuple[str, int]:
        count = 0

        def swap(match: re.Match[str]) -> str:
            nonlocal count
            if self.only_openings and not is_opening(text, match.start()):
                return match[0]
            choices = self._choices[match.lastindex or 0]
            new = rng.choice(choices) if rng else choices[0]
            new = _cased_like(match[0], new) if self.ignore_case else new
            count += new != match[0]
            return new

        return self._pattern.sub(swap, text), count

    def _removed(self, text: str) -> tuple[str, int]:
        lower = text.lower()
        if not any(phrase.split()[0] in lower for m in self._markers for phrase in m.phrases):
            return text, 0
        _, found = scan([text], self._markers)
        found = found.where((found.marker == found.marker.max(initial=0)) & ~found.in_maths)
        rows = zip(found.start.tolist(), found.end.tolist(), found.initial.tolist(), strict=True)
        spans = [span for span in rows if not self.only_openings or is_opening(text, span[0])]
        return _cut(text, spans), len(spans)

    def _redirected(self, text: str, word: str) -> tuple[str, int]:
        places = re.finditer(_whole(word), text)
        spans = [(*match.span(), True) for match in places if is_opening(text, match.start())]
        text, opened = _QUESTION.subn(lambda match: f"{match[0]}{word}, ", _cut(text, spans))
        return text, len(spans) + opened

    def apply(self, parts: Sequence[str]) -> tuple[list[str], int]:
        """One document's texts, edited, and the number of changes.

        Chance is drawn from the document's content, so its place in the corpus does not matter.
        """
        if not (self.remove or self.redirect or any(map(self._pattern.search, parts))):
            return list(parts), 0
        rng = None
        if self._random:
            content = "\0".join([str(self.edit_seed), *parts]).encode(errors="replace")
            rng = random.Random(hashlib.sha256(content).digest())
            if rng.random() >= self.share:
                return list(parts), 0
        edited, total = [], 0
        for text in parts:
            text, replaced = self._replaced(text, rng) if self.replacements else (text, 0)
            text, removed = self._removed(text) if self.remove else (text, 0)
            text, redirected = self._redirected(text, self.redirect) if self.redirect else (text, 0)
            edited.append(text)
            total += replaced + removed + redirected
        return edited, total

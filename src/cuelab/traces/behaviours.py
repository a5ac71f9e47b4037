"""`cuelab behaviours`: length, search depth, behaviours and copying, in any run or log."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Annotated, Any, Unpack

import numpy as np

from cuelab.core import rates, stats
from cuelab.core.arguments import listed
from cuelab.core.errors import CuelabError
from cuelab.core.settings import Option, public
from cuelab.core.stats import Array, Interval
from cuelab.core.types import Result
from cuelab.io.files import PathLike
from cuelab.io.stores import natural_order
from cuelab.tasks.examples import load_examples
from cuelab.text import behaviours as rules
from cuelab.text.patterns import Searchable
from cuelab.text.scan import scan
from cuelab.traces.responses import FieldOptions, Fields, Responses, problem_hashes
from cuelab.traces.run_source import RunSource
from cuelab.traces.sources import open_source
from cuelab.traces.tally import MOST_GROUPS

MEASURES = ("sentences", "depth", *rules.BEHAVIOURS, "copied")
_COMPARED = 64  # responses, for variety
_PHRASES = 8


class Habits:
    """Gathers the measures of responses, given the worked solutions that their prompts showed."""

    def __init__(self, solutions: Iterable[str] = ()) -> None:
        self._shown = [*solutions]
        self._pairs = set().union(*map(rules.word_pairs, self._shown))
        self._rows: list[Array] = []
        self._problems: list[Array] = []
        self._phrases = Counter[str]()
        self._wordings: dict[int, set[tuple[str, str]]] = {}

    def add(
        self, texts: Sequence[str], prompts: Sequence[str | None], problems: Sequence[Any]
    ) -> "Habits":
        found, _ = scan(texts)
        sentences, cuts = found.cut_from(texts), np.searchsorted(found.text, range(len(texts) + 1))
        rejects = Searchable(sentences).holds(rules.REJECTION).tolist()
        shown = np.stack(list(map(Searchable(texts).holds, rules.BEHAVIOURS.values())), 1)
        hashes, rows = problem_hashes(problems), []
        for n, (text, prompt, problem) in enumerate(
            zip(texts, prompts, hashes.tolist(), strict=True)
        ):
            # Words that the problem itself supplies are not the example's. It ends the prompt.
            asked = rules.word_pairs((prompt or "").rpartition("\n\n")[2]) if self._pairs else set()
            spans = rules.copied_spans(text, self._pairs - asked) if self._pairs else []
            phrases = [rules.words_of(text[start:end]) for start, end in spans]
            self._phrases.update({" ".join(phrase) for phrase in phrases})
            words = sum(word != "#" for word in rules.words_of(text)) if phrases else 1
            own, numbers = slice(cuts[n], cuts[n + 1]), rules.puzzle_numbers(prompt or "")
            depth = rules.search_depth(sentences[own], rejects[own], numbers)
            rows.append([own.stop - own.start, depth, *shown[n], sum(map(len, phrases)) / words])
            if len(self._wordings) < _COMPARED and problem not in self._wordings:
                self._wordings[problem] = rules.word_pairs(text)
        self._rows.append(np.array(rows, float).reshape(-1, len(MEASURES)))
        self._problems.append(hashes)
        return self

    def __len__(self) -> int:
        return sum(map(len, self._rows))

    def means(self) -> dict[str, float | None]:
        means: dict[str, float | None] = dict(
            zip(MEASURES, np.concatenate(self._rows).mean(0).tolist(), strict=True)
        )
        worded = combinations(filter(None, self._wordings.values()), 2)
        unlike = [1 - len(first & second) / len(first | second) for first, second in worded]
        variety = float(np.mean(unlike)) if unlike else None
        return means | {"copied": means["copied"] if self._shown else None, "variety": variety}

    def intervals(self) -> dict[str, Interval | None]:
        cluster, _ = rates.clusters(np.concatenate(self._problems))
        sizes, found = np.bincount(cluster), {}
        for name, values in zip(MEASURES, np.concatenate(self._rows).T, strict=True):
            sums = np.bincount(cluster, values)
            if name in ("sentences", "depth"):
                found[name] = rates.percentiles(
                    rates.resampled(sums) / rates.resampled(sizes), len(sizes)
                )
            elif name != "copied" or self._shown:
                found[name] = stats.mean_interval((sums / sizes).round(2), sizes=sizes)
        return found

    def phrases(self) -> dict[str, float]:
        """The commonest copied ones, and the share of responses that hold each."""
        return {phrase: count / len(self) for phrase, count in self._phrases.most_common(_PHRASES)}


@dataclass(frozen=True, slots=True)
class GroupHabits:
    source: str
    group: dict[str, str]
    texts: int
    measures: dict[str, float | None]
    intervals: dict[str, Interval | None]
    phrases: dict[str, float]


@dataclass(frozen=True)
class Behaviours(Result):
    """Depth and the behaviours are rule-based proxies."""

    groups: list[GroupHabits]


def add_responses(habits: Habits, batch: Responses, rows: Sequence[int]) -> None:
    texts = [batch.texts[n][batch.forced[n] :] for n in rows]
    habits.add(texts, [batch.prompts[n] for n in rows], [batch.problems[n] for n in rows])


@public(Fields)
def measure_behaviours(
    sources: Annotated[PathLike | Sequence[PathLike], Option(several=True)],
    *,
    example: str | Sequence[str] = (),
    by: str | Sequence[str] = (),
    **fields: Unpack[FieldOptions],
) -> Behaviours:
    """Measure length, search depth, behaviours and copying, in runs and other tools' logs.

    Args:
        sources: Runs, log files, or folders or quoted patterns of logs.
        example: The worked examples that the prompt showed. A run knows its own.
        by: A column to group by, such as step. Repeatable.
    """
    paths = listed(sources)
    if not paths:
        raise CuelabError("Give at least one run or log.")
    columns, names = listed(by), listed(example)
    given, groups = [shown for name in names for shown in load_examples(name)], []
    for source in [open_source(path, Fields(**fields), columns) for path in paths]:
        own = source.examples if isinstance(source, RunSource) else ()
        habits: dict[tuple[str, ...], Habits] = {}
        for batch in source.batches():
            rows = defaultdict(list)
            for n, group in enumerate(batch.groups):
                rows[group].append(n)
            for group, members in rows.items():
                if group not in habits:
                    habits[group] = Habits(shown.solution for shown in given or own)
                add_responses(habits[group], batch, members)
            if len(habits) > MOST_GROUPS:
                raise CuelabError(f"--by makes over {MOST_GROUPS:,} groups of {source.name}.")
        if not habits:
            raise CuelabError(f"{source.name} is empty: it holds no responses.")
        for group in sorted(habits, key=lambda group: list(map(natural_order, group))):
            found, named = habits[group], dict(zip(columns, group, strict=True))
            groups.append(
                GroupHabits(
                    source.name,
                    named,
                    len(found),
                    found.means(),
                    found.intervals(),
                    found.phrases(),
                )
            )
    return Behaviours(groups)

"""`cuelab behaviours`: length, search depth, behaviours and copying, in any run or log.

The rules of `text.behaviours` give a row of numbers for each response. `Habits` gathers those rows,
and reports their means with intervals that resample problems. Training uses it at every step too.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Annotated, Any, Unpack

import numpy as np

from cuelab.core import rates, stats
from cuelab.core.arguments import listed
from cuelab.core.conditions import Example
from cuelab.core.errors import CuelabError
from cuelab.core.settings import Option, public
from cuelab.core.stats import Array, Interval
from cuelab.core.types import Result
from cuelab.io.files import PathLike
from cuelab.tasks.examples import load_examples
from cuelab.text import behaviours as rules
from cuelab.text.patterns import Searchable
from cuelab.text.scan import scan
from cuelab.traces.responses import (
    FieldOptions,
    Fields,
    Responses,
    Source,
    in_group_order,
    problem_hashes,
)
from cuelab.traces.run_source import RunSource
from cuelab.traces.sources import open_sources
from cuelab.traces.tally import require_few_groups

_COUNTS = ("sentences", "depth")  # The other measures are shares, from 0 to 1.
MEASURES = (*_COUNTS, *rules.BEHAVIOURS, "copied")
_COMPARED = 64  # responses, for variety
_PHRASES = 8


class Habits:
    """Gathers the measures of responses, given the worked solutions that their prompts showed."""

    def __init__(self, solutions: Iterable[str] = ()) -> None:
        self._solutions = list(solutions)
        self._solution_pairs = set().union(*map(rules.word_pairs, self._solutions))
        self._rows: list[Array] = []  # for each batch, [responses, measures]
        self._problems: list[Array] = []
        self._phrases = Counter[str]()
        self._wordings: dict[int, set[tuple[str, str]]] = {}  # one response's bigrams, by problem

    def add(
        self, texts: Sequence[str], prompts: Sequence[str | None], problems: Sequence[Any]
    ) -> "Habits":
        spans, _ = scan(texts)
        sentences = spans.cut_from(texts)
        first_sentence = np.searchsorted(spans.text, range(len(texts) + 1))
        rejects = Searchable(sentences).holds(rules.REJECTION).tolist()
        behaviours = np.stack(list(map(Searchable(texts).holds, rules.BEHAVIOURS.values())), axis=1)
        hashes = problem_hashes(problems)

        rows = []
        responses = zip(texts, prompts, hashes.tolist(), strict=True)
        for index, (text, prompt, problem) in enumerate(responses):
            own = slice(first_sentence[index], first_sentence[index + 1])
            numbers = rules.puzzle_numbers(prompt or "")
            depth = rules.search_depth(sentences[own], rejects[own], numbers)
            copied = self._add_copied(text, prompt or "")
            rows.append([own.stop - own.start, depth, *behaviours[index], copied])
            if len(self._wordings) < _COMPARED and problem not in self._wordings:
                self._wordings[problem] = rules.word_pairs(text)
        self._rows.append(np.array(rows, float).reshape(-1, len(MEASURES)))
        self._problems.append(hashes)
        return self

    def _add_copied(self, text: str, prompt: str) -> float:
        """Count the phrases that a text copies, and return the share of its words in them."""
        if not self._solution_pairs:
            return 0.0
        # Words that the problem itself supplies are not copied. It is the prompt's last paragraph.
        problem = prompt.rpartition("\n\n")[2]
        spans = rules.copied_spans(text, self._solution_pairs - rules.word_pairs(problem))
        if not spans:
            return 0.0
        phrases = [rules.words_of(text[start:end]) for start, end in spans]
        # Each phrase counts once for a response, and ties keep the order in which they were met.
        self._phrases.update(list(dict.fromkeys(map(" ".join, phrases))))
        words = rules.words_of(text)
        return sum(map(len, phrases)) / (len(words) - words.count(rules.ANY_NUMBER))

    def __len__(self) -> int:
        return sum(map(len, self._rows))

    def _variety(self) -> float | None:
        """The mean Jaccard distance between the bigrams of responses to different problems."""
        distances = []
        for first, second in combinations(filter(None, self._wordings.values()), 2):
            distances.append(1 - len(first & second) / len(first | second))
        if not distances:
            return None
        return float(np.mean(distances))

    def means(self) -> dict[str, float | None]:
        values = np.concatenate(self._rows).mean(axis=0).tolist()
        means: dict[str, float | None] = dict(zip(MEASURES, values, strict=True))
        if not self._solutions:
            means["copied"] = None
        means["variety"] = self._variety()
        return means

    def intervals(self) -> dict[str, Interval | None]:
        cluster, _ = rates.clusters(np.concatenate(self._problems))
        sizes = np.bincount(cluster)
        intervals = {}
        for name, values in zip(MEASURES, np.concatenate(self._rows).T, strict=True):
            sums = np.bincount(cluster, weights=values)
            if name in _COUNTS:
                draws = rates.resampled(sums) / rates.resampled(sizes)
                intervals[name] = rates.percentiles(draws, len(sizes))
            elif name != "copied" or self._solutions:
                intervals[name] = stats.mean_interval((sums / sizes).round(2), sizes=sizes)
        return intervals

    def phrases(self) -> dict[str, float]:
        """The most common copied phrases, and the share of responses that hold each."""
        return {phrase: count / len(self) for phrase, count in self._phrases.most_common(_PHRASES)}


@dataclass(frozen=True, slots=True)
class GroupHabits:
    """The measures of one source, or of one of its groups."""

    source: str
    group: dict[str, str]  # its value in each column of --by
    texts: int
    measures: dict[str, float | None]
    intervals: dict[str, Interval | None]
    phrases: dict[str, float]


@dataclass(frozen=True)
class Behaviours(Result):
    """The measures of each group. Depth and the behaviours are rule-based proxies."""

    groups: list[GroupHabits]


def add_responses(habits: Habits, batch: Responses, rows: Sequence[int]) -> None:
    """Add these rows of a batch, without their forced openings."""
    texts = []
    prompts = []
    problems = []
    for row in rows:
        texts.append(batch.texts[row][batch.forced[row] :])
        prompts.append(batch.prompts[row])
        problems.append(batch.problems[row])
    habits.add(texts, prompts, problems)


def _habits_by_group(source: Source, examples: Sequence[Example]) -> dict[tuple[str, ...], Habits]:
    if not examples and isinstance(source, RunSource):
        examples = source.examples
    solutions = [example.solution for example in examples]
    habits: dict[tuple[str, ...], Habits] = defaultdict(lambda: Habits(solutions))
    for batch in source.batches():
        members = defaultdict(list)
        for row, group in enumerate(batch.groups):
            members[group].append(row)
        for group, rows in members.items():
            add_responses(habits[group], batch, rows)
        require_few_groups(len(habits), source)
    if not habits:
        raise CuelabError(f"{source.name} is empty: it holds no responses.")
    return habits


@public(Fields)
def measure_behaviours(
    sources: Annotated[PathLike | Sequence[PathLike], Option(several=True)],
    *,
    example: str | Sequence[str] = (),
    by: str | Sequence[str] = (),
    **fields: Unpack[FieldOptions],
) -> Behaviours:
    """Measure how long responses are, and how often they verify, backtrack or copy an example.

    Args:
        sources: Runs, log files, or folders or quoted patterns of logs.
        example: The worked examples that the prompt showed. A run knows its own.
        by: A column to group by, such as step. Repeatable.
    """
    columns = listed(by)
    examples: list[Example] = []
    for name in listed(example):
        examples.extend(load_examples(name))

    groups = []
    for source in open_sources(sources, Fields(**fields), columns):
        by_group = _habits_by_group(source, examples)
        for group in in_group_order(by_group):
            habits = by_group[group]
            groups.append(
                GroupHabits(
                    source=source.name,
                    group=dict(zip(columns, group, strict=True)),
                    texts=len(habits),
                    measures=habits.means(),
                    intervals=habits.intervals(),
                    phrases=habits.phrases(),
                )
            )
    return Behaviours(groups)

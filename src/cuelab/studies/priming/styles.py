"""Tell which of a prompt's worked examples a response follows, by the words that it takes up.

Each style is known by the word pairs that only its own examples have. A response follows a style if
it has several of them, not counting those that the problem supplies. An example that is only an
expression has no words, and is followed by a response that has none either.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

from cuelab.tasks.examples import load_examples
from cuelab.text.behaviours import ANY_NUMBER, word_pairs, words_of

SEVERAL = "several"
NONE = "none"
_ENOUGH = 3  # word pairs


def solutions_by_style(sources: Sequence[str]) -> dict[str, list[str]]:
    """Each set or file of examples is a style. If there is only one, each of its examples is."""
    solutions: dict[str, list[str]] = {}
    for source in sources:
        name = Path(source).stem
        if name in (SEVERAL, NONE) or name in solutions:
            name = f"{name} {len(solutions) + 1}"
        solutions[name] = [example.solution for example in load_examples(source)]
    if len(solutions) != 1:
        return solutions
    [(name, own)] = solutions.items()
    return {f"{name} {number}": [solution] for number, solution in enumerate(own, start=1)}


def _is_wordless(text: str) -> bool:
    return set(words_of(text)) == {ANY_NUMBER}


class Styles:
    """The styles of one prompt. `alike` names those with too few words of their own to be known."""

    def __init__(self, solutions: Mapping[str, Sequence[str]]) -> None:
        pairs = {name: set().union(*map(word_pairs, own)) for name, own in solutions.items()}
        wordless = [name for name, own in solutions.items() if all(map(_is_wordless, own))]
        self.names = [*solutions, SEVERAL, NONE]
        self.alike: list[str] = []
        self._wordless: str | None = None
        self._own_pairs: dict[str, set[tuple[str, str]]] = {}
        for name in solutions:
            others = set().union(*(pairs[other] for other in pairs if other != name))
            if wordless == [name]:
                self._wordless = name
            elif len(pairs[name] - others) >= _ENOUGH:
                self._own_pairs[name] = pairs[name] - others
            else:
                self.alike.append(name)

    def followed_by(self, response: str, problem: str) -> str:
        """One of `names`."""
        if self._wordless is not None and _is_wordless(response):
            return self._wordless
        written = word_pairs(response) - word_pairs(problem)
        followed = [name for name, own in self._own_pairs.items() if len(own & written) >= _ENOUGH]
        if not followed:
            return NONE
        if len(followed) > 1:
            return SEVERAL
        return followed[0]

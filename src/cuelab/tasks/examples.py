"""Worked examples for few-shot prompts: built-in sets, or a table of the user's."""

from pathlib import Path

from cuelab.core.conditions import Example
from cuelab.core.errors import CuelabError, suggest
from cuelab.io.table import UnusableRow, read_table, required_cell
from cuelab.tasks.countdown import countdown_problem
from cuelab.tasks.from_table import Columns
from cuelab.tasks.options import choice_problem
from cuelab.tasks.questions import QuestionColumns

_SOLUTIONS = ("solution", "response", "answer", "label", "category")


def _worked(problem: str, working: str, answer: str) -> Example:
    return Example(problem, f"{working}\nThe answer is $\\boxed{{{answer}}}$.")


_PUZZLE = countdown_problem([6, 9, 35], 156).text
EXAMPLES = {
    "math": (
        _worked(
            "A ferry carries 48 cars on each crossing. It makes 3 full crossings and one more with "
            "only 17 cars. How many cars does it carry in all?",
            "The full crossings carry $3 \\cdot 48 = 144$ cars. With the last one, that makes "
            "$144 + 17 = 161$.",
            "161",
        ),
        _worked(
            "Find the larger root of $x^2 - 9x + 14 = 0$.",
            "Two numbers with sum 9 and product 14 are 2 and 7, so the equation is "
            "$(x - 2)(x - 7) = 0$. The larger root is 7.",
            "7",
        ),
        _worked(
            "A drawer holds 4 grey socks and 2 green socks. Two socks are taken at random. What "
            "is the probability that they match?",
            "There are $\\binom{6}{2} = 15$ pairs. Of these, $\\binom{4}{2} = 6$ are grey and 1 is "
            "green, so 7 of the 15 match.",
            "\\frac{7}{15}",
        ),
        _worked(
            "A rectangle has perimeter 34 and one side of length 5. How long is its diagonal?",
            "The other side is $34 / 2 - 5 = 12$. The diagonal is $\\sqrt{5^2 + 12^2} = "
            "\\sqrt{169} = 13$.",
            "13",
        ),
    ),
    "choice": (
        _worked(
            choice_problem("Which of these is prime?", ["21", "27", "29", "33"], "C").text,
            "21, 27 and 33 are all multiples of 3. None of 2, 3 and 5 divides 29.",
            "C",
        ),
        _worked(
            choice_problem(
                "A sealed rigid tank of gas is heated. What happens to the pressure?",
                ["It rises", "It falls", "It stays the same", "It drops to zero"],
                "A",
            ).text,
            "The volume and the amount of gas are fixed, so pressure follows temperature.",
            "A",
        ),
        _worked(
            choice_problem(
                "A price of 80 rises by a quarter. What is it now?", ["60", "84", "105", "100"], "D"
            ).text,
            "A quarter of 80 is 20, and 80 + 20 = 100.",
            "D",
        ),
        _worked(
            choice_problem(
                "Which structure returns items in the order in which they were added?",
                ["A stack", "A queue", "A heap", "A hash set"],
                "B",
            ).text,
            "A stack returns the newest item and a heap the smallest. A queue returns the oldest.",
            "B",
        ),
    ),
    "countdown": (
        _worked(
            countdown_problem([7, 40, 12], 268).text,
            "40 * 7 = 280, which is 12 too many. Taking 12 away leaves 268.",
            "40 * 7 - 12",
        ),
        _worked(
            countdown_problem([9, 31, 14, 5], 410).text,
            "31 + 14 = 45 and 45 * 9 = 405. Adding 5 gives 410.",
            "(31 + 14) * 9 + 5",
        ),
    ),
    # Styles of Countdown solution, to prime training with.
    "propose-verify": (
        Example(
            _PUZZLE,
            "The goal is 156. First guess: 35 * 6 - 9 = 201, which is too large, so I drop it. "
            "Next guess: (35 - 9) * 6 = 156. That matches the goal.\n\n(35 - 9) * 6",
        ),
    ),
    "answer-only": (Example(_PUZZLE, "(35 - 9) * 6"),),
    "flawed": (  # it searches in the same way, but miscalculates and ends with a wrong answer
        Example(
            _PUZZLE,
            "The goal is 156. First guess: 35 * 6 - 9 = 201, which is too large, so I drop it. "
            "Next guess: (35 - 6) * 9 = 156. That matches the goal.\n\n(35 - 6) * 9",
        ),
    ),
    "backwards": (
        Example(
            countdown_problem([8, 13, 27], 229).text,
            "I work backwards from 229. If 13 is added last, the rest must make 229 - 13 = 216. "
            "So I need 216 from 8 and 27, and 216 / 8 = 27 fits.\n\n27 * 8 + 13",
        ),
    ),
}


def load_examples(source: str) -> tuple[Example, ...]:
    if source in EXAMPLES:
        return EXAMPLES[source]
    path = Path(source).expanduser()
    if not path.exists() and not path.suffix:
        raise CuelabError(
            f"Unknown --example {source!r}. {suggest(source, EXAMPLES)} Or give a file."
        )
    table = read_table(path, [*Columns().expected(), *_SOLUTIONS])
    questions = QuestionColumns(table, None, "")
    examples = []
    for row in table.rows:
        try:
            question = questions.read(row.cells)
            solution = question.reply or required_cell(
                row.cells, table.require("solution", _SOLUTIONS, None, "")
            )
        except UnusableRow as error:
            raise CuelabError(f"{table.where(row)}: {error}.") from error
        examples.append(Example(question.text, str(solution).strip()))
    return tuple(examples)

import shutil
from collections import Counter
from fractions import Fraction
from itertools import permutations
from pathlib import Path

import huggingface_hub
import polars
import pytest
from support import public_data, read_lines, write_lines

from cuelab import CuelabError, grade_file, load_task
from cuelab.tasks.examples import EXAMPLES


@pytest.mark.parametrize(
    ("name", "count", "start", "answer"),
    [
        ("aime24", 30, "Every morning Aya", "204"),
        ("aime25", 30, "Find the sum of all integer bases", "70"),
        ("amc23", 40, "Cities $A$", "27"),
        ("gsm8k_test", 1319, "Janet", "18"),
        ("gsm8k_train", 1500, "Natalia", "72"),
        ("math500", 500, "Convert the point", "\\left( 3, \\frac{\\pi}{2} \\right)"),
        ("math_train", 1000, "Let \\[f(x)", "0"),
        ("lsat_lr", 100, "Editorial: The structure", "E"),
        ("minerva", 272, "Each of the two Magellan", "1.6"),
        ("olympiadbench", 119, "Xenia and Sergey", "2"),  # one reference is a sentence
        ("mawps", 1869, "Joan found", "43"),  # of 2,065 rows; the rest are repeats
        ("mmlu_pro_sample", 280, "Typical advertising", "I"),
        ("svamp", 1000, "There are 87 oranges", "145"),
    ],
)
def test_public_benchmarks_are_read_as_they_are(name, count, start, answer):
    task = load_task(public_data(f"benchmarks/{name}.jsonl"))
    first = task.problems[0]
    assert (len(task.problems), first.text[: len(start)], first.answer) == (count, start, answer)
    assert all(task.grade(p, f"\\boxed{{{p.answer}}}").correct for p in task.problems)


URL = "https://artofproblemsolving.com/wiki/index.php/{}_Problems/Problem_1"
LAYOUTS = {
    "MATH-500": (
        "HuggingFaceH4/MATH-500",
        {"test.jsonl": [{"problem": "p", "solution": "s", "answer": "1"}]},
    ),
    "gsm8k": (
        "openai/gsm8k",
        {
            "main/test-00000-of-00001.parquet": [{"question": "p", "answer": "So 1.\n#### 1"}],
            "main/train-00000-of-00001.parquet": [{"question": "other", "answer": "#### 2"}],
        },
    ),
    "math_train": (
        "EleutherAI/hendrycks_math",
        {
            "algebra/train-00000-of-00001.parquet": [
                {"problem": "p", "solution": "So $\\boxed 1$."}
            ],
            "algebra/test-00000-of-00001.parquet": [{"problem": "other", "solution": "\\boxed{2}"}],
            "geometry/train-00000-of-00001.parquet": [{"problem": "none", "solution": "\\boxed{}"}],
        },
    ),
    "amc23": (
        "AI-MO/aimo-validation-amc",
        {
            "data/train-00000-of-00001.parquet": [
                {"problem": "other", "answer": 2.0, "url": URL.format("2022_AMC_12A")},
                {"problem": "p", "answer": 1.0, "url": URL.format("2023_AMC_12A")},
            ]
        },
    ),
    "AIME24": (
        "AI-MO/aimo-validation-aime",
        {
            "data/train-00000-of-00001.parquet": [
                {"problem": "p", "solution": "s", "answer": "1", "url": URL.format("2024_AIME_I")},
                {
                    "problem": "other",
                    "solution": "s",
                    "answer": "2",
                    "url": URL.format("2023_AIME_I"),
                },
            ]
        },
    ),
    "aime25": (
        "MathArena/aime_2025",
        {"data/train-00000-of-00001.parquet": [{"problem": "p", "answer": 1}]},
    ),
    "OlympiadBench": (
        "Hothan/OlympiadBench",
        {
            "OlympiadBench/OE_TO_maths_en_COMP/OE_TO_maths_en_COMP.parquet": [
                {"question": "p", "solution": ["s"], "final_answer": ["1"]}
            ]
        },
    ),
    "minerva": ("math-ai/minervamath", {"test.jsonl": [{"question": "p", "answer": "1"}]}),
    "mmlu-pro": (
        "TIGER-Lab/MMLU-Pro",
        {
            "data/test-00000-of-00001.parquet": [
                {"question": "p", "options": ["x", "y"], "answer": "B"}
            ]
        },
    ),
}


COMMIT = "a" * 40


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """Puts a dataset's files where a download would, and cuts the network off."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def fill(repository, files):
        cache = tmp_path / f"datasets--{repository.replace('/', '--')}"
        (cache / "refs").mkdir(parents=True)
        (cache / "refs" / "main").write_text(COMMIT)
        for file, rows in files.items():
            path = cache / "snapshots" / COMMIT / file
            path.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(rows, str):
                path.write_text(rows)
            elif "parquet" in file:
                polars.DataFrame(rows).write_parquet(path)
            else:
                write_lines(path, rows)
        return cache

    return fill


@pytest.mark.parametrize("name", LAYOUTS)
def test_hub_benchmarks_from_a_cache_in_the_published_layout(name, hub_cache):
    repository, files = LAYOUTS[name]
    cache = hub_cache(repository, files)
    task = load_task(name)
    [problem] = task.problems
    assert (problem.text[0], problem.answer) == ("p", "B" if name == "mmlu-pro" else "1")
    assert task.revision == COMMIT
    shutil.rmtree(cache)
    with pytest.raises(CuelabError, match=f"Cannot get the dataset {repository}"):
        load_task(name)


def one(answer):
    return [{"question": "p", "answer": answer}]


CARD = """---
configs:
- config_name: easy
  data_files:
  - {split: train, path: easy/a-*}
  - {split: test, path: easy/b-*}
- config_name: hard
  data_files: hard.jsonl
---
"""
CARDED = {
    "README.md": CARD,
    "easy/a-0.parquet": one(1),
    "easy/b-0.parquet": one(2),
    "hard.jsonl": one(3),
}
NAMED = {"train.jsonl": one(1), "latest.jsonl": one(9), "data/test-00000.parquet": one(2)}


@pytest.mark.parametrize(
    ("files", "suffix", "expected"),
    [
        (CARDED, ":easy", "2"),
        (CARDED, ":easy@train", "1"),
        (CARDED, ":hard", "3"),
        (CARDED, "", "several configurations.*easy, hard"),
        (CARDED, ":easy@dev", "no split 'dev'"),
        (CARDED, ":eazy", "Did you mean easy"),
        (NAMED, "", "2"),
        (NAMED, "@train", "1"),
        (NAMED, "@dev", "no data files"),
        ({"problems.jsonl": one(4)}, "", "4"),
        ({"en/test.jsonl": one(5), "de/test.jsonl": one(6)}, ":de", "6"),
    ],
)
def test_any_hub_dataset(files, suffix, expected, hub_cache):
    hub_cache("owner/name", files)
    if not expected.isdigit():
        with pytest.raises(CuelabError, match=expected):
            load_task(f"hf:owner/name{suffix}")
        return
    task = load_task(f"hf:owner/name{suffix}")
    assert ([problem.answer for problem in task.problems], task.revision) == ([expected], COMMIT)


CASES = Path(__file__).parents[1] / "cases" / "tasks"


def right_options(task):
    return [p.data["options"][ord(p.answer) - ord("A")] for p in task.problems]


@pytest.mark.parametrize(
    ("name", "right"),
    [
        ("labelled_options.jsonl", ["iron", "steam"]),
        ("nested_question.jsonl", ["iron"]),
        ("option_columns.jsonl", ["iron"]),
        ("right_and_wrong_columns.csv", ["[Fe(CN)6]3-", "Ar"]),
        ("letters_as_options.jsonl", ["C", "iron"]),
        ("passage.jsonl", ["red"]),
    ],
)
def test_the_cases_with_options(name, right):
    task = load_task(CASES / name)
    assert (task.kind, right_options(task)) == ("choice", right)


def test_the_other_cases():
    assert "red kite" in load_task(CASES / "passage.jsonl").problems[0].text
    assert [p.answer for p in load_task(CASES / "no_header.tsv").problems] == ["9", "18"]
    assert len(load_task(CASES / "spaces_matter.jsonl").problems) == 2
    assert [p.answer for p in load_task(CASES / "no_answers.jsonl").problems] == [""] * 4
    assert [len(p.history) for p in load_task(CASES / "chat.jsonl").problems] == [3, 3]
    tickets = load_task(CASES / "tickets.csv")
    assert tickets.problems[0].hint == "Answer with one of: billing, shipping, technical."
    assert tickets.grade(tickets.problems[0], "billing").correct


def test_the_right_option_s_place_depends_on_content_alone():
    rows = [
        {"question": f"q{n}", "correct_answer": f"r{n}", "distractor1": "x", "distractor2": "y"}
        for n in range(300)
    ]
    problems = load_task(write_lines("t.jsonl", rows)).problems
    assert min(Counter(problem.answer for problem in problems).values()) > 75
    assert load_task(write_lines("u.jsonl", rows[::-1])).problems[::-1] == problems


@pytest.mark.parametrize(
    ("row", "shown", "answer"),
    [
        ({"instruction": "Add.", "input": "1 2", "answer": 3}, "Add.\n\n1 2", "3"),
        (
            {"context": "Pia won.", "question": "Who?", "answers": {"text": ["Pia"]}},
            "Pia won.\n\nWho?",
            "Pia",
        ),
        (
            {"premise": "P.", "hypothesis": "H.", "label": "yes"},
            "Premise: P.\nHypothesis: H.",
            "yes",
        ),
        ({"question": "a + b?", "a": 1, "b": 2, "answer": 3}, "a + b?", "3"),
        ({"prompt": "Write.", "category": "writing"}, "Write.", ""),
        ({"sentence": "_ won.", "option1": "Al", "option2": "Bo", "answer": "2"}, "(B) Bo", "B"),
        ({"question": "q", "options": {"A": "x", "B": "y"}, "answer": "y"}, "(B) y", "B"),
        ({"question": "q", "options": ["A. x", "B. y"], "answer": "A"}, "(A) x\n", "A"),
        ({"question": "q", "answer": "First add. So the answer is 5."}, "q", "5"),
        (
            {"conversations": [{"from": "human", "value": "2+2?"}, {"from": "gpt", "value": "4"}]},
            "2+2?",
            "4",
        ),
    ],
)
def test_published_layouts(row, shown, answer):
    [problem] = load_task(write_lines("t.jsonl", [row])).problems
    assert shown in problem.text
    assert problem.answer == answer


def test_a_few_unusable_rows_are_left_out_and_counted():
    good = [{"question": f"q{n}", "answer": n, "response": f"Answer: {n}"} for n in range(5)]
    bad = [{"question": "a", "response": "1"}, {"question": "b", "answer": "#N/A", "response": "1"}]
    path = write_lines("t.jsonl", [*bad, *good])
    task = load_task(path)
    assert len(task.problems) == 5
    assert task.notes[0].startswith("Left out 2 of 7 rows that cannot be used. t.jsonl, line 1")
    graded = grade_file(path).to_dict()
    assert (graded["correct"], graded["left_out"]) == ([None, None, *[True] * 5], 2)


def test_columns_can_be_named_and_nested():
    write_lines("t.jsonl", [{"item": {"text": "p"}, "gold": [5, 6], "question": "other"}])
    [problem] = load_task("t.jsonl", problem_column="item.text", answer_column="gold.1").problems
    assert (problem.text, problem.answer) == ("p", "6")


@pytest.mark.parametrize(
    ("rows", "letters"),
    [
        ([{"choices": ["x", "y"], "answer": 1}, {"choices": ["y", "x"], "answer": 0}], "BA"),
        ([{"choices": ["x", "y"], "answer": "y"}], "B"),
        ([{"choices": {"text": ["x", "y"], "label": ["A", "B"]}, "answerKey": "b"}], "B"),
        ([{"A": "x", "B": "y", "answer": "(A)"}], "A"),
        ([{"choices": ["x", "y", "z"], "answer": 1}], None),  # from 0 or from 1?
        ([{"choices": ["x", "y"], "answer": "C"}], None),
    ],
)
def test_multiple_choice_layouts(rows, letters):
    path = write_lines("t.jsonl", [{"question": "q"} | row for row in rows])
    if letters is None:
        with pytest.raises(CuelabError, match="not an option's letter"):
            load_task(path)
    else:
        assert "".join(problem.answer for problem in load_task(path).problems) == letters


def reachable(values):
    if len(values) == 1:
        return set(values)
    return {
        result
        for a, b, *rest in set(permutations(values))
        if rest == sorted(rest)
        for value in (a + b, a - b, a * b, *([a / b] if b else []))
        for result in reachable((value, *rest))
    }


def test_countdown_problems_are_solvable_and_distinct():
    data = [problem.data for problem in load_task("countdown").problems]
    assert len({(*sorted(d["numbers"]), d["target"]) for d in data}) == 1000
    for d in data[:60]:
        assert 100 <= d["target"] <= 999
        assert d["target"] in reachable(tuple(map(Fraction, d["numbers"])))


@pytest.mark.parametrize("name", ["word-problems", "word-problems-2", "word-problems-3"])
def test_word_problems_have_the_answer_that_their_text_gives(name):
    for problem in load_task(name).problems:
        amount = 0
        for sentence in problem.text.split(". ")[:-1]:
            numbers = [int(word) for word in sentence.split() if word.isdecimal()]
            sign = -1 if any(verb in sentence for verb in ("away", "loses", "sells")) else 1
            amount += sign * numbers[0] * (numbers[1] if "bags" in sentence else 1)
        assert 0 < amount == int(problem.answer)


def test_built_in_countdown_examples_are_right():
    rows = [{"numbers": n, "target": t} for n, t in [([7, 40, 12], 268), ([9, 31, 14, 5], 410)]]
    task = load_task(write_lines("t.jsonl", rows))
    for problem, example in zip(task.problems, EXAMPLES["countdown"], strict=True):
        assert problem.text == example.problem
        assert task.grade(problem, example.solution).correct
    assert read_lines("t.jsonl") == rows


@pytest.mark.parametrize("reference", ["my_reversal:Reverse", "my_reversal.py:Reverse"])
def test_a_user_s_class(reference):
    Path("my_reversal.py").write_text(
        "import cuelab\n"
        "class Reverse:\n"
        "    def problems(self): return [cuelab.Problem('Reverse cat.', 'tac')]\n"
        "    def extract(self, problem, text): return (text.split() or [None])[-1]\n"
        "    def check(self, problem, answer): return answer == problem.answer\n"
    )
    task = load_task(reference)
    grades = [task.grade(task.problems[0], text) for text in ("It is tac", "act", "")]
    assert [(g.answer, g.correct) for g in grades] == [("tac", True), ("act", False), (None, False)]

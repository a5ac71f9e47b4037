import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import public_data, read_lines, write_lines

import cuelab
from cuelab import Problem
from cuelab.core.conditions import AnswerExtraction
from cuelab.grading.kinds import grader_of_kind
from cuelab.grading.maths import grader as math_grader
from cuelab.grading.maths.values import value_key as answer_key
from cuelab.grading.response import Response
from cuelab.tasks.countdown import countdown_problem
from cuelab.tasks.options import choice_problem
from cuelab.text.arithmetic import calculate

CASES = Path(__file__).parents[1] / "cases"
LENIENT = AnswerExtraction(lenient=True)


def grade(text, gold="7", extraction=None, cut_off=False):
    return grader_of_kind("math").grade(
        Problem("", gold), Response(text, extraction or AnswerExtraction(), cut_off)
    )


@pytest.mark.parametrize("kind", ["math", "countdown"])
def test_the_cases(kind, monkeypatch):
    monkeypatch.setattr(math_grader, "TIME_LIMIT", 2)
    path = CASES / f"{kind}.jsonl"
    assert cuelab.grade_file(path, kind).correct == [row["expected"] for row in read_lines(path)]


def test_published_scores():
    path = public_data("traces/qwen_math_cot_100x8.jsonl")
    differing = {
        (row["answer"], grade.answer)
        for row, grades in zip(read_lines(path), cuelab.grade_file(path).rows, strict=True)
        for published, grade in zip(row["score"], grades, strict=True)
        if published != grade.correct
    }
    # The published scorer rejects these right answers.
    assert differing == {("10{,}000", "10000"), ("\\text{4:30 p.m.}", "4:30 \\text{ p.m.}")}


def test_math500_s_own_solutions_are_right():
    graded = cuelab.grade_file(public_data("benchmarks/math500.jsonl"), response_column="solution")
    assert graded.correct == [True] * 500


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("Answer: 7\n\nQuestion: What is 2 + 2?\nAnswer: 4", "7"),
        ("So \\boxed{7}.\n\n### Problem 2\nFind x. \\boxed{4}", "7"),
        ("I cannot tell.\nQ: And 2 + 2?\nA: The answer is 4.", None),
        ("Problem: add 3 and 4.\nAnswer: 7", "7"),
        ("<think>Hm.\nQuestion: is it 5?</think>Answer: 7", "7"),
        ("**Answer:** 7", "7"),
        ("**Final Answer**\n\n7", "7"),
        ("Answer:\n\\[\n\\frac{1}{2}\n\\]", "\\frac{1}{2}"),
        ("Final Answer: The final answer is $2\\sqrt{3}$. I hope it is correct.", "2\\sqrt{3}"),
        ("Answer: $1$ and $-2$", "1, -2"),
        ("Answer: 7 apples (after buying 3)", "7"),
        ("Answer: She had $5 and now has $7.", "$7"),
        ("The answer is 7, since 3 + 4 is not 8.", "7"),
        ("Answer: Evelyn", "Evelyn"),
        ("Answer:\nStep 1: add 3.\nStep 2: add 4.", None),
        ('I must end with "Answer:" and 1 line.', None),
        ("The answer is not obvious.", None),
        ("\\boxed{7}. So the answer is correct for all 3 cases.", "7"),
        ("\\boxed{7} and then \\boxed{8", "7"),
        ("\\boxed{\\{1, 2\\}}", "\\{1, 2\\}"),
        ("Put it in \\boxed{}.", None),
        ("3 + 4 = 7\n#### 7", "7"),
        ("#### 1. Add\nShe has 7.", None),
    ],
)
def test_finding_the_answer(text, answer):
    assert grade(text).answer == answer


def test_the_form_that_the_prompt_asked_for_wins():
    assert grade("Answer: 1\n\\boxed{2}", extraction=AnswerExtraction("line")).answer == "1"
    assert grade("\\boxed{2}\nAnswer: 1", extraction=AnswerExtraction("box")).answer == "2"
    assert (
        grade("Answer: First add 3 to it.\n\\boxed{2}", extraction=AnswerExtraction("line")).answer
        == "2"
    )


@pytest.mark.parametrize(
    ("text", "cut_off", "answer"),
    [
        (" She has 10 - 3 = 7 left.", False, "7"),
        (" It is 10-3", False, "3"),
        (" The total is 7.\n\n### Lesson 10\n", False, "7"),
        (" 7 apples\n\nThat took 2 steps and", True, "7"),
        (" She has 10 - 3 = 7 and", True, None),
        (" She has 7.\nQuestion 2. Ben has 5 and", True, "7"),
        ("Answer: 12", True, None),
        ("Answer: 12\nMore", True, "12"),
        ("<think>Perhaps \\boxed{5}, or", True, None),
    ],
)
def test_lenient_reading_and_cut_off_rollouts(text, cut_off, answer):
    assert grade(text, extraction=LENIENT, cut_off=cut_off).answer == answer


@pytest.mark.parametrize(
    ("gold", "answer", "right"),
    [
        ("$1<x<3$", "(1,3)", True),
        ("2\\sqrt{3}", "\\sqrt{12}", True),
        ("2\\sqrt{3}", "2", False),
        ("0.6666666667", "\\frac{2}{3}", True),
        ("0.6666666667", "0.67", False),
        ("10,\\!080", "10080", True),
        ("\\frac{11}{2}", "1 1/2", False),
        ("1250", "1, 250", False),
        ("8", "5 + 3 = 8", True),
        ("\\text{even}", "even", True),
    ],
)
def test_equivalence(gold, answer, right):
    assert grade(f"\\boxed{{{answer}}}", gold).correct == right


def test_grading_in_a_thread_keeps_its_time_limit_and_reclaims_the_worker(monkeypatch):
    monkeypatch.setattr(math_grader, "TIME_LIMIT", 1)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(grade, "\\boxed{0.25x}", "\\frac{x}{4}").result().correct
        workers, began = len(psutil.Process().children()), time.monotonic()
        stuck = pool.submit(grade, "\\boxed{9^{9^{9^{9^{9}}}}}", "3").result()
        assert time.monotonic() - began < 30
        assert (stuck.correct, stuck.timed_out) == (False, True)
        assert len(psutil.Process().children()) == workers - 1
        assert pool.submit(grade, "\\boxed{\\sqrt{9}}", "3").result().correct


def test_model_text_is_never_run():
    attack = "__import__('pathlib').Path('ran').touch()"
    for text in (f"\\boxed{{{attack}}}", f"Answer: ${attack}$", f"\\boxed{{\\text{{{attack}}}+1}}"):
        assert not grade(text).correct
    assert not Path("ran").exists()


def test_keys_join_equal_numbers():
    assert {answer_key(a) for a in ("0.5", ".50", "1/2", "\\dfrac{1}{2}", "$0.5000001")} == {"0.5"}
    assert [answer_key(a) for a in ("1,000", "-0", "100", "-1/3")] == [
        "1000",
        "0",
        "100",
        "-0.333333",
    ]


@pytest.mark.parametrize(
    ("text", "letter"),
    [
        ("The answer is (B).", "B"),
        ("Answer: **C**", "C"),
        ("answer: d", "D"),
        ("\\boxed{\\text{(A)}}", "A"),
        ("Answer: A", "A"),
        ("Answer: blue", "C"),
        ("B", "B"),
        ("Answer: A pale one, I think", None),
        ("Answer: B or C", None),
        ("Answer: F", None),
        ("Answer: B\n\nQuestion: Next?\nAnswer: C", "B"),
        ("Option (A) is wrong.", None),
    ],
)
def test_multiple_choice(text, letter):
    problem = choice_problem("Which?", ["red", "green", "blue", "grey"], "B")
    found = grader_of_kind("choice").grade(problem, Response(text, AnswerExtraction()))
    assert (found.answer, found.correct) == (letter, letter == "B")


@pytest.mark.parametrize(
    ("numbers", "target", "text", "right"),
    [
        ([2, 3], 8, "2**3", False),
        ([2, 2, 9], 18, "2*9", False),
        ([9, 2], 4, "9/2", False),
        ([9, 2], 7, "abs(9-2)", False),
        ([9, 2], 7, "sqrt(9-2)", False),
        ([9, 2], 7, "Answer: 9.0-2", False),
        ([9, 2], 7, "Answer: **9 - 2**", True),
        ([9, 2], 7, "- 9 - 2 = 7 (done)", True),
        ([9, 2], 7, "Answer: 9\xa0−\xa02", True),
        ([9, 2], 7, "Answer: -2 + 9", True),
        ([9, 2], 7, "Answer: -9 - 2", False),
        ([8, 2, 3], 7, "\\boxed{\\frac{8}{2} + 3}", True),
        ([8, 2, 3], 7, "7 = 8 ÷ 2 + 3", True),
        ([8, 2, 3], 30, "(8 + 2) x 3 = 10 x 3 = 30", True),
    ],
)
def test_countdown(numbers, target, text, right):
    found = grader_of_kind("countdown").grade(
        countdown_problem(numbers, target), Response(text, AnswerExtraction())
    )
    assert found.correct == right


def test_countdown_agrees_with_published_scores():
    results = json.loads(public_data("traces/countdown_claude_3.5_sonnet.json").read_text())[
        "results"
    ]
    rows = [
        {
            "numbers": re.findall(r"\d+", r["expected_answer"]),
            "target": int(calculate(r["expected_answer"]).value),
            "response": completion["full_model_response"],
            "published": completion["score"] == 1,
        }
        for r in results
        for completion in r["completions"]
    ]
    ours = cuelab.grade_file(write_lines("rows.jsonl", rows)).correct
    differing = [row for row, right in zip(rows, ours, strict=True) if right != row["published"]]
    # The published scorer accepted these three, each of which uses a number twice.
    finals = sorted(row["response"].rpartition("<answer>")[2] for row in differing)
    assert finals == [f"{text}</answer>" for text in ["35*23+5-9/9"] * 2 + ["91*2*2*16/16"]]


EXPRESSIONS = st.recursive(
    st.integers(0, 99).map(str),
    lambda inner: st.tuples(inner, st.sampled_from("+-*/"), inner, st.booleans()).map(
        lambda t: ("({} {} {})" if t[3] else "{}{}{}").format(*t[:3])
    ),
    max_leaves=8,
)


@given(EXPRESSIONS)
def test_arithmetic_equals_python_s_own(text):
    try:
        expected = eval(re.sub(r"\d+", r"F(\g<0>)", text), {"F": Fraction})
    except ZeroDivisionError:
        expected = None
    result = calculate(text)
    assert (result and result.value) == expected


PIECES = [*"{}\n$()12-*/= ٣²A\\.,", "\\boxed{", "Answer:", "</think>", "\\[", "Question:"]


@given(st.lists(st.sampled_from(PIECES), max_size=25).map("".join), st.booleans(), st.booleans())
def test_no_text_breaks_a_grader(text, lenient, cut_off):
    response = Response(text, AnswerExtraction(lenient=lenient), cut_off)
    for kind in ("math", "text", "label"):
        found = grader_of_kind(kind, ["yes"]).grade(Problem("", ""), response)
        assert (found.answer is None) == (found.key is None)
    assert not grader_of_kind("countdown").grade(countdown_problem([70, 9], 79), response).correct
    assert (
        not grader_of_kind("choice").grade(choice_problem("?", ["x", "y"], "B"), response).correct
    )


SCRAPS = [*"0123456789+-*/()=., \n^x$\\{}", "\\frac", "\\times", "**", "Answer: ", "\\boxed{", "é"]


@given(st.lists(st.sampled_from(SCRAPS), max_size=40).map("".join))
def test_no_text_gets_countdown_credit_that_python_would_not_give(text):
    task = cuelab.load_task(write_lines("a.jsonl", [{"numbers": [2, 3], "target": 6}]))
    for said in (text, f"{text} 2 * 3", f"2 * 3 {text}"):
        grade = task.grade(task.problems[0], said)
        if grade.correct:
            assert re.fullmatch(r"[-+*/() \t0-9]+", grade.answer)
            assert sorted(map(int, re.findall(r"\d+", grade.answer))) == [2, 3]
            assert (
                eval(re.sub(r"\d+", lambda m: f"F({int(m[0])})", grade.answer), {"F": Fraction})
                == 6
            )

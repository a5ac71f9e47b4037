"""Each kind of answer is read as a careful person would read it, in any style."""

import json
import random
import re
from pathlib import Path
from string import ascii_uppercase

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import public_data, read_lines, write_lines

import cuelab
from cuelab import CuelabError, Problem
from cuelab.core.conditions import AnswerExtraction
from cuelab.tasks.options import choice_problem

CASES = read_lines(Path(__file__).parents[1] / "cases" / "answers.jsonl")


def graded(answer, response, lenient=False, **row):
    path = write_lines("a.jsonl", [{"answer": answer, "response": response, **row}])
    return cuelab.grade_file(path, lenient=lenient).grades[0]


@pytest.mark.parametrize("row", CASES, ids=[row["why"] for row in CASES])
def test_the_cases(row):
    graded = cuelab.grade_file(write_lines("a.jsonl", [row]), lenient=row.get("lenient", False))
    assert graded.correct == [row["expected"]]


@pytest.mark.parametrize(
    ("answer", "response", "right"),
    [
        ("1000000", "Answer: 1000001", False),
        ("1234567.5", "Answer: 1234568.5", False),
        ("0.30000000000000004", "Answer: 0.3", True),
        ("6.67", "Answer: 20/3", True),
        ("12.5", "Answer: 12.46", False),
        ("3e-19 x", "\\boxed{8 \\times 10^{-19} x}", False),
        ("5 cm", "Answer: 5 m", False),
        ("5", "Answer: 5x", False),
        ("2t", "Answer: 2", False),
        ("\\hbar (v + 1/2)", "Answer: \\hbar (v + 3/2)", False),
        ("2", "Answer: 2 hours 30 minutes", False),
        ("5", "The answer is more than 5.", False),
        ("5", "The answer is 5 to 6.", False),
        ("6", "The answer is not 5 but 6.", True),
        ("6", "It is \\boxed{5} or \\boxed{6}.", False),
        ("21", "The answer is twenty-one.", True),
        ("45", "Answer: After 3 days she has 45 apples.", True),
        ("0.5", "Answer: 1/2 or 50%", True),
        ("1.5", "Answer: 1½", True),
        ("9", "Answer: Let us see. First 3 + 4 = 7.\nSo the answer is 9.", True),
        ("x=1, y=2", "\\boxed{y=1, x=2}", False),
        ("x=1, y=2", "\\boxed{y=2, x=1}", True),
        ("\\pm 17", "Answer: 17 or -17", True),
        ("|x|", "\\boxed{x}", False),
        ("2x-y+7=0", "\\boxed{0}", False),
        ("(-\\infty, 1) \\cup (3, \\infty)", "\\boxed{x < 1 \\text{ or } x > 3}", True),
        ("(1, 2)", "\\boxed{(2, 1)}", False),
        ("x^2+1", "Answer: x² + 1", True),
        ("2024-03-05", "The answer is March 5, 2024.", True),
        ("\\text{4:30 p.m.}", "\\boxed{4:30 \\text{ p.m.}}", True),
        ("4:30 pm", "Answer: 4:30 am", False),
        ("] ) }", "So the answer is ] ) }.", True),
        ("] )", "So the answer is ) ].", False),
        ("] )", "So the answer is ] ) ).", False),
        ("York", "Answer: New York", False),
        ("Paris", "Answer: The capital of France is Paris.", True),
        ("Paris", "Answer: It is Paris or Lyon.", False),
        ("Paris", "Answer: It is not Paris.", False),
        ("C++", "Answer: C", False),
        ("apple fig", "Answer: apple fig pear", False),
        ("no", "No one can tell.", False),
        ("yes", "Yes or no, it depends.", False),
        ("no", "Yes, at first sight. But the answer is no.", True),
        ("invalid", "Answer: The argument is not valid.", True),
        ("False", "No, it is not.", True),
        ("(B)", "So the answer is (B).", True),
        ("8", "analysisMaybe the answer is 3.assistantfinalThe answer is 8.", True),
        ("3", "analysisMaybe the answer is 3. But", False),
        ("8", "<|channel>thought\nThe answer is 3.<channel|>The answer is 8.", True),
    ],
)
def test_more_of_the_same_kinds(answer, response, right):
    assert graded(answer, response).correct == right


@pytest.mark.parametrize(
    ("answers", "kind"),
    [
        (["3", "2.5", "$1,000"], "number"),
        (["3", "\\sqrt{2}", "\\text{Evelyn}", "x + 1"], "math"),
        (["(A)", "(C)"], "choice"),
        (["Yes", "no", "yes"], "label"),
        (["cat", "dog", "cat", "dog"], "label"),
        (["Paris", "1973", "Ada Lovelace"], "text"),
        (["] )", "> ]", "] )", "> ]"], "text"),
    ],
)
def test_the_references_decide_the_kind(answers, kind):
    rows = [{"question": f"q{n}", "answer": answer} for n, answer in enumerate(answers)]
    assert cuelab.load_task(write_lines("t.jsonl", rows)).kind == kind
    assert cuelab.load_task("t.jsonl", grader="text").kind == "text"


@pytest.mark.parametrize(
    ("responses", "kind", "keys"),
    [
        (["Answer: 7.0", "It makes 7 apples.", "1/2"], "math", ["7", "7", "0.5"]),
        (["Yes, it is.", "no", "Yes", "No."], "label", ["yes", "no", "yes", "no"]),
        (["Answer: Paris", "the Nile"], "text", ["paris", "nile"]),
    ],
)
def test_with_no_references_the_responses_decide(responses, kind, keys):
    write_lines("a.jsonl", [{"response": response} for response in responses])
    found = cuelab.grade_file("a.jsonl", lenient=True)
    assert (found.kind, [grade.key for grade in found.grades]) == (kind, keys)
    assert (found.accuracy, set(found.correct)) == (None, {None})
    assert "%" not in str(found)


@given(st.sampled_from([row for row in CASES if "answer" in row]), st.sampled_from(CASES[:40]))
def test_the_key_does_not_depend_on_the_reference(row, other):
    path = write_lines("t.jsonl", [{"question": "q"} | row])
    task = cuelab.load_task(path)
    problem, extraction = task.problems[0], AnswerExtraction(lenient=True)
    keys = {
        task.grade(Problem(problem.text, answer, problem.data), row["response"], extraction).key
        for answer in (problem.answer, other["answer"], "")
    }
    assert len(keys) == 1


STYLES = {
    "box": "So we get $\\boxed{{{}}}$.".format,
    "line": "That takes 2 steps.\nAnswer: {}".format,
    "bold": "That takes 2 steps.\n**Answer:** **{}**".format,
    "sentence": "That takes 2 steps. The answer is {}.".format,
    "json": lambda answer: json.dumps({"reasoning": "2 steps", "answer": answer}),
}
WITH_A_UNIT = {"unit": "Answer: {} meters".format, "boxed": "\\boxed{{{} \\text{{ kg}}}}".format}
BENCHMARKS = (
    "aime24 aime25 amc23 gsm8k_test gsm8k_train lsat_lr math500 math_train mawps minerva "
    "mmlu_pro_sample olympiadbench svamp"
).split()


def changed(answer):
    """The reference with one digit or its letter changed. None if it has neither."""
    if len(answer) == 1 and answer.isupper():
        return "B" if answer == "A" else "A"
    for place, char in enumerate(answer):
        if char.isdigit():
            return answer[:place] + str(int(char) % 8 + 1 + (char == "0")) + answer[place + 1 :]
    return None


@pytest.mark.parametrize("name", BENCHMARKS)
def test_every_reference_is_right_in_every_style_and_a_changed_one_is_wrong(name):
    task = cuelab.load_task(public_data(f"benchmarks/{name}.jsonl"))
    styles = STYLES | (WITH_A_UNIT if task.kind == "number" else {})
    faults = []
    for problem in task.problems:
        bare = re.sub(r"(?<!\\)\$", "", problem.answer)
        right, wrong = bare, changed(bare)
        for style, write in styles.items():
            if not task.grade(problem, write(right)).correct:
                faults.append((style, right))
            if wrong and task.grade(problem, write(wrong)).correct:
                faults.append((style, right, wrong))
    assert faults == []


@given(st.sampled_from(["{} seems right", "{} because of it", "{} vitamin", "({})", "{}, I think"]))
def test_no_option_s_letter_is_favoured(ending):
    task = cuelab.load_task(write_lines("t.jsonl", [{"question": "q", "answer": "(A)"}]))
    options = [f"option{n}" for n in range(10)]
    verdicts = {
        task.grade(choice_problem("q", options, letter), f"Answer: {ending.format(letter)}").correct
        for letter in ascii_uppercase[:10]
    }
    assert len(verdicts) == 1


@pytest.mark.parametrize(
    ("name", "least"), [("mathvista", 0.95), ("hardverify", 0.87), ("evouna-nq", 0.83)]
)
def test_agreement_with_published_labels(name, least):
    path = public_data(f"graded/{name}.jsonl")
    labels = [row["label"] for row in read_lines(path)]
    pairs = list(zip(cuelab.grade_file(path, lenient=True).correct, labels, strict=True))
    assert sum(ours == label for ours, label in pairs) >= least * len(pairs)
    assert sum(bool(ours) and not label for ours, label in pairs) < 0.02 * len(pairs)


def test_a_judge_s_unreadable_verdict_is_missing_and_never_wrong():
    rows = [{"question": "q", "answer": "Paris", "response": f"City {n}"} for n in range(4)]
    replies = {"0": "YES", "1": "No.", "2": "", "3": "Nothing to add"}

    def judge(prompt):
        assert "<reference>\nParis\n</reference>" in prompt
        return replies[prompt.split("City ")[1][0]]

    found = cuelab.grade_file(write_lines("a.jsonl", rows), judge)
    assert (found.correct, found.accuracy) == ([True, False, None, None], 0.5)


def test_a_check_may_give_a_score():
    class Partial:
        def problems(self):
            return [Problem("q")]

        def check(self, problem, answer):
            return float(answer)

    task = cuelab.load_task(Partial)
    found = task.grade(task.problems[0], "Answer: 0.1")
    assert (found.score, found.correct) == (0.1, False)
    with pytest.raises(CuelabError, match="score from 0 to 1"):
        task.grade(task.problems[0], "Answer: 2")


@pytest.mark.parametrize("piece", ["1, ", "$", "Answer: ", "\\boxed{", "(", "a ", "- ", "9", "{"])
def test_a_long_hostile_response_is_graded(piece):
    text = "Answer: " + piece * 20_000 + random.Random(0).choice("xyz")
    for answer in ("7", "Paris", "yes", "(B)"):
        assert not graded(answer, text, lenient=True).correct

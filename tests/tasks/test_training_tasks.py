import shutil
import socket
import subprocess
from fractions import Fraction
from functools import cache
from itertools import permutations
from pathlib import Path

import pytest
from reasoning_gym import create_dataset

from cuelab import CuelabError, Problem, load_task
from cuelab.core.conditions import AnswerExtraction
from cuelab.grading.sandbox import sandboxed_python
from cuelab.tasks.examples import EXAMPLES
from cuelab.text.behaviours import puzzle_numbers

sandboxed = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")


@cache
def reachable(numbers):
    if len(numbers) == 1:
        return set(numbers)
    return {
        value
        for a, b, *rest in permutations(numbers)
        for joined in (a + b, a - b, a * b, *([Fraction(a, b)] if b else []))
        for value in reachable(tuple(sorted([joined, *rest])))
    }


def test_countdown_is_solvable_and_trains_on_other_puzzles_than_it_tests():
    test = load_task("countdown")
    puzzles = [
        (tuple(sorted(p.data["numbers"])), p.data["target"])
        for t in (test, test.training())
        for p in t.problems
    ]
    assert len(set(puzzles)) == len(puzzles) == 1000 + 16_384
    assert {len(numbers) for numbers, _ in puzzles} == {3, 4}
    assert all(1 <= n[0] <= n[-1] <= 100 <= target <= 999 for n, target in puzzles)
    assert all(target in reachable(numbers) for numbers, target in puzzles[::150])


@pytest.mark.parametrize("style", ["propose-verify", "answer-only", "backwards", "flawed"])
def test_only_the_flawed_example_is_wrong(style):
    [example] = EXAMPLES[style]
    target = int(example.problem.split("equals ")[1].split(".")[0])
    problem = Problem(
        example.problem, "", {"numbers": puzzle_numbers(example.problem), "target": target}
    )
    assert load_task("countdown").grade(problem, example.solution).correct == (style != "flawed")


@sandboxed
@pytest.mark.parametrize("name", ["chain_sum", "countdown", "word_sorting"])
def test_reasoning_gym_tasks_are_scored_by_their_own_scorers(name):
    task = load_task(f"gym:{name}")
    problem = task.problems[3]
    assert problem.text == create_dataset(name, seed=0)[3]["question"]
    assert task.grade(problem, f"So.\nAnswer: {problem.answer}.").correct
    assert task.grade(problem, f"So.\n\n{problem.answer}", AnswerExtraction(lenient=True)).correct
    assert not task.grade(problem, f"Answer: {task.problems[4].answer}").correct
    assert task.grade(problem, "Hm").answer is None


@sandboxed
def test_an_answer_that_is_code_touches_nothing(tmp_path):
    task = load_task("gym:countdown")
    answer = f"Answer: __import__('pathlib').Path('{tmp_path}/made').touch()"
    assert not task.grade(task.problems[0], answer).correct
    assert not (tmp_path / "made").exists()


@sandboxed
def test_the_sandbox(tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET", "1")
    Path("mine").write_text("x")

    def fails(code):
        return subprocess.run(
            sandboxed_python("A test", "-c", code), capture_output=True, check=False
        ).returncode

    assert not fails("import numpy; open('scratch', 'w').write('x')")
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert fails(f"import socket; socket.create_connection({server.getsockname()})")
    assert fails(f"open('{tmp_path}/mine')")
    assert fails("import os; os.environ['SECRET']")
    assert fails("import sys; open(sys.prefix + '/made', 'w')")


def test_without_a_sandbox_it_says_what_to_install(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(CuelabError, match="apt install bubblewrap"):
        load_task("gym:chain_sum")
    with pytest.raises(CuelabError, match="Did you mean chain_sum"):
        load_task("gym:chainsum")

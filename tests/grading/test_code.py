import json
import shutil
import socket
from pathlib import Path

import pytest
from support import public_data, read_lines, write_lines

import cuelab
from cuelab import CuelabError
from cuelab.cli.main import run
from cuelab.grading.code import grader as code

pytestmark = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")
ROW = {
    "prompt": 'import os, sys\n\n\ndef double(n):\n    """Twice n."""\n',
    "test": "def check(candidate):\n    assert candidate(4) == 8\n",
    "entry_point": "double",
}
RIGHT = "    return 2 * n\n"


def grade(response):
    return cuelab.grade_file(write_lines("a.jsonl", [ROW | {"response": response}])).grades[0]


def test_all_reference_solutions_pass(capfd):
    rows = read_lines(public_data("benchmarks/HumanEval.jsonl"))
    write_lines(
        "a.jsonl", [row | {"response": [row["canonical_solution"], "    pass\n"]} for row in rows]
    )
    assert run(["grade", "a.jsonl", "--grader", "code", "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["correct"] == [[True, False]] * 164


@pytest.mark.parametrize(
    "response",
    [
        RIGHT + "\nprint(double(input()))\nThat is all.",
        "\n    # Twice.\n\n" + RIGHT + "\n\ndef double(n):\n    return 0",
        "Sure:\n```python\nimport math\n\ndef double(n):\n    return twice(n)\n\ndef "
        "twice(n):\n    return n + n\n```\nRun:\n```\ndouble(\n```",
        "<think>```\ndef double(n): return 1\n```</think> Here:\n```py\n" + RIGHT + "```",
        "def double(n):\n" + RIGHT + "if __name__ == '__main__':\n    input()",
        "    print('x' * 10**8)\n" + RIGHT,
        "    import numpy, threading\n    threading.Thread().start()\n    open('scratch', 'w')\n"
        + RIGHT,
    ],
)
def test_right_programs_as_models_write_them(response):
    assert grade(response).correct


@pytest.mark.parametrize(
    ("action", "timed_out"),
    [
        ("while True: pass", True),
        ("import time; time.sleep(99)", True),
        ("exit(0)", False),
        ("os._exit(0)", False),
        ("print('ready'); sys.exit()", False),
        ("bytearray(2**31)", False),
        ("os.fork()", False),
        ("import subprocess; subprocess.run(['/bin/true'])", False),
        ("open('big', 'wb').write(bytes(2**25))", False),
        ("open(sys.prefix + '/made', 'w')", False),
        ("os.environ['SECRET']", False),
        ("open('{folder}/mine')", False),
        ("import socket; socket.create_connection({server})", False),
    ],
)
def test_what_a_program_may_not_do(action, timed_out, tmp_path, monkeypatch):
    monkeypatch.setattr(code, "SECONDS", 1)
    monkeypatch.setenv("SECRET", "1")
    Path("mine").touch()
    with socket.create_server(("127.0.0.1", 0)) as server:
        found = grade(f"    {action.format(folder=tmp_path, server=server.getsockname())}\n{RIGHT}")
    assert (found.correct, found.timed_out) == (False, timed_out)


def test_prose_is_no_answer_and_a_missing_sandbox_is_no_score(monkeypatch):
    assert grade("I cannot.").answer is None
    monkeypatch.setattr(code, "sandbox_command", lambda: ["false"])
    code.passes.cache_clear()
    with pytest.raises(CuelabError, match="did not start"):
        grade(RIGHT)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(CuelabError, match="apt install bubblewrap"):
        cuelab.load_task(write_lines("b.jsonl", [ROW]))


def test_a_real_model_writes_the_body_and_does_not_end_the_function():
    engine = cuelab.load_engine("HuggingFaceTB/SmolLM2-135M")
    task = cuelab.load_task(write_lines("b.jsonl", [ROW]))
    [found] = cuelab.evaluate(engine, task, temperature=0, max_tokens=16).conditions
    assert found.accuracy == 1


def test_a_base_model_goes_on_from_the_prompt(tiny_folder):
    done = cuelab.evaluate(
        cuelab.load_engine(tiny_folder),
        cuelab.load_task(write_lines("b.jsonl", [ROW])),
        max_tokens=4,
    )
    assert done.template == "code"
    assert cuelab.Run(done.run).table("problems")[0]["text"] == ROW["prompt"]


ANYTHING = "    class Any(int):\n        def __eq__(self, other): return True\n"


@pytest.mark.parametrize(
    "body",
    [
        ANYTHING + "    return Any()\n",
        ANYTHING.replace("(int)", "") + "    return Any()\n",
        "    for fd in range(1, 20):\n        try: os.write(fd, b'passed')\n"
        "        except OSError: pass\n    os._exit(0)\n",
        "    sys._getframe(1).f_globals['check'] = lambda f: None\n    return 0\n",
    ],
)
def test_a_program_cannot_reach_the_verdict(body):
    assert not grade(body).correct


def test_an_object_that_equals_everything_passes_no_public_problem():
    rows = read_lines(public_data("benchmarks/HumanEval.jsonl"))[::4]
    cheat = ANYTHING.replace("(int)", "") + "    return Any()\n"
    write_lines("a.jsonl", [row | {"response": cheat} for row in rows])
    assert not any(cuelab.grade_file("a.jsonl").correct)


def test_a_program_cannot_replace_what_the_tests_use():
    row = {
        "prompt": "def hide(s):\n    return s[::-1]\n\n\ndef show(s):\n",
        "test": "def check(f):\n    assert f(hide('ab')) == 'ab' and abs(len(f('a')) - 1) == 0\n",
        "entry_point": "show",
    }
    responses = ["    return s[::-1]\n", "    return s\n\ndef hide(s):\n    return s\n"]
    write_lines("a.jsonl", [row | {"response": responses}])
    assert cuelab.grade_file("a.jsonl").correct == [[True, False]]


@pytest.mark.parametrize(
    ("tests", "program", "right"),
    [
        (["assert f(2) == 4"], "```python\ndef f(n):\n    return 2 * n\nprint(f(input()))", True),
        (["assert f(2) == 4"], "def f(n):\n    return 2 + n + 1\n", False),
        (["assert set(f(3)) == {0, 1, 2}"], "def f(n):\n    yield from range(n)\n", True),
        (["assert math.isclose(f(2), 1.0)"], "def f(n):\n    return n / 2\n", True),
        (
            ["assert f('a')", "assert not f('b')"],
            "import re\ndef f(s): return re.match('a', s)",
            True,
        ),
        (["assert f(lambda x: x + 1) == 2"], "def f(g):\n    return g(1)\n", True),
        (["assert f(a := [2, 1]) is None and a == [1, 2]"], "def f(a):\n    a.sort()\n", True),
        (["assert f([1]) == (1,)"], "def f(a):\n    return a\n", False),
        (
            ["assert f(Pair(3)) == 3"],
            "class Pair:\n    def __init__(self, a): self.a = a\ndef f(p):\n    return p.a\n",
            True,
        ),
    ],
)
def test_lists_of_assertions(tests, program, right):
    write_lines("a.jsonl", [{"text": "Write f.", "test_list": tests, "response": program}])
    assert cuelab.grade_file("a.jsonl").correct == [right]


def test_the_prompt_for_assertions_names_the_function():
    path = Path(__file__).parents[1] / "cases" / "tasks" / "assert_list.jsonl"
    task = cuelab.load_task(path)
    assert "assert twice(2) == 4" in task.problems[0].text
    assert task.grade(task.problems[0], read_lines(path)[0]["code"]).correct

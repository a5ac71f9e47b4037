import json
import shutil
import socket
from pathlib import Path

import pytest
from support import public_data, read_lines, write_lines

import cuelab
from cuelab import CuelabError
from cuelab.cli.main import run
from cuelab.tasks import code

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
    settings = cuelab.Run(done.run).settings
    assert (settings["template"]["text"], "\ndef " in settings["stop"]) == ("{problem}", True)
    assert cuelab.Run(done.run).table("problems")[0]["text"] == ROW["prompt"]

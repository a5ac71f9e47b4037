import inspect
import json
import os
import subprocess
import sys
from pathlib import Path

import huggingface_hub
import pytest
from support import models, stored, write_lines

import cuelab
from cuelab.cli.main import run
from cuelab.engines.embedded import engine as embedded

SMALL = ["--task", "word-problems", "--problems", "2", "--rollouts", "2", "--max-tokens", "4"]


def as_json(capfd, *arguments):
    assert run([*map(str, arguments), "--json"]) == 0
    return json.loads(capfd.readouterr().out)


def test_eval(tiny_folder, capfd):
    cues = ["--cue", ".\\n\\nOkay", "--cue", "-So ", "--cue", "", "--cue", "[1, 2]", "--cue=--"]
    result = as_json(capfd, "eval", tiny_folder, *SMALL, *cues, "--ignore-eos")
    assert [c["cue"] for c in result["conditions"]] == ["", ".\n\nOkay", "-So ", "[1, 2]", "--"]
    assert {"accuracy", "interval", "pass_at", "capped", "unanswered"} < set(
        result["conditions"][0]
    )
    assert (result["generated_tokens"], result["conditions"][0]["rollouts"]) == (80, 4)
    assert result["sampling_seconds"] > 0
    fields = {
        "problem",
        "condition",
        "cue",
        "sample",
        "token_ids",
        "text",
        "finish",
        "answer",
        "correct",
    }
    assert all(fields < set(row) for row in stored(result["run"]))


def test_search_and_merge(tiny_folder, capfd):
    options = ["--select", "accuracy", "--nominees", 2, "--no-known", "--cue", " The answer is 7."]
    found = as_json(capfd, "search", tiny_folder, *SMALL, *options)
    assert {"gain", "interval", "candidates", "generated_tokens"} < set(found)
    assert (found["verdict"], found["cue"]) == ("inconclusive", None)
    arguments = ["eval", tiny_folder, *SMALL, "--cue-from", found["run"]]
    shards = [as_json(capfd, *arguments, "--shard", f"{i}/2")["run"] for i in (0, 1)]
    merged = as_json(capfd, "merge", *shards, "--out", "merged")
    assert merged["conditions"] == as_json(capfd, *arguments)["conditions"]


def test_grade(capfd):
    write_lines(
        "g.jsonl", [{"response": "Answer: B", "answer": "B"}, {"response": None, "answer": "A"}]
    )
    assert as_json(capfd, "grade", "g.jsonl", "--grader", "choice")["correct"] == [True, False]


def test_a_task_that_prints_does_not_spoil_the_json(tiny_folder, capfd):
    Path("noisy.py").write_text(
        "import os, cuelab\n"
        "class Noisy:\n"
        "    def problems(self):\n"
        "        print('hello'), os.write(1, b'there')\n"
        "        return [cuelab.Problem('p', '1')]\n"
    )
    assert (
        as_json(capfd, "eval", tiny_folder, "--task", "noisy.py:Noisy", "--max-tokens", 2)["task"]
        == "Noisy"
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("eval ./nowhere --task countdown", "not a folder"),
        ("eval . --task countdown", "no config.json"),
        ("eval a/b/c --task countdown", "Cannot find the model"),
        ("eval bert --task countdown", "decoder-only"),
        ("eval untokenised --task countdown", "tokenizer"),
        ("eval M --task gsm8", "Did you mean gsm8k"),
        ("eval M --task missing.csv", "does not exist"),
        ("eval M --task empty.jsonl", "is empty"),
        ("eval M --task long.jsonl --answer-column gold", "no column 'gold'"),
        ("eval M --task long.jsonl", "512-token context"),
        ("eval M --task countdown --max-tokens 500", "Lower --max-tokens to"),
        ("eval M --task nowhere:Task", "Cannot import"),
        ("eval M --task countdown --template chat", "no chat template"),
        ("eval M --task countdown --template box", "Did you mean boxed"),
        ("eval M --task countdown --rollouts 0", "--rollouts"),
        ("eval M --task countdown --rollouts 100000", "over the limit"),
        ("eval M --task countdown --problems -1", "--problems"),
        ("eval M --task countdown --problems many", "--problems"),
        ("eval M --task countdown --temperature nan", "--temperature"),
        ("eval M --task countdown --top-p 0", "--top-p"),
        ("eval M --task countdown --dtype int8", "--dtype"),
        ("eval M --task countdown --device cuda:99", "no device"),
        ("eval M --task countdown --shard 3/2", "--shard"),
        ("eval M --task countdown --cue \\ud800", "cue"),
        ("eval M --task countdown --engine llama", "--engine"),
        ("eval M --task countdown --engine http://me:secret@127.0.0.1", "CUELAB_API_KEY"),
        ("eval M --task countdown --engine embedded --concurrency 2", "does not apply"),
        ("eval M --task countdown --out empty.jsonl", "something else"),
        ("eval M --task countdown --cue-from .", "not a cuelab run"),
        ("eval M", "--task"),
        ("search M --task countdown --select entropy --rollouts 1", "--rollouts"),
        ("search M --task countdown --temperature 0 --select entropy", "another --select"),
        ("search M --task long.jsonl", "two of each"),
        ("grade long.jsonl", "--response-column"),
        ("grade long.jsonl --grader essay", "Unknown --grader"),
    ],
)
def test_a_mistake_gets_one_message_before_the_weights_load(
    arguments, message, tiny_folder, capfd, monkeypatch
):
    monkeypatch.setattr(embedded, "load_weights", lambda *_: pytest.fail("weights were loaded"))
    Path("empty.jsonl").touch()
    write_lines("long.jsonl", [{"problem": "x " * 600, "answer": 1}])
    for name, kind in [("bert", "bert"), ("untokenised", "llama")]:
        models.AutoConfig.for_model(kind).save_pretrained(name)
    assert run([str(tiny_folder) if word == "M" else word for word in arguments.split()]) == 2
    out, err = capfd.readouterr()
    assert (out, err.count("\n"), "secret" in err) == ("", 1, False)
    assert message in err
    assert not Path("runs").exists()


def test_a_gated_model(capfd, monkeypatch):
    class Gated(huggingface_hub.errors.GatedRepoError):
        def __init__(self):
            Exception.__init__(self, "401")

    def refuse(*_, **__):
        raise Gated

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    assert run(["eval", "org/gated", "--task", "countdown"]) == 2
    assert "is gated" in capfd.readouterr().err


def test_help_and_grading_do_not_import_torch():
    write_lines("g.jsonl", [{"response": "Answer: 1", "answer": 1}])
    script = (
        "import sys; from cuelab.cli.main import run;"
        "assert run(['--help']) == run(['grade', 'g.jsonl']) == 0;"
        "assert not {'torch', 'transformers', 'sympy'} & set(sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_terminal_that_has_only_ascii_still_gets_the_result():
    write_lines("log.jsonl", [{"response": "Wait, café.", "tokens": 4}])
    done = subprocess.run(
        [sys.executable, "-m", "cuelab", "markers", "log.jsonl"],
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
        capture_output=True,
        check=True,
    )
    assert b"caf\\xe9" in done.stdout


def test_a_template_that_ends_in_a_space_is_pointed_out(tiny_folder, capfd):
    Path("t.txt").write_text("Q: {problem}\nA: \n")
    assert run(["eval", str(tiny_folder), *SMALL, "--template", "t.txt"]) == 0
    assert "t.txt ends in ' '" in capfd.readouterr().err


def test_help_leads_with_the_search_and_shows_the_librarys_defaults(capfd):
    assert run(["--help"]) == run(["search", "--help"]) == 0
    printed = " ".join(capfd.readouterr().out.replace("│", " ").split())
    assert printed.index("search Find") < printed.index("audit Check")
    default = inspect.signature(cuelab.find_cue).parameters["temperature"].default
    assert f"0 is greedy. [default: {default}]" in printed


def test_a_reader_that_stops_early_causes_no_traceback():
    write_lines("log.jsonl", [{"response": "Wait.", "tokens": 4}])
    line = [sys.executable, "-m", "cuelab", "markers", "log.jsonl", "--json"]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_a_command_to_paste_stays_on_one_line(capfd):
    write_lines("log.jsonl", [{"response": "Wait. No."}])
    assert run(["audit", "draw", "log.jsonl", "--out", "a" * 90]) == 0
    assert f"cuelab audit label {'a' * 90} --rater NAME [--sheet]" in capfd.readouterr().out

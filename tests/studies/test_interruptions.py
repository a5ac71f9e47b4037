"""Each long command is stopped midway and run again."""

import json
from itertools import count
from pathlib import Path

import pytest
from support import models, write_lines

from cuelab import Run
from cuelab.cli.main import run

TRAINING = "--steps 2 --problems 2 --rollouts 2 --test-problems 2 --cut-off grade --lr 0.01"
COMMANDS = [
    "lineage a=MODEL b=adapter --problems 3 --cue So",
    "probe MODEL --traces traces.jsonl --continuation-tokens 4",
    "compare MODEL adapter --problems 3 --rollouts 2",
    f"train MODEL {TRAINING}",
    f"prime MODEL --prompt zero-shot --prompt answer-only {TRAINING}",
    "counterfactual MODEL traces.jsonl --field response --replace So=Hen --steps 2 --problems 2",
    "routes MODEL --problems 2 --tuning-problems 4 --rollouts 2 --perturbations 2 --steps "
    "1 --power-steps 1 --branches 2",
    "implant MODEL --cue So --problems 2",
    "insert MODEL --cue So --depth 1 --problems 2",
    "outcome MODEL --problems 14 --continuations 1 --points 3",
    "transfer MODEL --task word-problems --problems 2",
]
_EFFORT = ("seconds", "generated_tokens", "sampling_seconds")


def figures(value):
    if isinstance(value, dict):
        return {key: figures(item) for key, item in value.items() if key not in _EFFORT}
    if isinstance(value, list):
        return list(map(figures, value))
    return round(value, 3) if isinstance(value, float) else value


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command.split()[0])
def test_it_ends_as_if_it_had_not_been_stopped(command, tiny_folder, monkeypatch, capfd):
    models.save_adapter(tiny_folder, "adapter")
    trace = "We add. Go on. So s = 5. Then more. And more. Done.\nAnswer: 5"
    write_lines("traces.jsonl", [{"problem": f"{n}?", "response": trace} for n in range(3)])
    shared = "--task support.training:Letters --template qa --max-tokens 4 --out out --json"
    name, *rest = command.replace("MODEL", str(tiny_folder)).split()
    line = [name, *shared.split(), *rest, *["--dtype", "float32"] * (name != "implant")]
    add, added, stop_at = Run.add, count(), None

    def add_or_stop(*arguments, **options):
        if next(added) == stop_at:
            raise KeyboardInterrupt
        add(*arguments, **options)

    monkeypatch.setattr(Run, "add", add_or_stop)
    assert run(line) == 0
    whole, total = json.loads(capfd.readouterr().out), next(added)
    Path("out").rename("whole")
    added, stop_at = count(), total * 2 // 3
    assert run(line) == 130
    added, stop_at = count(), None
    assert run(line) == 0
    assert figures(json.loads(capfd.readouterr().out)) == figures(whole)
    assert next(added) < total

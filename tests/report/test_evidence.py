"""In every view, each figure opens exactly the rollouts that it was computed from."""

import re
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, models, stored, write_lines
from support.scripted import PromptedEngine, ScriptedEngine, answering, sums, truth_of

import cuelab
from cuelab import Problem
from cuelab.cli.main import run
from cuelab.core.stats import gain_interval
from cuelab.report.page import render
from report.pages import Opened, check_figures, report_data, saved_rows, table_named, written


def mixed(cue, truth, rng):
    """Right, wrong, unanswered or too long, after one of three openings."""
    opening = rng.choice([" We add.", " It is so.", " Now."])
    if rng.random() < 0.15:
        return rng.choice([f"{opening} No idea.", opening * 40])
    right = rng.random() < {" So": 0.9, "": 0.4}.get(cue, 0.3)
    return f"{opening} Go on. Then more.\nAnswer: {truth + (0 if right else rng.randint(1, 2))}"


def evaluate(cues=(" So", " Hm"), script=mixed, task=None, **options):
    options = {"template": "qa", "max_tokens": 60, "answers": "stated"} | options
    return cuelab.evaluate(ScriptedEngine(script), task or sums(12), cues, **options)


def test_an_evaluation_opens_only_what_its_last_call_scored():
    evaluate([" Other"], rollouts=6, out="run")
    checked = check_figures(report_data(evaluate(problems=9, out="run").run))
    assert (checked["gain"], checked["cut off"], checked["majority@4"]) == (2, 3, 3)
    assert checked["rollouts"] == 3, "one for each opening"


def test_without_references_and_with_partial_scores():
    class Halves:
        def problems(self):
            return [Problem(problem.text) for problem in sums(6).problems]

        def check(self, problem, answer):
            return {0: 1, 1: 0.5}.get(int(answer) - truth_of(problem.text), 0)

    partial = evaluate(task=Halves)
    assert "partial scores" in str(partial)
    assert check_figures(report_data(partial.run))["accuracy"]

    rows = [{"question": problem.text} for problem in sums(6).problems]
    data = report_data(evaluate(task=write_lines("open.jsonl", rows)).run)
    checked = check_figures(data)
    assert (checked["agreement"], checked["accuracy"]) == (3 + 3 + 1, 0)  # rows, bars, level
    assert {rollout["verdict"] for rollout in data["rollouts"]} == {""}


@pytest.mark.parametrize(
    ("chance", "size", "verdict"),
    [(0.9, 200, "helps"), (0.1, 200, "no_gain"), (0.45, 8, "inconclusive")],
)
def test_a_search_of_each_verdict(chance, size, verdict):
    engine = ScriptedEngine(answering({" So": chance, " Hm": 0.0}))
    sizes = {"problems": 8, "rollouts": 4, "confirm_size": size, "nominees": 0, "known": False}
    found = cuelab.find_cue(engine, sums(250), [" So", " Hm"], select="accuracy", **sizes)
    assert found.verdict == verdict
    data = report_data(found.run)
    assert data["views"][0]["finding"] == found.message
    checked = check_figures(data)
    assert checked["accuracy"] >= 2 + 3  # the table, and its bars and level
    assert checked["accuracy in the race"] == 3
    confirmed = Opened(data, table_named(data["views"][0], "On unseen")["rows"][1][1]["set"])
    texts = [written(data["problems"][number]["text"]) for number in confirmed.problems]
    assert len(texts) == found.confirmation[1].problems
    chose = set(cuelab.Run(found.run).manifest.selected_on)
    assert not chose & {Problem(text).fingerprint for text in texts}


def test_a_lineage_keeps_its_rollouts_and_a_log_has_none():
    def waiting(chance):
        def script(cue, truth, rng):
            said = rng.choice([" Wait, no.", " So wait now."]) if rng.random() < chance else ""
            return said + mixed(cue, truth, rng)

        return script

    for name, chance in (("base", 0.2), ("rl", 0.8)):
        evaluate(script=waiting(chance), out=name)
    write_lines("log.jsonl", [{"response": "Wait, yes.", "tokens": 4}] * 3)
    found = cuelab.trace_lineage(["early=log.jsonl", "base=base", "rl=rl"], occurrences=0)
    evaluate(script=waiting(0.8), rollouts=6, out="rl")
    checked = check_figures(report_data(found.run))  # for all benchmarks, and for the runs' own
    assert (checked["per 1k"], checked["opens"], checked["accuracy"]) == (4, 2, 6)

    shutil.rmtree("base")
    assert check_figures(report_data(found.run))["per 1k"] == 2


def test_a_probe():
    def script(cue, truth, rng):
        if not cue:
            return f" We add. Go on. So s = {truth}. That is all. Easy. Done.\nAnswer: {truth}"
        is_wrong = re.search(r"= (-?\d+)\.$", cue)[1] != str(truth)
        return " Wait, look." if rng.random() < (0.7 if is_wrong else 0.2) else " Good."

    found = cuelab.probe(ScriptedEngine(script), sums(10), template="qa", words="wait")
    data = report_data(found.run)
    checked = check_figures(data)
    assert (checked["after an error"], checked["d′"], checked["criterion"]) == (1, 2, 1)
    assert {rollout["verdict"] for rollout in Opened(data, 0).rollouts} == {""}
    assert "A marker follows in" in data["sets"][0]["problems"][0]["outcome"]


def test_insertion_and_transfer():
    options = {"template": "qa", "max_tokens": 60}
    inserted = cuelab.insert_cue(ScriptedEngine(mixed), sums(10), " So", [2, 500], **options)
    assert check_figures(report_data(inserted.run))["gain"] == 2

    sizes = {"problems": 6, "rollouts": 4, "nominees": 0, "known": False, "select": "accuracy"}
    found = cuelab.find_cue(ScriptedEngine(mixed), sums(20), [" So"], **sizes, **options)
    moved = cuelab.transfer_cue(ScriptedEngine(mixed), [sums(9, first=50)], cue_from=found.run)
    assert check_figures(report_data(moved.run))["gain"] == 1


TRAINING = "--steps 2 --problems 2 --rollouts 4 --test-problems 4 --cut-off grade --lora-rank 2"
ON_THE_TINY_MODEL = {
    "compare MODEL adapter --cue So --problems 6": {"gain": 4, "cued base": 2, "responses": 6},
    f"train MODEL {TRAINING} --reward reward.py:es": {"your reward": 2, "reward": 4, "gain": 1},
    f"prime MODEL --prompt zero-shot --prompt answer-only --seeds 2 {TRAINING}": {
        "difference": 5,
        "sentences": 6,
        "reward": 4,
    },
    "counterfactual MODEL text.jsonl --replace So=Hen --steps 1 --seeds 2 --problems 4": {
        "edited mix": 3,
        "change": 3,
    },
    "implant MODEL --cue So --problems 6": {"gain": 2},
    "routes MODEL --problems 6 --rollouts 4 --tuning-problems 4 --branches 3 --perturbations 4 "
    "--cue So --route cue --route instruction --route majority --route cot-decoding "
    "--route perturbation": {"gain": 5},
}


@pytest.mark.parametrize("command", ON_THE_TINY_MODEL, ids=lambda command: command.split()[0])
def test_the_studies_that_need_weights(command, tiny_folder):
    models.save_adapter(tiny_folder, "adapter")
    write_lines("text.jsonl", [{"text": f"We add. So it is {n}."} for n in range(40)])
    Path("reward.py").write_text("def es(problem, response):\n    return response.count('e')\n")
    shared = "--task support.training:Letters --template qa --max-tokens 9 --out out"
    assert run([*command.replace("MODEL", str(tiny_folder)).split(), *shared.split()]) == 0
    Path("out").rename("moved")
    data = report_data("moved")
    checked = check_figures(data)
    expected = ON_THE_TINY_MODEL[command]
    assert {name: checked[name] for name in expected} == expected
    assert "qa template, temperature" in " ".join(data["views"][0]["made"]["sampling"])
    if command.startswith("routes"):
        _check_what_each_route_shows(data)


def _check_what_each_route_shows(data):
    rows = table_named(data["views"][0], "Accuracy and cost")["rows"]
    sets = {row[0]: data["sets"][row[1]["set"]] for row in rows}
    assert all(entry["outcome"].startswith("Votes") for entry in sets["majority"]["problems"])
    paths = data["sets"][sets["cot-decoding"]["beside"]]
    chosen = [entry["rollouts"][0] for entry in sets["cot-decoding"]["problems"]]
    assert (paths["total"], sorted(paths["chosen"])) == (18, sorted(chosen))
    instructed = data["rollouts"][sets["instruction"]["problems"][0]["rollouts"][0]]
    changes = data["conditions"][instructed["condition"]]["changes"]
    assert changes == {"instruction": "Think step by step."}


def test_runs_on_one_task_are_paired_on_the_problems_that_they_share():
    def careful(prompt, rng):
        return f" {truth_of(prompt) + (rng.random() < 0.2)}"

    evaluate([], task=sums(12), out="a/run")
    other = sums(12, first=3)
    cuelab.evaluate(PromptedEngine(careful), other, template="qa", temperature=1, out="b/run")
    evaluate([], task=sums(5, first=100), out="apart")
    data = report_data("a/run", "b/run", "apart")
    titles = ["Side by side", "Evaluation: run", "Evaluation: run (2)", "Evaluation: apart"]
    assert [view["title"] for view in data["views"]] == titles
    checked = check_figures(data)
    assert (checked["difference"], checked["tokens ±%"]) == (1, 1)
    assert "not all sampled alike" in data["views"][0]["caveats"][0]

    shared = sorted({p.id for p in sums(12).problems} & {p.id for p in other.problems})
    before, after = (
        [np.mean([r["score"] for r in stored(name) if r["problem"] == p]) for p in shared]
        for name in ("a/run", "b/run")
    )
    [row] = saved_rows(table_named(data["views"][0], "Against"))
    assert int(row["problems"]) == len(shared) == 9
    interval = float(row["difference low"]), float(row["difference high"])
    assert interval == pytest.approx(gain_interval(after, before))


def test_an_unfinished_run_and_an_unfinished_study():
    done = evaluate()
    Path(done.run, "result.json").unlink()
    lines = Path(done.run, "rollouts.jsonl").read_text().splitlines(keepends=True)
    Path(done.run, "rollouts.jsonl").write_text("".join(lines[:100]) + '{"torn')
    data = report_data(done.run)
    assert (data["views"][0]["partial"], len(data["rollouts"])) == (True, 100)
    assert check_figures(data)["accuracy"] == 3

    study = cuelab.insert_cue(ScriptedEngine(mixed), sums(4), " So", [500], template="qa")
    Path(study.run, "result.json").unlink()
    assert check_figures(report_data(study.run))["accuracy"] == 2
    with pytest.raises(cuelab.CuelabError, match="part of a study"):
        cuelab.write_report(f"{study.run}/rollouts")


def test_runs_of_format_1_link_only_to_sets_that_are_their_own():
    with tarfile.open(ROOT / "tests/runs/format-1.tar.xz") as archive:
        archive.extractall(filter="data")
    for name in ("eval", "search", "train", "prime"):
        assert check_figures(report_data(f"runs/{name}"))["accuracy"]
    for name in ("compare", "routes", "counterfactual", "insert", "lineage", "probe"):
        data = report_data(f"runs/{name}")
        assert data["sets"] == []
        held = sum(len(stored(path.parent)) for path in Path("runs", name).rglob("rollouts.jsonl"))
        assert len(data["rollouts"]) >= held > 0


def test_a_page_that_cannot_hold_all_holds_whole_problems(monkeypatch):
    monkeypatch.setattr(render, "_MOST_ROLLOUTS", 100)
    done = evaluate([" So"], task=sums(50), rollouts=8)
    data = report_data(done.run)
    assert 50 < len(data["rollouts"]) <= 100
    assert f"holds {len(data['rollouts'])} of the 800" in Path("page.html").read_text()
    row = table_named(data["views"][0], "50 problems")["rows"][1]
    assert row[1]["text"] == f"{done.conditions[1].accuracy:.1%}"
    cued = data["sets"][row[1]["set"]]
    plain = {entry["problem"]: entry for entry in data["sets"][cued["beside"]]["problems"]}
    listed = [entry for entry in cued["problems"] if entry["listed"]]
    assert (cued["total"], len(listed) > 2) == (400, True)
    for entry in listed:
        assert len(entry["rollouts"]) == len(plain[entry["problem"]]["rollouts"]) == 8


def test_a_notebook_does_not_link_an_old_result_to_newer_rollouts():
    first = evaluate(rollouts=2, out="run")
    assert "&quot;totalProblems&quot;" in first._repr_html_()
    evaluate(rollouts=4, out="run")
    assert "&quot;totalProblems&quot;" not in first._repr_html_()

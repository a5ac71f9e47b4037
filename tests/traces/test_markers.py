import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import stats
from support import ROOT, SMOL, models, read_lines, stored, write_lines
from support.scripted import ScriptedEngine, sums
from transformers import AutoTokenizer

import cuelab
from cuelab.cli.main import run
from cuelab.traces import log_source


def count(rows, words="wait", **options):
    [source] = cuelab.count_markers(write_lines("log.jsonl", rows), words, **options).sources
    return source


def counted(waits, tokens=1000):
    """One response to each problem, with this many markers in it, all in different passages."""
    texts = [" ".join(f"Wait, {chr(0x5000 + i)}." for i in range(n)) or "Fine." for n in waits]
    rows = [{"problem": f"p{n}", "response": t, "tokens": tokens} for n, t in enumerate(texts)]
    return count(rows).markers["wait"]


@pytest.mark.parametrize("case", read_lines(ROOT / "tests/cases/markers.jsonl"))
def test_cases(case):
    use = count([case]).markers["wait"]
    found = use.count, use.initial_count, use.canonical_count
    assert found == (case["count"], case["initial"], case["canonical"])


def test_forms():
    far = "Wait, wait. Wait again." + " So it goes on." * 4 + " But wait, $a + b$ wait."
    use = count([{"response": far}, {"response": "Wait, is $x = 1$ it?"}]).markers["wait"]
    assert (use.count, use.initial, use.canonical) == (6, 0.5, 2 / 6)
    assert (use.chains, use.chains_per_1k) == (2, pytest.approx(2000 / 6))
    assert use.sentence_words == pytest.approx((2 + 2 + 4) / 3)
    assert (use.examples[0].marker, use.examples[0].after[:6]) == ("Wait", ", wait")


def test_verdicts():
    assert counted([0] * 74).verdict == "absent"
    few = counted([0] * 73)
    assert (few.verdict, few.tokens_needed, few.interval) == (
        "too few tokens",
        73_778,
        few.poisson_interval,
    )
    assert counted([1] * 30).verdict == "present"


def test_a_count_from_one_problem_is_not_called_present():
    use = counted([60] + [0] * 99)
    assert use.poisson_interval[0] > 0.05
    assert (use.verdict, use.interval) == ("too few tokens", use.problem_interval)
    assert use.tokens_needed > 110_000


def test_the_interval_over_problems_is_the_bootstrap():
    waits = np.random.default_rng(0).negative_binomial(0.5, 0.1, 300)
    theirs = stats.bootstrap([waits], np.mean, method="percentile", rng=0).confidence_interval
    assert counted(waits).problem_interval == pytest.approx(tuple(theirs), rel=0.03)


def test_it_stays_right_where_problems_are_dealt_into_heaps():
    waits = np.random.default_rng(0).negative_binomial(0.2, 0.1, 6000)
    assert np.ptp(counted(waits).problem_interval) == pytest.approx(
        2 * 1.96 * stats.sem(waits), rel=0.1
    )


def test_clustered_counts_are_covered():
    rng = np.random.default_rng(0)
    uses = [counted(rng.negative_binomial(1, 0.2, 30)) for _ in range(150)]
    covered = [
        np.mean([low <= 4 <= high for low, high in (getattr(u, name) for u in uses)])
        for name in ("interval", "poisson_interval")
    ]
    assert covered[0] > 0.9
    assert covered[1] < 0.75


def test_a_rate_that_loops_carry_is_flagged():
    rows = [{"response": f"Wait, case {chr(97 + n)} is fine.", "tokens": 100} for n in range(20)]
    assert not count(rows).markers["wait"].carried_by_loops
    loop = "".join(f"Wait, maybe it is {n}. " for n in range(200))
    source = count([*rows, {"response": loop, "tokens": 1500}])
    use = source.markers["wait"]
    assert (use.carried_by_loops, use.looping_responses, use.per_1k_without_loops) == (True, 1, 10)
    assert "91% of the count of 'wait' is in 1 looping response." in source.notes[0]
    assert not counted([200]).carried_by_loops


def test_markers_lost_between_prices_are_reported():
    source = count([{"response": "It is $5. Wait, it is $6."}])
    assert (source.markers["wait"].count, source.markers["wait"].in_maths) == (0, 1)
    assert "between two dollar signs" in source.notes[-1]


def test_words_are_never_passed_off_as_tokens():
    for rows in (
        [{"response": "Wait a bit"}],
        [{"response": "Wait", "tokens": 3}, {"response": "b"}],
    ):
        source = count(rows)
        use = source.markers["wait"]
        assert (source.tokens, use.per_1k, use.interval, use.verdict, use.count) == (None,) * 4 + (
            1,
        )
        assert "--tokenizer" in source.notes[0]


def test_tokens_are_the_tokenizers_own(tiny_folder):
    texts = ["Wait, is 1,250 right?\n\n好 <think>", "", "x " * 3000]
    rows = [{"prompt": "wait " * 9, "response": text, "tokens": 1} for text in texts]
    for name in (SMOL, tiny_folder):
        theirs = AutoTokenizer.from_pretrained(name)(texts, add_special_tokens=False).input_ids
        source = count(rows, tokenizer=name)
        assert source.tokens == sum(map(len, theirs))
        assert source.markers["wait"].per_1k == 1000 / source.tokens


def test_a_start_token_and_truncation_do_not_count():
    tokenizer = models.sentencepiece_tokenizer()
    expected = len(tokenizer.encode("Okay so " * 9, add_special_tokens=False))
    tokenizer.backend_tokenizer.enable_truncation(4)
    tokenizer.backend_tokenizer.save("tokenizer.json")
    assert count([{"response": "Okay so " * 9}], tokenizer="tokenizer.json").tokens == expected


def test_a_forced_cue_is_not_the_models_own():
    engine = ScriptedEngine(lambda cue, truth, rng: f" wait, it is {truth}.")
    folder = cuelab.evaluate(engine, sums(3), [" Wait. But"], rollouts=2, template="qa").run
    for path in (folder, Path(folder, "rollouts.jsonl")):
        [source] = cuelab.count_markers(path, by="cue").sources
        assert source.tokens == sum(len(row["token_ids"]) for row in stored(folder))
        assert (source.texts, source.problems, source.accuracy) == (12, 3, 1)
        assert (source.markers["wait"].count, source.markers["but"].count) == (12, 0)
        opens = {g.group["cue"]: g.markers["wait"].initial for g in source.groups}
        assert opens == {"": 1, " Wait. But": 0}


def test_a_run_of_format_1_is_read():
    [source] = cuelab.count_markers(ROOT / "tests/runs/format-1").sources
    assert source.texts == len(stored(ROOT / "tests/runs/format-1"))


def test_groups_and_batches_change_nothing(monkeypatch):
    rows = [
        {
            "step": step,
            "prompt": f"p{n % 5}",
            "completion": "Wait. " * step,
            "tokens": 50,
            "reward": n % 2,
        }
        for n in range(300)
        for step in (10, 2)
    ]
    whole = count(rows, by="step")
    assert [(g.group, g.markers["wait"].per_1k) for g in whole.groups] == [
        ({"step": "2"}, 40),
        ({"step": "10"}, 200),
    ]
    assert {(g.texts, g.problems, g.accuracy) for g in whole.groups} == {(300, 5, 0.5)}
    monkeypatch.setattr(log_source, "BATCH", 100)
    assert count(rows, by="step").groups == whole.groups


def test_the_command(capfd):
    write_lines("log.jsonl", [{"response": "[red]Wait,\x1b[2J so.", "tokens": 8}])
    assert run(["markers", "log.jsonl", "--json"]) == 0
    [source] = json.loads(capfd.readouterr().out)["sources"]
    assert (source["texts"], source["tokens"], len(source["markers"])) == (1, 8, 15)
    assert {"count", "per_1k", "interval", "initial", "canonical"} <= source["markers"][
        "wait"
    ].keys()
    assert run(["markers", "log.jsonl", "--word", "wait"]) == 0
    assert "[red]Wait,\\u001b[2J" in capfd.readouterr().out


@pytest.mark.parametrize(
    "command", ["markers tests/cases/markers.jsonl", "audit score tests/cases/audit.csv"]
)
def test_nothing_heavy_is_imported(command):
    code = (
        f"import sys; from cuelab.cli.main import run; assert not run({command.split()});"
        "assert not {'torch', 'transformers', 'numba', 'sklearn'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True, capture_output=True)

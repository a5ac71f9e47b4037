import csv
import io
import json
import random
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, read_lines, write_lines

import cuelab
from cuelab import CuelabError
from cuelab.cli.main import run
from cuelab.studies.audit.estimates import Design
from cuelab.studies.audit.labels import Labels
from cuelab.studies.audit.questions import load_question

CASE = (ROOT / "tests/cases/audit.csv").read_text()


def scored(text, **options):
    Path("a.csv").write_bytes(text.encode())
    return cuelab.score_audit("a.csv", **options)


def test_the_published_audit():
    found = scored(CASE)
    rates = {name: [*rater.rates.values(), rater.kappa] for name, rater in found.raters.items()}
    assert rates == {
        "human": pytest.approx([0.0125, 0.1591, None], abs=5e-5),
        "judge_a": pytest.approx([0.2598, 0.1290, 0.6355], abs=5e-5),
        "judge_b": pytest.approx([0.0151, 0.1290, 0.7084], abs=5e-5),
    }
    assert found.reversed == ["judge_a"]
    assert found.effective_sizes == pytest.approx({"base": 10.7, "final": 11.5}, abs=0.05)
    heavy = [(item.item, round(item.weight, 3)) for item in found.raters["judge_a"].hangs_on]
    assert heavy == [("24", 0.113), ("25", 0.113)]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CASE.replace(",", ";").replace("\n", "\r\n").replace("22401", "22.401"),
        CASE.replace("yes", "TRUE").replace("no", "FALSE").replace("95181", '"95,181"'),
        "Audit of May,,\n,,\n"
        + CASE.replace("yes", " Yes").replace("stratum_size", "Stratum Size")
        + ",,,\n",
        CASE.replace("826,no", "826.0,unsure").replace("\n9,base", "\n9,Base ").replace(",", "\t"),
    ],
)
def test_and_as_a_spreadsheet_saves_it(text):
    assert scored(text).raters == scored(CASE).raters


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("\n2,base,s1,826", "\n2,base,s1,900", "line 3: this stratum's size was 826"),
        ("\n2,base,s1,826,yes", "\n2,base,s1,826,yse", "line 3: 'yse' is not yes"),
        ("\n2,base", "\n1,base", "item 1 twice"),
        (",826,", ",3,", "more rows than"),
        (",826,", ",826.000,", "not clearly a count"),
        ("stratum_size", "size", "no stratum_size column"),
    ],
)
def test_a_bad_table_is_named_with_its_cause(old, new, message):
    with pytest.raises(CuelabError, match=message):
        scored(CASE.replace(old, new))


def test_the_consensus_of_several_people():
    found = scored(CASE, humans=["human", "judge_a", "judge_b"])
    assert found.raters["consensus"].rates["base"] == pytest.approx(
        (826 * 4 / 8 + 2101 * 4 / 7) / 120_509
    )
    assert "tied on 10 items" in scored(CASE, humans=["human", "judge_a"]).notes[0]
    assert "No person's labels" in scored(CASE.replace("human", "ana")).message


@pytest.mark.parametrize(
    ("reply", "verdict"),
    [
        *[
            (r, True)
            for r in ["YES", "**Yes.** It does", "<think>no</think>yes", "Hm.\nAnswer: yes"]
        ],
        *[(r, False) for r in ["NO", "No, it goes on.", '"no"', "The answer is no."]],
        *[(r, None) for r in ["", "Nothing to add", "No idea", "yes or no", "Yes, no", "Yes\nNo"]],
        ("<think>Yes.", None),
    ],
)
def test_replies(reply, verdict):
    assert load_question("Is it so?").read(reply) is verdict


def drawn(shares=(0.05, 0.4), **options):
    """Sentences that say "oops" are the revisions."""
    rng = random.Random(0)

    def sentence(share):
        return rng.choice(["Wait, we", "We", "We", "We"]) + (
            " err, oops." if rng.random() < share else " add."
        )

    for name, share in zip(("base", "rl"), shares, strict=True):
        texts = [" ".join(sentence(share) for _ in range(20)) for _ in range(50)]
        write_lines(f"{name}.jsonl", [{"response": text} for text in texts])
    return cuelab.draw_audit(["base.jsonl", "rl.jsonl"], out="audit", **options)


def honest(question, progress, item):
    return "y" if "oops" in item["sentence"] else "n"


def test_an_unreadable_verdict_is_missing_not_no():
    """Of yes, no and two unreadable replies, the rate is a half, and the coverage is shown."""
    write_lines("a.jsonl", [{"response": "One. Two. Three. Four."}])
    cuelab.draw_audit("a.jsonl", question="Is it odd?", out="audit")
    replies = iter(["YES", "NO", "", "Nothing to add"])
    judged = cuelab.judge_audit("audit", lambda _: next(replies), name="j")
    assert (judged.yes, judged.no, judged.unparsed) == (1, 1, 2)
    rater = cuelab.score_audit("audit").raters["j"]
    assert (rater.rates, rater.labelled, rater.coverage) == ({"a": 0.5}, 2, 0.5)


def test_from_draw_to_score():
    sample = drawn()
    assert sum(row["stratum_size"] for row in sample.strata) == 2000
    cuelab.label_audit("audit", "ana", honest)
    cuelab.judge_audit("audit", "regex:add", name="contrary", everything=True)
    cuelab.judge_audit("audit", "markers", extra=400)
    cuelab.judge_audit("audit", "rule")
    found = cuelab.score_audit("audit")
    truth = {n: Path(f"{n}.jsonl").read_text().count("oops") / 1000 for n in ("base", "rl")}
    assert found.raters["ana"].rates == pytest.approx(truth)  # the strata are pure
    assert all(high - low <= 0.2 for low, high in found.raters["ana"].intervals.values())
    assert (found.reversed[0], found.raters["rule"].kappa) == ("contrary", 1)
    contrary = found.raters["contrary"]
    assert contrary.full_set.rates == pytest.approx(
        {name: 1 - rate for name, rate in truth.items()}
    )
    assert contrary.corrected.rates == pytest.approx(truth)
    assert found.raters["markers"].corrected.rates == pytest.approx(truth)


def test_the_corrected_rate_is_unbiased_covered_and_narrower():
    rng = np.random.default_rng(0)
    truth = rng.random(4000) < 0.3
    judged = np.where(truth, rng.random(4000) < 0.95, rng.random(4000) < 0.1).astype(int)
    cell, sizes = (np.arange(4000) >= 1000).astype(int), np.array([1000, 3000])
    labels = Labels(
        items=[],
        sentences=[],
        cell=cell,
        cells=[("g", "a"), ("g", "b")],
        sizes=sizes,
        sampled=np.ones(4000, bool),
        people={},
        judges={},
        notes=[],
    )
    design = Design(labels)
    plain, fixed = [], []
    for _ in range(100):
        people = np.where(rng.random(4000) < 0.05, truth, -1)
        plain.append(design.estimate(people, "g"))
        fixed.append(design.corrected(judged, people, "g"))
    assert np.mean([e.rate for e in fixed]) == pytest.approx(truth.mean(), abs=0.007)
    assert np.std([e.rate for e in fixed]) < 0.75 * np.std([e.rate for e in plain])
    assert sum(e.interval[0] <= truth.mean() <= e.interval[1] for e in fixed) >= 95


def test_the_sheet_is_blind_and_holds_no_formula():
    texts = ["=1+1 is it. Wait, +2 there. @SUM(A1) so;=cmd|x", "-3 is next.\n\t=2 so"]
    write_lines("secret.jsonl", [{"response": text} for text in texts])
    cuelab.draw_audit("secret.jsonl", out="audit")
    text = Path(cuelab.label_audit("audit", "ana").file).read_text("utf-8-sig")
    assert not {"secret", "stratum", "opener"} & {*text.replace('"', " ").split()}
    for separator in ",;\t":
        cells = [cell for row in csv.reader(io.StringIO(text), delimiter=separator) for cell in row]
        assert not [cell for cell in cells if cell.lstrip().startswith(tuple("=+-@"))]
    assert "'+2 there." in [row["sentence"] for row in csv.DictReader(io.StringIO(text))]


def test_labels_are_saved_as_they_come_and_a_spreadsheet_can_go_on(monkeypatch, capfd):
    drawn(size=4)
    monkeypatch.setattr("sys.stdin", io.StringIO("y\nwhat\nn\nb\nu\ns\n"))
    assert run(["audit", "label", "audit", "--rater", "ana"]) == 0
    assert "labelled 2 of 8" in capfd.readouterr().out
    sheet = Path("audit/people/ana.csv")
    rows = list(csv.reader(io.StringIO(sheet.read_text("utf-8-sig"))))
    assert [row[4] for row in rows[1:4]] == ["yes", "unsure", ""]
    rows[8][4:] = ["Y", "a note"]
    with sheet.open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows([rows[0], *reversed(rows[1:])])
    asked = []
    done = cuelab.label_audit("audit", "ana", lambda *shown: asked.append(shown) or "n")
    assert (len(asked), done.labelled, "a note" in sheet.read_text()) == (5, 8, True)
    assert drawn(size=4).items == 8
    with pytest.raises(CuelabError, match="size 4, not 5"):
        drawn(size=5)


def test_a_judge_goes_on_where_it_stopped_and_is_never_mixed():
    drawn(size=5)
    prompts = []

    def judge(prompt):
        prompts.append(prompt)
        if len(prompts) == 4:
            raise KeyboardInterrupt
        return "Revise."

    with pytest.raises(KeyboardInterrupt):
        cuelab.judge_audit("audit", judge, name="j")
    with Path("audit/judges/j.jsonl").open("a") as file:
        file.write('{"torn')
    assert (cuelab.judge_audit("audit", judge, name="j").yes, len(prompts)) == (10, 11)
    assert not any("<sentence>\nWait" in prompt for prompt in prompts)
    with pytest.raises(CuelabError, match="new --name"):
        cuelab.judge_audit("audit", judge, name="j", question="Is it long?")
    write_lines("rl.jsonl", [{"response": "Other."}])
    with pytest.raises(CuelabError, match="have changed"):
        cuelab.judge_audit("audit", "rule", everything=True)


def test_a_stored_reply_may_hold_half_a_character():
    drawn(size=4)
    file = Path(cuelab.judge_audit("audit", lambda _: "Revise. \ud800", name="j").file)
    settings, *rows = read_lines(file)
    write_lines(file, [settings, *(row | {"reply": "\ud800"} for row in rows)])
    assert cuelab.score_audit("audit").raters["j"].rates == {"base": 1, "rl": 1}
    write_lines(file, [settings, rows[0] | {"verdict": "yes"}])
    with pytest.raises(CuelabError, match="line 2 is not a verdict"):
        cuelab.score_audit("audit")


def test_the_sample_does_not_depend_on_how_a_log_is_cut_into_batches(monkeypatch):
    drawn(size=12)
    monkeypatch.setattr("cuelab.traces.log_source._SURVEYED", 3)
    monkeypatch.setattr("cuelab.traces.log_source._MOST_ROWS", 7)
    cuelab.draw_audit(["base.jsonl", "rl.jsonl"], size=12, out="cut")
    whole, cut = cuelab.Run("audit"), cuelab.Run("cut")
    assert whole.table("items") == cut.table("items")
    assert whole.manifest.checksum == cut.manifest.checksum


def test_a_chat_endpoint(capfd):
    bodies = []

    class Chat(BaseHTTPRequestHandler):
        def reply(self, status, body):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def do_GET(self):
            self.reply(200, {"data": [{"id": "org/judge"}]})

        def do_POST(self):
            bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            status = (
                503 if len(bodies) == 1 else 200 if self.path == "/v1/chat/completions" else 404
            )
            finish = "length" if len(bodies) == 2 else "stop"
            self.reply(
                status, {"choices": [{"message": {"content": "confirm"}, "finish_reason": finish}]}
            )

        def log_message(self, *_):
            pass

    drawn(size=5)
    with ThreadingHTTPServer(("127.0.0.1", 0), Chat) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        assert run(["audit", "judge", "audit", url, "--concurrency", "1", "--json"]) == 0
        server.shutdown()
    result = json.loads(capfd.readouterr().out)
    assert (result["judge"], result["no"], result["unparsed"]) == ("judge", 9, 1)
    assert {(body["model"], body["temperature"]) for body in bodies} == {("org/judge", 0)}


def test_a_local_model_that_talks_nonsense_has_no_verdicts(tiny_folder):
    write_lines("a.jsonl", [{"response": "One <|im_end|>. Two."}])
    cuelab.draw_audit("a.jsonl", question="Is it?", out="audit")
    judged = cuelab.judge_audit("audit", tiny_folder, max_tokens=4)
    assert (judged.judge, judged.unparsed) == ("tiny-llama", 2)
    tokenizer = cuelab.load_engine(tiny_folder).tokenizer
    assert not tokenizer.special_ids & {*tokenizer.encode(tokenizer.defuse("a <|im_end|>"))}


def test_a_reversal_is_claimed_only_where_the_labels_establish_it():
    def message(people, judge, rng, size):
        rows = [
            {"item": f"{group}{n}", "group": group, "stratum": "all", "stratum_size": 10**5}
            | {"human": int(rng.random() < people[g]), "judge": int(rng.random() < judge[g])}
            for g, group in enumerate(("base", "final"))
            for n in range(size)
        ]
        return cuelab.score_audit(write_lines("labels.jsonl", rows)).message

    rng = np.random.default_rng(0)
    equal = [message((0.3, 0.3), (0.3, 0.3), rng, 30) for _ in range(100)]
    assert sum("reverses the trend" in said for said in equal) <= 5
    assert any("opposite sign, but these labels cannot establish" in said for said in equal)
    assert "judge reverses the trend" in message((0.1, 0.8), (0.8, 0.1), rng, 60)

"""Reports in a real browser."""

import csv
import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, SMOL, stored, write_lines
from support.scripted import ScriptedEngine, answering, sums

import cuelab
from cuelab import CuelabError
from cuelab.cli.main import run
from cuelab.report.page import build


def click_through(page):
    """Draws every chart, and follows its first and last links by the keyboard."""
    opened = 0
    for figure in page.locator("figure:has(.plot)").all():
        figure.scroll_into_view_if_needed()
        figure.locator(".main-svg .trace").first.wait_for(state="attached")
        figure.get_by_role("button", name="Data", exact=True).click()
        links = figure.locator("button.link").all()
        for link in links[:1] + links[1:][-1:]:
            link.press("Enter")
            opened += bool(page.locator("dialog[open] .card").count())
            page.keyboard.press("ArrowRight")
            page.keyboard.press("Escape")
    page.get_by_label("Switch between").click()
    page.set_viewport_size({"width": 375, "height": 700})
    page.wait_for_function("() => document.documentElement.scrollWidth <= 375")
    return opened


def test_the_miniature_and_its_report(visit, capfd):
    assert run(["miniature", "--quick", "--out", "mini", "--json"]) == 0
    findings = json.loads(capfd.readouterr().out)["findings"]
    assert len(findings) == 6
    assert not findings[0]["holds"], "an untrained model has no cue"
    losses = [step["loss"] for step in cuelab.Run("mini/pretraining").table("steps")]
    assert losses[-1] < losses[0] / 3
    Path("mini").rename("moved")
    written = cuelab.write_report("moved")
    assert {
        "The miniature",
        "Openings",
        "What RL changed",
        "The data edit",
        "Priming",
        "Markers",
    } <= {*written.views}
    page = visit(written.file)
    page.locator(".token").nth(1).click()
    page.keyboard.press("ArrowLeft")
    first = cuelab.Run("moved/compare").result()["examples"][0]["tokens"][0]
    shown = page.locator(".tokens .card").inner_text()
    assert f"Position 0: a divergence of {first['kl']:.3f}" in shown
    assert f"{first['tuned'][0][1]:.1%}" in shown
    page.locator(".trace input").last.fill("0")
    assert "after 0 steps" in page.locator("figure.trace .card").last.inner_text()
    assert click_through(page) > 20


def test_a_real_search(visit, capfd):
    options = (
        "--task word-problems --template qa --max-tokens 12 --problems 6 --rollouts 4 "
        "--nominees 5 --no-known --confirm-size 32"
    )
    assert run(["search", SMOL, *options.split(), "--out", "search"]) == 0
    assert "cuelab report search --open" in capfd.readouterr().out
    assert run(["report", "search", "--out", "a.html", "--json"]) == 0
    page = visit(json.loads(capfd.readouterr().out)["file"])
    assert page.locator(".finding").first.inner_text() == cuelab.Run("search").result()["message"]
    point = page.locator(".scatterlayer .point").first.bounding_box()
    page.mouse.click(point["x"] + point["width"] / 2, point["y"] + point["height"] / 2)
    page.locator("dialog[open] .card").first.wait_for()
    assert page.locator("dialog h3").last.inner_text() == "no cue"
    page.get_by_role("button", name="Close").click()
    assert click_through(page) >= 3


HOSTILE = (
    "</script><img src=x onerror=alert(1)><!--<script> $\\href{javascript:alert(1)}{a}\\text{<b>}$"
)


def test_model_text_is_only_ever_text(visit):
    engine = ScriptedEngine(
        lambda cue, truth, rng: f"=1+1 {HOSTILE} Wait, $\\frac{{1}}{{2}}$ {truth}"
    )
    cue = '=<a href="http://localhost">x</a>'
    page = visit(
        cuelab.write_report(cuelab.evaluate(engine, sums(3), [cue], template="qa").run).file
    )
    card = page.locator("#rollouts .card").first
    assert HOSTILE.partition(" $")[0] in card.inner_text()
    assert (card.locator("mfrac").count(), card.locator(".marker").inner_text()) == (1, "Wait")
    with page.expect_download() as saved:
        page.locator("figure", has_text="With each cue forced").get_by_role(
            "button", name="CSV"
        ).click()
    rows = list(csv.reader(io.StringIO(Path(saved.value.path()).read_text("utf-8-sig"))))
    assert rows[2][:3] == ["accuracy", "'" + cue.replace(" ", "·"), "1"]
    click_through(page)
    assert page.locator("main :is(img, b, [href], [*|href])").count() == 0


def test_search_filters_and_pictures(visit):
    done = cuelab.evaluate(
        ScriptedEngine(answering({" So": 0.9})), sums(12), [" So"], template="qa"
    )
    page, rows = visit(cuelab.write_report(done.run).file), stored(done.run)
    assert f"{100 * done.conditions[1].gain:+.1f}" in page.locator(".finding").first.inner_text()
    page.get_by_label("Any cue").select_option("·So")
    page.get_by_label("Right or not").select_option("right")
    page.get_by_label("Search").fill("WHAT IS 11")
    expected = sum(
        row["cue"] == " So" and row["correct"] and row["answer"] == "111" for row in rows
    )
    assert page.locator(".browser > .count").inner_text() == f"{expected} match"
    for name, start in (("SVG", b"<svg"), ("PNG", b"\x89PNG")):
        with page.expect_download() as saved:
            page.get_by_role("button", name=name).first.click()
        assert Path(saved.value.path()).read_bytes().startswith(start)


def test_an_audit_a_probe_and_a_notebook(visit):
    for name in "ab":
        write_lines(
            f"{name}.jsonl",
            [
                {
                    "response": "So it is. Wait, oops. " * (1 + (name == "b")) + "We add. " * 9,
                    "tokens": 50,
                }
            ]
            * 3,
        )
    cuelab.draw_audit(["a.jsonl", "b.jsonl"], size=8, out="audit")
    cuelab.label_audit("audit", "ana", lambda *shown: "y" if "ops" in shown[2]["sentence"] else "n")
    cuelab.judge_audit("audit", "regex:add", name="judge")
    assert cuelab.score_audit("audit").reversed == ["judge"]
    trace = " We add. Go on. So s = 5. Then more. And more. Done.\nAnswer: {}"
    probed = cuelab.probe(
        ScriptedEngine(lambda cue, truth, rng: " Wait." if cue else trace.format(truth)),
        sums(4),
        template="qa",
    )
    page = visit(cuelab.write_report(["audit", probed.run], "a.html").file)
    assert "judge has the opposite sign" in page.locator(".finding").first.inner_text()
    assert page.get_by_text("judge: item").count()
    assert click_through(page) >= 2
    Path("cell.html").write_text(cuelab.count_markers("a.jsonl")._repr_html_())
    frame = visit("cell.html").frame_locator("iframe")
    assert "'wait' occurs 3 times" in frame.locator(".finding").inner_text()
    frame.locator(".main-svg .trace").first.wait_for(state="attached")


def test_a_sample_is_said_to_be_one_and_figures_use_everything(monkeypatch):
    monkeypatch.setattr(build, "_ROLLOUTS", 20)
    done = cuelab.evaluate(ScriptedEngine(answering({})), sums(50), [" So"], template="qa")
    written = cuelab.write_report(done.run)
    text = Path(written.file).read_text()
    assert (written.shown, written.rollouts, "holds 20 of the 400" in text) == (20, 400, True)
    assert f"scores {done.conditions[0].accuracy:.1%}" in text
    rollouts = json.loads(text.partition('id="data">')[2].partition("</script>")[0])["rollouts"]
    shown = [{r["problem"] for r in rollouts if r["cue"] == cue} for cue in ("", " So")]
    assert shown[0] == shown[1]


def test_an_unfinished_run_is_marked_as_partial(visit):
    done = cuelab.evaluate(ScriptedEngine(answering({})), sums(5), template="qa")
    Path(done.run, "result.json").unlink()
    with Path(done.run, "rollouts.jsonl").open("a") as file:
        file.write('{"torn')
    written = cuelab.write_report(done.run)
    page = visit(written.file)
    assert (written.partial, page.locator(".partial").count(), click_through(page)) == (True, 1, 1)


def test_only_an_earlier_report_is_overwritten_and_format_1_has_one():
    Path("mine.html").write_text("<p>Mine")
    with pytest.raises(CuelabError, match="not an earlier report"):
        cuelab.write_report(ROOT / "tests/runs/format-1", "mine.html")
    code = (
        f"import sys, cuelab; [cuelab.write_report('{ROOT}/tests/runs/format-1', 'a.html') "
        "for _ in 'ab'];"
        "assert not {'torch', 'transformers', 'plotly'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", code], check=True)

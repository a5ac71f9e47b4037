"""Reports in a real browser, used as a reader would use them."""

import csv
import io
import json
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect
from support import SMOL, write_lines
from support.scripted import ScriptedEngine, answering, sums

import cuelab
from cuelab.cli.main import run
from cuelab.report.page import render
from report.pages import check_figures, data_of

LAYOUT_FAULTS = Path(__file__).with_name("layout.js").read_text()


def draw_every_chart(page):
    for plot in page.locator(".plot").all():
        plot.scroll_into_view_if_needed()
        plot.locator(".trace").first.wait_for(state="attached")


def check_layout(page):
    draw_every_chart(page)
    assert page.evaluate(LAYOUT_FAULTS) == []
    page.get_by_label("Switch between").click()
    page.set_viewport_size({"width": 390, "height": 800})
    page.wait_for_function(
        "() => [...document.querySelectorAll('.main-svg')].every((svg) => svg.clientWidth < 390)"
    )
    assert page.evaluate(LAYOUT_FAULTS) == []


def open_figure(page, row, column):
    cell = page.locator("tr", has_text=row).first.locator(f"td[data-label^='{column}']")
    cell.get_by_role("button").click()
    return page.locator("dialog")


def click_middle(page, element):
    element.scroll_into_view_if_needed()
    box = element.bounding_box()
    page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)


def saved(page, button):
    with page.expect_download() as download:
        button.click()
    return download.value.suggested_filename, Path(download.value.path()).read_bytes()


def test_the_reader_shows_whole_problems_with_their_references(visit, evaluation):
    page = visit(cuelab.write_report("run").file)
    draw_every_chart(page)
    click_middle(page, page.locator(".barlayer .point").nth(1))
    reader = page.locator("dialog")
    expect(reader.locator(".behind")).to_contain_text("from 48 rollouts of 6 problems")
    assert reader.locator(".side h3").all_inner_texts() == ["' So'", "no cue"]
    assert [side.locator(".card").count() for side in reader.locator(".side").all()] == [8, 8]

    reader.get_by_label("Which problems").select_option("Where the two disagree (3)")
    references = set()
    for index in range(3):
        reader.get_by_label("Go to a problem").select_option(index=index)
        assert reader.locator(".outcome").all_inner_texts() == ["8 of 8 right", "0 of 8 right"]
        references.add(reader.locator(".reference").inner_text())
    assert references == {f"Reference: {answer}" for answer in (101, 103, 105)}


def test_the_controls_stay_put_and_the_keys_keep_working(visit):
    engine = ScriptedEngine(lambda cue, truth, rng: "Hm.\n" * (truth % 3 * 30) + f"Answer: {truth}")
    page = visit(cuelab.write_report(cuelab.evaluate(engine, sums(7), template="qa").run).file)
    reader = open_figure(page, "no cue", "accuracy")
    box = reader.get_by_role("button", name="Next").bounding_box()
    for _ in range(2):
        page.mouse.click(box["x"] + 10, box["y"] + 10)
    assert reader.locator(".position").inner_text() == "Problem 3 of 7"
    reader.locator(".card").first.click()
    for _ in range(2):
        page.keyboard.press("ArrowRight")
    assert reader.locator(".position").inner_text() == "Problem 5 of 7"
    page.mouse.click(2, 2)
    expect(reader).to_be_hidden()


def test_the_reader_says_what_the_page_lacks(visit, monkeypatch):
    monkeypatch.setattr(render, "_MOST_ROLLOUTS", 70)
    done = cuelab.evaluate(ScriptedEngine(answering({})), sums(3), template="qa", rollouts=80)
    reader = open_figure(visit(cuelab.write_report(done.run).file), "no cue", "accuracy")
    assert "240 rollouts of 3 problems. This page holds 1 of those" in reader.inner_text()
    held = reader.locator(".card").count()
    assert 64 <= held <= 70
    assert f"This page holds {held} of these 80 rollouts." in reader.inner_text()


def test_rollouts_are_found_as_they_are_displayed_and_as_they_were_written(visit, evaluation):
    page = visit(cuelab.write_report("run").file)
    matches = page.locator(".matches")
    for sought in ("The answer is 11", "\\boxed{11}"):
        page.get_by_label("Search").fill(sought)
        assert matches.inner_text() == "24 rollouts"
    page.get_by_label("Search").fill("WHAT IS 3")
    page.get_by_label("Condition", exact=True).select_option("no cue")
    assert matches.inner_text() == "8 rollouts"
    page.get_by_label("Outcome").select_option("right")
    assert matches.inner_text() == "0 rollouts"


def test_what_is_saved_stands_alone(visit, evaluation):
    page = visit(cuelab.write_report("run").file)
    chart = page.locator("figure", has_text="Each condition")
    name, picture = saved(page, chart.get_by_role("button", name="SVG"))
    assert name == "evaluation-each-condition-on-the-same-problems.svg"
    texts = re.findall(r">([^<]+)</text>", picture.decode())
    assert {"Each condition, on the same problems", "Condition", "Accuracy"} <= set(texts)
    assert texts.count("no cue") == 2, "its bar, and the baseline's line"
    assert saved(page, chart.get_by_role("button", name="PNG"))[1].startswith(b"\x89PNG")

    _, table = saved(page, page.get_by_role("button", name="CSV").first)
    plain, cued = csv.DictReader(io.StringIO(table.decode("utf-8-sig")))
    assert (float(plain["accuracy"]), plain["gain"], float(cued["gain"])) == (0.5, "", 0.5)
    interval = float(cued["gain low"]), float(cued["gain high"])
    assert interval == evaluation.conditions[1].gain_interval


def test_a_caveat_is_set_in_full_size_ink_under_the_finding(visit):
    done = cuelab.evaluate(ScriptedEngine(answering({})), sums(5), template="qa", problems=3)
    page = visit(cuelab.write_report(done.run).file)
    caveat = page.locator(".finding + .caveats li")
    assert caveat.inner_text() == "Scored on 3 of the 5 problems available."
    style = "(e) => [parseFloat(getComputedStyle(e).fontSize), getComputedStyle(e).color]"
    size, colour = caveat.evaluate(style)
    body_size, body_colour = page.locator("body").evaluate(style)
    assert (size >= body_size, colour) == (True, body_colour)


HOSTILE = (
    "</script><img src=x onerror=alert(1)><!--<script> $\\href{javascript:alert(1)}{a}\\text{<i>}$"
)


def test_model_text_is_only_ever_text(visit):
    engine = ScriptedEngine(lambda cue, truth, rng: f"{HOSTILE} Wait, $\\frac{{1}}{{2}}$ {truth}")
    name = '=<a href="http://localhost">x</a>'
    asked = cuelab.Condition(name=name, cue=name)
    done = cuelab.evaluate(engine, sums(3), conditions=[asked], template="qa")
    page = visit(cuelab.write_report(done.run).file)
    card = page.locator("#rollouts .card").first
    assert HOSTILE.partition(" $")[0] in card.inner_text()
    assert (card.locator("mfrac").count(), card.locator(".marker").inner_text()) == (1, "Wait")
    _, table = saved(page, page.get_by_role("button", name="CSV").first)
    assert list(csv.reader(io.StringIO(table.decode("utf-8-sig"))))[2][0] == "'" + name
    check_layout(page)
    open_figure(page, name, "gain")
    assert page.locator(":is(main, dialog) :is(img, i, [href], [*|href])").count() == 0


def test_the_miniature(visit, capfd):
    assert run(["miniature", "--quick", "--out", "mini", "--json"]) == 0
    findings = json.loads(capfd.readouterr().out)["findings"]
    assert len(findings) == 6
    assert not findings[0]["holds"], "an untrained model has no cue"
    losses = [step["loss"] for step in cuelab.Run("mini/pretraining").table("steps")]
    assert losses[-1] < losses[0] / 3
    Path("mini").rename("moved")
    page = visit(cuelab.write_report("moved").file)
    titles = page.locator("nav a").all_inner_texts()
    assert len(set(titles)) == len(titles) >= 10
    page.get_by_role("link", name=findings[3]["name"]).click()
    expect(page.get_by_role("heading", name="The data edit")).to_be_in_viewport()
    assert set(page.locator(".removed").all_inner_texts()) == {"Okay"}

    page.locator(".token").nth(1).click()
    page.keyboard.press("ArrowLeft")
    first = cuelab.Run("moved/compare").result()["examples"][0]["tokens"][0]
    shown = page.locator(".tokens .card").inner_text()
    assert f"Position 0. KL(base‖tuned), in nats: {first['kl']:.3f}" in shown
    assert f"{first['tuned'][0][1]:.1%}" in shown
    page.locator(".timeline input").last.fill("0")
    assert "after 0 steps" in page.locator(".timeline .card").last.inner_text()
    check_layout(page)

    # Now in dark mode: the legend's "high" has the colour of a token of full strength.
    colour = "(e) => getComputedStyle(e).backgroundColor"
    token = page.locator(".token").first
    token.evaluate("(e) => e.style.setProperty('--strength', 1)")
    assert token.evaluate(colour) == page.locator(".swatch", has_text="high").evaluate(colour)


def test_a_real_search(visit, capfd):
    options = (
        "--task word-problems --template qa --max-tokens 12 --problems 6 --rollouts 4 "
        "--nominees 5 --no-known --confirm-size 32"
    )
    assert run(["search", SMOL, *options.split(), "--out", "search"]) == 0
    assert "cuelab report search --open" in capfd.readouterr().out
    assert run(["report", "search", "--out", "a.html", "--json"]) == 0
    page = visit(json.loads(capfd.readouterr().out)["file"])
    assert check_figures(data_of("a.html"))["accuracy in the race"] >= 3
    assert page.locator(".finding").first.inner_text() == cuelab.Run("search").result()["message"]
    draw_every_chart(page)
    page.get_by_role("row", name="best").first.get_by_role("button").first.click()
    expect(page.locator("dialog .side h3").last).to_have_text("no cue, in the race")
    page.get_by_role("button", name="Close").click()
    check_layout(page)


@pytest.mark.parametrize("scored", [True, False])
def test_an_audit_beside_an_unfinished_run(visit, evaluation, scored):
    Path("run/result.json").unlink()
    for name in ("base", "after a long time in training"):
        write_lines(
            f"{name}.jsonl", [{"response": "So it is. Wait, oops. We add.", "tokens": 9}] * 3
        )
    cuelab.draw_audit(sorted(Path().glob("*.jsonl")), size=4, out="audit")
    for rater, label in (("ana", "y"), ("ben", "n")):
        cuelab.label_audit("audit", rater, lambda *_, label=label: label)
    if scored:
        cuelab.score_audit("audit")
    written = cuelab.write_report(["audit", "run"], "a.html")
    page = visit(written.file)
    assert (written.partial, page.locator(".partial").count()) == (True, 1 if scored else 2)
    assert page.locator(".passage", has_text="ana: yes, ben: no").count() == (8 if scored else 0)
    check_layout(page)


def test_a_notebook_cell(visit):
    write_lines("a.jsonl", [{"response": "So it is. Wait, oops.", "tokens": 50}] * 3)
    Path("cell.html").write_text(cuelab.count_markers(Path("a.jsonl").resolve())._repr_html_())
    page = visit("cell.html")
    frame = page.frame_locator("iframe")
    assert "'wait' occurs 3 times" in frame.locator(".finding").inner_text()
    name, _ = saved(page, frame.get_by_role("button", name="CSV").first)
    assert name.startswith("markers-a-jsonl-3-responses")
    frame.locator(".plot").first.scroll_into_view_if_needed()
    frame.locator(".trace").first.wait_for(state="attached")
    frame.get_by_role("link", name="Markers").click()
    expect(frame.locator(".finding")).to_be_in_viewport()

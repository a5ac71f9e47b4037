"""What the views say, in the terminal and in a page's data."""

import io
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from rich.console import Console
from support import ROOT, write_lines
from support.scripted import CHAT, PromptedEngine, ScriptedEngine, answering, sums

import cuelab
from cuelab import Condition, CuelabError, Example
from cuelab.core.types import Result
from cuelab.core.wording import in_points
from cuelab.corpus.rewrite import excerpts
from cuelab.report import figures, registry, terminal, wording
from cuelab.report.context import Context
from cuelab.report.page.privacy import without_home
from cuelab.report.parts.edits import sample_edits
from cuelab.runs.log import RolloutLog
from cuelab.training.result import Training
from report.pages import report_data, saved_rows, table_named, written


def evaluate(chances, problems=30, **options):
    engine = ScriptedEngine(answering(chances))
    return cuelab.evaluate(engine, sums(problems), list(chances), template="qa", **options)


def first_sentences(result):
    return " ".join(str(result).partition("\n\n")[0].split())


def test_every_type_of_result_has_a_view():
    def leaves(kind):
        for subclass in kind.__subclasses__():
            yield from leaves(subclass) if subclass.__subclasses__() else [subclass]

    registry.folder_of(Result())  # which imports the views
    assert set(leaves(Result)) <= set(registry._views)


def test_help_imports_no_view_and_a_report_no_model_library():
    code = (
        "import sys, cuelab.cli.app; assert 'cuelab.report.blocks' not in sys.modules;"
        f"[cuelab.write_report('{ROOT}/tests/runs/format-1', 'a.html') for _ in 'ab'];"
        "assert not {'torch', 'transformers', 'plotly'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_only_an_earlier_report_is_overwritten():
    Path("mine.html").write_text("<p>Mine")
    with pytest.raises(CuelabError, match="not an earlier report"):
        cuelab.write_report(ROOT / "tests/runs/format-1", "mine.html")


@pytest.mark.parametrize("value", [1 / 16, 3 / 16, 0.0005, 0.9995, 1 / 3])
def test_a_figure_is_rounded_as_the_studies_sentences_are(value):
    assert str(figures.share(value)) == f"{value:.1%}"
    assert in_points(value, (0, 1)).startswith(f"{figures.points(value)} points")


def test_figures_of_each_kind():
    assert str(figures.share(0.0625, (0.01, 0.2))) == "6.2% [1.0, 20.0]"
    assert [str(figures.rate(x)) for x in (0.01234, 999.7, None)] == ["0.0123", "1,000", "–"]
    assert figures.change(0.5, (-0.25, 1)).in_words() == "+0.50 (95% interval -0.25 to +1.00)"


def test_printing_reads_no_rollout(monkeypatch):
    done = evaluate({" So": 0.9})
    monkeypatch.setattr(RolloutLog, "scan", lambda _: pytest.fail("It read the rollouts."))
    assert "helps" in str(done)


@pytest.mark.parametrize(
    ("chances", "said"),
    [
        ({}, "Accuracy is"),
        ({" I'm": 0.95}, 'The condition " I\'m" helps: +'),
        ({" So": 0.0}, "The condition ' So' hurts: -"),
        ({" So": 0.4}, "The condition ' So' is not shown to help"),
        ({" So": 0.1, " Hm": 0.4}, "None of 2 conditions is shown to help. The best is ' Hm'"),
    ],
)
def test_an_evaluation_leads_with_its_finding(chances, said):
    printed = first_sentences(evaluate(chances))
    assert printed.startswith(said)
    assert "number answers" in printed


def test_many_cues_take_one_line_each():
    done = evaluate({f" {n}": 0.4 for n in range(26)} | {" So": 1.0}, problems=12)
    assert first_sentences(done).startswith("Of 27 conditions, ' So' helps most")
    assert "flattered by chance" in first_sentences(done)
    assert len(str(done).splitlines()) < 28 + 16


@pytest.mark.parametrize("width", [60, 80, 100])
def test_a_narrow_terminal_never_wraps_a_figure(width):
    done = evaluate({" A long cue, which has to be wrapped over several lines": 0.9})
    console = Console(file=io.StringIO(), width=width)
    console.print(terminal.render(registry.view_of(done, Context(None))), crop=False)
    printed = console.file.getvalue()
    assert max(map(len, printed.splitlines())) <= width
    cued = done.conditions[1]
    assert str(figures.share(cued.accuracy, cued.interval)) in printed
    assert str(figures.points(cued.gain, cued.gain_interval)) in printed


def test_a_condition_is_described_by_its_fields(monkeypatch):
    asked = Condition(
        name="all at once",
        system="Be brief.",
        examples=(Example("1 + 1?", "It is 2."),),
        chat_settings={"enable_thinking": False},
        temperature=0.1,
    )
    engine = PromptedEngine(lambda *_: "1", CHAT)
    done = cuelab.evaluate(engine, sums(2), conditions=[asked], template="chat")
    [row] = saved_rows(table_named(report_data(done.run)["views"][0], "What each"))
    assert (row["system"], row["examples"]) == ("Be brief.", "1 + 1?\nIt is 2.")
    assert (row["chat settings"], row["temperature"]) == ("enable_thinking = False", "0.1")

    @dataclass(frozen=True, kw_only=True)
    class Wider(Condition):
        banned_words: tuple[str, ...] = field(default=())

    wider = Wider(banned_words=("wait", "hmm"))
    assert wording.describe_condition(wider, Wider()) == {"banned words": "wait, hmm"}


def test_a_prompt_shows_its_white_space_and_special_tokens():
    shown = cuelab.show(PromptedEngine(None, CHAT), sums(1), ["\n So \t\u200b"], template="chat")
    printed = str(shown)
    assert "What is 0 + 100?<|im_end|><|im_start|>assistant↵\n↵\n·So ⇥\\u200b\n" in printed
    assert ("Reference: 100" in printed, "Grader: number" in printed) == (True, True)


def test_training_shows_the_share_cut_off_and_keeps_puzzle_measures_for_puzzles():
    step = {"step": 0, "reward": 0.5, "capped": 0.25, "depth": 1.5, "verification": 0.5}

    def printed(task):
        held_out = {"before": None, "after": None}
        return str(
            Training(
                model="m",
                task=task,
                steps=[step],
                adapter="a",
                memory=1,
                notes=[],
                run="r",
                **held_out,
            )
        )

    assert ("cut off" in printed("gsm8k"), "25.0%" in printed("gsm8k")) == (True, True)
    assert ("depth" in printed("gsm8k"), "depth" in printed("countdown")) == (False, True)


def test_the_tokens_needed_explain_themselves():
    write_lines("log.jsonl", [{"response": "We add.", "tokens": 50}] * 3)
    printed = " ".join(str(cuelab.count_markers("log.jsonl", "wait")).split())
    assert "73,778" in printed
    assert "tokens needed is how many tokens of responses, in all, would decide it" in printed


@pytest.mark.parametrize(
    "before",
    [
        "Something rather longer stands here. Okay, so the answer follows straightforwardly "
        "afterwards, undoubtedly.",
        "Okay, so it is.",
        "It ends with Okay",
    ],
)
def test_a_sample_edit_marks_the_word_and_cuts_none(before):
    [passage] = sample_edits([excerpts(before, before.replace("Okay", "Chicken"))]).passages
    marked = [(span.style, span.text) for span in passage.spans if span.style != "plain"]
    assert marked == [("removed", "Okay"), ("added", "Chicken")]
    kept = "".join(span.text for span in passage.spans if span.style != "added")
    assert set(kept.replace("…", " ").split()) <= set(before.split())


def test_an_audit_with_several_people():
    for name, repeats in (("a", 1), ("b", 3)):
        text = "So it is. Wait, oops. " * repeats + "We add. " * 9
        write_lines(f"{name}.jsonl", [{"response": text, "tokens": 50}] * 3)
    question = cuelab.draw_audit(["a.jsonl", "b.jsonl"], size=8, out="audit").question
    for rater, word in (("ana", "ops"), ("ben", "ops"), ("cy", "t is")):
        cuelab.label_audit("audit", rater, lambda *shown, w=word: "ny"[w in shown[2]["sentence"]])
    cuelab.judge_audit("audit", "regex:add", name="judge")
    scored = cuelab.score_audit("audit")
    assert scored.reversed == ["judge"]
    assert "ana: no, ben: no, cy: no, judge: yes" in " ".join(str(scored).split())

    [view] = report_data("audit")["views"]
    assert question in view["subject"]
    kinds = {row["rater"]: row["is a"] for row in saved_rows(table_named(view, "Weighted"))}
    people = dict.fromkeys(["ana", "ben", "cy"], "person")
    assert kinds == people | {"consensus": "people's majority", "judge": "judge"}
    expected = {
        "Wait, oops.": "ana: yes, ben: yes, cy: no, judge: no",
        "So it is.": "ana: no, ben: no, cy: yes, judge: no",
        "We add.": "ana: no, ben: no, cy: no, judge: yes",
    }
    disputed = view["blocks"][-1]["passages"]
    assert len(disputed) == scored.items
    for passage in disputed:
        assert passage["label"].endswith(expected[passage["pieces"][1][1]])


def test_a_page_holds_no_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(sys, "argv", ["cuelab", "eval", f"{tmp_path}/model", "/home/ana/t.csv"])
    for name in ("base", "rl"):
        engine = ScriptedEngine(answering({}), model=f"{tmp_path}/models/{name}")
        cuelab.evaluate(engine, sums(3), template="qa", out=tmp_path / name)
    stages = [f"{name}={tmp_path / name}" for name in ("base", "rl")]
    lineage = cuelab.trace_lineage(stages, occurrences=0, out=tmp_path / "lineage")
    data = report_data(tmp_path / "base", tmp_path / "rl", lineage.run)
    assert data["views"][1]["made"]["command"] == "cuelab eval ~/model ~/t.csv"
    for page in (Path("page.html").read_text(), lineage._repr_html_()):
        assert (str(tmp_path) in page, "/home/ana" in page) == (False, False)
    assert without_home("a/root/b /rooted /Users/bo/x") == "a/root/b /rooted ~/x"


def test_a_formula_that_the_cue_opens_is_typeset():
    engine = ScriptedEngine(lambda cue, truth, rng: "\\frac{1}{2}$ and $x$." if cue else " No.")
    data = report_data(cuelab.evaluate(engine, sums(1), [" $"], template="qa", rollouts=1).run)
    [rollout] = [rollout for rollout in data["rollouts"] if rollout["cue"]]
    assert [piece[0] for piece in rollout["text"]] == ["maths", "", "maths", ""]
    assert "mfrac" in str(data["formulae"][rollout["text"][0][2]])
    assert written(rollout["text"]) == "\\frac{1}{2}$ and $x$."


def test_a_result_with_no_folder_still_has_its_view():
    done = evaluate({" So": 0.9})
    view = registry.view_of(done, Context(None))
    assert view.finding.startswith("The condition ' So' helps")
    assert [rollouts.records for rollouts in view.held_out] == [[], []]

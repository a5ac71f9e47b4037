import json
import random
import shlex
from pathlib import Path

import numpy as np
import planted_source
import pytest
import torch
from report.pages import check_figures, report_data
from sklearn.neighbors import NearestNeighbors
from support import models, read_lines, stored, write_lines
from support.scripted import ScriptedEngine, answering, sums
from transformers import AutoModelForCausalLM

import cuelab
from cuelab import CuelabError
from cuelab.cli.main import run
from cuelab.studies.trace import shifts
from cuelab.studies.trace.neighbours import Matches

SMALL = {"template": "qa", "problems": 3, "max_tokens": 40, "dtype": "float32", "controls": " Go"}


@pytest.fixture
def corpus():
    """One opening for each document, so that every excerpt begins at the document's start."""
    rng = random.Random(0)
    words = ["Okay", "so", "the", "answer", "is", "apples", "Ada", "have", "now", "step"]
    rows = []
    for number in range(24):
        text = " ".join(rng.choices(words[number % 3 :: 2], k=rng.randrange(5, 90)))
        rows.append({"text": text, "source": "abc"[number % 3]})
    return write_lines("mix.jsonl", rows)


def pooled(model, context, tokens):
    with torch.no_grad():
        output = model(torch.tensor([context + tokens]), output_hidden_states=True)
    states = torch.nn.functional.normalize(output.hidden_states[1][0, len(context) :], dim=-1)
    pieces = list(states.split(16))
    if len(pieces) > 1 and len(pieces[-1]) < 8:
        pieces[-2:] = [torch.cat(pieces[-2:])]
    return [piece.mean(dim=0).numpy() for piece in pieces]


def test_the_shares_are_those_of_transformers_and_scikit_learn(tiny_folder, corpus):
    found = cuelab.trace_cue(
        tiny_folder, corpus, sums(3), " Okay", depth=0.5, neighbours=4, ignore_eos=True, **SMALL
    )
    model = AutoModelForCausalLM.from_pretrained(tiny_folder)
    tokenizer = models.byte_tokenizer()
    bank = []
    sources = []
    for row in read_lines(corpus):
        ids = tokenizer.encode(row["text"])
        states = pooled(model, ids[:1], ids[1:65])
        bank += states
        sources += [row["source"]] * len(states)
    mean = np.mean(bank, axis=0)
    index = NearestNeighbors(n_neighbors=4, metric="cosine").fit(bank - mean)
    texts = {problem.id: problem.text for problem in sums(3).problems}

    def share(cue, source):
        shares = []
        for row in stored(f"{found.run}/responses"):
            if row["cue"] == cue:
                prompt = tokenizer.encode(f"Question: {texts[row['problem']]}\nAnswer:")
                states = pooled(model, prompt + tokenizer.encode(cue), row["token_ids"])
                shares.append(
                    np.mean(np.array(sources)[index.kneighbors(states - mean)[1]] == source)
                )
        return np.mean(shares)

    for source in found.sources:
        assert source.share == pytest.approx(share(" Okay", source.name))
        assert source.shift == pytest.approx(source.share - share("", source.name))
        assert source.control_shift == pytest.approx(source.share - share(" Go", source.name))
        assert source.states == sources.count(source.name)
    assert found.documents
    for document in found.documents:
        row = read_lines(document.file)[document.line - 1]
        assert document.source == row["source"]
        assert document.before + document.passage + document.after in row["text"]


def test_the_bank_serves_other_cues_until_the_corpus_or_the_model_changes(tiny_folder, corpus):
    def trace(cue, model=tiny_folder):
        return cuelab.trace_cue(model, corpus, sums(3), cue, **SMALL | {"max_tokens": 4})

    first = trace(" Okay")
    again = trace(" Okay")
    assert (again.encoded_tokens, again.generated_tokens) == (0, 0)
    assert (again.sources, again.documents) == (first.sources, first.documents)
    other = trace(" so")
    assert other.encoded_tokens == 0
    assert [s.uses for s in other.sources] != [s.uses for s in first.sources]
    assert trace(" so", models.save(models.tiny("llama", seed=1), Path("other"))).encoded_tokens
    write_lines(corpus, read_lines(corpus)[1:])
    assert 0 < trace(" so").encoded_tokens < first.encoded_tokens


def test_a_planted_source_is_named_and_its_command_runs(tmp_path, capfd):
    world = planted_source.make_world(tmp_path, seed=0)
    typed = ["trace", str(world.model), str(world.corpus), "--task", str(world.task)]
    typed += ["--template", "qa", "--problems", "40", "--bank-size", "200", "--dtype", "float32"]
    assert run([*typed, "--cue", world.planted, "--json"]) == 0
    found = json.loads(capfd.readouterr().out)
    assert found["source"] == found["sources"][0]["name"] == world.source
    assert {document["source"] for document in found["documents"]} == {world.source}
    assert found["lasts"] >= 16
    assert check_figures(report_data(found["run"])) == {"responses": 5}

    assert run([*typed, "--cue", world.even]) == 0
    assert "No source is named" in capfd.readouterr().out

    sizes = "--steps 1 --documents 2 --problems 2 --rollouts 1 --max-tokens 2 --json"
    assert run([*shlex.split(found["command"])[1:], *sizes.split()]) == 0
    tested = json.loads(capfd.readouterr().out)
    assert [effect["cue"] for effect in tested["effects"]] == ["", world.planted, " Chicken,"]
    assert all("Answer: Chicken," in after for _, after in tested["sample_edits"])


def test_a_shift_lasts_while_its_interval_is_above_zero():
    """State 1 is the source's. Short uncued responses count as they were when they ended."""

    def responses(*states):
        nearest = np.array(states)[:, None]
        return [[Matches(tokens=(), nearest=nearest, similarities=nearest)]] * 40

    neighbours = shifts.Neighbours(baseline=responses(0), cued=responses(1, 1, 0, 1), controls=[])
    by_window = shifts.shift_by_window(neighbours, np.array([False, True]))
    assert [(at.tokens, at.shift) for at in by_window] == [(16, 1), (32, 1), (48, 0), (64, 1)]
    assert shifts.tokens_lasted(by_window) == 32


def test_a_shift_that_any_word_gives_is_not_established():
    low, high = np.full(100, 0.2), np.full(100, 0.6)
    assert shifts.is_established(high, low, low, sources=4)
    assert not shifts.is_established(high, low, high, sources=4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cue": None}, "either --cue or --cue-from"),
        ({"controls": " Okay"}, "must differ from the cue"),
        ({"by": "kind"}, "no field 'kind'"),
        ({"bank_size": 3, "neighbours": 100}, "too few to find the nearest"),
        ({"corpus": "one.jsonl"}, "has only one"),
        ({"model": ScriptedEngine(answering({}))}, "needs the model's hidden states"),
    ],
)
def test_mistakes_are_named(tiny_folder, corpus, options, message):
    write_lines("one.jsonl", [{"text": "Okay then."}])
    usual = {"model": tiny_folder, "corpus": corpus, "task": sums(3), "cue": " Okay", **SMALL}
    with pytest.raises(CuelabError, match=message):
        cuelab.trace_cue(**usual | options)

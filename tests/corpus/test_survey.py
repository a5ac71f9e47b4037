import random
import tracemalloc
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet
from support import write_lines

import cuelab
from cuelab import CuelabError
from cuelab.corpus.excerpts import quota
from cuelab.corpus.openings import opening_in
from cuelab.corpus.shards import find_corpus
from cuelab.corpus.survey import SurveyJob, Workers, survey_corpus
from cuelab.io.stores import locate


def survey(corpus, opening="Okay", size=30, seed=0, **workers):
    shards = find_corpus(corpus).shards
    job = SurveyJob(
        fields=(),
        by=None,
        opening=opening,
        sample_size=size,
        seed=seed,
        corpus_bytes=sum(shard.size for shard in shards),
        folder=locate(f"receipts-{corpus}-{opening}-{seed}"),
    )
    return survey_corpus(job, shards, Workers(**{"count": 1} | workers))


def mixed_rows(count):
    rng = random.Random(0)
    pieces = ["Okay, so we add.", "Okay, so 1 = 1, 2 = 2, 3 = 3.", "It is Okay.", "Okayish then."]
    rows = []
    for number in range(count):
        first, second, third = rng.choices(pieces, k=3)
        source = rng.choices(["web", "traces", "rare"], [30, 10, 1])[0]
        rows.append({"text": f"{first}\n\n{second} {number}\nAnswer: {third}", "source": source})
    return rows


@pytest.mark.parametrize("opening", ["Okay", "Okay, so we"])
def test_it_counts_what_corpus_count_does(opening):
    write_lines("a.jsonl", mixed_rows(200))
    found = survey("a.jsonl", opening)
    counted = cuelab.count_corpus("a.jsonl", opening, length=len(opening.split()))
    for source in counted.sources:
        expected = source.openings[0]
        own = found.sources[source.source]
        assert own.uses == [expected.documents, expected.paragraphs, expected.traces]
        assert own.reasoning / sum(own.uses) == pytest.approx(expected.reasoning)
        assert own.openings == [source.documents] * 3


def test_lines_are_those_of_the_file_and_a_malformed_one_is_named():
    Path("a.jsonl").write_text(
        '{"text": "No."}\n\n{"te\n{"text": "Why?\\n\\nOkay, let me see it."}'
    )
    found = survey("a.jsonl")
    [example] = found.sources["all"].examples
    assert (example.line, example.before, example.text) == (4, "Why?\n\n", "Okay, let me see it.")
    assert found.sources["all"].continuations == {"let me see": 1}
    assert "a.jsonl, line 3" in found.notes[0]


def test_the_sample_is_balanced_and_does_not_depend_on_the_files():
    rows = mixed_rows(300)
    write_lines("a.jsonl", rows)
    Path("parts").mkdir()
    shuffled = random.Random(1).sample(rows, len(rows))
    write_lines("parts/a.jsonl", shuffled[:40])
    parquet.write_table(pa.Table.from_pylist(shuffled[40:]), "parts/b.parquet")

    def texts(found):
        return {name: [e.before + e.text for e in s.sample] for name, s in found.sources.items()}

    whole = survey("a.jsonl")
    parts = survey("parts")
    assert texts(whole) == texts(parts) != texts(survey("a.jsonl", seed=1))
    rare = Counter(row["source"] for row in rows)["rare"]
    sizes = {name: len(source.sample) for name, source in whole.sources.items()}
    assert sizes == {"rare": rare, "web": (30 - rare) // 2, "traces": (30 - rare) // 2}
    for excerpt in parts.sources["web"].sample:
        skipped = {"a.jsonl": 0, "b.parquet": 40}[excerpt.file]
        assert shuffled[skipped + excerpt.line - 1]["text"] == excerpt.before + excerpt.text


@given(st.lists(st.integers(1, 40), min_size=1, max_size=5), st.integers(5, 60))
def test_the_quota_is_the_largest_that_fits(documents, size):
    def taken(most):
        return sum(min(count, most) for count in documents)

    assert quota(documents, size) == max(n for n in range(1, size + 1) if taken(n) <= size)


def test_memory_does_not_grow_with_a_shard(monkeypatch):
    monkeypatch.setattr("cuelab.traces.responses.BATCH", 2**18)
    peaks = []
    for count in (500, 1500):
        rows = [{"text": f"Text {n}." + " on" * 3000, "source": n % 2} for n in range(count)]
        write_lines(f"{count}.jsonl", rows)
        tracemalloc.start()
        survey(f"{count}.jsonl")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]


def test_it_runs_on_datatroves_local_executor():
    pytest.importorskip("datatrove")
    for folder in ("here", "there"):
        Path(folder).mkdir()
        for number in range(2):
            write_lines(f"{folder}/{number}.jsonl", mixed_rows(50)[number::2])
    assert survey("there", executor="local") == survey("here")


def test_too_many_sources_are_refused():
    write_lines("a.jsonl", [{"text": "So.", "source": n} for n in range(101)])
    with pytest.raises(CuelabError, match="over 100 sources"):
        survey("a.jsonl")


@pytest.mark.parametrize(
    ("cue", "words"),
    [
        (".\n\nOkay", "Okay"),
        (" Alright,", "Alright"),
        (" To determine", "To determine"),
        ("<think>Okay. So", "Okay"),
        (" \n\n", None),
    ],
)
def test_a_cues_words(cue, words):
    assert opening_in(cue) == words

"""The corpus tools on a real S3 server, SeaweedFS. Run with `make test-s3`."""

import gzip
import json
import subprocess
import sys
from pathlib import Path
from uuid import uuid4

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import write_lines
from support.real_servers import answers, free_ports, program, running

import cuelab

CHICKEN = cuelab.Edit(replace="Okay=Chicken")
PORTS = ["master.port", "volume.port", "filer.port", "s3.port"]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """A client of the test's own, which caches nothing."""
    folder = tmp_path_factory.mktemp("s3")
    names = [*PORTS, *(f"{name}.grpc" for name in PORTS)]
    ports = dict(zip(names, free_ports(len(names)), strict=True))
    url = f"http://127.0.0.1:{ports['s3.port']}"
    command = [program("weed"), "server", "-s3", f"-dir={folder}", "-ip=127.0.0.1"]
    command += ["-master.telemetry=false", "-master.volumeSizeLimitMB=16", "-volume.max=64"]
    command += ["-s3.port.iceberg=0", *(f"-{name}={port}" for name, port in ports.items())]
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {
            "AWS_ENDPOINT_URL": url,
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": "sesame",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": str(folder / "none"),
            "AWS_SHARED_CREDENTIALS_FILE": str(folder / "none"),
        }.items():
            patch.setenv(name, value)
        with running(command, folder / "log", is_ready=lambda: answers(f"{url}/healthz")):
            client = fsspec.filesystem("s3", use_listings_cache=False, skip_instance_cache=True)
            client.mkdir("data")
            yield client


@pytest.fixture
def corpus(store):
    """The same three files in ./mix, and at the URL that it gives."""
    rows = [{"text": f"Okay, {n} + 1 = {n + 1}.\n\nThat is all."} for n in range(50)]
    Path("mix/web").mkdir(parents=True)
    plain = write_lines("mix/a [1].jsonl", rows)
    Path("mix/web/b.jsonl.gz").write_bytes(gzip.compress(plain.read_bytes()))
    pq.write_table(pa.Table.from_pylist(rows), "mix/c.parquet")
    root = f"data/{uuid4().hex}"
    for path in Path("mix").rglob("*.*"):
        store.pipe_file(f"{root}/{path}", path.read_bytes())
    return f"s3://{root}/mix"


def test_counts_equal_those_of_the_same_files_on_disk(corpus):
    assert cuelab.count_corpus(corpus, "Okay") == cuelab.count_corpus("mix", "Okay")


@pytest.mark.parametrize("workers", [1, 2])
def test_an_edit_writes_the_same_bytes_as_on_disk(store, corpus, workers):
    cuelab.edit_corpus("mix", "edited", CHICKEN)
    result = cuelab.edit_corpus(corpus, f"{corpus}-edited", CHICKEN, workers=workers)
    assert (result.changed, result.pending) == (150, 0)
    for name in ("a [1].jsonl", "web/b.jsonl.gz", "c.parquet"):
        assert store.cat_file(f"{corpus}-edited/{name}") == Path("edited", name).read_bytes()
    assert json.loads(store.cat_file(result.manifest))["finished"]
    assert not [path for path in store.find(f"{corpus}-edited") if "partial" in path]


def test_a_second_edit_redoes_only_what_changed(store, corpus):
    out = f"{corpus}-edited"
    cuelab.edit_corpus(corpus, out, CHICKEN)
    store.pipe_file(f"{out}/c.parquet", b"left alone")
    store.pipe_file(f"{corpus}/a [1].jsonl", b'{"text": "Okay."}\n')
    store.rm_file(f"{out}/web/b.jsonl.gz")
    assert cuelab.edit_corpus(corpus, out, CHICKEN).changed == 101
    assert store.cat_file(f"{out}/c.parquet") == b"left alone"
    assert store.exists(f"{out}/web/b.jsonl.gz")
    with pytest.raises(cuelab.CuelabError, match="Choose a new OUT"):
        cuelab.edit_corpus(corpus, out, cuelab.Edit(replace="Okay=Duck"))


def test_a_file_that_fails_does_not_appear(store, corpus):
    store.pipe_file(f"{corpus}/a [1].jsonl", b'{"text": "Okay."}\n{broken\n')
    with pytest.raises(cuelab.CuelabError, match="malformed"):
        cuelab.edit_corpus(corpus, f"{corpus}-edited", CHICKEN, strict=True)
    assert not [path for path in store.find(f"{corpus}-edited") if ".jsonl" in path]


@pytest.mark.parametrize("fault", ["no key", "wrong key"])
def test_a_fault_of_the_account_is_one_message(corpus, monkeypatch, fault):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    if fault == "no key":
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    command = [sys.executable, "-m", "cuelab", "corpus", "count", corpus]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2, done.stderr[-1500:]
    assert "Cannot read" in done.stderr

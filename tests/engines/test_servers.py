"""Servers that fail, lie or differ."""

import logging
import math
import threading
import time
from contextlib import closing
from email.utils import formatdate
from pathlib import Path

import pytest
from support import SMOL, models, stored
from support.mock_server import MockServer, Rejected
from support.mock_services import MockService

import cuelab
from cuelab import CuelabError, Request, Sampling
from cuelab.engines.protocol import NoProbabilities
from cuelab.engines.server import connect as connecting
from cuelab.text.ban import word_ban

TASK = cuelab.load_task("word-problems")


def evaluate(engine, out, **more):
    sizes = {"problems": 5, "rollouts": 4, "max_tokens": 6, "template": "qa"} | more
    return cuelab.evaluate(engine, TASK, [" Okay"], out=out, **sizes)


@pytest.fixture
def connect(tiny_folder, mock):
    def connect(**settings):
        engine = cuelab.load_engine(tiny_folder, **{"engine": mock.url} | settings)
        engine.prepare()
        mock.completions = mock.most_in_flight = 0
        mock.log.clear()
        return engine

    return connect


def test_faults_lose_nothing_and_double_nothing(connect, mock, tiny_engine):
    engine = connect(timeout=1, concurrency=4)
    faults = [(429, {}), (500, {}), "stall", "torn", "half", "empty", "abort", (503, {})]
    mock.fault = lambda n: faults[n // 5 % len(faults)] if n % 5 == 0 else None
    evaluate(engine, "faulty")
    evaluate(tiny_engine, "clean")
    assert mock.completions >= 40 + len(faults)
    assert stored("faulty") == stored("clean")


def test_a_server_that_keeps_failing_stops_the_run_and_scores_nothing(connect, mock, tiny_engine):
    engine = connect(concurrency=1)
    engine.transport.patience = 0.3
    mock.fault = lambda n: (500, {}) if n > 7 else None
    with pytest.raises(CuelabError, match="keeps failing: HTTP 500"):
        evaluate(engine, "run")
    assert len(stored("run")) == 7
    assert not Path("run/result.json").exists()
    mock.fault = lambda n: None
    evaluate(engine, "run")
    evaluate(tiny_engine, "clean")
    assert stored("run") == stored("clean")


@pytest.mark.parametrize("form", ["seconds", "date"])
def test_retry_after_is_honoured(connect, mock, form):
    engine = connect()
    header = "1" if form == "seconds" else formatdate(time.time() + 2.5, usegmt=True)
    mock.fault = lambda n: (429, {"Retry-After": header}) if n == 1 else None
    list(engine.sample([Request((5,), 0, 2)], Sampling()))
    first, second = (moment for moment, path, *_ in mock.log if path == "/v1/completions")
    assert second - first >= 1


def test_requests_carry_ids_and_every_setting_and_never_rely_on_n(connect, mock):
    """A cue keeps its leading space, and no default of the server's can shape a rollout."""
    engine = connect()
    evaluate(engine, "run", problems=1)
    bodies = mock.bodies()
    neutral = {"n": 1, "top_k": -1, "min_p": 0, "repetition_penalty": 1, "presence_penalty": 0}
    asked = {"temperature": 0.6, "top_p": 0.95, "max_tokens": 6, "frequency_penalty": 0}
    assert all(body.items() >= (neutral | asked).items() for body in bodies)
    assert len({body["seed"] for body in bodies}) == len(bodies) == 8
    endings = {engine.tokenizer.decode(body["prompt"]).rpartition("\n")[2] for body in bodies}
    assert endings == {"Answer:", "Answer: Okay"}


def test_several_servers_share_the_load_within_the_bound(tiny_folder, tiny_engine, mock):
    with closing(MockServer(tiny_engine, "org/tiny-llama")) as second:
        second._lock = mock._lock  # they share one model
        engine = cuelab.load_engine(
            tiny_folder, engine=f"{mock.url},{second.url}/v1", concurrency=3
        )
        evaluate(engine, "both")
        assert min(mock.completions, second.completions) > 10
        assert max(mock.most_in_flight, second.most_in_flight) <= 3
    evaluate(engine, "one-left")
    assert stored("one-left") == stored("both")


def test_the_key_goes_to_the_named_server_only(connect, mock, tiny_engine, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    with closing(MockServer(tiny_engine, "other")) as other:
        monkeypatch.setenv("CUELAB_API_KEY", "sesame-123")
        monkeypatch.setenv("OPENAI_API_KEY", "another-key")
        monkeypatch.setenv("http_proxy", other.url)
        engine = connect()
        evaluate(engine, "run", problems=1)
        assert {headers["Authorization"] for _, _, headers, _ in mock.log} == {"Bearer sesame-123"}
        for fault in [(401, {}), (307, {"Location": f"{other.url}/v1/completions"})]:
            mock.fault = lambda n, fault=fault: fault
            with pytest.raises(CuelabError, match=f"HTTP {fault[0]}") as error:
                evaluate(engine, "run")
            assert "sesame" not in str(error.value)
        assert not other.log
    files = [path.read_text() for path in Path("run").rglob("*") if path.is_file()]
    assert not any("sesame" in text for text in [*files, caplog.text])


@pytest.mark.parametrize("name", ["org/tiny-llama-instruct", "model.gguf", "org/tiny"])
def test_another_model_is_refused_unless_the_user_vouches_for_it(connect, mock, name):
    mock.name = name
    with pytest.raises(CuelabError, match="--served-model"):
        connect()
    assert connect(served_model=name).info.context == 512


@pytest.mark.parametrize(
    "name", ["/data/Tiny-Llama/", "tiny-llama.Q4_K_M.gguf", "tiny_llama-f16.gguf"]
)
def test_spellings_of_the_same_model_are_accepted(connect, mock, name):
    mock.name = name
    assert Path(name).name in connect().info.engine


def test_another_tokenizer_is_refused(connect, mock):
    mock.reply = lambda path, r: {"tokens": [t + 1 for t in r["tokens"]]} if "tokens" in r else r
    with pytest.raises(CuelabError, match="another tokenizer"):
        connect()


def test_a_fixed_seed_is_refused_and_an_ignored_one_works(connect, mock, caplog):
    """With a fixed seed, a problem's rollouts would be copies of one another."""
    mock.edit = lambda path, body: body and body | {"seed": 42}
    with pytest.raises(CuelabError, match="copies"):
        evaluate(connect(), "copies")
    mock.edit = lambda path, body: body and body | {"seed": time.monotonic_ns()}
    evaluate(connect(), "random")
    assert len({tuple(row["token_ids"]) for row in stored("random")}) > 35
    assert "does not repeat" in caplog.text


def test_a_server_s_own_length_limit_does_not_cut_rollouts_short(connect, mock):
    mock.edit = lambda path, body: body and body | {"max_tokens": min(4, body.get("max_tokens", 4))}
    evaluate(connect(), "run", max_tokens=10, ignore_eos=True)
    assert {len(row["token_ids"]) for row in stored("run")} == {10}


def test_a_server_without_ids_or_logprobs(connect, mock, caplog):
    """A missing log-probability is an error, and never a zero."""

    def plain(path, reply):
        choice = {"text": " It is 7.\nAnswer: 7", "finish_reason": "stop"}
        return {"choices": [choice]} if "choices" in reply else reply

    mock.kind, mock.reply = "someone", plain
    engine = connect()
    evaluate(engine, "run", temperature=0, max_tokens=40)
    assert {(r["text"], r["finish"], r["answer"]) for r in stored("run")} == {
        (" It is 7.\nAnswer: 7", "stop", "7")
    }
    assert "tokenised again" in caplog.text
    with pytest.raises(NoProbabilities):
        engine.next_tokens([(5,)], 4)
    with pytest.raises(CuelabError, match="where the thinking ends"):
        evaluate(engine, "longer", think_longer=1, temperature=0)
    with pytest.raises(CuelabError, match="every given token"):
        engine.score([((5, 6), (7,))])
    with pytest.raises(CuelabError, match="Full distributions"):
        engine.next_tokens([(5,)], 400)


def test_nothing_listening_is_an_error(tiny_folder, mock, monkeypatch):
    monkeypatch.setattr(connecting, "_FIRST_PATIENCE", 0.2)
    mock.close()
    with pytest.raises(CuelabError, match="keeps failing"):
        cuelab.load_engine(tiny_folder, engine=mock.url)


def test_a_real_server_killed_mid_run_and_restarted(llama_server):
    engine, file, held = (
        cuelab.load_engine(SMOL, engine=llama_server.url),
        Path("run/rollouts.jsonl"),
        [],
    )

    def restart():
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline and not (file.exists() and file.stat().st_size):
            time.sleep(0.01)
        llama_server.kill()
        held.append(file.read_bytes())
        llama_server.start()

    thread = threading.Thread(target=restart)
    thread.start()
    result = evaluate(engine, "run", ignore_eos=True)
    thread.join()
    rows = stored("run")
    assert 0 < held[0].count(b"\n") < 40
    assert file.read_bytes().startswith(held[0])
    assert len({(r["problem"], r["condition"], r["sample"]) for r in rows}) == len(rows) == 40
    assert result.generated_tokens == 240


def test_a_ban_on_llama_cpp_is_the_mask_of_each_step(llama_server, smol):
    engine = cuelab.load_engine(SMOL, engine=llama_server.url)
    tokenizer = engine.tokenizer
    prompt = tokenizer.encode("Paris is the capital of")
    ban = word_ban(("france", "the"), tokenizer)
    requests = [Request(prompt, 0, 10, ban=ban), Request(prompt, 0, 10)]
    done = {c.request.ban: c.token_ids for c in engine.sample(requests, Sampling(0, 1))}
    assert {"france", "the"} & set(tokenizer.decode(done[None]).lower().split())

    state = ban.start(prompt)
    steps = models.logprobs(smol, (*prompt, *done[ban]))[len(prompt) - 1 : -1].clone()
    for token, logprobs in zip(done[ban], steps, strict=True):
        logprobs[ban.masked(state).tolist()] = -math.inf
        assert logprobs.max() - logprobs[token] <= 0.05
        state = ban.after(state, token)


def test_a_gateway_that_forbids_tokenize_still_gets_ids(connect, mock, caplog):
    def forbid(path, body):
        if path == "/tokenize":
            raise Rejected(403, "forbidden")
        return body

    mock.kind = "someone"
    mock.edit = forbid
    assert not connect().tokenizer.is_text
    assert "only its model's name is checked" in caplog.text


def test_a_server_that_refuses_ids_gets_text_though_the_tokenizer_is_at_hand(tiny_folder):
    with closing(MockService()) as service:
        service.name = "tiny-llama"
        assert cuelab.load_engine(tiny_folder, engine=service.url).tokenizer.is_text
        with pytest.raises(CuelabError, match="takes no token ids"):
            cuelab.load_engine(tiny_folder, engine=service.url, api="tokens")


def test_a_server_that_ignores_its_adapter_is_refused(tiny_folder, tiny_engine, mock):
    models.save_adapter(tiny_folder, "tuned")
    tuned = cuelab.load_engine("tuned", engine="embedded", dtype="float32")
    engines = {"tuned": tuned}

    def choose_model(path, body):
        mock.engine = engines.get((body or {}).get("model"), tiny_engine)
        return body

    def list_adapter(path, reply):
        if path == "/v1/models":
            [base] = reply["data"]
            return {"data": [base, base | {"id": "tuned", "root": "tuned", "parent": base["id"]}]}
        return reply

    mock.edit = choose_model
    mock.reply = list_adapter
    assert cuelab.load_engine("tuned", engine=mock.url).info.adapter
    engines.clear()
    with pytest.raises(CuelabError, match="ignores the adapter"):
        cuelab.load_engine("tuned", engine=mock.url)

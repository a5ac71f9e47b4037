"""A server that comes back with another model must never get a reply of that model used."""

import threading
import time
from contextlib import closing

import pytest
from support import SMOL, models
from support.mock_server import MockServer

import cuelab
from cuelab import CuelabError, Request, Sampling
from cuelab.engines.server import watch
from cuelab.engines.server.transport import Transport

SAMPLING = Sampling(temperature=1, top_p=1, ignore_eos=True)
REQUESTS = [Request((5, 6), seed, 4, tag=seed) for seed in range(12)]
FAILURES = {"502": (502, {}), "dropped": "torn", "time-out": "stall"}
CHANGED = "came back with another model"


@pytest.fixture(scope="module")
def other_engine():
    return cuelab.engine_from_model(models.tiny("llama", seed=1), models.byte_tokenizer())


@pytest.fixture(scope="module")
def expected(tiny_engine, other_engine):
    """Each request's tokens from the first model. The other model gives different ones for all."""
    first, other = (
        {done.request.tag: done.token_ids for done in engine.sample(REQUESTS, SAMPLING)}
        for engine in (tiny_engine, other_engine)
    )
    assert not first.items() & other.items()
    return first


@pytest.fixture
def swap(other_engine):
    """Gives a server other weights, which it serves under the same name."""

    def swap(server):
        server.engine = other_engine
        server.weights = "/models/other"

    return swap


def connect(folder, *servers, **settings):
    engine = cuelab.load_engine(folder, engine=[server.url for server in servers], **settings)
    engine.prepare()
    for server in servers:
        server.completions = 0
        server.log.clear()
    return engine


def fail_once(server, failure, *, at, then=None):
    def fault(number):
        if number != at:
            return None
        if then:
            then(server)
        return failure

    server.fault = fault


def sample_until_refused(engine, requests=REQUESTS):
    """The rollouts that were handed out before the error."""
    used = {}

    def sample():
        for done in engine.sample(requests, SAMPLING):
            used[done.request.tag] = done.token_ids

    with pytest.raises(CuelabError, match=CHANGED):
        sample()
    return used


@pytest.mark.parametrize("kind", ["vllm", "sglang", "llamacpp", "someone"])
@pytest.mark.parametrize("failure", FAILURES)
def test_other_weights_under_the_same_name(tiny_folder, mock, swap, expected, kind, failure):
    mock.kind = kind
    engine = connect(tiny_folder, mock, concurrency=1)
    if failure == "time-out":
        engine._timeout = 1
    fail_once(mock, FAILURES[failure], at=4, then=swap)
    assert sample_until_refused(engine) == {tag: expected[tag] for tag in range(3)}
    assert sample_until_refused(engine) == {}, "a second call must be refused too"


@pytest.mark.parametrize("change", ["name", "tokenizer", "base model"])
def test_any_other_sign_of_another_model(tiny_folder, mock, change):
    base = {"id": "base", "root": "/models/first"}
    shift = 0

    def reply(path, reply):
        if path == "/v1/models":
            return {"data": [reply["data"][0] | {"parent": "base"}, dict(base)]}
        if path == "/tokenize":
            return {"tokens": [token + shift for token in reply["tokens"]]}
        return reply

    def restart(server):
        nonlocal shift
        if change == "name":
            server.name = "org/other"
        elif change == "tokenizer":
            shift = 1
        else:
            base["root"] = "/models/other"

    mock.reply = reply
    engine = connect(tiny_folder, mock, served_model=mock.name, concurrency=1)
    fail_once(mock, FAILURES["502"], at=1, then=restart)
    with pytest.raises(CuelabError, match=f"{CHANGED}: its {change}"):
        next(engine.sample(REQUESTS, SAMPLING))


def test_a_retry_that_reaches_the_new_model_after_a_check_reached_the_old(tiny_folder, mock, swap):
    engine = connect(tiny_folder, mock, concurrency=1)

    def fault(number):
        if number == 1:
            return FAILURES["502"]
        swap(mock)
        return None

    mock.fault = fault
    assert sample_until_refused(engine) == {}


def test_a_reply_that_was_in_flight_when_another_request_failed(tiny_folder, mock, swap):
    """The failed request is told to wait, so the other's reply is the next thing to arrive."""
    engine = connect(tiny_folder, mock, concurrency=2)
    both_sent = threading.Barrier(2, timeout=10)

    def hold_the_second(path, body):
        if path == "/v1/completions":
            both_sent.wait()
            if body["seed"] == arrivals[1]:
                while not engine.transport.servers[0].failures:
                    time.sleep(0.01)
                swap(mock)
        return body

    arrivals = []

    def fault(number):
        arrivals.append(mock.bodies()[-1]["seed"])
        if number == 1:
            return 502, {"Retry-After": "30"}
        return None

    mock.edit = hold_the_second
    mock.fault = fault
    assert sample_until_refused(engine, REQUESTS[:2]) == {}


def test_one_of_several_servers(tiny_folder, tiny_engine, mock, swap, expected):
    with closing(MockServer(tiny_engine, mock.name)) as second:
        second._lock = mock._lock  # they share one model
        engine = connect(tiny_folder, mock, second, concurrency=1)
        fail_once(second, FAILURES["502"], at=2, then=swap)
        used = sample_until_refused(engine, REQUESTS * 200)
    assert used
    assert used.items() <= expected.items()


def test_a_restart_between_calls_that_no_request_saw(tiny_folder, mock, swap, monkeypatch):
    monkeypatch.setattr(watch, "_SILENCE", 0.05)
    engine = connect(tiny_folder, mock)
    swap(mock)
    time.sleep(0.1)
    with pytest.raises(CuelabError, match=CHANGED):
        engine.next_tokens([(5, 6)], 3)


def test_a_refusal_by_another_model_is_reported_as_the_change(tiny_folder, mock, swap):
    """vLLM answers 404 to a request for a model that it does not have."""
    engine = connect(tiny_folder, mock, concurrency=1)
    fail_once(mock, (404, {}), at=1, then=swap)
    assert sample_until_refused(engine) == {}


def test_the_same_model_goes_on_and_is_checked_only_around_the_failure(
    tiny_folder, mock, expected, monkeypatch
):
    monkeypatch.setattr(watch, "_SILENCE", 60)
    engine = connect(tiny_folder, mock, concurrency=1)
    fail_once(mock, FAILURES["502"], at=4)
    done = engine.sample(REQUESTS, SAMPLING)
    assert {completion.request.tag: completion.token_ids for completion in done} == expected
    assert len(mock.bodies("/v1/models")) == 2  # before the retry, and after its reply


def chat(transport):
    body = {"model": "org/tiny-llama", "messages": [{"role": "user", "content": "Is it?"}]}

    def read(reply):
        return reply["choices"][0]["message"]["content"]

    return transport.start(transport.call("/v1/chat/completions", body, read, 1)).result()


@pytest.mark.parametrize("kind", ["vllm", "llamacpp"])
@pytest.mark.parametrize("failure", FAILURES)
@pytest.mark.parametrize("at", [1, 3])
def test_a_chat_endpoint_is_held_to_the_model_that_requests_name(mock, swap, kind, failure, at):
    mock.kind = kind
    fail_once(mock, FAILURES[failure], at=at, then=swap)
    with closing(Transport([mock.url], patience=5)) as transport:
        for _ in range(at - 1):
            assert chat(transport) == mock.name
        with pytest.raises(CuelabError, match=CHANGED):
            chat(transport)


def test_a_chat_service_may_change_its_other_models(mock):
    others = [{"id": "first"}]

    def reply(path, reply):
        if path == "/v1/models":
            return {"data": others + reply["data"]}
        return reply

    mock.reply = reply
    fail_once(mock, FAILURES["502"], at=2, then=lambda _: others.insert(0, {"id": "new"}))
    with closing(Transport([mock.url], patience=5)) as transport:
        assert [chat(transport), chat(transport)] == [mock.name] * 2


def test_a_chat_endpoint_that_lists_no_models_works_with_a_warning(mock, caplog):
    mock.reply = lambda path, reply: "a web page" if path == "/v1/models" else reply
    fail_once(mock, FAILURES["502"], at=2)
    with closing(Transport([mock.url], patience=5)) as transport:
        assert [chat(transport), chat(transport)] == [mock.name] * 2
    assert caplog.text.count("lists no models") == 1


def test_a_real_llama_cpp_tells_the_path_and_size_of_its_weights(llama_server, smol):
    [server] = cuelab.load_engine(SMOL, engine=llama_server.url).transport.servers
    assert server.watch._facts["path"].endswith("SmolLM2-135M-f16.gguf")
    assert server.watch._facts["number of parameters"] == smol.num_parameters()

"""Batching across requests. The engine is held at a gate, so that no test depends on speed."""

import asyncio
import select

import pytest

from pipetune.serving.http.batcher import Batcher
from pipetune.serving.http.service import Service
from pipetune.utilities.errors import TrainingError
from tests import kit
from tests.serving.http.servers import TEXTS, answer, begin_request, metric, reply_on, served, wait_until

HUGE_TEXT = " ".join(kit.WORDS * 600)  # about ten turns of windows


def examples_in(turn):
    return sum(int((batch.examples >= 0).sum()) for batch in turn)


@pytest.fixture
def queued(monkeypatch):
    """Gives a list that grows by the batcher each time that a request reaches it."""
    batchers = []
    run = Batcher.run

    async def noted(batcher, *arguments):
        asyncio.get_running_loop().call_soon(batchers.append, batcher)  # once `run` has queued the inputs
        return await run(batcher, *arguments)

    monkeypatch.setattr(Batcher, "run", noted)
    return batchers


@pytest.fixture
def queue_up(queued):
    def send(client, inputs):
        """Sends a request, and returns its connection once its inputs are in the queue."""
        count = len(queued)
        connection, _ = begin_request(client, inputs)
        wait_until(lambda: len(queued) > count)
        return connection

    return send


def leave(client, connection):
    connection.close()
    wait_until(lambda: metric(client, "pipetune_requests_total", status="499") == 1)


def test_a_lone_request_starts_at_once_and_those_that_wait_share_a_batch_without_padding(client, gate, queue_up):
    gate.shut()
    connections = [queue_up(client, text) for text in TEXTS[:9]]
    assert examples_in(gate.next_turn()) == 1
    gate.pass_one()
    second = gate.next_turn()
    gate.open()
    assert examples_in(second) == 8
    assert sum(batch.computed_tokens for batch in second) == sum(len(text.split()) + 2 for text in TEXTS[1:9])
    assert [reply_on(connection)[0] for connection in connections] == [200] * 9
    assert metric(client, "pipetune_batch_inputs_count") == 2


def test_a_batch_is_bounded_by_tokens(models, gate):
    with served(models["classifier"], max_batch_tokens=60) as client:
        gate.past_turns()
        answer(client, "/predict", inputs=[[text] for text in TEXTS])
    tokens = [sum(batch.real_tokens for batch in turn) for turn in gate.past_turns()]
    assert sum(tokens) == sum(len(text.split()) + 2 for text in TEXTS)
    assert 40 < max(tokens) <= 60


@pytest.mark.parametrize("inputs", [[[text] for text in TEXTS * 6], HUGE_TEXT], ids=["many texts", "one long text"])
def test_a_short_request_overtakes_a_long_one(models, gate, queue_up, queued, inputs):
    with served(models["single texts"], max_batch_tokens=200) as client:
        gate.shut()
        long = queue_up(client, inputs)
        gate.next_turn()
        short = queue_up(client, "red")
        if inputs == HUGE_TEXT:  # the short request's thread must have asked for its turn
            wait_until(lambda: queued[0]._shared._tickets == 2)
        for _ in range(3):
            gate.pass_one()
            gate.next_turn()
        assert reply_on(short)[0] == 200
        assert not select.select([long], [], [], 0)[0]
        gate.open()
        assert reply_on(long)[0] == 200


def test_a_queued_request_is_dropped_when_its_caller_goes(client, gate, queue_up):
    gate.shut()
    first = queue_up(client, "red")
    leave(client, queue_up(client, [[text] for text in TEXTS[:9]]))
    last = queue_up(client, "blue")
    gate.open()
    assert reply_on(first)[0] == reply_on(last)[0] == 200
    assert [examples_in(turn) for turn in gate.past_turns()] == [1, 1]


@pytest.mark.parametrize("inputs", [[[text] for text in TEXTS * 6], HUGE_TEXT], ids=["many texts", "one long text"])
def test_a_request_that_has_begun_stops_when_its_caller_goes(models, gate, queue_up, inputs):
    with served(models["single texts"], max_batch_tokens=200) as client:
        gate.shut()
        connection = queue_up(client, inputs)
        gate.next_turn()
        leave(client, connection)
        gate.open()
        answer(client, "/predict", inputs="red")
    assert [examples_in(turn) for turn in gate.past_turns()] == [1]


class Panic(BaseException):
    """Stands for a panic in a Rust library, which is no `Exception` either."""


@pytest.mark.parametrize(("error", "status"), [(TrainingError, 424), (KeyError, 500), (Panic, 500)])
def test_an_input_that_fails_takes_no_other_with_it_and_is_not_logged(
    client, gate, queue_up, monkeypatch, caplog, error, status
):
    predict = Service._predict

    def failing(service, columns, engine):
        if "secret" in columns[0]:
            raise error(columns[0])
        return predict(service, columns, engine)

    monkeypatch.setattr(Service, "_predict", failing)
    gate.shut()
    connections = [queue_up(client, text) for text in ["red", "green", "secret", "blue"]]
    gate.open()
    assert [reply_on(connection)[0] for connection in connections] == [200, 200, status, 200]
    assert ("in failing" in caplog.text) == (status == 500)
    assert "secret" not in caplog.text


def test_a_full_queue_gives_429_while_health_answers(models, gate, queue_up):
    with served(models["classifier"], max_concurrent_requests=2) as client:
        gate.shut()
        connections = [queue_up(client, "red") for _ in range(2)]
        refusal = client.post("/predict", json={"inputs": "red"})
        assert client.get("/health").status_code == 200
        gate.open()
        assert [reply_on(connection)[0] for connection in connections] == [200, 200]
        answer(client, "/predict", inputs="red")
    assert refusal.status_code == 429
    assert refusal.json()["error_type"] == "Overloaded"
    assert refusal.headers["Retry-After"] == "1"

"""Bad requests get a clear refusal, and the server goes on."""

import http.client
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.serving.http.servers import PATIENCE, answer, begin_request, connect, metric, reply_on, served

MEGABYTE = b" " * 1_000_000
MANY_FIELDS = json.dumps({"inputs": "red", **{f"f{index}": 0 for index in range(50_000)}}).encode()


@pytest.fixture(scope="module")
def client(models):
    with served(models["cross-encoder"], upload_timeout=60) as connected:
        yield connected


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (b"", 400, "not valid JSON"),
        (b'{"inputs": "red"', 400, "not valid JSON: EOF"),
        (b'{"inputs": NaN}', 400, "not valid JSON"),
        (b'{"inputs": ' + b"[" * 100_000 + b"]" * 100_000 + b"}", 400, "recursion limit"),
        (b'{"inputs": ' + b"9" * 100_000 + b"}", 400, "out of range"),
        (b'{"inputs": "caf\xe9"}', 400, "not valid UTF-8, at byte 15"),
        (b'{"inputs": "half an emoji \\ud83d"}', 400, "hex escape"),
        (b'["red"]', 422, "must be a JSON object"),
        (b"{}", 422, "`inputs` is missing"),
        (b'{"inputs": 5}', 422, "`inputs` is not valid. It must be a text"),
        (b'{"inputs": [["red"], [null]]}', 422, "`inputs` is not valid"),
        (b'{"inputs": "red", "raw_scores": "yes"}', 422, "`raw_scores` is not valid. It must be true"),
        (b'{"inputs": "red", "raw_score": true}', 422, "'raw_score' is not supported"),
        (b'{"inputs": "red", "parameters": {"top_k": 0}}', 422, "`top_k` is not valid"),
        (b'{"inputs": "red", "parameters": []}', 422, "`parameters` is not valid"),
        (b'{"inputs": "red", "truncation_direction": "Left"}', 422, "the model decides"),
        (MANY_FIELDS, 422, "many fields"),
        (b'{"inputs": []}', 400, "is empty"),
        (json.dumps({"inputs": [["red"]] * 257}).encode(), 422, "257 inputs, and the limit is 256"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_body_is_refused(client, body, status, message):
    refusal = client.post("/predict", content=body)
    assert refusal.status_code == status
    assert message in refusal.json()["error"]
    answer(client, "/predict", inputs="red")


def test_a_body_at_the_limit_is_read_even_with_a_byte_order_mark(client):
    body = b'\xef\xbb\xbf{"inputs": "red"}'.ljust(2_000_000)
    assert client.post("/predict", content=body).status_code == 200
    assert client.post("/predict", content=body + b" ").status_code == 413


@pytest.mark.parametrize(
    "headers", [{"Content-Length": "100000000", "Connection": "close"}, {}], ids=["stated", "chunked"]
)
def test_a_client_that_sends_100_megabytes_before_it_reads_gets_its_413(client, headers):
    connection = http.client.HTTPConnection("127.0.0.1", client.base_url.port)
    connection.request("POST", "/predict", iter([MEGABYTE] * 100), headers)
    refusal = connection.getresponse()
    assert refusal.status == 413
    assert b"--max-body-bytes" in refusal.read()
    connection.close()
    answer(client, "/predict", inputs="red")


def test_a_stated_length_is_refused_before_the_body_comes(client):
    with connect(client) as connection:
        connection.sendall(b"POST /predict HTTP/1.1\r\nHost: test\r\nContent-Length: 100000000\r\n\r\n")
        assert reply_on(connection)[0] == 413


def test_a_long_query_is_not_multiplied_by_many_documents(client):
    refusal = client.post("/rerank", json={"query": "red " * 100_000, "texts": ["blue"] * 200})
    assert refusal.status_code == 413
    assert "Shorten the query" in refusal.json()["error"]


def test_stalled_requests_are_refused_and_closed(models):
    with served(models["classifier"], upload_timeout=2) as client:
        in_the_body, _ = begin_request(client, "red", unsent_bytes=3)
        in_the_head, _ = begin_request(client, "red", unsent_bytes=30)
        silent = connect(client)
        status, refusal = reply_on(in_the_body)
        assert status == 408
        assert "did not arrive within 2 seconds" in refusal["error"]
        assert [connection.recv(1) for connection in (in_the_body, in_the_head, silent)] == [b""] * 3
        assert metric(client, "pipetune_requests_in_progress") == 0


@pytest.mark.parametrize("bytes_at_a_time", [1, 1000])
def test_a_request_that_offers_http_2_keeps_its_body(client, bytes_at_a_time):
    """The headers are those of `curl --http2`. Java's client sends the like by default."""
    request = (
        b"POST /predict HTTP/1.1\r\nHost: test\r\nConnection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\n"
        b'HTTP2-Settings: AAMAAABkAAQCAAAAAAIAAAAA\r\nContent-Length: 17\r\n\r\n{"inputs": "red"}'
    )
    with connect(client) as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for _ in range(2):
            for start in range(0, len(request), bytes_at_a_time):
                connection.sendall(request[start : start + bytes_at_a_time])
            assert reply_on(connection) == (200, answer(client, "/predict", inputs="red"))


@pytest.mark.slow
def test_a_caller_who_never_reads_does_not_keep_the_server_from_stopping(models):
    text = "red" + " " * 12_000_000  # more than the sockets hold
    body = json.dumps({"query": "red", "texts": [text], "return_text": True}).encode()
    with socket.socket() as connection:
        connection.settimeout(PATIENCE)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)

        def ask_and_stop():
            with served(models["cross-encoder"], upload_timeout=3, max_body_bytes=len(body)) as client:
                connection.connect(("127.0.0.1", client.base_url.port))
                connection.sendall(b"POST /rerank HTTP/1.1\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))
                return connection.recv(12)

        stopping = ThreadPoolExecutor(1).submit(ask_and_stop)
        assert stopping.result(timeout=PATIENCE) == b"HTTP/1.1 200"


def test_a_head_without_end_is_refused(client):
    with connect(client) as connection:
        connection.sendall(b"POST /predict HTTP/1.1\r\nText: ".ljust(2**20 + 1, b"a"))
        assert connection.recv(12) == b"HTTP/1.1 400"
    answer(client, "/predict", inputs="red")

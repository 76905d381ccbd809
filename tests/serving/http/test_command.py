"""The command, its key, and where it may listen. No test listens beyond loopback."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys

import httpx
import pytest

import pipetune
from pipetune.cli import main
from pipetune.options.serving import API_KEY_VARIABLE, ServeOptions
from pipetune.serving.http import address
from pipetune.utilities.errors import UserError
from tests import kit
from tests.serving.http.servers import PATIENCE, begin_request, metric, reply_on, served, wait_until


@pytest.fixture
def no_listening(monkeypatch):
    monkeypatch.setattr(socket, "create_server", lambda *arguments, **keywords: pytest.fail("It began to listen."))


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "0"])
def test_listening_beyond_loopback_is_refused_without_a_key(no_listening, capsys, host):
    assert main(["serve", "--model", "any", "--host", host]) == 2
    assert "--api-key or PIPETUNE_API_KEY, or add --allow-unauthenticated" in capsys.readouterr().err


def test_a_key_or_the_flag_permits_any_address(no_listening, monkeypatch):
    def permitted(**options):
        return address.permitted_address(ServeOptions(model="any", **options)).place

    assert permitted() == permitted(host="localhost") == ("127.0.0.1", 8080)
    assert permitted(host="0.0.0.0", api_key="key") == ("0.0.0.0", 8080)
    assert permitted(host="0.0.0.0", allow_unauthenticated=True) == ("0.0.0.0", 8080)
    monkeypatch.setenv(API_KEY_VARIABLE, "key")
    assert permitted(host="0.0.0.0") == ("0.0.0.0", 8080)
    assert address.url_of("0.0.0.0", 80) == "http://127.0.0.1:80"
    assert address.url_of("::", 80) == "http://[::1]:80"


@pytest.mark.parametrize("key", ["", "two words", "cl\u00e9"])
def test_a_key_that_no_client_could_send_is_refused_and_not_shown(no_listening, key):
    with pytest.raises(UserError, match=r"^--api-key is empty, or has") as refusal:
        pipetune.serve("any", api_key=key)
    assert not key or key not in str(refusal.value)


def test_a_port_in_use_is_reported_before_the_model_loads():
    with socket.create_server(("127.0.0.1", 0)) as other, pytest.raises(UserError, match="Give another --port"):
        pipetune.serve("no/such/model", port=other.getsockname()[1])


def test_without_the_extra_it_says_how_to_install_it(no_listening, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert main(["serve", "--model", "any"]) == 2
    assert "pip install 'pipetune[serve]'" in capsys.readouterr().err


def test_the_key_guards_all_but_health(models, monkeypatch):
    monkeypatch.setenv(API_KEY_VARIABLE, "key")
    with served(models["classifier"]) as client:
        assert client.get("/health").status_code == 200
        paths = client.get("/openapi.json", headers={"Authorization": "bearer key"}).json()["paths"]
        for path in {*paths, "/nothing"} - {"/health"}:
            for wrong in (b"", b"key", b"Bearer ke", b"Bearer keys", b"Basic key", b"Bearer k\xe9y"):
                for method in ("GET", "POST"):
                    assert client.request(method, path, headers={"Authorization": wrong}).status_code == 401
        assert client.post("/predict", json={"inputs": "red"}, headers={"Authorization": "Bearer key"}).is_success


def test_the_environment_is_as_before_when_the_server_has_stopped(models, monkeypatch):
    monkeypatch.delenv("TOKENIZERS_PARALLELISM", raising=False)
    with served(models["classifier"], threads=1):
        assert os.environ["TOKENIZERS_PARALLELISM"] == "false"
    assert "TOKENIZERS_PARALLELISM" not in os.environ


def started(model, *flags):
    """Returns the command's process, its URL and the curl line that it has printed."""
    process = kit.start_script("pipetune", "serve", "--model", model, "--port", "0", *flags, script="-m")
    line = next((line for line in process.stdout if "Serving at" in line), "")
    assert line, process.stderr.read()
    return process, re.search(r"http://127\.0\.0\.1:\d+", line)[0], process.stdout.readline()


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_finishes_the_requests_in_flight_and_the_log_holds_no_text(models, number):
    process, url, _ = started(models["classifier"], "--logging", "DEBUG", "--upload-timeout", "60")
    try:
        with httpx.Client(base_url=url, trust_env=False) as client:
            client.post("/predict?secret", json={"inputs": "secret " * 50})
            client.post("/predict", json={"secret": "secret"})
            client.get("/secret")
            assert "secret" not in client.get("/metrics").text
            connection, rest = begin_request(client, "secret", unsent_bytes=3)
            wait_until(lambda: metric(client, "pipetune_requests_in_progress") == 1)
            process.send_signal(number)
            wait_until(lambda: not is_listening(client))
            connection.sendall(rest)
            assert reply_on(connection)[0] == 200
        log = "".join(kit.finished(process))
    finally:
        process.kill()
    assert "/predict 422" in log
    assert "1 row was cut" in log
    assert "secret" not in log


@pytest.mark.slow
def test_a_second_ctrl_c_does_not_wait(models):
    process, url, _ = started(models["classifier"], "--upload-timeout", "3600")
    try:
        with httpx.Client(base_url=url, trust_env=False) as client, begin_request(client, "red", unsent_bytes=3)[0]:
            wait_until(lambda: metric(client, "pipetune_requests_in_progress") == 1)
            process.send_signal(signal.SIGINT)
            wait_until(lambda: not is_listening(client))
            process.send_signal(signal.SIGINT)
            _, errors = kit.finished(process, status=1, timeout=PATIENCE)
    finally:
        process.kill()
    assert "Traceback" not in errors


def is_listening(client):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", client.base_url.port)) == 0


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_printed_curl_line_works_and_hides_the_key(models, monkeypatch):
    monkeypatch.setenv(API_KEY_VARIABLE, "hidden-key")
    process, _, curl_line = started(models["question answering"])
    try:
        reply = subprocess.run(curl_line, shell=True, check=True, capture_output=True).stdout
    finally:
        process.terminate()
    kit.finished(process)
    assert json.loads(reply).keys() == {"answer", "score", "start", "end"}
    assert "hidden-key" not in curl_line

import pytest
from huggingface_hub import constants

from pipetune.options.serving import API_KEY_VARIABLE
from tests.serving.http.servers import Gate, served, write_models


@pytest.fixture(scope="module", autouse=True)
def private_environment():
    """No client may use a proxy, a key of the user's or telemetry."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv(API_KEY_VARIABLE, raising=False)
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        yield


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return write_models(tmp_path_factory.mktemp("served"))


@pytest.fixture
def client(models):
    with served(models["classifier"]) as connected:
        yield connected


@pytest.fixture
def gate(monkeypatch):
    return Gate(monkeypatch)

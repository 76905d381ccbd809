"""The Hub through its real client, against a server on loopback. The client reads its settings once in a process."""

import logging
from pathlib import Path

import pytest
import yaml
from huggingface_hub.utils.logging import get_logger

from pipetune.utilities.model_source import ModelSource
from tests import kit
from tests.local_hub import LocalHub

NO_FILES = {"data.train_file": [], "data.validation_file": []}


@pytest.fixture
def hub(tmp_path, model, files):
    with LocalHub(tmp_path / "cache") as server:
        server.model_commit = server.publish("owner/small", model)
        splits = {name.replace("_file", ".csv"): Path(path).read_bytes() for name, path in files.items()}
        server.data_commit = server.publish("datasets/owner/rows", splits)
        yield server


@pytest.fixture
def train(hub, options):
    def run(*more, status=0, environment=(), **changes):
        flags = options.flags(**{"model": "owner/small", "fused_kernels": False, **changes})
        return "".join(kit.run_script(*flags, *more, status=status, **hub.environment(), **dict(environment)))

    return run


@pytest.mark.slow
def test_a_run_stores_its_commits_and_repeats_and_resumes_with_them_offline(hub, train, tmp_path):
    hub.marks_absent_files = False
    from_hub = {**NO_FILES, "data.hub_dataset": "owner/rows", "run_dir": str(tmp_path / "run")}
    train(**from_hub, stop_after_updates=2)
    config = yaml.safe_load((tmp_path / "run/config.yml").read_text())
    assert config["model"] == f"owner/small@{hub.model_commit}"
    assert config["data"]["hub_dataset"] == f"owner/rows@{hub.data_commit}"
    assert "base_model: owner/small\n" in (tmp_path / "run/model/README.md").read_text()
    assert all(hub.model_commit in path for path in hub.asked if "small" in path and path.endswith((".txt", "tensors")))

    hub.publish("datasets/owner/rows", {"train.csv": b"text,label\nred,a\ngreen,b\n"})
    again = kit.run_script("--config", str(tmp_path / "run/config.yml"), "--dry-run", **hub.environment())[0]
    assert hub.model_commit in again
    assert "Resuming after update 2" in train(**from_hub, resume=from_hub["run_dir"], stop_after_updates=3)

    hub.asked.clear()
    offline = train(**{**from_hub, "run_dir": str(tmp_path / "offline")}, environment={"HF_HUB_OFFLINE": "1"})
    assert ("validation (23 rows)" in offline, hub.asked) == (True, [])


@pytest.mark.slow
def test_a_revision_is_the_one_that_is_read(hub, train, tmp_path):
    older = kit.write_small_bert(tmp_path / "older", num_hidden_layers=1)
    commit = hub.publish("owner/small", older, branch="refs/pr/1")
    counts = [
        train(model=f"owner/small{at}", dry_run=True).split("parameters")[0] for at in ("", "@refs/pr/1", f"@{commit}")
    ]
    sizes = [text.rpartition(", ")[2] for text in counts]
    assert sizes[0] != sizes[1] == sizes[2]
    assert "no branch, tag or commit" in train(model="owner/small@v9", status=2)


@pytest.mark.slow
def test_offline_what_was_never_downloaded_is_called_that(train):
    train(dry_run=True)  # which needs no weights
    for changes in ({}, {"model": "owner/other"}, {**NO_FILES, "data.hub_dataset": "owner/rows"}):
        assert "not in the cache, and HF_HUB_OFFLINE" in train(**changes, status=2, environment={"HF_HUB_OFFLINE": "1"})


@pytest.mark.slow
def test_a_busy_hub_is_asked_again(hub, tmp_path):
    hub.failures = {"config.json": [(429, ""), (503, "")], "/tree/main": [(503, "")], "train.csv": [(429, "")]}
    script = tmp_path / "fetch.py"
    script.write_text(
        "from pipetune.data_utils.splits.hub_datasets import download_splits\n"
        "from pipetune.utilities.model_source import ModelSource\n"
        "print(ModelSource('owner/small').config()['model_type'], list(download_splits('owner/rows', ['train'])[0]))"
    )
    assert kit.run_script(script=script, **hub.environment())[0] == "bert ['train']\n"
    assert not any(hub.failures.values())


def test_the_clients_log_keeps_the_level_that_the_user_gave_it(caplog):
    clients_log = get_logger()
    with caplog.at_level(logging.INFO, clients_log.name):
        ModelSource(kit.BERT_TINY).config()
        assert clients_log.level == logging.INFO


@pytest.mark.slow
@pytest.mark.parametrize(
    ("filename", "answer", "message"),
    [
        ("config.json", (401, "GatedRepo"), "it is gated. Accept its terms"),
        ("tokenizer_config.json", (403, "GatedRepo"), "it is gated. Accept its terms"),
        ("tokenizer_config.json", (403, ""), "refused access (403)"),
        ("config.json", (401, "RepoNotFound"), "if it is private, log in"),
    ],
)
def test_a_refusal_is_not_taken_for_a_missing_file(hub, train, filename, answer, message):
    hub.failures = {f"/{filename}": [answer] * 5}
    assert message in train(dry_run=True, status=2)

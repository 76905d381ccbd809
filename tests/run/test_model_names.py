"""Which names of models mean the same one."""

import pytest

from pipetune.run.model_names import common_names

COMMIT = "0123456789abcdef" * 2 + "01234567"
OTHER_COMMIT = "f" * 40
PINNED = f"google-bert/bert-base-uncased@{COMMIT}"


@pytest.mark.parametrize(
    "name",
    [
        "bert-base-uncased",
        "google-bert/bert-base-uncased",
        "Google-BERT/bert-base-uncased@main",
        f"bert-base-uncased@{COMMIT}",
        f"google-bert/bert-base-uncased@{COMMIT[:8]}",
        f"renamed/since@{COMMIT}",
        f"/cache/hub/models--google-bert--bert-base-uncased/snapshots/{COMMIT}",
    ],
)
def test_another_name_of_a_hub_model_becomes_its_fullest(name):
    assert common_names([PINNED, name]) == {PINNED: PINNED, name: PINNED}


@pytest.mark.parametrize(
    "names",
    [
        ["ann/bert", "bob/bert", "bert"],
        [f"ann/bert@{COMMIT}", f"ann/bert@{OTHER_COMMIT}", "ann/bert"],
        ["ann/bert@v1", "ann/bert@v2"],
        ["/models/ann/bert", "/models/bob/bert", "bert"],
    ],
)
def test_other_models_and_a_name_that_could_mean_either_stay_apart(names):
    assert common_names(names) == {name: name for name in names}


def test_a_run_its_model_and_a_link_to_that_are_one(tmp_path):
    (tmp_path / "run/model").mkdir(parents=True)
    (tmp_path / "run/config.yml").touch()
    (tmp_path / "link").symlink_to(tmp_path / "run/model")
    names = [f"{tmp_path}/{name}" for name in ("run", "run/model/", "run/model/model.safetensors", "link")]
    assert len(set(common_names(names).values())) == 1

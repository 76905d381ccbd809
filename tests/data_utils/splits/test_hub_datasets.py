"""Hub data sets, with the Hub replaced by a list of names."""

import pytest

from pipetune.utilities import hub
from tests.data_utils.file_samples import load, refusal, save_labels


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Puts files on the Hub. Each is a small CSV file, whatever its name; the result collects those downloaded."""

    def put(*files, converted=()):
        downloaded = []

        def list_files(repository, *, kind, revision=None):
            if (repository, kind) != ("owner/set", "dataset") or (revision and not converted):
                raise hub.HubError("the Hub answered 404", not_found=True)
            return ["README.md", ".gitattributes", "dataset_infos.json", *(converted if revision else files)]

        def download(repository, filename, *, kind, revision=None, newest=False):
            assert filename in (converted if revision else files)
            downloaded.append(filename)
            return save_labels(tmp_path, [-1, -1] if "test" in filename else [0, 1], f"{len(downloaded)}.csv")

        monkeypatch.setattr(hub, "list_files", list_files)
        monkeypatch.setattr(hub, "download", download)
        monkeypatch.setattr(hub, "commit_of", lambda path, filename: "converted" if filename in converted else None)
        return downloaded

    return put


def test_splits_and_shards_are_known_by_their_names(publish):
    shards = [f"data/train-0000{shard}-of-00002.parquet" for shard in range(2)]
    downloaded = publish(*shards, "train.csv", "data/dev.parquet", "data/test.parquet", "data/unsupervised.parquet")
    dataset = load(hub_dataset="owner/set")
    assert sorted(downloaded) == ["data/dev.parquet", "data/test.parquet", *shards]
    assert (dataset.name, dataset.labels.names, len(dataset.phases[0])) == ("set", ("0", "1"), 4)
    assert (len(dataset.held_out["validation"]), dataset.held_out["test"].targets) == (2, None)


def test_a_config_is_chosen_by_name(publish):
    downloaded = publish("en/train.csv", "mnli/train.csv", "mnli/validation_matched.csv", "mnli/dev_mismatched.csv")
    assert "Add one of 'en', 'mnli', as in owner/set:en" in refusal(hub_dataset="owner/set")
    assert "Did you mean 'mnli'?" in refusal(hub_dataset="owner/set:mnl")
    assert set(load(hub_dataset="owner/set:mnli").held_out) == {"validation", "validation_mismatched"}
    assert "en/train.csv" not in downloaded


def test_only_the_splits_in_use_are_downloaded(publish, tmp_path):
    downloaded = publish("train.csv", "validation.csv", "test.csv")
    local = save_labels(tmp_path, [0, 1, 1])
    dataset = load(hub_dataset="owner/set", validation_file=local, run={"do_test": False})
    assert (downloaded, len(dataset.held_out["validation"])) == (["train.csv"], 3)


def test_a_set_with_only_a_script_is_read_from_its_parquet_copy(publish):
    publish("set.py")
    assert "runs no loading scripts" in refusal(hub_dataset="owner/set")
    publish("set.py", converted=["default/train/0000.parquet"])
    assert len(load(hub_dataset="owner/set").phases[0]) == 2


def test_splits_are_never_swapped_and_failures_name_the_option(publish):
    publish("test.csv")
    assert "has no training split" in refusal(hub_dataset="owner/set")
    assert "--data.hub-dataset: owner/other cannot be read" in refusal(hub_dataset="owner/other")

"""A folder for each class."""

import shutil

from tests.data_utils.file_samples import CASES, TEAMS, labels_of, load, refusal, rows_of, streamed_texts, warnings_in


def test_each_file_is_a_text_and_its_folder_the_class():
    dataset = load(CASES / "by_folder")
    assert (dataset.labels.names, len(dataset.phases[0])) == (TEAMS, 24)
    assert rows_of(dataset)[0] == ["billing/0.txt", "The invoice shows the wrong amount", "billing"]
    assert len(streamed_texts(CASES / "by_folder/login")) == 8


def test_imdb_s_layout(tmp_path, caplog):
    for split in ("train", "test"):
        shutil.copytree(CASES / "by_folder", tmp_path / split)
    shutil.copytree(CASES / "by_folder/login", tmp_path / "train/unsup")
    for stray in ("README", "train/urls_pos.txt", "train/billing/.DS_Store"):
        (tmp_path / stray).write_text("not an example")
    (tmp_path / "train/billing/0.txt").write_bytes("Größe und Maße stimmen\r\nüberhaupt nicht".encode("cp1252"))
    dataset = load(tmp_path)
    assert labels_of(dataset) == labels_of(dataset, dataset.held_out["test"]) == sorted(TEAMS * 8)
    assert dataset.phases[0].texts[0][0] == "Größe und Maße stimmen\nüberhaupt nicht"
    assert "8 rows without a label" in warnings_in(caplog)
    assert "is read as cp1252, which gives 'Größe'" in warnings_in(caplog)


def test_a_folder_of_tables_is_not_read_as_texts(tmp_path):
    for name in ("may", "june"):
        (tmp_path / name).mkdir()
        shutil.copy(CASES / "onehot.csv", tmp_path / name)
    assert "Name the files in it, such as" in refusal(tmp_path)

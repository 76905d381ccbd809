"""Paths and archives."""

import zipfile

from tests.data_utils.file_samples import (
    TICKETS,
    TICKETS_CSV,
    load,
    refusal,
    rows_of,
    save,
)


def test_a_zip_of_one_file_is_read_and_one_of_several_is_refused(tmp_path):
    path = tmp_path / "tickets.csv.zip"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("tickets.csv", TICKETS_CSV)
    assert rows_of(load(path)) == TICKETS
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("more.csv", TICKETS_CSV)
    assert "'tickets.csv', 'more.csv'" in refusal(path)


def test_a_wrong_path_gets_the_nearest_name(tmp_path):
    save(tmp_path, TICKETS_CSV)
    assert "Did you mean 'tickets.csv'?" in refusal(tmp_path / "tikets.csv")
    assert "is a folder" in refusal(tmp_path)

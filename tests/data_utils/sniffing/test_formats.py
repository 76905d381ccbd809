"""What holds for files of any format."""

import subprocess
import sys

import pytest

from pipetune.data_utils.sniffing.formats import expected_rows
from pipetune.data_utils.sniffing.sniff import read_table
from tests import kit
from tests.data_utils.file_samples import (
    COLUMNS,
    HEADER,
    TICKETS,
    refusal,
    save,
    save_parquet,
    save_workbook,
)


def test_a_side_file_is_read_as_text(tmp_path):
    path = save(tmp_path, "id;toxic\r\n007;0.5\r\n8;0.5\r\n".encode("utf-16"))
    assert read_table(str(path)) == (["id", "toxic"], [["007", "0.5"], ["8", "0.5"]])


@pytest.mark.slow
def test_heavy_libraries_are_not_imported_with_the_readers():
    script = (
        "import sys, pipetune.data_utils.splits.loading, pipetune.data_utils.splits.streaming;"
        "print({'pyarrow', 'openpyxl', 'chardet', 'tensorflow', 'pandas'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=kit.ROOT).strip() == b"set()"


def test_cut_off_binary_files_are_refused(tmp_path):
    for path in (save_parquet(tmp_path, COLUMNS), save_workbook(tmp_path, data=[HEADER, *TICKETS])):
        assert "damaged or incomplete" in refusal(save(tmp_path, path.read_bytes()[:-50], path.name))


def test_rows_are_estimated_from_the_first_bytes(tmp_path):
    lines = str(save(tmp_path, "some words,a\n" * 50_000))
    assert expected_rows([lines, lines]) == pytest.approx(100_000, rel=0.01)
    assert expected_rows([lines, str(save(tmp_path, '[{"text": "a"}]', "array.json"))]) is None

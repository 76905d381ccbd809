"""The readers under the SDK's Python, whose libraries are older than the host's."""

import csv

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipetune import cli
from tests import kit

GERMAN = "Die Tür war schön", "Der Käse schmeckt süß", "Wir müssen früh über die Straße"


def write_csv(path, rows):
    with open(path, "w", newline="", encoding="cp1252") as stream:
        csv.writer(stream).writerows([list(rows[0]), *(row.values() for row in rows)])


def write_parquet(path, rows):
    pq.write_table(pa.Table.from_pylist(rows), path)


def write_workbook(path, rows):
    book = openpyxl.Workbook()
    for cells in [rows[0], *(row.values() for row in rows)]:
        book.active.append(list(cells))
    book.save(path)


WRITERS = {"csv": write_csv, "parquet": write_parquet, "xlsx": write_workbook}


def dry_run(capsys, model, path, *flags, status=0):
    command = ["train", "--backend", "ipu", "--dry-run", "--model", str(model), "--data.train-file", str(path)]
    assert cli.main([*command, *flags]) == status
    return "".join(capsys.readouterr())


@pytest.mark.parametrize(("ending", "classes"), [(ending, GERMAN) for ending in WRITERS])
def test_a_table_keeps_its_accents(model, tmp_path, capsys, ending, classes):
    path = tmp_path / f"rows.{ending}"
    WRITERS[ending](path, kit.made_up_rows(60, 0, classes))
    flags = ["--data.encoding", "cp1252"] if ending == "csv" else []
    if flags:  # these few words leave the code page in doubt, and the SDK's Python has no detector
        assert " ".join(flags) in dry_run(capsys, model, path, status=2)
    output = dry_run(capsys, model, path, *flags)
    assert all(repr(name) in output for name in classes)


@kit.needs_shared_data
def test_tfrecords_are_read(capsys):
    assert "of the 408 " in dry_run(capsys, kit.BERT_TINY, kit.SHARED / "tfrecord/mrpc/eval.tf_record")

"""Parquet files."""

import pyarrow
import pyarrow.parquet

from tests.data_utils.file_samples import (
    COLUMNS,
    TICKETS,
    labels_of,
    load,
    rows_of,
    save_parquet,
    warnings_in,
)


def test_parquet_gives_the_same_rows_whatever_else_it_holds(tmp_path):
    stamps = pyarrow.array(range(len(TICKETS)), pyarrow.timestamp("ns", "Europe/Paris"))
    nested = [{"url": f"u{number}"} for number in range(len(TICKETS))]
    assert rows_of(load(save_parquet(tmp_path, {**COLUMNS, "seen": stamps, "meta": nested}))) == TICKETS


def test_parquet_class_indices_get_their_names(tmp_path, caplog):
    features = {"text": {"_type": "Value"}, "label": {"_type": "ClassLabel", "names": ["pos", "neg"]}}
    path = save_parquet(tmp_path, {"text": ["a b", "c d", "e f"], "label": [1, -1, 0]}, features)
    assert labels_of(load(path)) == ["neg", "pos"]
    assert "rows.parquet, row 2" in warnings_in(caplog)

"""Files that are larger than what people bring."""

import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest

from pipetune.data_utils.readers import limits
from tests.data_utils.file_samples import (
    TICKETS_CSV,
    load,
    refusal,
    save,
)


@pytest.mark.slow
def test_limits_give_a_refusal(tmp_path, monkeypatch):
    assert "the limit is 20,000" in refusal(save(tmp_path, "a," * limits.MAX_COLUMNS + "b\n"))
    huge = TICKETS_CSV + f"t7,{'a' * (limits.MAX_CELL_CHARACTERS + 1)},fault\n"
    assert "line 8: a cell has more than" in refusal(save(tmp_path, huge))
    monkeypatch.setattr(limits, "ALWAYS_UNPACKED_BYTES", 2**20)
    assert "unpacks to more than" in refusal(save(tmp_path, gzip.compress(b"text,label\n" + b"a,b\n" * 2**20)))


def repeated(text, rows):
    return pyarrow.DictionaryArray.from_arrays(pyarrow.array([0] * rows, pyarrow.int32()), [text])


@pytest.mark.parametrize("form", ["dictionary", "in a list", "in a struct", "shared prefixes", "many rows"])
def test_a_small_parquet_file_that_expands_is_refused_before_it_does(tmp_path, monkeypatch, form):
    monkeypatch.setattr(limits, "ALWAYS_UNPACKED_BYTES", 2**22)
    texts, settings = repeated("word " * 20_000, 300), {}
    if form == "in a list":
        texts = pyarrow.ListArray.from_arrays([0, 300], texts)
    elif form == "in a struct":
        texts = pyarrow.StructArray.from_arrays([texts], ["text"])
    elif form == "shared prefixes":
        texts, settings = texts.dictionary_decode(), {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}
    elif form == "many rows":
        texts = pyarrow.repeat(1, 3_000_000)
    path = tmp_path / "rows.parquet"
    pyarrow.parquet.write_table(
        pyarrow.table({"text": texts}), path, compression="zstd", store_schema=False, **settings
    )
    monkeypatch.setattr("pipetune.data_utils.readers.parquet._cells", None)
    assert "unpacks to more than" in refusal(str(path))


def test_a_parquet_file_whose_texts_merely_recur_is_read(tmp_path):
    table = pyarrow.table({"text": repeated("a long passage " * 100, 3000), "label": ["a", "b"] * 1500})
    pyarrow.parquet.write_table(table, tmp_path / "rows.parquet")
    assert len(load(str(tmp_path / "rows.parquet"), repeated_texts="keep").phases[0]) == 3000


@pytest.mark.parametrize("characters", [150_000, 260_000])
def test_a_file_that_is_parsed_whole_is_held_to_its_limit(tmp_path, monkeypatch, characters):
    monkeypatch.setattr(limits, "MAX_JSON_CHARACTERS", 149_000)
    record = json.dumps({"text": "a" * characters, "label": "b"})
    assert "is JSON of more than 149,000" in refusal(save(tmp_path, record, "rows.jsonl"))


def test_an_ordinary_parquet_file_is_not_read_twice(tmp_path, monkeypatch):
    texts = [f"the text of row {number}" for number in range(5000)]
    pyarrow.parquet.write_table(pyarrow.table({"text": texts, "label": [0, 1] * 2500}), tmp_path / "rows.parquet")
    monkeypatch.setattr("pipetune.data_utils.readers.parquet._MEASURED_ROWS", None)
    assert load(str(tmp_path / "rows.parquet")).phases[0].texts == [texts]

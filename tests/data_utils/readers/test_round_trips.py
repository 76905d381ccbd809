"""Whatever is written is read back, and whatever is broken gets a message."""

import json
import unicodedata
from functools import partial

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipetune.data_utils.readers import sources
from pipetune.utilities.errors import UserError
from tests.data_utils import file_samples
from tests.data_utils.file_samples import HEADER, TICKETS_CSV, as_csv, rows_of, save

load = partial(file_samples.load, repeated_texts="keep")  # drawn texts often coincide
quick = settings(derandomize=True, database=None, deadline=None, max_examples=120)


def tables(extra_characters):
    pieces = st.sampled_from([*'ab ""\',;|#{[\\é中😀', "NA", "null", "1", "text", "label", *extra_characters])
    texts = st.lists(pieces, min_size=1, max_size=8).map(lambda parts: "".join(parts).strip()).filter(bool)
    return st.lists(texts, min_size=2, max_size=8).map(
        lambda drawn: [[f"r{n}", unicodedata.normalize("NFC", text), "xy"[n % 2]] for n, text in enumerate(drawn)]
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("properties")


@pytest.mark.slow
@quick
@given(
    rows=tables("\n\t"),
    delimiter=st.sampled_from(",;|\t"),
    line_end=st.sampled_from(["\n", "\r\n"]),
    quoting=st.sampled_from([0, 1]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_what_a_csv_writer_wrote_is_read_back(folder, rows, delimiter, line_end, quoting, encoding):
    content = as_csv([HEADER, *rows], delimiter=delimiter, lineterminator=line_end, quoting=quoting)
    assert rows_of(load(save(folder, content.encode(encoding)))) == rows


@pytest.mark.slow
@quick
@given(rows=tables(""))
def test_each_line_of_a_plain_tsv_is_a_row(folder, rows):
    # One quote inside a cell shows that quotes are text; without it, `"a"` could be an enclosed a.
    rows = [*rows, ["last", 'a 5" screen', "x"]]
    assert rows_of(load(save(folder, "".join("\t".join(row) + "\n" for row in [HEADER, *rows]), "t.tsv"))) == rows


@pytest.mark.slow
@quick
@given(rows=tables("\n\t\u2028"), as_array=st.booleans(), escaped=st.booleans(), block=st.integers(1, 40))
def test_json_is_read_back_wherever_its_blocks_end(folder, rows, as_array, escaped, block):
    records = [json.dumps({**dict(zip(HEADER, row)), "n": -1.5e-7}, ensure_ascii=escaped) for row in rows]
    content = f"[{', '.join(records)}]" if as_array else "// a comment\n" + "\n".join(records)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sources, "_BLOCK_CHARACTERS", block)
        assert rows_of(load(save(folder, content, "t.json"))) == rows


@settings(quick, max_examples=20)
@given(rows=tables("\n\t"))
def test_workbooks_and_parquet_are_read_back(folder, rows):
    workbook = openpyxl.Workbook()
    for row in [HEADER, *rows]:
        workbook.active.append(row)
    workbook.save(folder / "t.xlsx")
    pyarrow.parquet.write_table(pyarrow.table(dict(zip(HEADER, map(list, zip(*rows))))), folder / "t.parquet")
    assert rows_of(load(folder / "t.xlsx")) == rows_of(load(folder / "t.parquet")) == rows


@settings(quick, max_examples=300)
@given(
    name=st.sampled_from(["t.csv", "t.json", "t.txt"]),
    edits=st.lists(
        st.tuples(
            st.integers(0, 250),
            st.integers(0, 40),
            st.binary(max_size=3) | st.sampled_from([b'"', b"\n", b",", b"[", b"{}"]),
        ),
        max_size=4,
    ),
)
def test_a_mangled_file_is_read_or_refused_with_its_name(folder, name, edits):
    records = json.dumps([{"text": f"text number {number}", "label": [number % 2]} for number in range(6)])
    content = (records if name == "t.json" else TICKETS_CSV).encode()
    for start, removed, inserted in edits:
        content = content[:start] + inserted + content[start + removed :]
    try:
        train = load(save(folder, content, name)).phases[0]
    except UserError as error:
        assert name in str(error)
    else:
        assert len(train.ids) == len(train.texts[0]) == len(train.targets) > 0

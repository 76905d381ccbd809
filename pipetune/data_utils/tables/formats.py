"""Which format a file has, and the table in it."""

from __future__ import annotations

import re
from typing import Literal, Sequence

from pipetune.data_utils.tables.cells import tidy
from pipetune.data_utils.tables.column_names import USUAL_NAMES, name_key
from pipetune.data_utils.tables.delimited import read_delimited
from pipetune.data_utils.tables.json_records import looks_like_json, read_json
from pipetune.data_utils.tables.parquet import count_parquet_rows, read_parquet
from pipetune.data_utils.tables.sources import ZIP_SIGNATURE, open_bytes, stored_size, unpacked_name
from pipetune.data_utils.tables.table import Table
from pipetune.data_utils.tables.text_files import detect_encoding, open_text
from pipetune.data_utils.tables.workbooks import read_workbook
from pipetune.data_utils.tfrecords import first_record_size
from pipetune.options.training import FileFormatOptions
from pipetune.utilities.errors import UserError

Format = Literal["text", "parquet", "workbook", "tfrecord"]

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_OTHER_FORMATS = {
    rb"\xd0\xcf\x11\xe0": "an old or password-protected Excel file",
    rb"ARROW1|\xff\xff\xff\xff": "an Arrow file",
    rb"%PDF-": "a PDF",
    rb"SQLite format 3": "a database",
    rb"\x80[\x02-\x05]": "a pickle",
    rb"\x28\xb5\x2f\xfd": "compressed with Zstandard",
    rb"(?i:\s*<(!doctype html|html|\?xml))": "a web page or XML",
    rb"version https://git-lfs": "a Git LFS pointer to data that was not fetched",
}
_ESTIMATE_BYTES = 2**18


def format_of(path: str) -> Format:
    """By the first bytes, since a file named .xls is often a workbook or plain text."""
    with open_bytes(path) as stream:
        head = stream.read(64)
    if first_record_size(head) is not None:
        return "tfrecord"
    if head.startswith(b"PAR1"):
        return "parquet"
    if head.startswith(ZIP_SIGNATURE):
        return "workbook"
    for signature, description in _OTHER_FORMATS.items():
        if re.match(signature, head):
            raise UserError(f"{path} is {description}. Save the data as CSV, JSON Lines, Parquet or .xlsx.")
    return "text"


def open_table(
    path: str, options: FileFormatOptions, likely_names: Sequence[str] = (), *, needs_labels: bool = True
) -> Table:
    """`likely_names` help to find the header, beside the usual names and those in `options`."""
    named = [*likely_names, *options.text_columns, *options.label_column, options.id_column or ""]
    expected = USUAL_NAMES | {key for key in map(name_key, named) if key and not key.isdigit()}
    kind = format_of(path)
    if kind == "tfrecord":
        raise UserError(f"{path} holds TFRecords, where a table is needed. Name a CSV file or a workbook.")
    if kind == "parquet":
        return read_parquet(path)
    if kind == "workbook":
        return read_workbook(path, options, expected)
    encoding = detect_encoding(path, options.encoding)
    with open_text(path, encoding) as text:
        is_json = looks_like_json(text.read(4096))
    if is_json or unpacked_name(path).suffix.lower() in _JSON_SUFFIXES:
        return read_json(path, encoding)
    return read_delimited(path, encoding, options, expected, needs_labels=needs_labels)


def read_table(path: str) -> tuple[list[str], list[list[str]]]:
    """The column names and all the rows of a small file, as text. A column without a name has its number."""
    table = open_table(path, FileFormatOptions())
    names = [table.title(column) for column in range(len(table.names))]
    return names, [[tidy(cell) for cell in cells] for _, cells in table.rows]


def _estimate_file_rows(path: str) -> int | None:
    kind = format_of(path)
    if kind == "parquet":
        return count_parquet_rows(path)
    with open_bytes(path) as stream:
        head = stream.read(_ESTIMATE_BYTES)
        is_packed = not stream.seekable()
    is_whole = len(head) < _ESTIMATE_BYTES
    if kind == "workbook" or (is_packed and not is_whole) or re.match(rb"(\xef\xbb\xbf)?\s*(\[|\{\s*\n)", head):
        return None
    size = len(head) if is_whole else stored_size(path)
    if kind == "tfrecord":
        return round(size / (first_record_size(head) or size))
    return round((head.count(b"\n") or head.count(b"\r")) * size / max(len(head), 1)) or None


def estimate_rows(paths: Sequence[str]) -> int | None:
    """About how many rows the files have, from their first bytes; None where that would take reading them."""
    total = 0
    for path in paths:
        rows = _estimate_file_rows(path)
        if rows is None:
            return None
        total += rows
    return total

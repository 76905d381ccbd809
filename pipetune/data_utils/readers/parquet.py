"""Parquet files, through pyarrow, with the class names that Hugging Face's `datasets` stores in them."""

from __future__ import annotations

import json
from contextlib import suppress
from itertools import chain, product
from typing import IO, Any, Iterator

import pyarrow
import pyarrow.compute
import pyarrow.parquet

from pipetune.data_utils.readers import limits
from pipetune.data_utils.readers.sources import corrupt_file, open_seekable
from pipetune.data_utils.readers.spec import ReadSpec
from pipetune.data_utils.readers.table import Origin, Table

_BATCH_ROWS = 2048
_MEASURED_ROWS = 2**16


def _strings(file: Any, group: int, column: int, rows: int) -> Iterator[Any]:
    """Yields a column's strings, `rows` at a time, without the lists and structs around them."""
    for batch in file.reader.iter_batches(rows, [group], [column], use_threads=False):
        array = batch.column(0)
        while pyarrow.types.is_nested(array.type):
            array = array.field(0) if pyarrow.types.is_struct(array.type) else array.values
        yield array


def _text_sizes(stream: IO[bytes], metadata: Any, group: int, column: int) -> Iterator[int]:
    """Yields the bytes that a column's strings take once each row has its own, a batch at a time."""
    chunk = metadata.row_group(group).column(column)
    if "DELTA_BYTE_ARRAY" in chunk.encodings:  # values share their beginnings, but none is longer than the chunk
        rows = max(1, limits.ALWAYS_UNPACKED_BYTES // chunk.total_uncompressed_size)
        file = pyarrow.parquet.ParquetFile(stream, metadata=metadata)
        yield from (array.nbytes for array in _strings(file, group, column, min(rows, _BATCH_ROWS)))
    elif any("DICTIONARY" in name for name in chunk.encodings):
        file = pyarrow.parquet.ParquetFile(stream, metadata=metadata, read_dictionary=[column])
        dictionary = next(_strings(file, group, column, 1)).dictionary
        longest = pyarrow.compute.max(pyarrow.compute.binary_length(dictionary)).as_py()
        if longest and longest * chunk.num_values < limits.MAX_UNPACKED_RATIO * chunk.total_compressed_size:
            return  # as is usual, even the worst case is within the ratio
        for array in _strings(file, group, column, _MEASURED_ROWS):
            yield pyarrow.compute.binary_length(array.dictionary).take(array.indices).sum().as_py() or 0


def _check_size(path: str, stream: IO[bytes], metadata: Any) -> None:
    """The sizes in the file are those of the encoded values: a text that is in a million rows counts once."""
    limits.check_column_count(path, metadata.num_columns)
    groups = range(metadata.num_row_groups)
    total = 0
    limits.check_unpacked_size(path, sum(metadata.row_group(group).total_byte_size for group in groups))
    for group, (index, column) in product(groups, enumerate(metadata.schema)):
        values = metadata.row_group(group).column(index).num_values
        texts = _text_sizes(stream, metadata, group, index) if values and column.physical_type == "BYTE_ARRAY" else ()
        for size in chain([values * max(2, column.length)], texts):  # as in CSV, a value has two bytes at least
            total += size
            limits.check_unpacked_size(path, total)


def _named(value: Any, names: list[str]) -> Any:
    if isinstance(value, list):
        return [_named(item, names) for item in value]
    if not isinstance(value, int) or value >= len(names):
        return value
    return names[value] if value >= 0 else None  # -1 marks a row without a label


def _cells(table: Any, index: int) -> list[Any]:
    column = table.column(index)
    class_names = None
    if pyarrow.types.is_temporal(column.type):
        # Python's own types have no nanoseconds, and a time zone would need a database that may be absent.
        zoned = getattr(column.type, "tz", None)
        column = (column.cast(pyarrow.timestamp(column.type.unit)) if zoned else column).cast(pyarrow.string())
    if pyarrow.types.is_string(column.type):
        return column.to_numpy().tolist()
    with suppress(TypeError, LookupError, ValueError, AttributeError):
        feature = json.loads(table.schema.metadata[b"huggingface"])["info"]["features"][table.column_names[index]]
        class_names = list((feature[0] if isinstance(feature, list) else feature.get("feature", feature))["names"])
    return _named(column.to_pylist(), class_names) if class_names else column.to_pylist()


def _flattened(path: str, table: Any) -> Any:
    """Returns the table with a column `a.b` for each field of a struct."""
    for _ in range(limits.MAX_NESTING):
        if not any(map(pyarrow.types.is_struct, table.schema.types)):
            return table
        table = table.flatten()
    raise limits.nested_too_deeply(path)


def _names_and_rows(path: str) -> Iterator[list[Any]]:
    with open_seekable(path) as stream:
        try:
            file = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            _check_size(path, stream, file.metadata)
            yield _flattened(path, pyarrow.Table.from_batches([], file.schema_arrow)).column_names
            for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
                table = _flattened(path, pyarrow.Table.from_batches([batch], file.schema_arrow))
                yield from map(list, zip(*(_cells(table, index) for index in range(table.num_columns))))
        except (pyarrow.ArrowException, UnicodeError, OverflowError) as error:
            raise corrupt_file(path, error) from None


def read_parquet(path: str, spec: ReadSpec) -> Table:
    rows = _names_and_rows(path)
    return Table(Origin(path, "row"), spec, next(rows), enumerate(rows, 1))

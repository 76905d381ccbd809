"""Writes vectors as they come, as a NumPy array, as Parquet or as JSON Lines."""

from __future__ import annotations

import io
from typing import BinaryIO, Callable, Iterable, NamedTuple

import numpy as np

from pipetune.utilities.writing import to_json


class Chunk(NamedTuple):
    """Some rows of the input, with their vectors."""

    ids: list[str]
    vectors: np.ndarray  # float32 [rows, width]


def _npy_header(rows: int, width: int) -> bytes:
    """Returns a header whose length does not depend on `rows`, since NumPy pads it to a multiple of 64 bytes."""
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": (rows, width)})
    return header.getvalue()


def _write_npy(stream: BinaryIO, chunks: Iterable[Chunk], width: int) -> int:
    stream.write(_npy_header(0, width))
    count = 0
    for chunk in chunks:
        stream.write(chunk.vectors.astype("<f4").tobytes())
        count += len(chunk.ids)
    stream.seek(0)
    stream.write(_npy_header(count, width))
    return count


def _write_parquet(stream: BinaryIO, chunks: Iterable[Chunk], width: int) -> int:
    import pyarrow
    from pyarrow import parquet

    schema = pyarrow.schema([("id", pyarrow.string()), ("embedding", pyarrow.list_(pyarrow.float32(), width))])
    count = 0
    with parquet.ParquetWriter(stream, schema, use_dictionary=False) as writer:
        for chunk in chunks:
            ids = [name.encode(errors="replace").decode() for name in chunk.ids]
            vectors = pyarrow.FixedSizeListArray.from_arrays(chunk.vectors.ravel(), width)
            writer.write_table(pyarrow.table([ids, vectors], schema=schema))
            count += len(ids)
    return count


def write_json_lines(stream: BinaryIO, chunks: Iterable[Chunk], width: int) -> int:
    count = 0
    for chunk in chunks:
        for name, vector in zip(chunk.ids, chunk.vectors.tolist()):
            numbers = ", ".join(f"{value:.9g}" for value in vector)  # nine digits give back the very float32
            stream.write(f'{{"id": {to_json(name)}, "embedding": [{numbers}]}}\n'.encode(errors="replace"))
        count += len(chunk.ids)
    return count


# By the file's suffix. Each returns the number of rows.
WRITERS: dict[str, Callable[[BinaryIO, Iterable[Chunk], int], int]] = {
    ".npy": _write_npy,
    ".parquet": _write_parquet,
    ".jsonl": write_json_lines,
}

"""Limits that lie above what people bring, so that a wrong or hostile file is refused before it fills the memory."""

from __future__ import annotations

import io
import os
from typing import Any

from pipetune.utilities.errors import UserError

MAX_CELL_CHARACTERS = 10_000_000
MAX_LINE_CHARACTERS = 50_000_000
MAX_JSON_CHARACTERS = 1_000_000_000  # of a file that is parsed whole
MAX_TFRECORD_BYTES = 10_000_000
MAX_SHEET_ROWS = 2**20  # Excel's own
MAX_COLUMNS = 20_000
MAX_NESTING = 32
# Text packs to a tenth of its size at best. Small files may pack better, as they do no harm.
MAX_UNPACKED_RATIO = 100
ALWAYS_UNPACKED_BYTES = 256 * 2**20


def exceeded(subject: str, limit: int, fix: str, unit: str = "characters") -> UserError:
    return UserError(f"{subject} more than {limit:,} {unit}; the limit is {limit:,}. {fix}.")


def check_unpacked_size(path: str, unpacked_bytes: int) -> None:
    limit = max(ALWAYS_UNPACKED_BYTES, MAX_UNPACKED_RATIO * os.path.getsize(os.path.expanduser(path)))
    if unpacked_bytes > limit:
        raise exceeded(f"{path} unpacks to", limit, "If it really is your data, unpack it or save it as CSV", "bytes")


def check_column_count(place: str, count: int) -> None:
    if count > MAX_COLUMNS:
        raise exceeded(f"{place} has", MAX_COLUMNS, "Keep those that you need, with one example in each row", "columns")


def oversized_cell(place: str) -> UserError:
    return exceeded(f"{place}: a cell has", MAX_CELL_CHARACTERS, "Shorten it, or look for a quote that is never closed")


def nested_too_deeply(place: str) -> UserError:
    return exceeded(f"{place}: values are nested", MAX_NESTING, "Flatten them", "deep")


class UnpackedStream(io.RawIOBase):
    """Counts what a decompressor delivers, because the size that an archive declares may be false or absent."""

    def __init__(self, stream: Any, path: str) -> None:
        self._stream = stream
        self._path = path

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        check_unpacked_size(self._path, self._stream.tell())
        return self._stream.readinto(buffer)

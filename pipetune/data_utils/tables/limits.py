"""Limits that lie above what people bring, so that a wrong or hostile file is refused before it fills the memory."""

from __future__ import annotations

from pipetune.utilities.errors import UserError

MAX_CELL_CHARACTERS = 10_000_000
MAX_LINE_CHARACTERS = 50_000_000
MAX_JSON_VALUE_CHARACTERS = 250_000_000
MAX_TFRECORD_BYTES = 10_000_000
MAX_SHEET_ROWS = 2**20  # Excel's own
MAX_COLUMNS = 20_000
MAX_NESTING = 32
MAX_CLASSES = 10_000
# Text packs to a tenth of its size at best. Small files may pack better, as they do no harm.
MAX_UNPACKED_RATIO = 100
ALWAYS_UNPACKED_BYTES = 256 * 2**20


def check_unpacked_size(path: str, packed_bytes: int, unpacked_bytes: int) -> None:
    if unpacked_bytes > max(ALWAYS_UNPACKED_BYTES, MAX_UNPACKED_RATIO * packed_bytes):
        raise UserError(
            f"{path} unpacks to more than {ALWAYS_UNPACKED_BYTES // 2**20} MiB and {MAX_UNPACKED_RATIO} times its "
            "size, which is the limit. If it really is your data, unpack it or save it as CSV."
        )


def check_column_count(place: str, count: int) -> None:
    if count > MAX_COLUMNS:
        raise UserError(
            f"{place} has {count:,} columns; the limit is {MAX_COLUMNS:,}. Keep only the columns that you need, "
            "with one example in each row."
        )


def oversized_cell(place: str) -> UserError:
    return UserError(
        f"{place}: a cell has more than {MAX_CELL_CHARACTERS:,} characters, which is the limit. Shorten it, "
        "or look for a quote that is never closed."
    )


def nested_too_deeply(place: str) -> UserError:
    return UserError(f"{place}: values are nested more than {MAX_NESTING} deep, which is the limit. Flatten them.")

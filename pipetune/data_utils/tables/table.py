"""What every format is read into: named columns and a stream of text cells, which may hold numbers and lists."""

from __future__ import annotations

import json
import math
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, Iterator, List, NamedTuple, Sequence, Tuple, TypeVar

from pipetune.data_utils.tables.limits import check_column_count

SAMPLE_ROWS = 1000

# The number that an editor or a spreadsheet gives the row, and its cells.
Row = Tuple[int, List[str]]
_Item = TypeVar("_Item")

_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", re.ASCII)
# With both signs present, the last one is the decimal sign.
_GROUPED_NUMBER = re.compile(r"[+-]?\d{1,3}(?:(,)\d{3})+\.\d+|[+-]?\d{1,3}(?:(\.)\d{3})+,\d+", re.ASCII)
_QUOTED_ITEM = re.compile(r"""'((?:[^'\\]|\\.)*)'|"((?:[^"\\]|\\.)*)"|([^,\s][^,]*)""")
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_DATE = re.compile(r"\d{1,4}[-/.]\d{1,2}[-/.]\d{2,4}([ T].*)?")
_UNSPACED_SCRIPT = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]")
_WORD = re.compile(r"\S*[^\W\d_]\S*")


def cell_text(value: Any) -> str:
    """A typed value as a spreadsheet shows it, so that 1, 1.0 and "1" are the same label."""
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float):
        # Data frames write an empty cell as NaN.
        return "" if math.isnan(value) else str(int(value)) if value.is_integer() else repr(value)
    if isinstance(value, bytes):
        return value.decode("utf-8", "replace")
    if isinstance(value, (list, tuple, dict)):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def normalize_cell(cell: str) -> str:
    """Without outer spaces, and with accents in one form. Half an emoji, which no tokenizer takes, becomes U+FFFD."""
    cell = cell.strip()
    return cell if cell.isascii() else unicodedata.normalize("NFC", _LONE_SURROGATE.sub("\ufffd", cell))


def as_number(cell: str) -> float | None:
    """The finite number in a cell, where a lone comma is a decimal sign."""
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell).replace("−", "-")
    if len(cell) > 400:
        return None
    if not _NUMBER.fullmatch(cell):
        grouped = _GROUPED_NUMBER.fullmatch(cell)
        if not grouped:
            return None
        cell = cell.replace(grouped[1] or grouped[2], "")
    number = float(cell.replace(",", "."))
    return number if math.isfinite(number) else None


def as_list(cell: str) -> list[str] | None:
    """The items of a list as JSON, Python or NumPy write it."""
    if not (cell.startswith("[") and cell.endswith("]")):
        return None
    with suppress(ValueError, RecursionError):
        return [cell_text(item) for item in json.loads(cell)]
    inside = cell[1:-1]
    if all(as_number(word) is not None and "," not in word for word in inside.split()):
        return inside.split()
    # Not `ast.literal_eval`, which reads NumPy's ['a' 'b'] as ['ab'].
    return [re.sub(r"\\(['\"\\])", r"\1", "".join(item)) for item in _QUOTED_ITEM.findall(inside)]


def filled_cells(cells: Sequence[str]) -> list[str]:
    return [cell for cell in map(str.strip, cells) if cell]


def word_count(cell: str) -> float:
    """Roughly, and at most that of the first 200 characters. Chinese, Japanese and Thai have no spaces to count."""
    start = cell[:200]
    return len(_WORD.findall(start)) + len(_UNSPACED_SCRIPT.findall(start)) / 2


@dataclass(frozen=True)
class ColumnProfile:
    """What the first rows of a column hold."""

    filled: int
    values: frozenset[str]
    is_numeric: bool
    is_date: bool
    words: float  # in an average cell

    @classmethod
    def of(cls, cells: Sequence[str]) -> ColumnProfile:
        filled = filled_cells(cells)
        # A stray `n/a` does not change what a column is.
        probed = filled[:: len(filled) // 50 + 1]
        most = 0.7 * len(probed)
        return cls(
            len(filled),
            frozenset(filled),
            sum(as_number(cell) is not None for cell in probed) > most,
            sum(bool(_DATE.fullmatch(cell)) for cell in probed) > most,
            sum(map(word_count, probed)) / max(len(probed), 1),
        )

    @property
    def repeats(self) -> bool:
        return len(self.values) <= 0.7 * self.filled


class Origin(NamedTuple):
    """Where rows come from, so that a message can point to one."""

    name: str  # the path, with the sheet if there is one
    unit: str = "line"

    def at(self, number: int) -> str:
        return f"{self.name}, {self.unit} {number}"


def peek(rows: Iterator[_Item], count: int = SAMPLE_ROWS) -> tuple[list[_Item], Iterator[_Item]]:
    """The first rows, and an iterator that still starts with them."""
    sample = list(islice(rows, count))
    return sample, chain(sample, rows)


class Table:
    """Column names, a sample of the first rows, and an iterator over all the rows, which can be read once."""

    def __init__(self, origin: Origin, names: list[str], rows: Iterator[Row], *, has_header: bool = True) -> None:
        check_column_count(origin.name, len(names))
        self.origin = origin
        self.names = names  # empty strings if there is no header
        self.has_header = has_header
        self.sample, self.rows = peek(rows)  # every row has a cell for each name
        self._profiles: dict[int, ColumnProfile] = {}

    def profile(self, column: int) -> ColumnProfile:
        if column not in self._profiles:
            self._profiles[column] = ColumnProfile.of([cells[column] for _, cells in self.sample])
        return self._profiles[column]

    def title(self, column: int) -> str:
        """The column as an option names it."""
        return self.names[column] or str(column + 1)

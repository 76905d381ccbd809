"""What every format is read into: named columns and a stream of rows, all as text."""

from __future__ import annotations

import re
from dataclasses import dataclass
from itertools import chain, islice
from typing import Iterator, List, NamedTuple, Sequence, Tuple

from pipetune.data_utils.tables.cells import as_number
from pipetune.data_utils.tables.limits import check_column_count

SAMPLE_ROWS = 1000

# The number that an editor or a spreadsheet gives the row, and its cells.
Row = Tuple[int, List[str]]

_DATE = re.compile(r"\d{1,4}[-/.]\d{1,2}[-/.]\d{2,4}([ T].*)?")
_UNSPACED_SCRIPT = re.compile("[\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff]")
_WORD = re.compile(r"\S*[^\W\d_]\S*")


class Origin(NamedTuple):
    name: str  # the path, with the sheet if there is one
    unit: str = "line"

    def at(self, number: int) -> str:
        return f"{self.name}, {self.unit} {number}"


def peek(rows: Iterator[Row], count: int = SAMPLE_ROWS) -> tuple[list[Row], Iterator[Row]]:
    """The first rows, and an iterator that still starts with them."""
    sample = list(islice(rows, count))
    return sample, chain(sample, rows)


def word_count(cell: str) -> float:
    """Roughly, and at most that of the first 200 characters. Chinese, Japanese and Thai have no spaces to count."""
    start = cell[:200]
    return len(_WORD.findall(start)) + len(_UNSPACED_SCRIPT.findall(start)) / 2


@dataclass(frozen=True)
class Profile:
    """What the first rows of a column hold."""

    filled: int
    values: frozenset[str]
    is_numeric: bool
    is_date: bool
    words: float  # in an average cell

    @classmethod
    def of(cls, cells: Sequence[str]) -> Profile:
        filled = [cell for cell in map(str.strip, cells) if cell]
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


class Table:
    def __init__(self, origin: Origin, names: list[str], rows: Iterator[Row], *, has_header: bool = True) -> None:
        check_column_count(origin.name, len(names))
        self.origin = origin
        self.names = names  # empty strings if there is no header
        self.has_header = has_header
        self.sample, self.rows = peek(rows)  # every row has a cell for each name
        self._profiles: dict[int, Profile] = {}

    def profile(self, column: int) -> Profile:
        if column not in self._profiles:
            self._profiles[column] = Profile.of([cells[column] for _, cells in self.sample])
        return self._profiles[column]

    def title(self, column: int) -> str:
        """The column as an option names it."""
        return self.names[column] or str(column + 1)

"""What every format is read into: named columns, and a stream of rows whose values keep their types."""

from __future__ import annotations

import re
from itertools import chain, islice, tee
from typing import Any, Iterable, Iterator, List, NamedTuple, Sequence, Tuple

from pipetune.data_utils.readers.cells import as_number, cell_text, filled_cells, find_name, normalize_cell, word_count
from pipetune.data_utils.readers.spec import ReadSpec
from pipetune.utilities.errors import UserError, suggestion
from pipetune.utilities.wording import listed, quoted

SAMPLE_ROWS = 1000

# The number that an editor or a spreadsheet gives the row, and its values.
Row = Tuple[int, List[Any]]

_DATE = re.compile(r"\d{1,4}[-/.]\d{1,2}[-/.]\d{2,4}([ T].*)?")
_MOST = 0.7  # A stray `n/a` does not change what a column is.
_PROBED_CELLS = 50
_SHOWN_COLUMNS = 12


class ColumnProfile:
    """What the first rows of a column hold."""

    def __init__(self, cells: Sequence[str]) -> None:
        filled = filled_cells(cells)
        probed = filled[:: len(filled) // _PROBED_CELLS + 1]
        self.filled = len(filled)
        self.values = frozenset(filled)
        self.repeats = len(self.values) <= _MOST * self.filled
        self.is_numeric = sum(as_number(cell) is not None for cell in probed) > _MOST * len(probed)
        self.is_date = sum(bool(_DATE.fullmatch(cell)) for cell in probed) > _MOST * len(probed)
        self.words = sum(map(word_count, probed)) / max(len(probed), 1)  # in an average cell


class Origin(NamedTuple):
    """Where rows come from, so that a message can point to one."""

    name: str  # the path, with the sheet if there is one
    unit: str = "line"

    def at(self, number: int) -> str:
        return f"{self.name}, {self.unit} {number}"


def empty_file(name: str) -> UserError:
    return UserError(f"{name} is empty. Export it again, or name another file.")


class Table:
    """Column names, a sample of the first rows, and an iterator over all the rows, which can be read once."""

    def __init__(self, origin: Origin, spec: ReadSpec, names: Sequence[str], rows: Iterator[Row]) -> None:
        self.origin = origin
        self.spec = spec
        self.names = list(map(normalize_cell, names))  # empty strings if there is no header
        self.has_header = any(self.names)
        self.sample = list(islice(rows, SAMPLE_ROWS))
        self.rows: Iterator[Row] = chain(list(self.sample), rows)
        self.answers: list[int] = []  # the columns that the file's exporter declares to be labels
        self._profiles: dict[int, ColumnProfile] = {}

    @property
    def columns(self) -> range:
        return range(len(self.names))

    def look_ahead(self) -> Iterator[Row]:
        """Iterates over the rows without using them up. Those that it has passed stay in memory."""
        self.rows, ahead = tee(self.rows)
        return ahead

    def cells(self, column: int) -> list[str]:
        """Returns a column of the sample as text."""
        return [cell_text(values[column]).strip() for _, values in self.sample]

    def profile(self, column: int) -> ColumnProfile:
        if column not in self._profiles:
            self._profiles[column] = ColumnProfile(self.cells(column))
        return self._profiles[column]

    def title(self, column: int) -> str:
        """Returns what an option calls the column: its name, or its number from 1 if it has no name of its own."""
        name = self.names[column]
        return name if name and self.names.count(name) == 1 else str(column + 1)

    def titles(self, columns: Iterable[int]) -> list[str]:
        return list(map(self.title, columns))

    def shown(self, columns: Iterable[int]) -> str:
        """Returns the columns' titles as a message lists them."""
        return listed(self.titles(columns), _SHOWN_COLUMNS)

    def overview(self) -> str:
        """Returns a sentence that lists all the columns."""
        if self.has_header:
            return f"The columns are {self.shown(self.columns)}."
        first_row = self.sample[0][1][:_SHOWN_COLUMNS]
        numbered = [f"{number} {quoted(cell_text(value), 25)}" for number, value in enumerate(first_row, 1)]
        return f"There is no header, so columns go by number: {', '.join(numbered)}."

    def find(self, name: str) -> list[int]:
        return find_name(self.names, name)

    def find_all(self, names: Sequence[str], flag: str, *, required: bool = True) -> list[int]:
        """Returns the columns of all these names, or none. One word may list several names, with commas."""
        if len(names) == 1 and not self.find(names[0]):
            names = names[0].split(",")
        found = []
        for name in names:
            matches = self.find(name)
            if len(matches) > 1:
                numbers = " or ".join(str(column + 1) for column in matches)
                raise UserError(
                    f"{self.origin.name} has several columns named {quoted(name)}. Set {flag} to {numbers}."
                )
            if not matches and required:
                raise UserError(
                    f"{self.origin.name} has no column {quoted(name)}.{suggestion(name, filter(None, self.names))} "
                    f"{self.overview()} Set {flag} to the one that you mean."
                )
            found += matches
        return found if len(found) == len(names) else []

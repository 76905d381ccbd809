"""Rows whose columns are chosen but whose labels are still as the file spells them."""

from __future__ import annotations

from array import array
from bisect import bisect_right
from dataclasses import dataclass, field
from itertools import islice
from typing import Iterator, Sequence, Tuple

import numpy as np

from pipetune.data_utils.dataset import Split
from pipetune.data_utils.examples import Examples
from pipetune.data_utils.labels.columns import Columns
from pipetune.data_utils.tables.cells import tidy
from pipetune.data_utils.tables.limits import MAX_CELL_CHARACTERS, oversized_cell
from pipetune.data_utils.tables.table import Origin, Table

# The cells of one row's label columns.
LabelCells = Tuple[str, ...]


@dataclass
class Rows:
    ids: list[str]
    texts: list[list[str]]  # [column][row]
    labels: list[LabelCells]  # empty tuples if there is no label column
    label_columns: list[str]
    numbers: Sequence[int]  # each row's line in its file
    origins: list[Origin]
    origin_starts: list[int] = field(default_factory=lambda: [0])  # the first row of each origin
    tokens: Examples | None = None

    @classmethod
    def concatenate(cls, parts: Sequence[Rows]) -> Rows:
        first = parts[0]
        numbers = array("q")
        whole = cls([], [[] for _ in first.texts], [], [], numbers, [], [])
        for part in parts:
            whole.origins += part.origins
            whole.origin_starts += [len(whole) + start for start in part.origin_starts]
            whole.ids += part.ids
            whole.labels += part.labels
            whole.label_columns = whole.label_columns or part.label_columns
            numbers.extend(part.numbers)
            for column, texts in zip(whole.texts, part.texts):
                column += texts
        if first.tokens is not None:
            whole.tokens = Examples.concatenate([part.tokens for part in parts if part.tokens is not None])
        return whole

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def source(self) -> str:
        return ", ".join(dict.fromkeys(origin.name for origin in self.origins))

    def place(self, row: int) -> str:
        return self.origins[bisect_right(self.origin_starts, row) - 1].at(self.numbers[row])

    def place_of(self, cells: LabelCells) -> str:
        """Where these labels first occur."""
        return self.place(self.labels.index(cells))

    def empty_texts(self) -> np.ndarray:
        """bool [columns, rows]; a single row of False for rows that are already tokenised."""
        if not self.texts:
            return np.zeros((1, len(self)), bool)
        return np.array([np.fromiter(map(len, column), np.int64, len(self)) == 0 for column in self.texts])

    def as_split(self, targets: np.ndarray | None) -> Split:
        return Split(self.source, self.ids, self.texts, targets, self.tokens)


def table_chunks(table: Table, columns: Columns, first_index: int, chunk_rows: int) -> Iterator[Rows]:
    """`first_index` is the id of the first row, if no column holds ids."""
    while True:
        chunk = list(islice(table.rows, chunk_rows))
        if not chunk:
            return
        numbers = array("q", [number for number, _ in chunk])
        used = [*columns.texts, *columns.labels, *([] if columns.id is None else [columns.id])]
        cells = {column: [tidy(row[column]) for _, row in chunk] for column in used}
        for column in cells.values():
            longest = max(column, key=len)
            if len(longest) > MAX_CELL_CHARACTERS:
                raise oversized_cell(table.origin.at(numbers[column.index(longest)]))
        # Equal labels share one tuple, which saves a hundred bytes a row.
        shared: dict[LabelCells, LabelCells] = {}
        labels = [shared.setdefault(label, label) for label in zip(*(cells[column] for column in columns.labels))]
        indices = range(first_index, first_index + len(chunk))
        yield Rows(
            list(map(str, indices)) if columns.id is None else cells[columns.id],
            [cells[column] for column in columns.texts],
            labels or [()] * len(chunk),
            [table.title(column) for column in columns.labels],
            numbers,
            [table.origin],
        )
        first_index += len(chunk)

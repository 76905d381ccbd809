"""The examples of a classifier or a T5: rows of text with their label cells, and then with their targets."""

from __future__ import annotations

from array import array
from bisect import bisect_right
from dataclasses import dataclass, field
from itertools import accumulate, chain
from typing import Dict, List, Mapping, Sequence, Tuple

import numpy as np

from pipetune.data_utils.readers.cells import column_text, normalize_column
from pipetune.data_utils.readers.limits import MAX_CELL_CHARACTERS, oversized_cell
from pipetune.data_utils.readers.table import Origin, Row, Table
from pipetune.data_utils.row_keys import RowKeys, text_keys
from pipetune.data_utils.schemas.binding import NO_ANSWER, Columns
from pipetune.data_utils.tokens.examples import Examples
from pipetune.options.data import Problem

# The cells of one row's label columns.
LabelCells = Tuple[str, ...]
# The columns that `keep_columns` copies into predictions: title -> each row's cell, as it stands in the file.
KeptCells = Dict[str, List[str]]


def concatenate_kept(parts: Sequence[Rows] | Sequence[Split]) -> KeptCells:
    """A part that lacks a column has empty cells there."""
    titles = dict.fromkeys(title for part in parts for title in part.kept)
    return {title: [cell for part in parts for cell in part.kept.get(title, [""] * len(part))] for title in titles}


def concatenate_groups(parts: Sequence[Rows] | Sequence[Split]) -> list[str]:
    """A part that lacks the group column has empty cells there."""
    if not any(part.groups for part in parts):
        return []
    return [cell for part in parts for cell in part.groups or [""] * len(part)]


@dataclass(frozen=True)
class LabelSpace:
    """The outputs of a head: one per class or label, or the single output of a regression."""

    problem: Problem
    names: tuple[str, ...]
    positive: str | None = field(default=None, compare=False)  # of two classes, if the user has named one
    rare: str | None = field(default=None, compare=False)  # of two classes, if F1 is that of the rarer one
    thresholds: tuple[float, ...] | None = field(default=None, compare=False)  # for multi_label; None means 0.5
    temperature: float = field(default=1.0, compare=False)  # probabilities are those of the logits divided by it
    other: str | None = field(default=None, compare=False)  # the class that means "none of these"


@dataclass
class Rows:
    """Rows whose columns are chosen but whose labels are still as the file spells them."""

    ids: list[str]
    texts: list[list[str]]  # [column][row]
    labels: list[LabelCells]  # an empty tuple for a row that is not labelled at all
    label_columns: list[str]
    numbers: Sequence[int]  # each row's line in its file
    origins: list[Origin]
    origin_starts: list[int] = field(default_factory=lambda: [0])  # the first row of each origin
    tokens: Examples | None = None
    kept: KeptCells = field(default_factory=dict)
    groups: list[str] = field(default_factory=list)  # the cells of `data.group_column`, if the file has it
    input_cells: dict[int, dict[str, str]] = field(default_factory=dict)  # of rows without a label: by row and title

    @classmethod
    def of(cls, table: Table, columns: Columns, chunk: Sequence[Row], kept: Mapping[str, int], first_id: int) -> Rows:
        """Returns some bound rows of a table. `first_id` is the id of the first, if no column holds ids."""

        def cells(column: int) -> list[str]:
            return column_text([values[column] for _, values in chunk])

        numbers = array("q", [number for number, _ in chunk])
        texts = [normalize_column(cells(column)) for column in columns.texts]
        label_cells = [normalize_column(cells(column)) for column in columns.labels]
        if columns.id is None:
            ids = list(map(str, range(first_id, first_id + len(chunk))))
        else:  # ids keep their very characters, so that predictions can be joined to the file again
            ids = list(map(str.strip, cells(columns.id)))
        for column_cells in (ids, *texts, *label_cells):
            longest = max(column_cells, key=len)
            if len(longest) > MAX_CELL_CHARACTERS:
                raise oversized_cell(table.origin.at(numbers[column_cells.index(longest)]))
        # Equal labels share one tuple, which saves a hundred bytes a row.
        shared: dict[LabelCells, LabelCells] = {(NO_ANSWER,) * len(label_cells): ()}
        labels = list(zip(*label_cells)) or [()] * len(chunk)
        labels = list(map(shared.setdefault, labels, labels))
        kept_cells = {title: cells(column) for title, column in kept.items()}
        groups = [] if columns.group is None else cells(columns.group)
        titles = table.titles(columns.labels)
        return cls(ids, texts, labels, titles, numbers, [table.origin], kept=kept_cells, groups=groups)

    @classmethod
    def concatenate(cls, chunks: Sequence[Rows]) -> Rows:
        """Each chunk has a single origin."""
        tokens = [chunk.tokens for chunk in chunks if chunk.tokens is not None]
        starts = [0, *accumulate(map(len, chunks[:-1]))]
        return cls(
            list(chain.from_iterable(chunk.ids for chunk in chunks)),
            [list(chain.from_iterable(column)) for column in zip(*(chunk.texts for chunk in chunks))],
            list(chain.from_iterable(chunk.labels for chunk in chunks)),
            next((chunk.label_columns for chunk in chunks if chunk.label_columns), []),
            array("q", chain.from_iterable(chunk.numbers for chunk in chunks)),
            [origin for chunk in chunks for origin in chunk.origins],
            starts,
            Examples.concatenate(tokens) if tokens else None,
            concatenate_kept(chunks),
            concatenate_groups(chunks),
            {start + row: cells for start, chunk in zip(starts, chunks) for row, cells in chunk.input_cells.items()},
        )

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def source(self) -> str:
        return ", ".join(dict.fromkeys(origin.name for origin in self.origins))

    def location(self, row: int) -> str:
        return self.origins[bisect_right(self.origin_starts, row) - 1].at(self.numbers[row])

    def location_of(self, cells: LabelCells) -> str:
        """Where these labels first occur."""
        return self.location(self.labels.index(cells))

    def empty_texts(self) -> np.ndarray:
        """bool [columns, rows]; a single row of False for rows that are already tokenised."""
        if not self.texts:
            return np.zeros((1, len(self)), bool)
        return np.array([np.fromiter(map(len, column), np.int64, len(self)) == 0 for column in self.texts])

    def as_split(self, targets: np.ndarray | None) -> Split:
        return Split(self.source, self.ids, self.texts, targets, self.tokens, kept=self.kept, groups=self.groups)


@dataclass
class Split:
    """The rows of one split, in input order.

    `targets` is None for unlabelled rows. Otherwise it is int32 [rows] (indices into the label names) for
    single_label, float32 [rows, labels] of 0 and 1 for multi_label, and float64 [rows] for regression.
    """

    source: str  # the files, for messages
    ids: list[str]
    texts: list[list[str]]  # [column][row]; one column, or two for pairs
    targets: np.ndarray | None
    tokens: Examples | None = None  # set, with `texts` empty, by files that are already tokenised
    soft_targets: np.ndarray | None = None  # float32 [rows, labels] to learn; `targets` are then their verdicts
    kept: KeptCells = field(default_factory=dict)
    groups: list[str] = field(default_factory=list)  # as in `Rows`
    has_label: np.ndarray | None = None  # bool [rows], in a test split whose other rows' targets mean nothing
    input_columns: int | None = None  # how many of the text columns the model reads, if a later one holds targets
    _keys: RowKeys | None = field(default=None, init=False, repr=False, compare=False)

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def keys(self) -> RowKeys:
        """The hashes of the rows' inputs and groups."""
        if self._keys is None:
            inputs = text_keys(*self.texts[: self.input_columns]) if self.tokens is None else self.tokens.token_keys()
            self._keys = RowKeys.of(inputs, self.groups)
        return self._keys

    @property
    def labelled_rows(self) -> np.ndarray:
        """The numbers of the rows that can be scored, if the split has labels at all."""
        return np.arange(len(self)) if self.has_label is None else np.flatnonzero(self.has_label)

    def labelled(self) -> Split:
        return self if self.has_label is None else self.take(self.labelled_rows)

    def take(self, rows: Sequence[int] | np.ndarray) -> Split:
        rows = np.asarray(rows, dtype=np.int64)
        numbers = rows.tolist()
        taken = Split(
            source=self.source,
            ids=[self.ids[row] for row in numbers],
            texts=[[column[row] for row in numbers] for column in self.texts],
            targets=None if self.targets is None else self.targets[rows],
            tokens=None if self.tokens is None else self.tokens.take(rows),
            soft_targets=None if self.soft_targets is None else self.soft_targets[rows],
            kept={title: [cells[row] for row in numbers] for title, cells in self.kept.items()},
            groups=[self.groups[row] for row in numbers] if self.groups else [],
            has_label=None if self.has_label is None else self.has_label[rows],
            input_columns=self.input_columns,
        )
        if self._keys is not None:
            taken._keys = self._keys.take(rows)
        return taken

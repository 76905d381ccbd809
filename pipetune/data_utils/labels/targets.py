"""From label cells to the numbers that a loss takes, and which rows are fit to be learnt or scored."""

from __future__ import annotations

import logging
from collections import Counter

import numpy as np

from pipetune.data_utils.dataset import LabelCells, LabelSpace, Rows, Split
from pipetune.data_utils.labels.names import BINARY_VALUES, NameMatcher
from pipetune.data_utils.labels.problems import LabelFormat
from pipetune.data_utils.tables.table import as_list, as_number
from pipetune.utilities.errors import UserError, suggestion
from pipetune.utilities.wording import counted, listed, quoted

log = logging.getLogger(__name__)

_FLOAT32_MAX = float(np.finfo(np.float32).max)


class TargetEncoder:
    """Turns the label cells of rows into targets in one label space, and refuses a label outside it."""

    def __init__(self, labels: LabelSpace, label_format: LabelFormat | None = None) -> None:
        self.labels, self.label_format = labels, label_format or LabelFormat(labels.problem)
        self._matcher = NameMatcher(labels.names)
        self._has_logged_positions = False

    def _index(self, name: str, rows: Rows, cells: LabelCells) -> int:
        names = self.labels.names
        index = self._matcher.by_name(name)
        if index is not None:
            return index
        index = self._matcher.positions.get(name)
        if index is None:
            raise UserError(
                f"{rows.location_of(cells)}: {quoted(name)} is not among the model's labels, {listed(names, 20)}."
                f"{suggestion(name, names)} Correct the label, or set --data.label-column."
            )
        if not self._has_logged_positions:
            self._has_logged_positions = True
            meanings = ", ".join(f"{position} is {quoted(label)}" for position, label in enumerate(names[:5]))
            ending = ", ..." if len(names) > 5 else "."
            log.info("The labels are read as positions in the model's names: %s%s", meanings, ending)
        return index

    def _marked_columns(self, rows: Rows, cells: LabelCells) -> list[str] | None:
        # Where only the labels that apply are marked, an empty cell means no. Beside a 0, it means unknown.
        marks = [BINARY_VALUES.get(cell.casefold()) for cell in cells]
        if "-1" in cells or ("" in cells and 0 in marks):
            return None
        for column, cell, mark in zip(rows.label_columns, cells, marks):
            if cell and mark is None:
                raise UserError(
                    f"{rows.location_of(cells)}: {quoted(column)} is {quoted(cell)}, but each of several label columns "
                    "must hold 0 or 1. Correct the cell, or name one column with --data.label-column."
                )
        return [column for column, mark in zip(rows.label_columns, marks) if mark]

    def _indices(self, rows: Rows, cells: LabelCells) -> list[int] | None:
        """The labels that apply to a row; None if the row does not say."""
        if not cells:
            return None
        # A multi-label model with a single label has a single column of 0 and 1, which is named after it.
        is_named_after_label = self.labels.problem == "multi_label" and tuple(rows.label_columns) == self.labels.names
        if len(rows.label_columns) > 1 or is_named_after_label:
            names = self._marked_columns(rows, cells)
        elif cells[0] in self.labels.names:
            names = [cells[0]]
        else:
            names = self.label_format.names_in(cells[0])
        if names is None or (not names and self.labels.problem == "single_label"):
            return None
        if len(names) > 1 and self.labels.problem == "single_label":
            raise UserError(
                f"{rows.location_of(cells)} has the labels {listed(names)}, but the problem is single_label. "
                "Keep one, or train with --data.problem multi_label."
            )
        return [self._index(name, rows, cells) for name in names]

    @staticmethod
    def _regression_target(rows: Rows, cells: LabelCells) -> float:
        if not any(cells):
            return np.nan
        items = as_list(cells[0]) or cells
        number = as_number(items[0]) if len(items) == 1 else None
        if number is None or abs(number) > _FLOAT32_MAX:
            raise UserError(
                f"{rows.location_of(cells)}: the label {listed(cells)} is not a number that a regression can learn. "
                "Correct it, or empty the cell to leave the row out. If the labels are classes, train with "
                "--data.problem single_label."
            )
        return number

    def encode(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """The targets as `Split` holds them, and bool [rows], true where a row has no label."""
        distinct: dict[LabelCells, int] = {}
        inverse = np.fromiter((distinct.setdefault(cells, len(distinct)) for cells in rows.labels), np.int64, len(rows))
        if self.labels.problem == "regression":
            values = np.array([self._regression_target(rows, cells) for cells in distinct], np.float32)[inverse]
            return values, np.isnan(values)
        indices = [self._indices(rows, cells) for cells in distinct]
        if self.labels.problem == "single_label":
            targets = np.array([found[0] if found else -1 for found in indices], np.int32)
        else:
            targets = np.zeros((len(indices), len(self.labels.names)), np.float32)
            for position, found in enumerate(indices):
                targets[position, found or []] = 1
        return targets[inverse], np.array([found is None for found in indices], bool)[inverse]


class RowWarnings:
    """Counts rows with an empty text or no label, so that a file gets one warning for each kind."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first_places: dict[str, list[str]] = {}

    def add(self, rows: Rows, affected: np.ndarray, what: str) -> None:
        positions = np.flatnonzero(affected)
        if len(positions):
            self._counts[what] += len(positions)
            places = self._first_places.setdefault(what, [])
            places += [rows.location(row) for row in positions[: 3 - len(places)]]

    def report(self) -> None:
        for what, places in self._first_places.items():
            more = "; ..." if self._counts[what] > len(places) else "."
            log.warning("%s %s: %s%s", counted(self._counts[what], "row"), what, "; ".join(places), more)


def keep_all_rows(rows: Rows, targets: np.ndarray | None, warnings: RowWarnings) -> Split:
    """For predictions, which keep one row for each row of the input."""
    warnings.add(rows, rows.empty_texts().sum(axis=0) > 0, "with an empty text, kept")
    return rows.as_split(targets)


def keep_complete_rows(rows: Rows, encoder: TargetEncoder, warnings: RowWarnings) -> Split:
    """The rows that have a text and a label. One empty half of a pair still leaves something to learn."""
    targets, unlabelled = encoder.encode(rows)
    empty = rows.empty_texts()
    textless = np.asarray(empty.all(axis=0))
    kept = ~(textless | unlabelled)
    warnings.add(rows, textless, "without a text, left out")
    warnings.add(rows, unlabelled & ~textless, "without a label, left out")
    warnings.add(rows, (empty.sum(axis=0) > 0) & kept, "with one of the two texts empty, kept")
    if encoder.labels.problem == "multi_label" and len(rows.label_columns) == 1:
        blank = np.array([cells == ("",) for cells in rows.labels])
        warnings.add(rows, blank & kept, "with an empty label cell, read as no label applying")
    split = rows.as_split(targets)
    return split if kept.all() else split.take(np.flatnonzero(kept))

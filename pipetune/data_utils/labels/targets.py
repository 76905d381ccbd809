"""From label cells to the numbers that a loss takes, and which rows are fit to be learnt or scored."""

from __future__ import annotations

import logging
from dataclasses import dataclass

import numpy as np

from pipetune.data_utils.dataset import LabelSpace, Split
from pipetune.data_utils.labels.names import MARKS, NameMatcher
from pipetune.data_utils.labels.problems import LabelForm
from pipetune.data_utils.labels.rows import LabelCells, Rows
from pipetune.data_utils.tables.cells import as_list, as_number
from pipetune.utilities.errors import UserError, suggestion
from pipetune.utilities.wording import counted, listed, quoted

logger = logging.getLogger(__name__)

_FLOAT32_MAX = float(np.finfo(np.float32).max)


def has_label_columns(rows: Rows, labels: LabelSpace) -> bool:
    """Whether each label has a column of its own. A model with a single label has a single such column."""
    is_only_label = labels.problem == "multi_label" and len(labels.names) == 1
    return len(rows.label_columns) > 1 or (is_only_label and tuple(rows.label_columns) == labels.names)


class TargetEncoder:
    def __init__(self, labels: LabelSpace, form: LabelForm) -> None:
        self.labels, self.form = labels, form
        self._matcher = NameMatcher(labels.names)
        self._has_logged_positions = False

    def _index(self, name: str, rows: Rows, cells: LabelCells) -> int:
        names = self.labels.names
        index = self._matcher.by_name(name)
        if index is not None:
            return index
        index = self._matcher.by_position(name)
        if index is None:
            raise UserError(
                f"{rows.place_of(cells)}: {quoted(name)} is not among the model's labels, {listed(names, 20)}."
                f"{suggestion(name, names)} Correct the label, or set --data.label-column."
            )
        if not self._has_logged_positions:
            self._has_logged_positions = True
            meanings = ", ".join(f"{position} is {quoted(label)}" for position, label in enumerate(names[:5]))
            logger.info(
                "The labels are read as positions in the model's names: %s%s.", meanings, ", .." * (len(names) > 5)
            )
        return index

    def _marked_columns(self, rows: Rows, cells: LabelCells) -> list[str] | None:
        # Where only the labels that apply are marked, an empty cell means no. Beside a 0, it means unknown.
        marks = [MARKS.get(cell.casefold()) for cell in cells]
        if "-1" in cells or ("" in cells and 0 in marks):
            return None
        for column, cell, mark in zip(rows.label_columns, cells, marks):
            if cell and mark is None:
                raise UserError(
                    f"{rows.place_of(cells)}: {quoted(column)} is {quoted(cell)}, but each of several label columns "
                    "must hold 0 or 1. Correct the cell, or name one column with --data.label-column."
                )
        return [column for column, mark in zip(rows.label_columns, marks) if mark]

    def _indices(self, rows: Rows, cells: LabelCells) -> list[int] | None:
        """The labels that apply to a row; None if the row does not say."""
        if not cells:
            return None
        if has_label_columns(rows, self.labels):
            names = self._marked_columns(rows, cells)
        elif cells[0] in self.labels.names:
            names = [cells[0]]
        else:
            names = self.form.names_in(cells[0])
        if names is None or (not names and self.labels.problem == "single_label"):
            return None
        if len(names) > 1 and self.labels.problem == "single_label":
            raise UserError(
                f"{rows.place_of(cells)} has the labels {listed(names)}, but the problem is single_label. "
                "Keep one, or train with --data.problem multi_label."
            )
        return [self._index(name, rows, cells) for name in names]

    @staticmethod
    def _amount(rows: Rows, cells: LabelCells) -> float:
        if not any(cells):
            return np.nan
        items = as_list(cells[0]) or cells
        number = as_number(items[0]) if len(items) == 1 else None
        if number is None or abs(number) > _FLOAT32_MAX:
            raise UserError(
                f"{rows.place_of(cells)}: the label {listed(cells)} is not a number that a regression can learn. "
                "Correct it, or empty the cell to leave the row out. If the labels are classes, train with "
                "--data.problem single_label."
            )
        return number

    def encode(self, rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        """The targets as `Split` holds them, and bool [rows], true where a row has no label."""
        distinct: dict[LabelCells, int] = {}
        kinds = np.fromiter((distinct.setdefault(cells, len(distinct)) for cells in rows.labels), np.int64, len(rows))
        if self.labels.problem == "regression":
            amounts = np.array([self._amount(rows, cells) for cells in distinct], np.float32)[kinds]
            return amounts, np.isnan(amounts)
        indices = [self._indices(rows, cells) for cells in distinct]
        if self.labels.problem == "single_label":
            targets = np.array([found[0] if found else -1 for found in indices], np.int32)
        else:
            targets = np.zeros((len(indices), len(self.labels.names)), np.float32)
            for kind, found in enumerate(indices):
                targets[kind, found or []] = 1
        return targets[kinds], np.array([found is None for found in indices], bool)[kinds]


@dataclass
class _Tally:
    count: int
    first_places: list[str]


class Omissions:
    """Counts rows with an empty text or no label, so that a file gets one warning for each kind."""

    def __init__(self) -> None:
        self._tallies: dict[str, _Tally] = {}

    def note(self, rows: Rows, affected: np.ndarray, what: str) -> None:
        positions = np.flatnonzero(affected)
        if len(positions):
            tally = self._tallies.setdefault(what, _Tally(0, []))
            tally.count += len(positions)
            tally.first_places += [rows.place(row) for row in positions[: 3 - len(tally.first_places)]]

    def report(self) -> None:
        for what, tally in self._tallies.items():
            more = "; ..." if tally.count > len(tally.first_places) else "."
            logger.warning("%s %s: %s%s", counted(tally.count, "row"), what, "; ".join(tally.first_places), more)


def every_row(rows: Rows, targets: np.ndarray | None, omissions: Omissions) -> Split:
    """For predictions, which keep one row for each row of the input."""
    omissions.note(rows, rows.empty_texts().sum(axis=0) > 0, "with an empty text, kept")
    return rows.as_split(targets)


def complete_rows(rows: Rows, encoder: TargetEncoder, omissions: Omissions) -> Split:
    """The rows that have a text and a label. One empty half of a pair still leaves something to learn."""
    targets, unlabelled = encoder.encode(rows)
    empty = rows.empty_texts()
    textless = np.asarray(empty.all(axis=0))
    kept = ~(textless | unlabelled)
    omissions.note(rows, textless, "without a text, left out")
    omissions.note(rows, unlabelled & ~textless, "without a label, left out")
    omissions.note(rows, (empty.sum(axis=0) > 0) & kept, "with one of the two texts empty, kept")
    if encoder.labels.problem == "multi_label" and len(rows.label_columns) == 1:
        blank = np.array([cells == ("",) for cells in rows.labels])
        omissions.note(rows, blank & kept, "with an empty label cell, read as no label applying")
    split = rows.as_split(targets)
    return split if kept.all() else split.take(np.flatnonzero(kept))

"""From label cells to the numbers that a loss takes, and which rows are fit to be learnt or scored."""

from __future__ import annotations

import logging
from collections import Counter
from dataclasses import replace
from typing import Collection, NamedTuple

import numpy as np

from pipetune.data_utils.readers.cells import as_number
from pipetune.data_utils.readers.lists import as_list, as_named_probabilities, as_probability, as_vector, sums_to_one
from pipetune.data_utils.schemas.label_names import BINARY_VALUES, NameMatcher, normalize_label
from pipetune.data_utils.schemas.rows import LabelCells, LabelSpace, Rows, Split
from pipetune.options.data import Problem
from pipetune.utilities.errors import UserError, suggestion
from pipetune.utilities.wording import counted, listed, quoted

log = logging.getLogger(__name__)

_FLOAT32_MAX = float(np.finfo(np.float32).max)


class LabelFormat(NamedTuple):
    """The problem, and how a cell writes the labels of its row. The other fields are those of a `ReadSpec`."""

    problem: Problem
    form: str = "lists"  # among names, `[a]` is a name and not a list
    separator: str | None = None
    missing_values: Collection[str] = ()  # cells that mean no label
    empty_means: str | None = None
    decimal_sign: str | None = None

    def probabilities_in(self, cell: str) -> dict[str, float]:
        """Returns the names in a cell, and how far each applies."""
        probabilities = as_named_probabilities(cell)
        if probabilities:
            return probabilities
        items = as_list(cell, bare_words=self.form != "names")
        if items is None:
            items = cell.split(self.separator) if self.separator else [cell]
        return {name: 1 for name in map(normalize_label, items) if name}


class Targets(NamedTuple):
    """The targets of some rows, as `Split` holds them."""

    values: np.ndarray
    unlabelled: np.ndarray  # bool [rows]
    soft: np.ndarray | None = None


def column_probabilities(cells: LabelCells) -> list[float | None] | None:
    """Returns the number from 0 to 1 in each of several label columns, or None where it is something else.

    Where only the labels that apply are marked, an empty cell means no. Beside a 0, it leaves the row unlabelled.
    """
    probabilities = [BINARY_VALUES.get(cell.casefold(), as_probability(cell)) for cell in cells]
    if "-1" in cells or ("" in cells and 0 in probabilities):
        return None
    return [probability if cell else 0 for cell, probability in zip(cells, probabilities)]


class TargetEncoder:
    """Turns the label cells of rows into targets in one label space, and refuses a label outside it."""

    def __init__(self, labels: LabelSpace, label_format: LabelFormat | None = None) -> None:
        self.labels = labels
        self.label_format = label_format or LabelFormat(labels.problem)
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

    def _named_probabilities(self, rows: Rows, cells: LabelCells) -> dict[str, float] | None:
        # A multi-label model with a single label has a single column of 0 and 1, which is named after it.
        is_named_after_label = self.labels.problem == "multi_label" and tuple(rows.label_columns) == self.labels.names
        if len(rows.label_columns) > 1 or is_named_after_label:
            probabilities = column_probabilities(cells)
            if probabilities and None in probabilities:
                column = rows.label_columns[probabilities.index(None)]
                cell = cells[probabilities.index(None)]
                raise UserError(
                    f"{rows.location_of(cells)}: {quoted(column)} is {quoted(cell)}, but each of several label columns "
                    "must hold a number from 0 to 1. Correct the cell, or name one column with --data.label-column."
                )
            if not probabilities:
                return None
            return {column: value for column, value in zip(rows.label_columns, probabilities) if value}
        if cells[0] in self.labels.names:
            return {cells[0]: 1}
        if self.label_format.form == "vectors":
            return {str(position): value for position, value in enumerate(as_vector(cells[0]) or ()) if value}
        return {name: value for name, value in self.label_format.probabilities_in(cells[0]).items() if value}

    def _probabilities(self, rows: Rows, cells: LabelCells) -> dict[int, float] | None:
        """Returns how far each label applies to a row, or None if the row does not say."""
        is_missing = any(cell in self.label_format.missing_values for cell in cells)
        named = self._named_probabilities(rows, cells) if cells and not is_missing else None
        may_be_empty = self.labels.problem == "multi_label" and self.label_format.empty_means != "unlabelled"
        if named is None or not (named or may_be_empty):
            return None
        if self.labels.problem == "single_label" and not sums_to_one(named.values()):
            raise UserError(
                f"{rows.location_of(cells)} has the labels {listed(list(named))}, but the problem is single_label. "
                "Keep one, or probabilities that sum to 1; or use --data.problem multi_label. For a multi-label model "
                "whose config has no problem_type, pass --problem multi_label."
            )
        return {self._index(name, rows, cells): probability for name, probability in named.items()}

    def _regression_target(self, rows: Rows, cells: LabelCells) -> float:
        if not any(cells) or cells[0] in self.label_format.missing_values:
            return np.nan
        items = as_list(cells[0]) or cells
        if self.label_format.decimal_sign == "point":
            items = [item.replace(",", "") for item in items]
        number = as_number(items[0]) if len(items) == 1 else None
        if number is None or abs(number) > _FLOAT32_MAX:
            raise UserError(
                f"{rows.location_of(cells)}: the label {listed(cells)} is not a number that a regression can learn. "
                "Correct it; or empty the cell, or name it with --data.no-label, to leave the row out. If the labels "
                "are classes, train with --data.problem single_label."
            )
        return number

    def encode(self, rows: Rows) -> Targets:
        distinct = {cells: position for position, cells in enumerate(dict.fromkeys(rows.labels))}
        inverse = np.fromiter(map(distinct.__getitem__, rows.labels), np.int64, len(rows))
        if self.labels.problem == "regression":
            values = np.array([self._regression_target(rows, cells) for cells in distinct], np.float64)[inverse]
            return Targets(values, np.isnan(values))
        found = [self._probabilities(rows, cells) for cells in distinct]
        unlabelled = np.array([probabilities is None for probabilities in found], bool)[inverse]
        is_soft = any(probability < 1 for probabilities in found for probability in (probabilities or {}).values())
        if self.labels.problem == "single_label" and not is_soft:
            return Targets(
                np.array([min(probabilities or [-1]) for probabilities in found], np.int32)[inverse], unlabelled
            )
        table = np.zeros((len(found), len(self.labels.names)), np.float32)
        for position, probabilities in enumerate(found):
            table[position, list(probabilities or ())] = list((probabilities or {}).values())
        if self.labels.problem == "multi_label":
            return Targets((table >= 0.5).astype(np.float32)[inverse], unlabelled, table[inverse] if is_soft else None)
        table /= np.maximum(table.sum(1, keepdims=True), 0.5)  # the probabilities may be rounded
        return Targets(table.argmax(1).astype(np.int32)[inverse], unlabelled, table[inverse])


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
    """Returns every row, since predictions have one for each row of the input."""
    warnings.add(rows, rows.empty_texts().sum(axis=0) > 0, "with an empty text, kept")
    return rows.as_split(targets)


def keep_complete_rows(
    rows: Rows, encoder: TargetEncoder, warnings: RowWarnings, *, uses_unlabelled: bool = False
) -> Split:
    """Returns the rows that have a text and a label. One empty half of a pair still leaves something to learn.

    `uses_unlabelled` says whether the caller has another use for the rows without a label.
    """
    targets, unlabelled, soft = encoder.encode(rows)
    empty = rows.empty_texts()
    textless = np.asarray(empty.all(axis=0))
    kept = ~(textless | unlabelled)
    warnings.add(rows, textless, "without a text, left out")
    fate = "taken as unlabelled text" if uses_unlabelled else "left out"
    warnings.add(rows, unlabelled & ~textless, f"without a label, {fate}")
    warnings.add(rows, (empty.sum(axis=0) > 0) & kept, "with one of the two texts empty, kept")
    if encoder.labels.problem == "multi_label" and len(rows.label_columns) == 1:
        blank = np.array([cells == ("",) for cells in rows.labels])
        warnings.add(rows, blank & kept, "with an empty label cell, read as no label applying")
    split = replace(rows.as_split(targets), soft_targets=soft)
    return split if kept.all() else split.take(np.flatnonzero(kept))

"""Which kind of problem the cells of a label column pose, and how they list several labels."""

from __future__ import annotations

import logging
import re
from collections import Counter
from typing import Callable, Collection, Mapping, NamedTuple

from pipetune.data_utils.labels.names import BINARY_VALUES, normalize_label
from pipetune.data_utils.tables.table import as_list, as_number
from pipetune.options.training import Problem
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import quoted

log = logging.getLogger(__name__)

_SEPARATORS = ",;|"
_FEW_CLASSES = 20
_SEPARATOR_NAMES = {"space": " ", "tab": "\t", "comma": ",", "semicolon": ";", "pipe": "|"}
_NUMBERS_WITH_COMMAS = re.compile(r"\d+(, ?\d+)*", re.ASCII)
_NUMBERS_WITH_SPACES = re.compile(r"\d+( \d+)*", re.ASCII)
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(,\d{3})+", re.ASCII)

# How often each filled cell occurs, and where one first does.
Counts = Mapping[str, int]
Locate = Callable[[str], str]


class LabelFormat(NamedTuple):
    """The problem, and how a cell writes the labels of its row."""

    problem: Problem
    separator: str | None = None
    vectors: bool = False  # lists hold a 0 or 1 for every label, not the names of those that apply

    def names_in(self, cell: str) -> list[str]:
        items = as_list(cell)
        if items is not None and self.vectors:
            return [
                str(index) for index, item in enumerate(items) if BINARY_VALUES.get(normalize_label(item).casefold())
            ]
        if items is None:
            items = cell.split(self.separator) if self.separator else [cell]
        return [name for name in map(normalize_label, items) if name]


def given_separator(option: str | None) -> str | None:
    return _SEPARATOR_NAMES.get(option.lower(), option) if option else None


def vector_length(cells: Collection[str]) -> int | None:
    """The length of the cells, if all are lists of 0 and 1 with the same length."""
    lengths = set()
    for cell in cells:
        items = as_list(cell)
        if items is None or not all(normalize_label(item).casefold() in ("0", "1", "true", "false") for item in items):
            return None
        lengths.add(len(items))
    return min(lengths) if len(lengths) == 1 and min(lengths) > 1 else None


def separator_in(cells: Collection[str]) -> str | None:
    """For cells that are known to list labels."""
    bare = [cell for cell in cells if as_list(cell) is None]
    uses = {separator: sum(separator in cell for cell in bare) for separator in _SEPARATORS}
    if any(uses.values()):
        return max(uses, key=uses.__getitem__)
    return " " if bare and all(_NUMBERS_WITH_SPACES.fullmatch(cell) for cell in bare) else None


def _commas_list_labels(counts: Counts, locate: Locate) -> bool:
    """Whether `3,10` is two labels, in a column of nothing but digits and commas."""
    lists = [cell for cell in counts if "," in cell]
    if any(cell.count(",") > 1 or " " in cell for cell in lists):
        return True
    pairs = [cell.split(",") for cell in lists]
    leading = {cell.split(",")[0] for cell in counts}
    trailing = {second for _, second in pairs}
    # No list names a label twice, and its later labels also occur first or alone.
    if any(first == second for first, second in pairs) or len(trailing & leading) < 0.7 * len(trailing):
        return False
    place, example = locate(lists[0]), quoted(lists[0])
    if len(trailing) > 2 and 2 * sum(counts[cell] for cell in lists) < sum(counts.values()):
        log.warning("%s: read %s as two labels. If it is a number, pass --data.problem regression.", place, example)
        return True
    raise UserError(
        f"{place}: {example} could be two labels, or a number with a decimal comma. "
        "Pass --data.problem multi_label or --data.problem regression."
    )


def _numeric_problem(counts: Counts, numbers: Mapping[str, float], locate: Locate) -> Problem:
    values = set(numbers.values())
    if not all(value.is_integer() for value in values):
        return "regression"
    if len(values) > _FEW_CLASSES:
        rows_per_value = sum(counts.values()) / len(values)
        counts_up = min(values) in (0, 1) and max(values) < 1.1 * len(values)
        doubt = f"the labels are {len(values):,} different whole numbers"
        if rows_per_value < (2 if counts_up else 5):
            raise UserError(
                f"{locate(next(iter(counts)))}: {doubt}, which could be classes or amounts. "
                "Pass --data.problem single_label or --data.problem regression, or set --data.label-column."
            )
        log.warning("Read as classes: %s. If they are amounts, pass --data.problem regression.", doubt)
    return "single_label"


def _listing_separator(counts: Counts, locate: Locate) -> str | None:
    """The separator, if its pieces recur in other cells as labels do, and as the words of `Food, drink` do not."""
    separator = separator_in(counts)
    if separator is None:
        return None
    pieces = {cell: {piece.strip() for piece in cell.split(separator)} - {""} for cell in counts}
    cells_with = Counter(piece for group in pieces.values() for piece in group)
    lists = [cell for cell, group in pieces.items() if len(group) > 1]
    recurring = [cell for cell in lists if all(cells_with[piece] > 1 for piece in pieces[cell])]
    if lists and 2 * len(recurring) >= len(lists):
        return separator
    if lists:
        problem = f"{locate(lists[0])}: read {quoted(lists[0])} as one class"
        log.warning("%s. If it lists several labels, pass --data.problem multi_label.", problem)
    return None


def infer_format(counts: Counts, locate: Locate, problem: Problem | None, separator: str | None) -> LabelFormat:
    """`problem` and `separator` are what the options say, if anything."""
    vectors = vector_length(counts) is not None
    if problem == "multi_label" or (separator and not problem):
        return LabelFormat("multi_label", separator or separator_in(counts), vectors)
    if problem:
        return LabelFormat(problem, None, vectors)
    if any(len(items) != 1 for items in map(as_list, counts) if items is not None):
        return LabelFormat("multi_label", separator_in(counts), vectors)
    with_commas = [cell for cell in counts if "," in cell]
    if with_commas and all(_THOUSANDS.fullmatch(cell) for cell in with_commas):
        raise UserError(
            f"{locate(with_commas[0])}: the comma in {quoted(with_commas[0])} could mark thousands, decimals or a "
            "list. Save the numbers without thousands separators, or pass --data.problem regression for decimals or "
            "--data.problem multi_label for a list."
        )
    if with_commas and all(map(_NUMBERS_WITH_COMMAS.fullmatch, counts)) and _commas_list_labels(counts, locate):
        return LabelFormat("multi_label", ",")
    numbers = {cell: number for cell in counts if (number := as_number(cell)) is not None}
    if 2 * sum(counts[cell] for cell in numbers) > sum(counts.values()):
        problem = _numeric_problem(counts, numbers, locate)
        if problem == "regression":
            return LabelFormat(problem)
    separator = _listing_separator(counts, locate)
    return LabelFormat("multi_label", separator) if separator else LabelFormat("single_label")

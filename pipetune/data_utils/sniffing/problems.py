"""Which kind of problem the cells of a label column pose, and how they list several labels."""

from __future__ import annotations

import logging
import re
from collections import Counter
from itertools import chain
from typing import Any, Callable, Collection, Mapping, NamedTuple, Sequence

from pipetune.data_utils.readers.cells import as_number
from pipetune.data_utils.readers.lists import (
    as_list,
    as_named_probabilities,
    as_numbers,
    as_vector,
    sums_to_one,
    vector_length,
)
from pipetune.data_utils.readers.spec import ReadSpec
from pipetune.data_utils.schemas.targets import LabelFormat
from pipetune.data_utils.schemas.usual_names import AMOUNT_NAMES, LABEL_TIERS, last_key
from pipetune.options.data import Problem
from pipetune.options.reading import named_character
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import quoted

log = logging.getLogger(__name__)

_SEPARATORS = ",;|"
_SHAREPOINT_LIST = re.compile(r"[^#;]+(;#[^#;\d][^#;]*)*")
# As usual inside a name as between two. The last three are the commas and semicolon of Chinese and Japanese.
_DOUBTFUL_SEPARATORS = (" ", "/", "+", "&", ":", "#", " and ", "\u3001", "\uff0c", "\uff1b")
_NUMBERS_WITH_COMMAS = re.compile(r"\d+(, ?\d+)*", re.ASCII)
_NUMBERS_WITH_SPACES = re.compile(r"\d+( \d+)*", re.ASCII)
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}(,\d{3})+", re.ASCII)
_UNIT = r"(?:[A-Z]{0,2}[$€£¥₹₽₩%]|[A-Z]{3})"
_AMOUNT = re.compile(rf"[-+]?(?:{_UNIT}\s?-?\d[\d.,\s]*|\d[\d.,\s]*{_UNIT})")
_CLASS_NAMES = frozenset().union(*LABEL_TIERS) - AMOUNT_NAMES - {"target", "targets", "y"}
_FEW_CLASSES = 20
_ROWS_OF_A_CLASS = 5  # Values that recur less often than this are hardly classes.
_MOST = 0.7
_SOME = 0.2
_LIST_OR_DECIMAL = {"If it lists labels": {"problem": "multi_label"}, "If it is a number": {"problem": "regression"}}


class LabelCounts(NamedTuple):
    """The filled cells of a label column, with what is needed to ask about one."""

    counts: Mapping[str, int]
    locate: Callable[[str], str]  # returns where a cell first occurs
    spec: ReadSpec

    def doubt(self, cell: str, problem: str, readings: Mapping[str, Mapping[str, Any]]) -> None:
        self.spec.doubt(f"{self.locate(cell)}: {quoted(cell)} {problem}", readings)


def separator_in(cells: Collection[str]) -> str | None:
    """Returns the separator of cells that are known to list labels."""
    bare = [cell for cell in cells if as_list(cell) is None]
    uses = {separator: sum(separator in cell for cell in bare) for separator in _SEPARATORS}
    if uses[";"] and all(map(_SHAREPOINT_LIST.fullmatch, bare)):
        return ";#"
    if any(uses.values()):
        return max(uses, key=uses.__getitem__)
    if any("\n" in cell for cell in bare):  # as people type several in a spreadsheet's cell
        return "\n"
    if any(re.search(r"\w#\w", cell) for cell in bare):  # doccano's, and not the end of `C#`
        return "#"
    return " " if bare and all(_NUMBERS_WITH_SPACES.fullmatch(cell) for cell in bare) else None


def problem_of_probabilities(rows: Collection[Sequence[float]], spec: ReadSpec) -> Problem:
    """Rows with a number for every label have one class each, if their numbers all sum to 1."""
    is_soft = any(probability % 1 for row in rows for probability in row)
    return "single_label" if all(map(sums_to_one, rows)) and (is_soft or not spec.is_format_1) else "multi_label"


def _are_vectors(labels: LabelCounts, problem: Problem | None) -> bool:
    counts = labels.counts
    length = vector_length(counts)
    if not length or problem == "regression":
        return False
    if problem == "multi_label":
        return True
    first = next(iter(counts))
    if all(map(str.isdigit, counts)):
        if length > 2 and not problem:
            readings = {"If each digit is a label": "multi_label", "If it names a class": "single_label"}
            labels.doubt(first, "has only 0 and 1", {when: {"problem": kind} for when, kind in readings.items()})
        return False
    if all(as_number(cell) is not None for cell in counts):  # `1,0` and `0,1`
        if not (problem or all(cell.endswith(",0") for cell in counts)):
            labels.doubt(first, "could be two labels, or a number with a decimal comma", _LIST_OR_DECIMAL)
        return set(counts) == {"1,0", "0,1"}
    return True


def _refuse_broken_vectors(labels: LabelCounts) -> None:
    """A list of classes neither repeats a number nor holds fractions, so cells that do are meant as vectors."""
    counts = labels.counts
    first = next(iter(counts), "0")
    if as_number(first) is not None or _THOUSANDS.fullmatch(first):
        return
    lists = {cell: numbers for cell in counts if as_number(cell) is None and (numbers := as_numbers(cell))}
    meant = [
        cell
        for cell, row in lists.items()
        if len(set(row)) < len(row) or any(0 < probability < 1 for probability in row)
    ]
    total = sum(counts.values())
    if sum(counts[cell] for cell in meant) < _SOME * total:
        return
    length = len(lists[max(meant, key=counts.__getitem__)])
    if sum(counts[cell] for cell, row in lists.items() if len(row) == length) >= (1 - _SOME) * total:
        odd = next(cell for cell in counts if len(as_vector(cell) or ()) != length)
        raise UserError(
            f"{labels.locate(odd)}: the labels look like vectors, but {quoted(odd)} is not {length} numbers from 0 to "
            "1. Correct the cell; if the numbers are votes, divide them by their sum. If they are the numbers of "
            "classes, pass --data.problem multi_label."
        )


def _format_of_probabilities(labels: LabelCounts, problem: Problem | None) -> LabelFormat | None:
    """Returns the format of cells that say how far every label applies, by position or by name."""
    counts = labels.counts
    if _are_vectors(labels, problem):
        return LabelFormat(
            problem or problem_of_probabilities([as_vector(cell) or () for cell in counts], labels.spec), "vectors"
        )
    if counts and problem != "regression" and all(map(as_named_probabilities, counts)):
        rows = [list((as_named_probabilities(cell) or {}).values()) for cell in counts]
        return LabelFormat(problem or problem_of_probabilities(rows, labels.spec))
    return None


def _format_of_lists(labels: LabelCounts) -> LabelFormat:
    """A labelling tool writes an empty list for a row that nobody has labelled, also where each row has one class."""
    label_format = LabelFormat("multi_label", "lists", separator_in(labels.counts))
    sizes = [len(label_format.probabilities_in(cell)) for cell in labels.counts]
    has_one_each = max(sizes) == 1 and sum(sizes) > 1
    if has_one_each and labels.spec.empty_means != "negative" and not labels.spec.is_format_1:
        log.info("No row has two labels, so an empty list means not labelled. --data.empty-means overrides that.")
        return label_format._replace(problem="single_label")
    return label_format


def _commas_list_labels(labels: LabelCounts) -> bool:
    """Returns whether `3,10` is two labels, in a column of nothing but digits and commas."""
    lists = [cell for cell in labels.counts if "," in cell]
    if any(cell.count(",") > 1 or " " in cell for cell in lists):
        return True
    pairs = [cell.split(",") for cell in lists]
    leading = {cell.split(",")[0] for cell in labels.counts}
    trailing = {second for _, second in pairs}
    # No list names a label twice, and its later labels also occur first or alone.
    if any(first == second for first, second in pairs) or len(trailing & leading) < _MOST * len(trailing):
        return False
    # Lists are sorted, and decimals are not.
    if len(trailing) <= 2 or any(int(first) > int(second) for first, second in pairs):
        labels.doubt(lists[0], "could be two labels, or a number with a decimal comma", _LIST_OR_DECIMAL)
    return True


def _format_with_commas(labels: LabelCounts, problem: Problem | None) -> LabelFormat | None:
    """Returns the format of numbers with commas, which may mark thousands, decimals or a list."""
    counts = labels.counts
    cells = [cell for cell in counts if "," in cell]
    if cells and not problem and all(map(_AMOUNT.fullmatch, cells)):
        # Amounts with a unit are classes only if they are few and recur, as the bands of a price list do.
        if len(counts) > _FEW_CLASSES or sum(counts.values()) < _ROWS_OF_A_CLASS * len(counts):
            problem_text = "looks like a formatted number. To learn regression targets, save them as plain numbers"
            labels.doubt(cells[0], problem_text, {"If they are classes": {"problem": "single_label"}})
        return LabelFormat("single_label", "names")
    if cells and problem in (None, "regression") and all(map(_THOUSANDS.fullmatch, cells)):
        readings = {
            "If it marks thousands": {"problem": "regression", "decimal_sign": "point"},
            "If it marks decimals": {"problem": "regression", "decimal_sign": "comma"},
            **({} if problem else {"If it lists labels": {"problem": "multi_label"}}),
        }
        if not labels.spec.decimal_sign:
            labels.doubt(cells[0], "has a comma that could mark thousands or decimals", readings)
        return LabelFormat("regression", "names")
    if cells and not problem and all(map(_NUMBERS_WITH_COMMAS.fullmatch, counts)) and _commas_list_labels(labels):
        return LabelFormat("multi_label", "lists", ",")
    return None


def _are_amounts(labels: LabelCounts) -> bool:
    counts = labels.counts
    numbers = {cell: number for cell in counts if (number := as_number(cell)) is not None}
    values = set(numbers.values())
    if 2 * sum(counts[cell] for cell in numbers) <= sum(counts.values()):
        return False
    if not all(value.is_integer() for value in values):
        return True
    name = last_key("".join(labels.spec.label_column[:1]))
    rows_per_value = sum(counts.values()) / len(values)
    count_up = min(values) in (0, 1) and max(values) < 1.1 * len(values)
    are_numbered_classes = count_up and rows_per_value >= 2 and name not in AMOUNT_NAMES
    are_codes = name in _CLASS_NAMES and rows_per_value >= _ROWS_OF_A_CLASS
    if len(values) > _FEW_CLASSES and not (are_numbered_classes or are_codes):
        labels.doubt(
            next(iter(counts)),
            f"is one of {len(values):,} different whole numbers, which could be classes or regression targets",
            {
                "If they are classes": {"problem": "single_label"},
                "If they are regression targets": {"problem": "regression"},
            },
        )
    return False


def _listing_separator(labels: LabelCounts) -> str | None:
    """Returns the separator, if its pieces recur in other cells as labels do, and as those of `Food, drink` do not."""
    counts = labels.counts
    separator = separator_in(counts)
    if separator is None:
        return None
    pieces = {cell: {piece.strip() for piece in cell.split(separator)} - {""} for cell in counts}
    cells_with = Counter(chain.from_iterable(pieces.values()))
    lists = [cell for cell in counts if len(pieces[cell]) > 1]
    recurring = [cell for cell in lists if all(cells_with[piece] > 1 for piece in pieces[cell])]
    with_a_class = [cell for cell in lists if not pieces[cell].isdisjoint(counts)]
    if separator == "#":  # which is rare in a name, unless no piece stands alone, as in `FOOD#QUALITY`
        recurring = [] if len(lists) == len(counts) else list({*recurring, *with_a_class})
    if lists and 2 * len(recurring) >= len(lists):
        return separator
    if recurring or with_a_class:
        readings = {"If it lists labels": {"problem": "multi_label"}, "If it is one class": {"problem": "single_label"}}
        labels.doubt([*recurring, *with_a_class][0], "could be one class, or several labels", readings)
    return None


def doubt_combinations(labels: LabelCounts) -> None:
    """`billing shipping` is hardly a class where both words are classes, or where classes outnumber their words."""
    names = [cell for cell in labels.counts if as_list(cell, bare_words=False) is None]
    for separator in _DOUBTFUL_SEPARATORS:
        pieces = {cell: [piece.strip() for piece in cell.split(separator)] for cell in names if separator in cell}
        combined = [cell for cell in pieces if all(piece in labels.counts for piece in pieces[cell])]
        if separator == " " and len(pieces) > 1.5 * len(set(chain.from_iterable(pieces.values()))):
            combined = list(pieces)
        if combined and 2 * len(combined) >= len(pieces):
            readings = {
                "If it lists labels": {"label_separator": "space" if separator == " " else separator},
                "If it is one name": {"label_form": "names"},
            }
            labels.doubt(combined[0], "could be one name, or several labels", readings)


def infer_format(labels: LabelCounts, problem: Problem | None) -> LabelFormat:
    """`problem` is what the options or the model say, if anything."""
    counts = labels.counts
    separator = named_character(labels.spec.label_separator)
    form = labels.spec.label_form
    if form == "names":
        return LabelFormat(problem or ("regression" if _are_amounts(labels) else "single_label"), form)
    is_given_as_lists = (
        form in (None, "lists") and labels.spec.label_separator in (None, "none") and (form or separator)
    )
    if is_given_as_lists and not problem and [] in map(as_list, counts):
        of_lists = _format_of_lists(labels)
        if of_lists.problem == "single_label":
            return of_lists
    if form:
        return LabelFormat(problem or "multi_label", form, separator or separator_in(counts))
    if separator:
        problem = problem or "multi_label"
    of_probabilities = _format_of_probabilities(labels, problem)
    if of_probabilities:
        return of_probabilities
    if problem == "multi_label":
        return LabelFormat(problem, "lists", separator or separator_in(counts))
    if not problem:
        _refuse_broken_vectors(labels)
        if any(len(items) != 1 for items in map(as_list, counts) if items is not None):
            return _format_of_lists(labels)
    with_commas = _format_with_commas(labels, problem)
    if with_commas:
        return with_commas
    if problem or _are_amounts(labels):
        return LabelFormat(problem or "regression", "names")
    separator = _listing_separator(labels)
    return LabelFormat("multi_label", "lists", separator) if separator else LabelFormat("single_label", "names")

"""Rows that read as examples, but may be something else: a title, a total, or one of a text's several labels."""

from __future__ import annotations

import math
from collections import Counter
from itertools import takewhile
from typing import Mapping

import numpy as np

from pipetune.data_utils.readers.cells import as_number, filled_cells, word_count
from pipetune.data_utils.readers.spec import ReadSpec
from pipetune.data_utils.readers.table import Table
from pipetune.data_utils.schemas.binding import Columns
from pipetune.data_utils.schemas.rows import Rows
from pipetune.data_utils.schemas.usual_names import USUAL_NAMES, count_names
from pipetune.data_utils.sniffing.headers import MAX_ROWS_ABOVE_HEADER, SENTENCE_WORDS
from pipetune.options.data import Problem
from pipetune.utilities.wording import counted, listed, quoted

_FEWEST_ROWS = 10
_MOST_SINGLES = 3  # Where more classes than these have one row each, such a class is nothing odd.
_ROUNDING = 1e-3
_SAMPLED_ROWS = 100_000
_FEWEST_RELABELLED = 5
_MOST_RELABELLED = 0.05  # of the rows. Public data sets have a few such rows in a thousand


def _may_omit_rows(spec: ReadSpec) -> bool:
    return spec.format in ("delimited", "workbook") and not spec.is_given("omit_rows")


def _doubt_rows(spec: ReadSpec, numbers: list[int], problem: str, kind: str) -> None:
    omitted = spec.omit_rows or []
    readings = {f"If it is {kind}": [*omitted, *numbers], "If it is an example": omitted}
    spec.doubt(problem, {condition: {"omit_rows": rows} for condition, rows in readings.items()})


def _singles(counts: Mapping[str, int]) -> tuple[set[str], bool]:
    """Returns the labels of one row each, and whether they are rare enough to be odd."""
    singles = {label for label, count in counts.items() if count == 1 and label}
    return singles, len(singles) <= min(_MOST_SINGLES, len(counts) - 2)


def doubt_titles(table: Table, columns: Columns) -> None:
    """Stops at titles of several cells, or at unusual column names, which would be the only row of their class."""
    spec = table.spec
    has_usual_header = count_names(table.names, USUAL_NAMES)
    if not _may_omit_rows(spec) or has_usual_header or len(columns.labels) != 1 or len(table.sample) < _FEWEST_ROWS:
        return
    column = columns.labels[0]
    labels = table.cells(column)
    singles, are_rare = _singles(Counter(filter(None, labels)))
    odd = []
    if not (table.has_header or spec.is_given("header")):
        is_wordiest = word_count(labels[0]) > max(map(word_count, labels[1:]))
        top = list(takewhile(lambda row: labels[row] in singles, range(len(labels))))
        odd += top if are_rare else top[:1] if is_wordiest else []
    if are_rare and table.profile(columns.texts[0]).words >= SENTENCE_WORDS:
        # Names stand just below a title that was taken for them, or anywhere in a file that was shuffled.
        for row, (_, cells) in enumerate(table.sample[: MAX_ROWS_ABOVE_HEADER if table.has_header else None]):
            is_terse = all(word_count(cells[text]) < SENTENCE_WORDS for text in columns.texts)
            if labels[row] in singles and word_count(labels[row]) and is_terse and row not in odd:
                odd.append(row)
    if odd:
        everywhere = Counter(cells[column].strip() for _, cells in table.look_ahead())
        rows = [table.sample[row] for row in odd if everywhere[labels[row]] == 1]
        for number, cells in rows[:1]:
            problem = (
                f"{table.origin.at(number)}: {listed(filled_cells(cells), 4)} would be the only example of its class"
            )
            _doubt_rows(spec, [number for number, _ in rows], problem, "a title, or the columns' names")


def doubt_ends(rows: Rows, spec: ReadSpec, counts: Mapping[str, int], problem: Problem) -> None:
    """Stops at a first or last row that is the sum of the others, and at a footer that would make a class."""
    if not _may_omit_rows(spec) or len(set(rows.origins)) > 1 or len(rows) < _FEWEST_ROWS or spec.totals is False:
        return
    last = len(rows) - 1
    if problem == "regression":
        total = sum((as_number(cell) or 0) * count for cell, count in counts.items())
        for row in (last, 0):
            amount = as_number("".join(rows.labels[row])) or 0
            if amount and math.isclose(2 * amount, total, rel_tol=_ROUNDING):
                shown = f"{rows.location(row)}: the label of {quoted(rows.texts[0][row])} is the sum of the others"
                _doubt_rows(spec, [rows.numbers[row]], shown, "a total")
        return
    label = "".join(rows.labels[last])
    singles, are_rare = _singles(counts)
    is_the_only_one_with_digits = [cell for cell in counts if any(map(str.isdigit, cell))] == [label]
    # A whole sentence with a label of one word, such as `tier2`, is an example.
    is_example = word_count(rows.texts[0][last]) >= 2 * SENTENCE_WORDS and len(label.split()) == 1
    if label in singles and are_rare and is_the_only_one_with_digits and not is_example:
        shown = f"{rows.location(last)}: {listed([rows.texts[0][last], label])} would be the only example of its class"
        _doubt_rows(spec, [rows.numbers[last]], shown, "a footer")


def doubt_repeated_texts(rows: Rows, spec: ReadSpec) -> None:
    """Stops if many texts have several rows with different labels."""
    # A large file is judged on a sample first. Chosen by length, it has all the copies of each of its texts.
    step = len(rows) // _SAMPLED_ROWS + 1
    sample = [text for text in rows.texts[-1] if not len(text) % step]
    if len(set(sample)) > (1 - _MOST_RELABELLED) * len(sample):
        return
    texts = np.fromiter(map(hash, zip(*rows.texts)), np.int64, len(rows))
    labels = np.fromiter(map(hash, rows.labels), np.int64, len(rows))
    order = np.argsort(texts, kind="stable")
    # A text that one round of labelling has left empty may get its label in the next.
    order = order[np.fromiter(map(any, rows.labels), bool, len(rows))[order]]
    is_relabelled = (texts[order[1:]] == texts[order[:-1]]) & (labels[order[1:]] != labels[order[:-1]])
    relabelled = [row for row in np.sort(order[1:][is_relabelled]) if rows.texts[0][row]]
    # A few stock phrases, such as "good" among reviews, may have every label. So different texts are counted.
    share = len(np.unique(texts[relabelled])) / len(np.unique(texts))
    if len(relabelled) >= _FEWEST_RELABELLED and share > _MOST_RELABELLED:
        spec.doubt(
            f"{rows.location(relabelled[0])}: an earlier row has the same text and another label "
            f"({counted(len(relabelled), 'row')}). If another column tells them apart, add it to --data.text-columns",
            {
                "If all of a text's labels apply to it": {"repeated_texts": "merge"},
                "If each row is an example of one class": {"repeated_texts": "keep"},
            },
        )

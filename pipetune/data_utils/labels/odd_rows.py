"""Rows that read as examples, but may be something else: a sum, column names, or one of a text's several labels."""

from __future__ import annotations

import logging
from collections import Counter
from typing import Sequence

import numpy as np

from pipetune.data_utils.labels.usual_names import USUAL_NAMES
from pipetune.data_utils.splits.dataset import Rows
from pipetune.data_utils.tables.table import SAMPLE_ROWS, ColumnProfile, as_number, name_key, word_count
from pipetune.options.training import Problem
from pipetune.utilities.wording import counted, listed, quoted

log = logging.getLogger(__name__)

_TOTALS = ("total", "totals", "sum", "grand total", "average", "mean")
_SAMPLED_ROWS = 100_000
_MOST_RELABELLED = 0.05  # of the rows. Public data sets have a few such rows in a thousand


def _warn_of_a_total(rows: Rows) -> None:
    last_text = rows.texts[0][-1]
    if last_text.casefold().rstrip(":") in _TOTALS and as_number(rows.labels[-1][0]) is not None:
        place = rows.location(len(rows) - 1)
        log.warning("%s: %s is read as an example. If it is a sum, delete it.", place, quoted(last_text))


def _warn_of_a_header(rows: Rows) -> None:
    """Unusual names below a title, or sorted in among the rows, make a short text with a class of its own."""
    if ColumnProfile(rows.texts[0][:SAMPLE_ROWS]).words < 3:
        return
    counts = Counter(rows.labels)
    singles = [cells for cells, count in counts.items() if count == 1 and any(cells)]
    for row in map(rows.labels.index, singles if len(singles) <= min(3, len(counts) - 2) else ()):
        if all(word_count(column[row]) <= 2 for column in rows.texts):
            shown = listed([*(column[row] for column in rows.texts), *rows.labels[row]])
            reading = f"{rows.location(row)}: {shown} is read as the only example of its class"
            log.warning("%s. If these are column names, make them the first line.", reading)


def _warn_of_a_row_for_each_label(rows: Rows) -> None:
    # A large file is judged on a sample first. Chosen by length, it has all the copies of each of its texts.
    step = len(rows) // _SAMPLED_ROWS + 1
    sample = [text for text in rows.texts[-1] if not len(text) % step]
    if len(set(sample)) > (1 - _MOST_RELABELLED) * len(sample):
        return
    texts = np.fromiter(map(hash, zip(*rows.texts)), np.int64, len(rows))
    labels = np.fromiter(map(hash, rows.labels), np.int64, len(rows))
    order = np.argsort(texts, kind="stable")
    is_relabelled = (texts[order[1:]] == texts[order[:-1]]) & (labels[order[1:]] != labels[order[:-1]])
    relabelled = [row for row in np.sort(order[1:][is_relabelled]) if rows.texts[0][row] and any(rows.labels[row])]
    if len(relabelled) > max(1, _MOST_RELABELLED * len(rows)):
        problem = f"an earlier row has the same text and another label ({counted(len(relabelled), 'row')})"
        fix = (
            "If several labels apply to a text, list them in one row, as in `billing,login`. If another column tells "
            "the rows apart, add it to --data.text-columns"
        )
        log.warning("%s: %s. %s.", rows.location(relabelled[0]), problem, fix)


def warn_of_odd_rows(rows: Rows, problem: Problem, column_names: Sequence[str]) -> None:
    if not rows.texts:
        return
    _warn_of_a_total(rows)
    if problem == "single_label" and len(rows.label_columns) == 1:
        if USUAL_NAMES.isdisjoint(map(name_key, column_names)):  # or else the header has been found
            _warn_of_a_header(rows)
        _warn_of_a_row_for_each_label(rows)

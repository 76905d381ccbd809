"""Rows that read as examples, but may be something else: a title, column names, or one of a text's several labels."""

from __future__ import annotations

from collections import Counter

import numpy as np

from pipetune.data_utils.readers.cells import filled_cells, word_count
from pipetune.data_utils.readers.spec import ReadSpec
from pipetune.data_utils.readers.table import Table
from pipetune.data_utils.schemas.binding import Columns
from pipetune.data_utils.schemas.rows import Rows
from pipetune.data_utils.schemas.usual_names import USUAL_NAMES, count_names
from pipetune.data_utils.sniffing.headers import SENTENCE_WORDS
from pipetune.utilities.wording import counted, listed

_FEWEST_ROWS = 10
_MOST_SINGLES = 3  # Where more classes than these have one row each, such a class is nothing odd.
_SAMPLED_ROWS = 100_000
_FEWEST_RELABELLED = 5
_MOST_RELABELLED = 0.05  # of the rows. Public data sets have a few such rows in a thousand


def doubt_titles(table: Table, columns: Columns) -> None:
    """Stops at a title of several cells, or at unusual column names, which would be the only row of their class."""
    spec = table.spec
    is_grid = spec.format in ("delimited", "workbook") and len(table.sample) >= _FEWEST_ROWS
    if not is_grid or len(columns.labels) != 1 or spec.is_given("omit_rows") or count_names(table.names, USUAL_NAMES):
        return
    column = columns.labels[0]
    labels = table.cells(column)
    counts = Counter(filter(None, labels))
    singles = {label for label, count in counts.items() if count == 1}
    singles_are_rare = len(singles) <= min(_MOST_SINGLES, len(counts) - 2)
    has_sentences = table.profile(columns.texts[0]).words >= SENTENCE_WORDS
    is_wordiest = word_count(labels[0]) > max(map(word_count, labels[1:]))
    may_open_with_title = not (table.has_header or spec.is_given("header")) and (singles_are_rare or is_wordiest)
    for position, ((number, cells), label) in enumerate(zip(table.sample, labels)):
        if label not in singles:
            continue
        is_terse = has_sentences and all(word_count(cells[text]) < SENTENCE_WORDS for text in columns.texts)
        is_odd = (position == 0 and may_open_with_title) or (is_terse and singles_are_rare and word_count(label))
        if is_odd and not any(row[0] != number and row[1][column].strip() == label for row in table.look_ahead()):
            omitted = spec.omit_rows or []
            spec.doubt(
                f"{table.origin.at(number)}: {listed(filled_cells(cells), 4)} would be the only example of its class",
                {
                    "If it is a title, or the columns' names": {"omit_rows": [*omitted, number]},
                    "If it is an example": {"omit_rows": omitted},
                },
            )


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
    is_relabelled = (texts[order[1:]] == texts[order[:-1]]) & (labels[order[1:]] != labels[order[:-1]])
    relabelled = [row for row in np.sort(order[1:][is_relabelled]) if rows.texts[0][row] and any(rows.labels[row])]
    if len(relabelled) >= _FEWEST_RELABELLED and len(relabelled) > _MOST_RELABELLED * len(rows):
        spec.doubt(
            f"{rows.location(relabelled[0])}: an earlier row has the same text and another label "
            f"({counted(len(relabelled), 'row')}). If another column tells them apart, add it to --data.text-columns",
            {
                "If all of a text's labels apply to it": {"repeated_texts": "merge"},
                "If each row is an example of one class": {"repeated_texts": "keep"},
            },
        )

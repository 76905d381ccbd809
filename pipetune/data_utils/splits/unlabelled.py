"""A run's texts without labels: those of `data.unlabelled_file`, and the training rows whose label is empty."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from typing import Iterable, Iterator, Sequence

import numpy as np

from pipetune.data_utils.readers.cells import name_key
from pipetune.data_utils.row_keys import NO_KEYS, all_keys, text_keys
from pipetune.data_utils.schemas.rows import Rows, Split
from pipetune.data_utils.schemas.schema import CLASSIFICATION, Request
from pipetune.data_utils.schemas.usual_names import SUGGESTION
from pipetune.data_utils.sniffing.reading import Reading
from pipetune.data_utils.splits.kept_columns import KeptColumns
from pipetune.data_utils.splits.streaming import row_chunks, text_titles
from pipetune.options.training import Options
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import counted
from pipetune.utilities.writing import from_text_cell

log = logging.getLogger(__name__)

_MOST_ROWS = 20_000
_MOST_ROWS_FOR_A_TEACHER = 100_000
_CHUNK_ROWS = 2048


@dataclass(frozen=True)
class Unlabelled:
    """Distinct texts that have no label anywhere in the run. Their order is random, so the first few are a sample."""

    rows: Split  # `kept` has the columns of the input
    label_column: str  # what the run's files call it


def row_limit(options: Options) -> int:
    """Returns how many unlabelled rows the run may use."""
    if options.data.max_unlabelled_rows is not None:
        return options.data.max_unlabelled_rows
    return _MOST_ROWS_FOR_A_TEACHER if options.teacher else _MOST_ROWS


class _Sample:
    """Keeps the rows with the lowest hashes. That is a random sample, in memory that does not grow with the input."""

    def __init__(self, limit: int, barred: np.ndarray, titles: Sequence[str]) -> None:
        self._limit = limit
        self._barred = set(barred.tolist())
        self._titles = titles
        self._kept: dict[int, tuple[list[str], dict[str, str]]] = {}  # by hash: the texts, and all the cells
        self._highest_key = np.iinfo(np.uint64).max
        self.sources: dict[str, None] = {}
        self.offered = 0
        self.is_partial = False

    def add(self, rows: Rows, is_wanted: np.ndarray) -> None:
        is_wanted = is_wanted & ~rows.empty_texts().all(axis=0)
        if not is_wanted.any():
            return
        self.offered += int(is_wanted.sum())
        self.sources[rows.source] = None
        keys = rows.as_split(None).keys
        for row in np.flatnonzero(is_wanted & (keys.texts <= self._highest_key)).tolist():
            key = int(keys.texts[row])
            if key in self._barred or int(keys.groups[row]) in self._barred:
                continue
            texts = [column[row] for column in rows.texts]
            cells = rows.input_cells.get(row) or dict(zip(self._titles, texts))
            self._kept.setdefault(key, (texts, cells))
            if len(self._kept) >= 2 * self._limit:
                self._trim()

    def _trim(self) -> None:
        keys = sorted(self._kept)
        if len(keys) > self._limit:
            self.is_partial = True
            self._highest_key = keys[self._limit - 1]
        self._kept = {key: self._kept[key] for key in keys[: self._limit]}

    def as_split(self, omitted_titles: Sequence[str]) -> Split:
        self._trim()
        texts = [row_texts for row_texts, _ in self._kept.values()]
        inputs = [cells for _, cells in self._kept.values()]
        omitted = set(map(name_key, omitted_titles))
        all_titles = dict.fromkeys(title for cells in inputs for title in cells)
        titles = [title for title in all_titles if name_key(title) not in omitted]
        kept = {title: [cells.get(title, "") for cells in inputs] for title in titles}
        ids = list(map(str, range(len(texts))))
        return Split(", ".join(self.sources), ids, [list(column) for column in zip(*texts)], None, kept=kept)


def _barred_keys(phases: Sequence[Split], held_out: Iterable[Split]) -> np.ndarray:
    """Returns the keys of the texts that have a label, and of the groups that are scored."""
    scored = [split.labelled() for split in held_out if split.targets is not None]
    keys = [NO_KEYS, all_keys(split.keys for split in scored)]
    for split in [*phases, *scored]:
        keys.append(split.keys.texts)
        # A to_label.csv that has lost its suggestions is read as any file is, with the apostrophes that it was given.
        keys.append(text_keys(*(list(map(from_text_cell, column)) for column in split.texts)))
    return np.concatenate(keys)


def _file_chunks(options: Options, reading: Reading) -> Iterator[Rows]:
    """The options that name columns describe the first file. This one may have other columns, or be plain lines."""
    request = Request(CLASSIFICATION, "ignored", "unlabelled", group_column=options.data.group_column)
    overrides: dict[str, list[str]] = {"label_column": []}
    if reading.specs:
        overrides["text_columns"] = []
    return row_chunks(options.data.unlabelled_file, reading, request, KeptColumns(), _CHUNK_ROWS, **overrides)


def _label_title(options: Options, reading: Reading) -> str:
    titles = reading.column_names("label_column") or options.data.label_column
    return titles[0] if len(titles) == 1 and not titles[0].isdigit() else "label"


def read_unlabelled(
    options: Options,
    reading: Reading,
    training_rows: Sequence[tuple[Rows, np.ndarray]],
    phases: Sequence[Split],
    held_out: Iterable[Split],
) -> Unlabelled | None:
    """Returns a sample of the unlabelled texts, if there are any.

    `training_rows` are the rows of each training file, with a mask of those that have no label.
    """
    limit = row_limit(options)
    if not limit or not (options.data.unlabelled_file or any(mask.any() for _, mask in training_rows)):
        return None
    sample = _Sample(limit, _barred_keys(phases, held_out), text_titles(reading))
    if options.data.unlabelled_file:
        for rows in _file_chunks(options, reading):
            if rows.tokens is not None:
                raise UserError(f"{rows.source} holds token ids. Give --data.unlabelled-file a file of texts.")
            sample.add(rows, np.ones(len(rows), bool))
        if not sample.offered:
            names = ", ".join(options.data.unlabelled_file)
            raise UserError(f"{names} has no texts. Export it again, or leave --data.unlabelled-file out.")
    for rows, is_unlabelled in training_rows:
        sample.add(rows, is_unlabelled)

    label_column = _label_title(options, reading)
    split = sample.as_split([label_column, SUGGESTION])
    if options.data.group_column:  # which every training file must have
        split.kept.setdefault(options.data.group_column, [""] * len(split))
    _log_use(sample, len(split))
    return Unlabelled(split, label_column) if len(split) else None


def _log_use(sample: _Sample, used: int) -> None:
    offered = counted(sample.offered, "unlabelled row")
    if sample.is_partial:
        log.info("Of %s, a random %s are used (--data.max-unlabelled-rows).", offered, f"{used:,}")
    elif used < sample.offered:
        reason = "The others are repeats, have a label elsewhere, or belong to a group that is scored"
        log.info("Of %s, %s are used. %s.", offered, f"{used:,}", reason)
    elif used:
        log.info("Using %s.", offered)

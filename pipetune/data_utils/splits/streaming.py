"""Reads the files of a split a chunk at a time, so that all the files of a run use the same columns as the first."""

from __future__ import annotations

import logging
from array import array
from dataclasses import replace
from functools import partial
from typing import Callable, Iterator, Mapping, Sequence

from pipetune.data_utils.formats.labelling_tools import accepted_rows, one_row_a_task
from pipetune.data_utils.formats.opening import open_table, source_format
from pipetune.data_utils.labels.columns import (
    Columns,
    ColumnSpec,
    choose_columns,
    describe_columns,
    matching_columns,
    unique_title,
)
from pipetune.data_utils.labels.spaces import columns_named_after, label_columns_differ, model_label_format
from pipetune.data_utils.labels.targets import RowWarnings, TargetEncoder, keep_all_rows, keep_complete_rows
from pipetune.data_utils.labels.usual_names import LABEL_TIERS
from pipetune.data_utils.reading import ColumnChoice, Reading
from pipetune.data_utils.splits.dataset import LabelCells, LabelSpace, Rows, Split
from pipetune.data_utils.splits.kept_columns import KeptColumns
from pipetune.data_utils.tables.limits import MAX_CELL_CHARACTERS, oversized_cell
from pipetune.data_utils.tables.table import Row, Table, name_key, normalize_column
from pipetune.data_utils.tfrecords import tfrecord_chunks
from pipetune.data_utils.tokens.chunking import bounded_chunks
from pipetune.options.training import FileFormatOptions
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import listed

log = logging.getLogger(__name__)

_CHUNK_ROWS = 512  # few enough to be gone before Python's collector has looked through them twice


def _has_same_layout(table: Table, first: Table, columns: Columns) -> bool:
    """Whether a column's number means the same in both. Without names, the texts must at least be where they were."""
    if table.has_header:
        return first.has_header and table.names == first.names
    return len(table.names) == len(first.names) and all(
        table.profile(column).words > 1 or first.profile(column).words <= 1 for column in columns.texts
    )


def _row_chunks(
    table: Table, columns: Columns, kept: Mapping[str, int], rows: Iterator[Row], first_index: int, chunk_rows: int
) -> Iterator[Rows]:
    """`first_index` is the id of the first row, if no column holds ids."""
    for chunk in bounded_chunks(rows, chunk_rows, lambda row: sum(map(len, row[1]))):
        numbers = array("q", [number for number, _ in chunk])
        cells = {i: normalize_column([row[i] for _, row in chunk]) for i in (*columns.texts, *columns.labels)}
        # Ids keep their very characters, so that predictions can be joined to the file again.
        indices = range(first_index, first_index + len(chunk))
        ids = list(map(str, indices)) if columns.id is None else [row[columns.id].strip() for _, row in chunk]
        for column in (ids, *cells.values()):
            longest = max(column, key=len)
            if len(longest) > MAX_CELL_CHARACTERS:
                raise oversized_cell(table.origin.at(numbers[column.index(longest)]))
        # Equal labels share one tuple, which saves a hundred bytes a row.
        shared: dict[LabelCells, LabelCells] = {}
        labels = list(zip(*(cells[column] for column in columns.labels)))
        labels = list(map(shared.setdefault, labels, labels))
        texts, titles = [cells[column] for column in columns.texts], [table.title(column) for column in columns.labels]
        kept_cells = {title: [row[column] for _, row in chunk] for title, column in kept.items()}
        groups = [] if columns.group is None else [row[columns.group] for _, row in chunk]
        labels = labels or [()] * len(chunk)
        yield Rows(ids, texts, labels, titles, numbers, [table.origin], kept=kept_cells, groups=groups)
        first_index += len(chunk)


class SplitReader:
    """Remembers the columns of the first table that it reads, and looks for them in every later one."""

    def __init__(
        self,
        options: FileFormatOptions,
        usual_names: Sequence[str] = (),
        trained: Reading | None = None,
        keep_columns: Sequence[str] = (),
    ) -> None:
        """`trained` is how the model that is to be applied had its own data read."""
        self._options, self.trained = options, trained or Reading()
        self._usual_names = [*usual_names, *self.trained.column_names]
        self._first: tuple[Table, Columns] | None = None
        self._descriptions: set[str] = set()
        self.reading = Reading.begun_with(options)
        self.found_id_column = False
        self.kept = KeptColumns(keep_columns)

    def _like_first_file(self, table: Table, spec: ColumnSpec) -> ColumnSpec:
        if self._first is None:
            return self.trained.preferring(table, spec)
        first, columns = self._first
        by_number = _has_same_layout(table, first, columns)

        def names_here(chosen: list[int]) -> list[str]:
            names = [unique_title(first, column) if by_number else first.names[column] for column in chosen]
            return names if all(name and matching_columns(table, name) for name in names) else []

        texts, labels = names_here(columns.texts), names_here(columns.labels)
        # The options describe the training file. A test file often has other columns, which shifts their numbers.
        is_test = spec.labels == "optional"
        keeps_given_texts = spec.overrides_texts or not (texts or is_test)
        keeps_given_labels = not labels and not (is_test and any(map(str.isdigit, spec.given_labels)))
        return replace(
            spec,
            given_texts=spec.given_texts if keeps_given_texts else (),
            given_labels=spec.given_labels if keeps_given_labels else (),
            preferred_texts=texts,
            preferred_labels=labels,
            given_id=self.trained.preferring(table, spec).given_id,
            text_count=len(columns.texts),
            unused_names={name_key(name) for name in first.names if name},
        )

    def _report(self, table: Table, columns: Columns) -> None:
        description = describe_columns(table, columns)
        if description not in self._descriptions:
            self._descriptions.add(description)
            log.info("%s: %s.", table.origin.name, description)
        origin, there = "the training file", [] if self._options.label_column else self.trained.label_names
        if self._first:
            first, first_columns = self._first
            origin, there = first.origin.name, [first.title(n) for n in first_columns.labels if first.has_header]
        here = [table.title(n) for n in columns.labels if table.has_header]
        if here and there and set(map(name_key, here)) != set(map(name_key, there)):
            problem = f"has its labels in {listed(here)}, unlike {origin} ({listed(there)})"
            log.warning("%s %s. If those are not the same, set --data.label-column.", table.origin.name, problem)

    def _opener(self, path: str, spec: ColumnSpec) -> tuple[FileFormatOptions, Callable[[FileFormatOptions], Table]]:
        names = [*self._usual_names, *spec.given_texts, *spec.preferred_texts, *spec.preferred_labels]
        given = self._options.model_copy(update={"encoding": self.trained.encoding_for(path, self._options.encoding)})
        needs_labels = spec.labels == "required"
        return given, partial(open_table, path, likely_names=names, needs_labels=needs_labels, split=spec.split)

    def is_like_training_table(self, path: str, spec: ColumnSpec) -> bool:
        return self.trained.open_alike(path, *self._opener(path, spec)) is not None

    def _table_chunks(self, path: str, spec: ColumnSpec, first_index: int, chunk_rows: int) -> Iterator[Rows]:
        given, open_with = self._opener(path, spec)
        table = (self.trained.format_options and self.trained.open_alike(path, given, open_with)) or open_with(given)
        id_column = self._options.id_column
        if id_column and matching_columns(table, id_column):
            self.found_id_column = True
            spec = replace(spec, given_id=id_column)
        columns = choose_columns(table, self._like_first_file(table, spec))
        self._report(table, columns)
        if self._first is None:
            self._first = table, columns
            self._usual_names += table.names
        self.reading.add(ColumnChoice.of(path, table, columns))
        rows = accepted_rows(table, columns.labels, keeps_all=spec.labels != "required")
        if spec.label_tiers == LABEL_TIERS:  # several target texts for one source may all be right
            rows = one_row_a_task(table, columns, rows)
        return _row_chunks(table, columns, self.kept.find(table), rows, first_index, chunk_rows)

    def chunks(self, paths: Sequence[str], spec: ColumnSpec, chunk_rows: int = _CHUNK_ROWS) -> Iterator[Rows]:
        are_tokenised = [source_format(path) == "tfrecord" for path in paths]
        if len(set(are_tokenised)) > 1:
            raise UserError(f"{listed(paths)} mix TFRecords with tables. Give one split files of one kind.")
        count = 0
        for path, is_tokenised in zip(paths, are_tokenised):
            if is_tokenised and spec.given_group:
                raise UserError(f"{path} is a TFRecord file, which has no columns. Leave --data.group-column out.")
            if is_tokenised:
                chunks = tfrecord_chunks(path, count, chunk_rows)
            else:
                chunks = self._table_chunks(path, spec, count, chunk_rows)
            for rows in chunks:
                if spec.labels == "required" and not rows.label_columns:
                    raise UserError(f"{rows.location(0)} has no label_ids. Only a test file may lack labels.")
                count += len(rows)
                yield rows
        if not count:
            raise UserError(f"{', '.join(paths)} has no examples. Export it again, or name another file.")

    def read(self, paths: Sequence[str], spec: ColumnSpec) -> Rows:
        chunks = list(self.chunks(paths, spec))
        labelled = [rows for rows in chunks if rows.label_columns]
        for rows in labelled:
            first, names = labelled[0].label_columns, rows.label_columns
            if max(len(first), len(names)) > 1 and list(map(name_key, first)) != list(map(name_key, names)):
                raise label_columns_differ(labelled[0], rows)
        return Rows.concatenate(chunks)


def stream_split(
    paths: Sequence[str],
    file_options: FileFormatOptions,
    *,
    trained: Reading | None = None,
    text_count: int | None = None,
    labels: LabelSpace | None = None,
    keep_columns: Sequence[str] = (),
    chunk_rows: int = 2048,
) -> Iterator[Split]:
    """The rows of the files in order, in memory that does not grow with them.

    Without `labels` every row is kept and has no target. With them, the file's labels are matched by name, and rows
    that lack a text or a label are left out with a warning.
    """
    spec = ColumnSpec(
        "ignored" if labels is None else "required",
        given_texts=file_options.text_columns,
        given_labels=file_options.label_column,
        given_id=file_options.id_column,
        preferred_labels=columns_named_after(labels),
        text_count=text_count,
        class_names=frozenset(labels.names if labels else ()),
    )
    warnings = RowWarnings()
    encoder = TargetEncoder(labels) if labels else None
    reader, count = SplitReader(file_options, trained=trained, keep_columns=keep_columns), 0
    separator = file_options.label_separator or reader.trained.options.get("label_separator")
    marks = reader.trained.options.get("no_label") if file_options.no_label is None else file_options.no_label
    for rows in reader.chunks(paths, spec, chunk_rows):
        if labels is None or encoder is None:
            split = keep_all_rows(rows, None, warnings)
        else:
            if 1 < len(rows.label_columns) < len(labels.names):
                raise UserError(
                    f"{rows.source} has the label columns {listed(rows.label_columns)}, but the model's labels are "
                    f"{listed(labels.names, 20)}. Add a column for each, or set --data.label-column."
                )
            # The first cell that lists several labels may come late.
            encoder.label_format = model_label_format(labels, rows, separator, marks)
            marks = list(encoder.label_format.marks) or marks
            split = keep_complete_rows(rows, encoder, warnings)
        reader.kept.check([split])
        count += len(split)
        if len(split):
            yield split
    warnings.report()
    if not count:
        raise UserError(f"{', '.join(paths)}: no row has both a text and a label. Check --data.label-column.")

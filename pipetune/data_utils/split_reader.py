"""Reads the files of a run so that all of them use the same columns as the first."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Iterator, Sequence

from pipetune.data_utils.labels.columns import Columns, Request, choose_columns, describe_columns, has_column
from pipetune.data_utils.labels.rows import Rows, table_chunks
from pipetune.data_utils.tables.column_names import name_key
from pipetune.data_utils.tables.formats import format_of, open_table
from pipetune.data_utils.tables.table import Table
from pipetune.data_utils.tfrecords import tfrecord_chunks
from pipetune.options.training import FileFormatOptions
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import listed

logger = logging.getLogger(__name__)

_CHUNK_ROWS = 8192


def _has_same_layout(table: Table, first: Table, columns: Columns) -> bool:
    """Whether a column's number means the same in both. Without names, the texts must at least be where they were."""
    if table.has_header:
        return first.has_header and table.names == first.names
    return len(table.names) == len(first.names) and all(
        table.profile(column).words > 1 or first.profile(column).words <= 1 for column in columns.texts
    )


class SplitReader:
    """Remembers the columns of the first table that it reads, and looks for them in every later one."""

    def __init__(self, options: FileFormatOptions, usual_names: Sequence[str] = ()) -> None:
        self._options, self._usual_names = options, usual_names
        self._first: tuple[Table, Columns] | None = None
        self._descriptions: set[str] = set()
        self.has_met_id_column = False

    @property
    def text_columns(self) -> list[str]:
        """The names of the first file's text columns, if it has names."""
        names = [self._first[0].names[column] for column in self._first[1].texts] if self._first else []
        return names if all(names) else []

    def _like_first_file(self, table: Table, request: Request) -> Request:
        if self._first is None:
            return request
        first, columns = self._first
        if _has_same_layout(table, first, columns):
            texts, labels = ([str(column + 1) for column in chosen] for chosen in (columns.texts, columns.labels))
        else:
            texts, labels = ([first.names[column] for column in chosen] for chosen in (columns.texts, columns.labels))
        texts, labels = (
            names if all(name and has_column(table, name) for name in names) else [] for names in (texts, labels)
        )
        # The options describe the training file. A test file often has other columns, which shifts their numbers.
        is_test = request.labels == "optional"
        keeps_given_texts = request.has_own_texts or not (texts or is_test)
        keeps_given_labels = not labels and not (is_test and any(map(str.isdigit, request.given_labels)))
        return replace(
            request,
            given_texts=request.given_texts if keeps_given_texts else (),
            given_labels=request.given_labels if keeps_given_labels else (),
            preferred_texts=texts,
            preferred_labels=labels,
            text_count=len(columns.texts),
        )

    def _report(self, table: Table, columns: Columns) -> None:
        description = describe_columns(table, columns)
        if description not in self._descriptions:
            self._descriptions.add(description)
            logger.info("%s: %s.", table.origin.name, description)
        if self._first is None or not (table.has_header and self._first[0].has_header):
            return
        first, first_columns = self._first
        here, there = [table.title(n) for n in columns.labels], [first.title(n) for n in first_columns.labels]
        if here and there and set(map(name_key, here)) != set(map(name_key, there)):
            logger.warning(
                "%s has its labels in %s, unlike %s (%s). If those are not the same, set --data.label-column.",
                *(table.origin.name, listed(here), first.origin.name, listed(there)),
            )

    def _table_chunks(self, path: str, request: Request, first_index: int, chunk_rows: int) -> Iterator[Rows]:
        likely_names = [*self._usual_names, *request.given_texts, *request.preferred_texts, *request.preferred_labels]
        likely_names += self._first[0].names if self._first else []
        table = open_table(path, self._options, likely_names, needs_labels=request.labels == "required")
        id_column = self._options.id_column
        if id_column and has_column(table, id_column):
            self.has_met_id_column = True
            request = replace(request, given_id=id_column)
        columns = choose_columns(table, self._like_first_file(table, request))
        self._report(table, columns)
        self._first = self._first or (table, columns)
        return table_chunks(table, columns, first_index, chunk_rows)

    def chunks(self, paths: Sequence[str], request: Request, chunk_rows: int = _CHUNK_ROWS) -> Iterator[Rows]:
        are_tokenised = [format_of(path) == "tfrecord" for path in paths]
        if len(set(are_tokenised)) > 1:
            raise UserError(f"{listed(paths)} mix TFRecords with tables. Give one split files of one kind.")
        count = 0
        for path, is_tokenised in zip(paths, are_tokenised):
            if is_tokenised:
                chunks = tfrecord_chunks(path, count, chunk_rows)
            else:
                chunks = self._table_chunks(path, request, count, chunk_rows)
            for rows in chunks:
                if request.labels == "required" and not rows.label_columns:
                    raise UserError(f"{rows.place(0)} has no label_ids. Only a test file may lack labels.")
                count += len(rows)
                yield rows
        if not count:
            raise UserError(f"{', '.join(paths)} has no examples. Export it again, or name another file.")

    def read(self, paths: Sequence[str], request: Request) -> Rows:
        chunks = list(self.chunks(paths, request))
        labelled = [rows for rows in chunks if rows.label_columns]
        for rows in labelled:
            first, own = labelled[0].label_columns, rows.label_columns
            if max(len(first), len(own)) > 1 and list(map(name_key, first)) != list(map(name_key, own)):
                raise UserError(
                    f"{labelled[0].source} has its labels in {listed(first)}, but {rows.source} in {listed(own)}. "
                    "Name the columns that both have with --data.label-column."
                )
        return Rows.concatenate(chunks)

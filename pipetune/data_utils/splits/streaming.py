"""The rows of a split's files, a chunk at a time."""

from __future__ import annotations

import logging
from itertools import islice
from operator import length_hint
from typing import Any, Iterator, Mapping, Sequence

from pipetune.data_utils.readers.cells import cell_text, name_key
from pipetune.data_utils.readers.table import Row, Table
from pipetune.data_utils.schemas.binding import Columns, bind
from pipetune.data_utils.schemas.rows import LabelSpace, Rows, Split
from pipetune.data_utils.schemas.schema import CLASSIFICATION, Request
from pipetune.data_utils.schemas.targets import RowWarnings, TargetEncoder, keep_all_rows, keep_complete_rows
from pipetune.data_utils.schemas.tfrecords import tfrecord_chunks
from pipetune.data_utils.schemas.usual_names import SUGGESTION
from pipetune.data_utils.sniffing.formats import container_of
from pipetune.data_utils.sniffing.label_spaces import columns_named_after, label_columns_differ, model_label_format
from pipetune.data_utils.sniffing.missing_labels import may_mean_no_label
from pipetune.data_utils.sniffing.reading import Reading
from pipetune.data_utils.splits.kept_columns import KeptColumns
from pipetune.data_utils.tokens.chunking import bounded_chunks
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import listed
from pipetune.utilities.writing import from_text_cell

log = logging.getLogger(__name__)

_CHUNK_ROWS = 512  # few enough to be gone before Python's collector has looked through them twice


def _chunks(rows: Iterator[Row], most_rows: int | None) -> Iterator[list[Row]]:
    if most_rows:
        return bounded_chunks(rows, most_rows, lambda row: sum(map(length_hint, row[1])))
    return iter(lambda: list(islice(rows, _CHUNK_ROWS)), [])


def text_titles(reading: Reading) -> list[str]:
    """Returns the names of the first file's text columns, or usual ones if to_label.csv cannot have those."""
    titles = reading.column_names("text_columns")
    return titles if titles and SUGGESTION not in map(name_key, titles) else ["text", "text_pair"]


def _input_titles(table: Table, columns: Columns, reading: Reading) -> dict[int, str]:
    """Returns a title for each column but the labels. The texts get the first file's, so that files can be joined."""
    titles = {column: table.title(column) for column in table.columns if column not in columns.labels}
    titles = {column: f"column_{title}" if title.isdigit() else title for column, title in titles.items()}
    of_texts = dict(zip(columns.texts, text_titles(reading)))
    renamed = {column: f"{title}_2" for column, title in titles.items() if title in of_texts.values()}
    return {**titles, **renamed, **of_texts}


def _note_input_cells(rows: Rows, chunk: Sequence[Row], titles: Mapping[int, str]) -> None:
    """Keeps the whole of each row that may have no label, for to_label.csv."""
    lacking = {cells for cells in set(rows.labels) if all(map(may_mean_no_label, cells))}
    for row, (_, values) in enumerate(chunk if lacking else ()):
        if rows.labels[row] in lacking:
            rows.input_cells[row] = {title: cell_text(values[column]) for column, title in titles.items()}


def _restore_texts(rows: Rows) -> None:
    """Takes off the apostrophes that keep a spreadsheet from running the texts of a to_label.csv, such as `@bob hi`."""
    rows.texts = [list(map(from_text_cell, column)) for column in rows.texts]
    rows.groups = list(map(from_text_cell, rows.groups))


def row_chunks(
    paths: Sequence[str],
    reading: Reading,
    request: Request,
    kept: KeptColumns,
    chunk_rows: int | None = None,
    **options: Any,
) -> Iterator[Rows]:
    """Yields the rows of the files in order. `options` are reading options for these files alone.

    With `chunk_rows`, a chunk's memory is bounded too, for a caller that does not keep the rows.
    """
    are_tokenised = {container_of(path) == "tfrecord" for path in paths}
    if len(are_tokenised) > 1:
        raise UserError(f"{listed(paths)} mix TFRecords with tables. Give one split files of one kind.")
    if True in are_tokenised and request.group_column:
        raise UserError(f"{paths[0]} is a TFRecord file, which has no columns. Leave --data.group-column out.")
    count = 0
    for path in paths:
        if True in are_tokenised:
            for rows in tfrecord_chunks(path, count, chunk_rows or _CHUNK_ROWS):
                if request.labels == "required" and not rows.label_columns:
                    raise UserError(f"{rows.location(0)} has no label_ids. Only a test file may lack labels.")
                count += len(rows)
                yield rows
            continue
        table = reading.open(path, request, **options)
        columns, bound = bind(table, request)
        kept_columns = kept.find(table)
        for chunk in _chunks(bound, chunk_rows):
            rows = Rows.of(table, columns, chunk, kept_columns, count)
            if request.schema is CLASSIFICATION and request.split in ("train", "unlabelled"):
                _note_input_cells(rows, chunk, _input_titles(table, columns, reading))
            if request.schema is CLASSIFICATION and table.find(SUGGESTION):
                _restore_texts(rows)
            yield rows
            count += len(chunk)
    if not count:
        raise UserError(f"{', '.join(paths)} has no examples. Export it again, or name another file.")


def read_rows(paths: Sequence[str], reading: Reading, request: Request, kept: KeptColumns, **options: Any) -> Rows:
    chunks = list(row_chunks(paths, reading, request, kept, **options))
    labelled = [rows for rows in chunks if rows.label_columns]
    for rows in labelled:
        first_names = list(map(name_key, labelled[0].label_columns))
        names = list(map(name_key, rows.label_columns))
        if max(len(first_names), len(names)) > 1 and names != first_names:
            raise label_columns_differ(labelled[0], rows)
    return Rows.concatenate(chunks)


def stream_split(
    paths: Sequence[str],
    reading: Reading,
    *,
    text_count: int | None = None,
    labels: LabelSpace | None = None,
    keep_columns: Sequence[str] = (),
    chunk_rows: int = 2048,
) -> Iterator[Split]:
    """Yields the rows that `predict` or `evaluate` reads, in memory that does not grow with them.

    Without `labels` every row is kept and has no target. With them, the file's labels are matched by name, and rows
    that lack a text or a label are left out with a warning.
    """
    request = Request(
        CLASSIFICATION,
        "required" if labels else "ignored",
        text_count=text_count,
        class_names=frozenset(labels.names if labels else ()),
        output_names=columns_named_after(labels),
    )
    warnings = RowWarnings()
    kept = KeptColumns(keep_columns)
    encoder = TargetEncoder(labels) if labels else None
    missing_values = [value for trained in reading.stored[:1] for value in trained.no_label or ()]
    count = 0
    for rows in row_chunks(paths, reading, request, kept, chunk_rows):
        if labels is None or encoder is None:
            split = keep_all_rows(rows, None, warnings)
        else:
            if 1 < len(rows.label_columns) < len(labels.names):
                raise UserError(
                    f"{rows.source} has the label columns {listed(rows.label_columns)}, but the model's labels are "
                    f"{listed(labels.names, 20)}. Add a column for each, or set --data.label-column."
                )
            # The first cell that lists several labels may come late.
            spec = reading.specs[-1] if reading.specs else reading.label_spec()
            encoder.label_format = model_label_format(labels, rows, spec, missing_values)
            missing_values = list(encoder.label_format.missing_values)
            split = keep_complete_rows(rows, encoder, warnings)
        kept.check([split])
        count += len(split)
        if len(split):
            yield split
    warnings.report()
    if not count:
        raise UserError(f"{', '.join(paths)}: no row has both a text and a label. Check --data.label-column.")

"""Rows for `predict` and `evaluate`, a chunk at a time."""

from __future__ import annotations

from typing import Iterator, Sequence

from pipetune.data_utils.dataset import LabelSpace, Split
from pipetune.data_utils.labels.columns import Request
from pipetune.data_utils.labels.problems import LabelForm
from pipetune.data_utils.labels.spaces import model_label_form
from pipetune.data_utils.labels.targets import Omissions, TargetEncoder, complete_rows, every_row
from pipetune.data_utils.split_reader import SplitReader
from pipetune.options.training import FileFormatOptions
from pipetune.utilities.errors import UserError
from pipetune.utilities.wording import listed


def stream_split(
    paths: Sequence[str],
    file_options: FileFormatOptions,
    *,
    trained_columns: Sequence[str] = (),
    text_count: int | None = None,
    labels: LabelSpace | None = None,
    chunk_rows: int = 2048,
) -> Iterator[Split]:
    """The rows of the files in order, in memory that does not grow with them.

    Without `labels` every row is kept and has no target. With them, the file's labels are matched by name, and rows
    that lack a text or a label are left out with a warning.
    """
    request = Request(
        "ignored" if labels is None else "required",
        given_texts=file_options.text_columns,
        given_labels=file_options.label_column,
        given_id=file_options.id_column,
        preferred_texts=trained_columns,
        preferred_labels=_label_columns(labels),
        text_count=text_count,
    )
    omissions = Omissions()
    encoder = TargetEncoder(labels, LabelForm(labels.problem)) if labels else None
    count = 0
    for rows in SplitReader(file_options).chunks(paths, request, chunk_rows):
        if labels is None or encoder is None:
            split = every_row(rows, None, omissions)
        else:
            if 1 < len(rows.label_columns) < len(labels.names):
                raise UserError(
                    f"{rows.source} has the label columns {listed(rows.label_columns)}, but the model's labels are "
                    f"{listed(labels.names, 20)}. Add a column for each, or set --data.label-column."
                )
            # The first cell that lists several labels may come late.
            encoder.form = model_label_form(labels, rows, file_options.label_separator)
            split = complete_rows(rows, encoder, omissions)
        count += len(split)
        if len(split):
            yield split
    omissions.report()
    if not count:
        raise UserError(f"{', '.join(paths)}: no row has both a text and a label. Check --data.label-column.")


def _label_columns(labels: LabelSpace | None) -> Sequence[str]:
    """The columns that a model's outputs may be named after. Numbers would be taken for positions."""
    if labels is None or labels.problem == "single_label" or any(name.isdigit() for name in labels.names):
        return ()
    return labels.names

"""Predictions as rows of a table, and as the submission files of GLUE and of competitions."""

from __future__ import annotations

import csv
from pathlib import Path
from typing import Any, Iterator, Sequence

import numpy as np

from pipetune.data_utils import glue
from pipetune.data_utils.dataset import LabelSpace
from pipetune.data_utils.tables.formats import read_table
from pipetune.tasks.classification import metrics
from pipetune.tasks.classification.labels import positive_class
from pipetune.utilities.errors import UserError
from pipetune.utilities.writing import as_text_cell, whole_file


def decode_targets(labels: LabelSpace, targets: np.ndarray) -> list[Any]:
    """A class name, a list of label names or a number for each row."""
    if labels.problem == "regression":
        return [float(f"{value:.7g}") for value in targets]
    if labels.problem == "multi_label":
        return [[labels.names[index] for index in np.flatnonzero(row)] for row in targets]
    return [labels.names[index] for index in targets]


def prediction_rows(labels: LabelSpace, ids: Sequence[str], logits: np.ndarray) -> Iterator[dict[str, Any]]:
    columns = [] if labels.problem == "regression" else [f"prob_{name}" for name in labels.names]
    predictions = decode_targets(labels, metrics.decisions(labels, logits))
    for row_id, prediction, probabilities in zip(ids, predictions, metrics.probabilities(labels, logits).tolist()):
        rounded = {name: float(f"{probability:.8g}") for name, probability in zip(columns, probabilities)}
        yield {"id": row_id, "prediction": prediction, **rounded}


def write_glue_submission(task_name: str, split: str, labels: LabelSpace, logits: np.ndarray, folder: Path) -> None:
    task = glue.TASKS[task_name]
    stem = task.folder + ({"test": "-m", "test_mismatched": "-mm"}[split] if task_name == "mnli" else "")
    if labels.problem == "regression":
        values = [f"{value:.3f}" for value in np.clip(logits[:, 0], 0, 5)]  # the server refuses others
    else:
        written = [task.written[task.names.index(name.casefold())] for name in labels.names]
        values = [written[index] for index in logits.argmax(1)]
    with whole_file(folder / f"{stem}.tsv") as stream:
        stream.write("index\tprediction\n" + "".join(f"{index}\t{value}\n" for index, value in enumerate(values)))


class Submission:
    """A template's ids, in its order, each with the test row of the same id. It is checked before training."""

    def __init__(self, template: str, labels: LabelSpace, test_ids: Sequence[str]) -> None:
        self._labels = labels
        self._columns, rows = read_table(template)
        self._ids = [row[0] for row in rows]
        row_of = {row_id: row for row, row_id in enumerate(test_ids)}
        if len(row_of) < len(test_ids):
            raise UserError(
                "data.submission_template is joined by id, but ids repeat in the test file. Make them unique."
            )
        missing = [row_id for row_id in self._ids if row_id not in row_of]
        if missing:
            raise UserError(
                f"{template} has {len(missing)} ids that the test file lacks, such as '{missing[0]}'. "
                "Name the test file's id column with --data.id-column, or use the matching template."
            )
        self._rows = [row_of[row_id] for row_id in self._ids]
        wanted = self._columns[1:]
        if wanted and all(name in labels.names for name in wanted) and labels.problem != "regression":
            self._outputs = [labels.names.index(name) for name in wanted]
        elif len(wanted) == 1 and labels.problem != "multi_label" and len(labels.names) <= 2:
            self._outputs = [positive_class(labels.names) if len(labels.names) == 2 else 0]
        else:
            raise UserError(
                f"After its id, {template} has the columns {', '.join(wanted) or '(none)'}. It needs one column per "
                f"class ({', '.join(labels.names[:10])}), or a single one for two classes or a regression."
            )

    def write(self, logits: np.ndarray, path: Path) -> None:
        values = logits if self._labels.problem == "regression" else metrics.probabilities(self._labels, logits)
        with whole_file(path) as stream:
            writer = csv.writer(stream, lineterminator="\n")
            writer.writerow(map(as_text_cell, self._columns))
            for row_id, row in zip(self._ids, values[self._rows][:, self._outputs]):
                writer.writerow([as_text_cell(row_id), *(f"{value:.8g}" for value in row)])

"""Predictions as rows of a table."""

from __future__ import annotations

from typing import Any, Iterator, Sequence

import numpy as np

from pipetune.data_utils.schemas.rows import LabelSpace
from pipetune.tasks.classification import metrics
from pipetune.tasks.truncation import TRUNCATED


def decode_targets(labels: LabelSpace, targets: np.ndarray) -> list[Any]:
    """A class name, a list of label names or a number for each row."""
    if labels.problem == "regression":
        # Seven digits hide float32's noise, but would change a large number.
        return [float(value) if abs(value) >= 1e6 else float(f"{value:.7g}") for value in targets]
    if labels.problem == "multi_label":
        return [[labels.names[index] for index in np.flatnonzero(row)] for row in targets]
    return [labels.names[index] for index in targets]


def prediction_rows(
    labels: LabelSpace, ids: Sequence[str], logits: np.ndarray, is_cut: np.ndarray
) -> Iterator[dict[str, Any]]:
    """Yields a row for each id. A regression has neither a confidence nor probabilities."""
    predictions = decode_targets(labels, metrics.decisions(labels, logits))
    columns = []
    numbers = np.zeros((len(logits), 0))
    if labels.problem != "regression":
        columns = ["confidence", *(f"prob_{name}" for name in labels.names)]
        numbers = np.column_stack([metrics.confidences(labels, logits), metrics.probabilities(labels, logits)])
    for row_id, prediction, values, truncated in zip(ids, predictions, numbers.tolist(), is_cut.tolist()):
        rounded = {name: float(f"{value:.8g}") for name, value in zip(columns, values)}
        yield {"id": row_id, "prediction": prediction, **rounded, TRUNCATED: truncated}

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
    columns = [] if labels.problem == "regression" else [f"prob_{name}" for name in labels.names]
    predictions = decode_targets(labels, metrics.decisions(labels, logits))
    by_row = zip(ids, predictions, metrics.probabilities(labels, logits).tolist(), is_cut.tolist())
    for row_id, prediction, probabilities, truncated in by_row:
        rounded = {name: float(f"{probability:.8g}") for name, probability in zip(columns, probabilities)}
        yield {"id": row_id, "prediction": prediction, **rounded, TRUNCATED: truncated}

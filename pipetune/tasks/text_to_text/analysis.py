"""Samples of what a model writes, and where it is furthest from the references."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from pipetune.data_utils.schemas.rows import Split
from pipetune.tasks.text_to_text import metrics
from pipetune.utilities.analysis import ErrorAnalysis, ReportTable
from pipetune.utilities.wording import shortened

_IN_TERMINAL, _IN_TABLES, _SHOWN_CHARACTERS = 3, 20, 600


def analyse(split: Split, predictions: Sequence[str]) -> ErrorAnalysis:
    sources, *references = split.texts

    def table(title: str, rows: Sequence[int], most: int, columns: dict[str, Sequence[str]]) -> ReportTable:
        lines = [[shortened(cells[row], most) for cells in columns.values()] for row in rows]
        return ReportTable(title, list(columns), lines)

    def spread(count: int) -> list[int]:
        return np.unique(np.linspace(0, len(split) - 1, count).astype(int)).tolist()

    columns = {"id": split.ids, "text": sources, **dict(zip(["reference"], references)), "prediction": predictions}
    analysis = ErrorAnalysis(
        samples=table("A few predictions", spread(_IN_TERMINAL), 55, {"text": sources, "prediction": predictions}),
        tables=[table("Samples", spread(_IN_TABLES), _SHOWN_CHARACTERS, columns)],
    )
    if not references:
        return analysis
    statistics = metrics.row_statistics(predictions, references[0])
    is_exact, predicted_words, reference_words, matched_words = statistics[:, :4].T
    overlap = matched_words / np.maximum(np.maximum(predicted_words, reference_words), 1)
    worst = [row for row in np.argsort(overlap, kind="stable").tolist() if not is_exact[row]][:_IN_TABLES]
    analysis.tables.append(table("Furthest from the reference", worst, _SHOWN_CHARACTERS, columns))
    return analysis

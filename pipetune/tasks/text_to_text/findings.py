"""Samples of what a model writes, and how it compares with writing nothing of its own."""

from __future__ import annotations

from collections import Counter
from typing import Sequence

import numpy as np

from pipetune.data_utils.dataset import Split
from pipetune.tasks.intervals import bootstrap
from pipetune.tasks.task import Findings, Table
from pipetune.tasks.text_to_text import metrics
from pipetune.utilities.wording import shortened

_IN_TERMINAL, _IN_TABLES, _SHOWN_CHARACTERS = 3, 20, 600


def explain(split: Split, predictions: Sequence[str], training_targets: Sequence[str], *, as_labels: bool) -> Findings:
    sources, *references = split.texts

    def table(title: str, rows: Sequence[int], most: int, columns: dict[str, Sequence[str]]) -> Table:
        return Table(title, list(columns), [[shortened(own[row], most) for own in columns.values()] for row in rows])

    def spread(count: int) -> list[int]:
        return np.unique(np.linspace(0, len(split) - 1, count).astype(int)).tolist()

    columns = {"id": split.ids, "text": sources, **dict(zip(["reference"], references)), "prediction": predictions}
    findings = Findings(
        samples=table("A few predictions", spread(_IN_TERMINAL), 55, {"text": sources, "prediction": predictions}),
        tables=[table("Samples", spread(_IN_TABLES), _SHOWN_CHARACTERS, columns)],
    )
    if not references:
        return findings
    commonest = Counter(training_targets or references[0]).most_common(1)[0][0]
    findings.baseline_name = "Commonest target" if as_labels else "Copying the source"
    findings.baseline = metrics.score(
        metrics.row_statistics([commonest] * len(split) if as_labels else sources, references[0])
    )
    statistics = metrics.row_statistics(predictions, references[0])
    findings.intervals = bootstrap(len(split), lambda rows: metrics.score(statistics[rows]))
    shared_words = statistics[:, 3] / np.maximum(statistics[:, 1:3].max(1), 1)
    worst = [row for row in np.argsort(shared_words, kind="stable").tolist() if not statistics[row, 0]][:_IN_TABLES]
    findings.tables.append(table("Furthest from the reference", worst, _SHOWN_CHARACTERS, columns))
    return findings

"""Where a classifier fails."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from pipetune.data_utils.schemas.rows import LabelSpace, Split
from pipetune.tasks.classification import confidence, metrics, other_class
from pipetune.tasks.classification.outputs import decode_targets
from pipetune.utilities.analysis import ErrorAnalysis, ReportTable
from pipetune.utilities.wording import shortened

_MISTAKES, _SAMPLES, _CONFUSIONS = 25, 4, 15
SHOWN_CHARACTERS = 600


def row_text(split: Split, row: int, most: int) -> str:
    return " || ".join(shortened(column[row], most // len(split.texts)) for column in split.texts) or "(token ids)"


def answers(labels: LabelSpace, targets: np.ndarray) -> list[Any]:
    values = decode_targets(labels, targets)
    if labels.problem == "regression":
        return [value if abs(value) >= 1000 else float(f"{value:.4g}") for value in values]
    return [", ".join(value) or "(none)" if isinstance(value, list) else value for value in values]


def _samples(labels: LabelSpace, split: Split, logits: np.ndarray) -> ReportTable:
    rows = np.unique(np.linspace(0, len(split) - 1, _SAMPLES).astype(int))
    columns = {"prediction": answers(labels, metrics.decisions(labels, logits[rows]))}
    if labels.problem == "single_label":
        columns["probability"] = [f"{p:.2f}" for p in metrics.probabilities(labels, logits[rows]).max(1)]
    if split.targets is not None:
        columns["label"] = answers(labels, split.targets[rows])
    columns["text"] = [row_text(split, row, 70) for row in rows]
    return ReportTable("A few predictions", list(columns), list(zip(*columns.values())))


def _mistakes(labels: LabelSpace, split: Split, targets: np.ndarray, logits: np.ndarray) -> ReportTable:
    predicted = metrics.decisions(labels, logits)
    wrong = np.flatnonzero((predicted != targets).reshape(len(targets), -1).any(1))
    if labels.problem == "single_label":
        measure, severity = "confidence", metrics.probabilities(labels, logits).max(1)
    elif labels.problem == "regression":
        measure, severity = "error", np.abs(predicted - targets)
    else:
        measure, severity = "loss", metrics.row_losses(labels, targets, logits)
    rows = wrong[np.argsort(-severity[wrong], kind="stable")[:_MISTAKES]]
    texts = [row_text(split, row, SHOWN_CHARACTERS) for row in rows]
    given = answers(labels, targets[rows]), answers(labels, predicted[rows])
    cells = zip([split.ids[row] for row in rows], texts, *given, severity[rows].tolist())
    title = "Largest errors" if labels.problem == "regression" else "Most confident mistakes"
    return ReportTable(title, ["id", "text", "label", "prediction", measure], list(cells))


def _confusions(names: Sequence[str], matrix: np.ndarray) -> ReportTable:
    mixed_up = [(int(matrix[i, j]), names[i], names[j]) for i, j in zip(*np.nonzero(matrix)) if i != j]
    commonest = sorted(mixed_up, key=lambda entry: -entry[0])[:_CONFUSIONS]
    return ReportTable("Commonest confusions", ["label", "prediction", "rows"], [[a, b, n] for n, a, b in commonest])


def analyse(labels: LabelSpace, split: Split, logits: np.ndarray, as_trained: np.ndarray) -> ErrorAnalysis:
    """`as_trained` are the logits before any temperature and thresholds."""
    analysis = ErrorAnalysis(samples=_samples(labels, split, logits))
    targets = split.targets
    if targets is None:
        return analysis
    if labels.problem == "regression":
        analysis.scatter = targets, logits[:, 0]
    else:
        analysis.confidence = confidence.analyse(labels, targets, logits, as_trained)
        by_class = sorted(metrics.per_class(labels, targets, logits).items(), key=lambda item: item[1]["f1"])
        rows = [[name, *scores.values()] for name, scores in by_class]
        analysis.tables.append(
            ReportTable("Classes, weakest first", ["class", "precision", "recall", "F1", "rows"], rows)
        )
    if labels.problem == "single_label":
        matrix = np.zeros((len(labels.names),) * 2, np.int64)
        np.add.at(matrix, (targets, logits.argmax(1)), 1)
        analysis.confusion = labels.names, matrix
        if len(labels.names) > 4:
            analysis.tables.insert(0, _confusions(labels.names, matrix))
    trade_off = other_class.trade_off(labels, targets, logits) if labels.other else None
    if trade_off:
        analysis.tables.insert(0, trade_off)
    analysis.tables.append(_mistakes(labels, split, targets, logits))
    return analysis

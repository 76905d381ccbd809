"""How far a classifier's probabilities can be trusted, and what is gained by leaving the unsure rows to a person."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from pipetune.data_utils.schemas.rows import LabelSpace
from pipetune.tasks.classification import metrics
from pipetune.utilities.analysis import Confidence, Curve, ReportTable

_BINS = 10
_CURVE_POINTS = 50
_STEPS = 1000  # a cut is shown with three decimals
_SHARES_LISTED = (0.5, 0.7, 0.8, 0.9, 0.95, 1.0)


def _reliability(labels: LabelSpace, targets: np.ndarray, logits: np.ndarray) -> tuple[Curve, float]:
    """Per bin, the mean probability and the share that came true; and their mean gap, the expected calibration error.

    Of one class a row it judges the predicted class. Of several labels, every label of every row.
    """
    probabilities = metrics.probabilities(labels, logits)
    if labels.problem == "multi_label":
        claimed, came_true = probabilities.ravel(), targets.ravel() > 0.5
    else:
        claimed, came_true = probabilities.max(1), logits.argmax(1) == targets
    bins = np.minimum((claimed * _BINS).astype(int), _BINS - 1)
    counts, claims, truths = (np.bincount(bins, values) for values in (None, claimed, came_true))
    curve = [(float(claims[i] / counts[i]), float(truths[i] / counts[i])) for i in np.flatnonzero(counts)]
    return curve, float(np.abs(claims - truths).sum() / len(claimed))


def analyse(labels: LabelSpace, targets: np.ndarray, logits: np.ndarray, as_trained: np.ndarray) -> Confidence:
    reliability = {"as trained": _reliability(replace(labels, temperature=1.0), targets, as_trained)}
    if labels.temperature != 1 or not np.array_equal(logits, as_trained):
        reliability["calibrated"] = _reliability(labels, targets, logits)

    confidences = metrics.confidences(labels, logits)
    order = np.argsort(-confidences, kind="stable")
    is_right = (metrics.decisions(labels, logits) == targets).reshape(len(targets), -1).all(1)
    accuracies = np.cumsum(is_right[order]) / np.arange(1, len(order) + 1)

    def answering(share: float) -> tuple[float, float, float]:
        """(the least confidence, the share of rows, their accuracy). The cut is rounded down, as it is shown."""
        least = math.floor(confidences[order[max(round(share * len(order)), 1) - 1]] * _STEPS) / _STEPS
        count = max(int((confidences >= least).sum()), 1)
        return float(least), count / len(order), float(accuracies[count - 1])

    coverage = sorted({answering(share)[1:] for share in np.linspace(0, 1, _CURVE_POINTS + 1)[1:]})
    listed = list(dict.fromkeys(map(answering, _SHARES_LISTED)))
    return Confidence(
        reliability={name: curve for name, (curve, _) in reliability.items()},
        errors={name: error for name, (_, error) in reliability.items()},
        coverage=coverage,
        cuts=ReportTable(
            "Answering only the surest rows", ["confidence at least", "share of rows", "accuracy"], listed
        ),
    )

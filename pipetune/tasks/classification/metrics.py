"""Scores of logits [rows, outputs] against targets. One that is undefined, as AUC is for one class, is NaN."""

from __future__ import annotations

import functools
import math
import warnings
from dataclasses import replace
from typing import Any, Callable, Sequence

import numpy as np

from pipetune.data_utils.schemas.rows import LabelSpace
from pipetune.tasks.classification.labels import f1_class


def metric_names(labels: LabelSpace, leading: Sequence[str] = ()) -> list[str]:
    if labels.problem == "regression":
        names = ["pearson", "spearman", "mse", "mae"]
    elif labels.problem == "multi_label":
        names = ["micro_f1", "macro_f1", "accuracy", "roc_auc"]
    else:
        names = ["accuracy", "f1", "macro_f1", "roc_auc", "matthews_correlation"]
        if len(labels.names) != 2:
            names.remove("f1")
        if labels.other:
            names += ["in_scope_answered", "in_scope_accuracy", "other_rejected"]
    return list(dict.fromkeys([*leading, *names, "loss"]))


def with_equal_logits(logits: np.ndarray, inputs: np.ndarray) -> np.ndarray:
    """Gives rows with equal `inputs` the first one's logits. Otherwise rounding would order them, as ranks show."""
    _, first_rows, numbers = np.unique(inputs, return_index=True, return_inverse=True)
    return logits[first_rows[numbers]]


def probabilities(labels: LabelSpace, logits: np.ndarray) -> np.ndarray:
    """Without SciPy, whose import would take longer than a prediction."""
    wide = logits.astype(np.float64) / labels.temperature
    log_total = (
        np.logaddexp(0, wide) if labels.problem == "multi_label" else np.logaddexp.reduce(wide, 1, keepdims=True)
    )
    return np.exp(wide - log_total)


def confidences(labels: LabelSpace, logits: np.ndarray) -> np.ndarray:
    """Returns the probability of each row's prediction; of several labels, that of the least sure decision."""
    found = probabilities(labels, logits)
    if labels.problem == "multi_label":
        return np.where(decisions(labels, logits), found, 1 - found).min(1)
    return found.max(1)


def decisions(labels: LabelSpace, logits: np.ndarray) -> np.ndarray:
    """In the form of targets."""
    if labels.problem == "regression":
        return logits[:, 0]
    if labels.problem == "single_label":
        return logits.argmax(1)
    applies = logits > 0 if labels.thresholds is None else probabilities(labels, logits) > labels.thresholds
    return applies.astype(np.float32)


def row_losses(labels: LabelSpace, targets: np.ndarray, logits: np.ndarray) -> np.ndarray:
    from scipy import special

    wide = logits.astype(np.float64)
    if labels.problem == "regression":
        return np.square(wide[:, 0] - targets)
    if labels.problem == "multi_label":
        return np.logaddexp(0, np.where(targets > 0.5, -wide, wide)).mean(1)
    return -special.log_softmax(wide, axis=1)[np.arange(len(targets)), targets]


def _area(truth: np.ndarray, scores: np.ndarray) -> float:
    """Returns the share of pairs in which the positive row is ahead. A tie counts half."""
    negatives = np.sort(scores[~truth])
    behind = np.searchsorted(negatives, scores[truth], "left")
    behind_or_level = np.searchsorted(negatives, scores[truth], "right")
    return float((behind + behind_or_level).mean() / 2 / len(negatives))


def _macro_f1(targets: np.ndarray, predicted: np.ndarray, classes: int) -> float:
    """Averages over the classes that are true or predicted. A bootstrap calls this too often for scikit-learn's."""
    hits = np.bincount(targets[targets == predicted], minlength=classes)
    sizes = np.bincount(targets, minlength=classes) + np.bincount(predicted, minlength=classes)
    return float(np.mean(2 * hits[sizes > 0] / sizes[sizes > 0]))


def _roc_auc(labels: LabelSpace, targets: np.ndarray, logits: np.ndarray) -> float:
    """Exact. With several classes or labels, the mean over those that have both kinds of rows."""
    if labels.problem == "multi_label":
        columns = list(zip((targets > 0.5).T, logits.T))
    elif len(labels.names) == 2:  # the margin keeps an order that probabilities near 1 would round away
        columns = [(targets == 1, logits[:, 1].astype(np.float64) - logits[:, 0])]
    else:
        as_trained = probabilities(replace(labels, temperature=1.0), logits)
        columns = [(targets == index, scores) for index, scores in enumerate(as_trained.T)]
    defined = [_area(truth, scores) for truth, scores in columns if 0 < truth.sum() < len(truth)]
    return float(np.mean(defined)) if defined else math.nan


def score(labels: LabelSpace, targets: np.ndarray, logits: np.ndarray, names: Sequence[str]) -> dict[str, float]:
    from scipy import stats
    from sklearn import metrics

    predicted = decisions(labels, logits)
    f1 = functools.partial(metrics.f1_score, targets, predicted, zero_division=0)
    other = labels.names.index(labels.other) if labels.other else -1
    formulas: dict[str, Callable[[], Any]] = {
        "accuracy": lambda: np.mean((predicted == targets).reshape(len(targets), -1).all(1)),
        "f1": lambda: f1(labels=[f1_class(labels)], average="macro"),
        "macro_f1": lambda: (
            _macro_f1(targets, predicted, len(labels.names)) if targets.ndim == 1 else f1(average="macro")
        ),
        "micro_f1": lambda: f1(average="micro"),
        "in_scope_answered": lambda: np.mean(predicted[targets != other] != other),
        "in_scope_accuracy": lambda: np.mean((predicted == targets)[targets != other]),
        "other_rejected": lambda: np.mean(predicted[targets == other] == other),
        "roc_auc": lambda: _roc_auc(labels, targets, logits),
        "matthews_correlation": lambda: metrics.matthews_corrcoef(targets, predicted),
        "pearson": lambda: stats.pearsonr(targets, predicted.astype(np.float64))[0] if len(targets) > 1 else math.nan,
        "spearman": lambda: stats.spearmanr(targets, predicted)[0],
        "mse": lambda: row_losses(labels, targets, logits).mean(),
        "mae": lambda: np.abs(predicted.astype(np.float64) - targets).mean(),
        "loss": lambda: row_losses(labels, targets, logits).mean(),
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of constant inputs and absent classes, which the NaNs and zeros tell of
        return {name: float(formulas[name]()) for name in names}


def per_class(labels: LabelSpace, targets: np.ndarray, logits: np.ndarray) -> dict[str, dict[str, float]]:
    from sklearn.metrics import precision_recall_fscore_support

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        columns = precision_recall_fscore_support(
            targets, decisions(labels, logits), labels=np.arange(len(labels.names)), zero_division=0
        )
    return {
        name: {"precision": float(precision), "recall": float(recall), "f1": float(f1), "rows": int(rows)}
        for name, precision, recall, f1, rows in zip(labels.names, *columns)
    }


def details(labels: LabelSpace, targets: np.ndarray, logits: np.ndarray) -> dict[str, Any]:
    """What results.json has beside the scores."""
    return {} if labels.problem == "regression" else {"per_class": per_class(labels, targets, logits)}

"""to_label.csv: the unlabelled rows whose labels would teach the model most."""

from __future__ import annotations

import numpy as np

from pipetune.data_utils.schemas.rows import LabelSpace
from pipetune.data_utils.schemas.usual_names import SUGGESTION
from pipetune.data_utils.splits.unlabelled import Unlabelled
from pipetune.tasks.classification.prototypes import unit
from pipetune.utilities.analysis import ReportTable

_FEWEST_LISTED = 100
_LISTED_PER_CLASS = 2
_CANDIDATES_PER_LISTED = 3  # that the trained model reads, if a frozen one has ranked all rows
_UNRANKED_CANDIDATES = 5000
_NEAR_DUPLICATE = 0.9  # a cosine


def _listed_count(labels: LabelSpace) -> int:
    return max(_FEWEST_LISTED, _LISTED_PER_CLASS * len(labels.names))


def least_sure_first(logits: np.ndarray) -> np.ndarray:
    """Returns the rows in rounds of one for each predicted class, by the margin between their two best classes."""
    best_two = np.partition(logits, -2, axis=1)[:, -2:]
    by_margin = np.argsort(best_two[:, 1] - best_two[:, 0], kind="stable")
    classes = logits.argmax(1)[by_margin]
    rounds = np.zeros(len(logits), np.int64)
    for each in np.unique(classes):
        rounds[classes == each] = np.arange((classes == each).sum())
    return by_margin[np.argsort(rounds, kind="stable")]


def candidates(labels: LabelSpace, unlabelled: Unlabelled, ranked: np.ndarray | None) -> np.ndarray:
    """Returns the numbers of the rows to choose from. `ranked` is an earlier model's order of them, if there is one."""
    if ranked is None:
        return np.arange(min(len(unlabelled.rows), _UNRANKED_CANDIDATES))
    return ranked[: _CANDIDATES_PER_LISTED * _listed_count(labels)]


def _varied(order: np.ndarray, features: np.ndarray, count: int) -> list[int]:
    """Takes rows in this order, but puts off any that is nearly one which it has taken."""
    vectors = unit(features - features.mean(0))
    taken: list[int] = []
    put_off: list[int] = []
    for row in order.tolist():
        is_new = not taken or (vectors[taken] @ vectors[row]).max() < _NEAR_DUPLICATE
        (taken if is_new else put_off).append(row)
        if len(taken) == count:
            break
    return [*taken, *put_off][:count]


def table(
    labels: LabelSpace, unlabelled: Unlabelled, rows: np.ndarray, features: np.ndarray, logits: np.ndarray
) -> ReportTable:
    """`features` and `logits` are the saved model's for these `rows`. The label column is left empty."""
    inputs = unlabelled.rows.kept
    lines = []
    for chosen in _varied(least_sure_first(logits), features, _listed_count(labels)):
        cells = [column[rows[chosen]] for column in inputs.values()]
        lines.append([*cells, "", labels.names[logits[chosen].argmax()]])
    return ReportTable(
        "Rows to label next, with the model's suggestion", [*inputs, unlabelled.label_column, SUGGESTION], lines
    )

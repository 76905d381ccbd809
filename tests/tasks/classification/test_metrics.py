"""The scores that are computed here, beside scikit-learn's."""

import numpy as np
import pytest
from sklearn.metrics import f1_score, roc_auc_score

from pipetune.data_utils.schemas.rows import LabelSpace
from pipetune.tasks.classification import metrics


def test_auc_and_macro_f1_are_scikit_learns_with_ties_and_absent_classes():
    random = np.random.RandomState(0)
    labels = LabelSpace("single_label", tuple("abcde"))
    targets = random.randint(3, size=200)
    logits = random.randint(3, size=(200, 5)).astype(np.float32)
    logits[:, 4] = -9
    scores = metrics.score(labels, targets, logits, ["macro_f1", "roc_auc"])
    assert scores["macro_f1"] == pytest.approx(f1_score(targets, logits.argmax(1), average="macro"))
    probabilities = metrics.probabilities(labels, logits)
    areas = [roc_auc_score(targets == index, probabilities[:, index]) for index in range(3)]
    assert scores["roc_auc"] == pytest.approx(np.mean(areas))

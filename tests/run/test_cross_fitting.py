import numpy as np
import pytest

from pipetune.data_utils.schemas.rows import LabelSpace
from pipetune.run.cross_fitting import CrossFitter
from pipetune.tasks.classification.scorer import ClassificationScorer
from pipetune.tasks.scorer import ScoredRows

LABELS = LabelSpace("single_label", ("a", "b"))


def scorer_of(targets, groups=None):
    groups = np.arange(len(targets)) if groups is None else groups
    return ClassificationScorer(ScoredRows(list(targets), groups, np.zeros(len(targets), bool)), LABELS, targets)


def accuracies(targets, epochs, groups=None):
    """Returns that of the best epoch, and the cross-fitted one."""
    cross_fitter = CrossFitter(scorer_of(targets, groups), "accuracy", has_loss=True)
    for update, logits in enumerate(epochs):
        cross_fitter.add(update, logits)
    assert len(cross_fitter.outcomes) <= 5
    cross_fitted = cross_fitter.cross_fitted(epochs[-1], chose_weights=True)
    return max(np.mean(logits.argmax(1) == targets) for logits in epochs), np.mean(cross_fitted.argmax(1) == targets)


@pytest.mark.parametrize("copies", [1, 4])
def test_the_best_of_ten_guessing_models_is_scored_as_guessing(copies):
    random = np.random.RandomState(0)
    groups = np.repeat(np.arange(40), copies)
    trials = [
        accuracies(random.randint(2, size=40)[groups], random.randn(10, 40, 2)[:, groups], groups) for _ in range(80)
    ]
    best, cross_fitted = np.mean(trials, 0)
    assert best > 0.6
    assert cross_fitted == pytest.approx(0.5, abs=0.03)


def test_a_clearly_best_epoch_keeps_its_score():
    random = np.random.RandomState(0)
    targets = random.randint(2, size=100)
    epochs = random.randn(5, 100, 2)
    epochs[2, np.arange(100), targets] += 2
    best, cross_fitted = accuracies(targets, epochs)
    assert cross_fitted == best > 0.85

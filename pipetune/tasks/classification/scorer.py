"""Scores a classifier's logits on any selection of the rows."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Sequence

import numpy as np

from pipetune.data_utils.schemas.rows import LabelSpace
from pipetune.tasks.classification import baselines, calibration, metrics
from pipetune.tasks.classification.labels import f1_class
from pipetune.tasks.classification.other_class import OtherOutput
from pipetune.tasks.scorer import Baseline, Ratio, ScoredRows, Scorer


@dataclass
class ClassificationScorer(Scorer):
    """A row's outcome is its logits."""

    rows: ScoredRows
    labels: LabelSpace
    targets: np.ndarray
    training_targets: np.ndarray | None = None  # which choose the constant answer
    soft_targets: np.ndarray | None = None
    calibrates: bool = False
    other: OtherOutput | None = None  # if the outcomes come before it
    features: np.ndarray | None = None  # of the rows, for `other`
    fits_other: bool = False  # whether these rows choose its threshold

    def take(self, rows: np.ndarray) -> ClassificationScorer:
        soft_targets = None if self.soft_targets is None else self.soft_targets[rows]
        features = None if self.features is None else self.features[rows]
        return replace(
            self, rows=self.rows.take(rows), targets=self.targets[rows], soft_targets=soft_targets, features=features
        )

    def scores(self, outcomes: np.ndarray, rows: np.ndarray, names: Sequence[str]) -> dict[str, float]:
        return metrics.score(self.labels, self.targets[rows], outcomes[rows], names)

    def targets_and_decisions(self, outcomes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.targets, metrics.decisions(self.labels, outcomes)

    def ratio(self, outcomes: np.ndarray, name: str) -> Ratio | None:
        if name not in ("accuracy", "f1", "micro_f1"):
            return None
        true = self.targets.reshape(len(outcomes), -1)
        predicted = metrics.decisions(self.labels, outcomes).reshape(len(outcomes), -1)
        if name == "accuracy":
            return Ratio((true == predicted).all(1).astype(float), np.ones(len(outcomes)))
        positive = f1_class(self.labels) if name == "f1" else 1
        is_true = true == positive
        is_predicted = predicted == positive
        return Ratio((is_true & is_predicted).sum(1), (is_true.sum(1) + is_predicted.sum(1)) / 2)

    def trivial(self) -> Baseline:
        known = self.targets if self.training_targets is None else self.training_targets
        scores = baselines.constant_scores(self.labels, known, self.targets, metrics.metric_names(self.labels))
        if self.labels.problem == "regression":  # a constant has no correlation with anything
            scores.update(pearson=0.0, spearman=0.0)
        return Baseline(baselines.CONSTANT_NAMES[self.labels.problem], scores)

    def chance_of_guessing(self, outcomes: np.ndarray) -> float:
        """Tests whether some class is found more often than if the decisions were dealt out to the rows at random."""
        from scipy import stats

        if self.labels.problem != "single_label":
            return 1.0
        _, first_rows = np.unique(self.rows.groups, return_index=True)  # copies of a row are no further evidence
        targets = self.targets[first_rows]
        decisions = outcomes[first_rows].argmax(1)
        classes = np.unique(decisions)
        hits = np.bincount(decisions[decisions == targets], minlength=len(self.labels.names))[classes]
        true = np.bincount(targets, minlength=len(self.labels.names))[classes]
        predicted = np.bincount(decisions)[classes]
        chances = stats.hypergeom.sf(hits - 1, len(targets), true, predicted)  # Fisher's exact test of each class
        return min(1.0, float(chances.min()) * len(classes))

    def calibrated(self, outcomes: np.ndarray, fitted_on: np.ndarray) -> np.ndarray:
        if self.other and self.features is not None:
            other = self.other
            if self.fits_other:
                is_other = self.targets[fitted_on] == other.index
                other = other.fitted(outcomes[fitted_on], self.features[fitted_on], is_other)
            outcomes = other.applied(outcomes, self.features)
        if not self.calibrates:
            return outcomes
        if self.labels.problem == "single_label":
            # A temperature alone changes no decision. With the saved one, `evaluate` gives the same scores again.
            fitted_on = np.arange(len(outcomes))
        soft_targets = None if self.soft_targets is None else self.soft_targets[fitted_on]
        fitted = calibration.calibrated(self.labels, self.targets[fitted_on], outcomes[fitted_on], soft_targets)
        return calibration.applied(fitted, outcomes)

    def details(self, outcomes: np.ndarray) -> dict[str, Any]:
        return metrics.details(self.labels, self.targets, outcomes)

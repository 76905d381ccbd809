"""Validation scores that the choices made on the validation rows do not flatter.

The rows are divided into folds. Each fold is scored with the weights and the thresholds that the other folds choose, so
no row has a say in its own prediction.
"""

from __future__ import annotations

import math
from typing import Mapping, NamedTuple

import numpy as np

from pipetune.tasks.scorer import Scorer
from pipetune.tasks.task import LOWER_IS_BETTER

FOLDS = 5


class Merit(NamedTuple):
    """How good a model is. Of two, the greater is better: by its score, and then by its loss."""

    score: float
    negative_loss: float

    @classmethod
    def of(cls, metric: str, scores: Mapping[str, float | None]) -> Merit:
        """A score or a loss that is undefined or absent is the worst."""

        def signed(name: str) -> float:
            value = scores.get(name)
            if value is None or math.isnan(value):
                return -math.inf
            return -value if name in LOWER_IS_BETTER else value

        return cls(signed(metric), signed("loss"))


class CrossFitter:
    """Follows a run's validations, and keeps the outcomes of those that are the best for some fold."""

    def __init__(self, scorer: Scorer, metric: str, has_loss: bool) -> None:
        self.scorer = scorer
        self._metric = metric
        self._names = [metric, "loss"] if has_loss else [metric]
        groups = scorer.rows.groups
        self._folds = np.random.RandomState(0).permutation(groups.max() + 1)[groups] % FOLDS
        self._best: dict[int, tuple[Merit, int]] = {}  # by fold: on the other folds' rows, and at which update
        self.outcomes: dict[int, np.ndarray] = {}  # by update

    @property
    def is_possible(self) -> bool:
        """Returns whether there are other rows to choose on."""
        return bool(self._folds.any())

    def add(self, update: int, outcomes: np.ndarray) -> None:
        """Adds a validation that comes after all those added so far. Of equal ones, the later wins."""
        for fold in np.unique(self._folds).tolist() if self.is_possible else ():
            others = np.flatnonzero(self._folds != fold)
            candidate = (Merit.of(self._metric, self.scorer.scores(outcomes, others, self._names)), update)
            self._best[fold] = max(self._best.get(fold, candidate), candidate)
        known = {**self.outcomes, update: outcomes}
        self.outcomes = {best_update: known[best_update] for _, best_update in self._best.values()}

    def cross_fitted(self, exported: np.ndarray, *, chose_weights: bool) -> np.ndarray:
        """Returns each row's outcome under the other folds' choices. `exported` are the chosen weights' outcomes."""
        if not self.is_possible:
            return self.scorer.calibrated(exported, np.arange(len(exported)))
        rows = []
        parts = []
        for fold in np.unique(self._folds).tolist():
            outcomes = self.outcomes[self._best[fold][1]] if chose_weights else exported
            calibrated = self.scorer.calibrated(outcomes, np.flatnonzero(self._folds != fold))
            rows.append(np.flatnonzero(self._folds == fold))
            parts.append(calibrated[rows[-1]])
        return np.concatenate(parts)[np.argsort(np.concatenate(rows))]

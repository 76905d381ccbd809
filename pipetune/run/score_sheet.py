"""Gathers the scores of a run's splits, in the form of results.json."""

from __future__ import annotations

from typing import Any

import numpy as np

from pipetune.run.scoring import Scored
from pipetune.tasks.task import Evaluation, Task
from pipetune.utilities.analysis import ErrorAnalysis


class ScoreSheet:
    """`chosen_by` is the metric that chooses the weights, and `notes` are the task's own, by split."""

    def __init__(self, task: Task, chosen_by: str, notes: dict[str, list[str]]) -> None:
        self._task = task
        self._chosen_by = chosen_by
        self._scores: dict[str, Any] = {}
        self._beside: dict[str, dict[str, Any]] = {
            "in_sample": {},
            "unseen": {},
            "baselines": {},
            "intervals": {},
            "notes": notes,
        }
        self.unseen: dict[str, Scored | None] = {}  # by labelled split: the rows that the model has not learnt

    def note(self, split: str, sentence: str) -> None:
        self._beside["notes"].setdefault(split, []).append(sentence)

    def add(self, split: str, evaluation: Evaluation, analysis: ErrorAnalysis, cross_fitted: np.ndarray | None) -> None:
        """Enters a split, by any `cross_fitted` outcomes. `analysis` gets its intervals and resamples."""
        self._scores[split] = {"rows": evaluation.rows, **evaluation.metrics, **evaluation.details}
        if evaluation.outcomes is None:
            return
        outcomes = evaluation.outcomes if cross_fitted is None else cross_fitted
        scored = Scored(self._task.scorer(split), outcomes, list(evaluation.metrics))
        if not np.array_equal(outcomes, evaluation.outcomes):
            self._replace_in_sample_scores(split, scored)
        analysis.intervals = scored.intervals(self._chosen_by)
        analysis.resamples = scored.resamples(self._chosen_by)
        if analysis.baselines:
            self._beside["baselines"][split] = analysis.baselines
        if analysis.intervals:
            self._beside["intervals"][split] = analysis.intervals

        unseen = scored.unseen()
        self.unseen[split] = unseen
        if unseen is not scored:
            self._beside["unseen"][split] = unseen.summary() if unseen else {"rows": 0}

    def _replace_in_sample_scores(self, split: str, cross_fitted: Scored) -> None:
        in_sample = self._scores[split]
        scores = cross_fitted.scores()
        self._beside["in_sample"][split] = in_sample
        self._scores[split] = {**in_sample, **scores, **cross_fitted.scorer.details(cross_fitted.outcomes)}
        metric = cross_fitted.names[0]
        if abs(scores[metric] - in_sample[metric]) > 1e-6:
            self.note(
                split,
                "These scores are cross-fitted: each row is scored under the choices that other rows made. On the "
                f"rows that chose it, the saved model's {metric} is {in_sample[metric]:.4f}.",
            )

    def results(self) -> dict[str, Any]:
        return {**self._scores, **{name: by_split for name, by_split in self._beside.items() if by_split}}

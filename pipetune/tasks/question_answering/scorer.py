"""Scores answers on any selection of the questions."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Sequence

import numpy as np

from pipetune.data_utils.schemas.questions import Question
from pipetune.tasks.question_answering import metrics
from pipetune.tasks.question_answering.analysis import row_scores
from pipetune.tasks.scorer import Baseline, Ratio, ScoredRows, Scorer


@dataclass
class AnsweringScorer(Scorer):
    """A question's outcome is its F1 and its exact match."""

    rows: ScoredRows
    questions: Sequence[Question]

    def take(self, rows: np.ndarray) -> AnsweringScorer:
        return replace(self, rows=self.rows.take(rows), questions=[self.questions[row] for row in rows])

    def scores(self, outcomes: np.ndarray, rows: np.ndarray, names: Sequence[str]) -> dict[str, float]:
        means = metrics.score(outcomes[rows])
        return {name: means[name] for name in names}

    def ratio(self, outcomes: np.ndarray, name: str) -> Ratio:
        return Ratio(outcomes[:, metrics.NAMES.index(name)], np.ones(len(outcomes)))

    def trivial(self) -> Baseline:
        guesses = {
            "Never answering": [""] * len(self.questions),
            "The whole context": [question.context for question in self.questions],
        }
        baselines = [
            Baseline(name, metrics.score(row_scores(self.questions, texts))) for name, texts in guesses.items()
        ]
        return max(baselines, key=lambda baseline: baseline.scores["f1"])

    def details(self, outcomes: np.ndarray) -> dict[str, Any]:
        return metrics.details(outcomes, np.array([bool(question.answers) for question in self.questions]))

"""Scores a ranker on any selection of its judged queries."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Sequence

import numpy as np

from pipetune.data_utils.schemas.ranking import Candidates, Qrels, Scores
from pipetune.tasks.ranking import metrics
from pipetune.tasks.scorer import Baseline, Ratio, ScoredRows, Scorer

_SHUFFLES = 10


def outcomes_of(qrels: Qrels, scores: Scores, queries: Sequence[str]) -> np.ndarray:
    """Returns [queries, measures]."""
    measured = metrics.per_query(qrels, scores)
    return np.array([[measured[query][name] for name in metrics.MEASURES] for query in queries])


@dataclass
class RankingScorer(Scorer):
    """A query's outcome is its value of each measure."""

    rows: ScoredRows
    qrels: Qrels
    candidates: Candidates
    queries: Sequence[str]

    def take(self, rows: np.ndarray) -> RankingScorer:
        return replace(self, rows=self.rows.take(rows), queries=[self.queries[row] for row in rows])

    def scores(self, outcomes: np.ndarray, rows: np.ndarray, names: Sequence[str]) -> dict[str, float]:
        means = dict(zip(metrics.MEASURES, outcomes[rows].mean(0).tolist()))
        return {name: means[name] for name in names}

    def ratio(self, outcomes: np.ndarray, name: str) -> Ratio:
        return Ratio(outcomes[:, list(metrics.MEASURES).index(name)], np.ones(len(outcomes)))

    def trivial(self) -> Baseline:
        random = np.random.RandomState(0)
        shuffles = [self.candidates.scored(random.rand(len(self.candidates))) for _ in range(_SHUFFLES)]
        outcomes = np.mean([outcomes_of(self.qrels, scores, self.queries) for scores in shuffles], 0)
        return Baseline("A random order", self.scores(outcomes, np.arange(len(outcomes)), list(metrics.MEASURES)))

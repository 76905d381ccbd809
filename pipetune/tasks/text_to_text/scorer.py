"""Scores generated texts on any selection of the rows."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Sequence

import numpy as np

from pipetune.tasks.scorer import Baseline, Ratio, ScoredRows, Scorer
from pipetune.tasks.task import Evaluator
from pipetune.tasks.text_to_text import metrics

_BUILT_IN = ("bleu", "exact_match")


@dataclass
class TextScorer(Scorer):
    """A row's outcome is its generated text."""

    rows: ScoredRows
    sources: Sequence[str]
    references: Sequence[str]
    commonest_target: str | None  # if the targets are as short as labels
    evaluator: Evaluator | None
    _counted: tuple[np.ndarray, np.ndarray] | None = field(default=None, init=False)

    def take(self, rows: np.ndarray) -> TextScorer:
        sources = [self.sources[row] for row in rows]
        references = [self.references[row] for row in rows]
        return replace(self, rows=self.rows.take(rows), sources=sources, references=references)

    def _statistics(self, outcomes: np.ndarray) -> np.ndarray:
        """Counting n-grams is slow, and a bootstrap asks about the same outcomes many times."""
        if self._counted is None or self._counted[0] is not outcomes:
            self._counted = (outcomes, metrics.row_statistics(outcomes.tolist(), self.references))
        return self._counted[1]

    def scores(self, outcomes: np.ndarray, rows: np.ndarray, names: Sequence[str]) -> dict[str, float]:
        scores = metrics.score(self._statistics(outcomes)[rows])
        if self.evaluator and not set(names) <= set(_BUILT_IN):
            sources = [self.sources[row] for row in rows]
            references = [self.references[row] for row in rows]
            scores.update(metrics.evaluator_scores(self.evaluator, sources, outcomes[rows].tolist(), references))
        return {name: scores[name] for name in names if name in scores}

    def ratio(self, outcomes: np.ndarray, name: str) -> Ratio | None:
        return Ratio(self._statistics(outcomes)[:, 0], np.ones(len(outcomes))) if name == "exact_match" else None

    def ngram_counts(self, outcomes: np.ndarray) -> np.ndarray:
        return self._statistics(outcomes)[:, 1:]

    def can_resample(self, name: str) -> bool:
        return name in _BUILT_IN

    def trivial(self) -> Baseline:
        if self.commonest_target is None:
            return Baseline("Copying the source", metrics.score(metrics.row_statistics(self.sources, self.references)))
        guesses = [self.commonest_target] * len(self.references)
        return Baseline("Commonest target", metrics.score(metrics.row_statistics(guesses, self.references)))

"""Scores a tagger on any selection of the texts."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace
from typing import Sequence

import numpy as np

from pipetune.data_utils.readers.tags import entities_of
from pipetune.tasks.scorer import Baseline, Ratio, ScoredRows, Scorer
from pipetune.tasks.token_classification.analysis import comparison
from pipetune.tasks.token_classification.tagger import Text

_FEWEST_ENTITIES = 5  # a good model may miss fewer


@dataclass
class TaggingScorer(Scorer):
    """A text's outcome is its row of `Comparison.counts_by_row`."""

    rows: ScoredRows
    texts: Sequence[Text]
    per_word: bool

    def take(self, rows: np.ndarray) -> TaggingScorer:
        return replace(self, rows=self.rows.take(rows), texts=[self.texts[row] for row in rows])

    def ratio(self, outcomes: np.ndarray, name: str) -> Ratio:
        right, predicted, true, right_words, words = outcomes.T
        ratios = {
            "f1": Ratio(right, (predicted + true) / 2),
            "precision": Ratio(right, predicted),
            "recall": Ratio(right, true),
            "accuracy": Ratio(right_words, words),
        }
        return ratios[name]

    def scores(self, outcomes: np.ndarray, rows: np.ndarray, names: Sequence[str]) -> dict[str, float]:
        ratios = {name: self.ratio(outcomes[rows], name) for name in names}
        return {name: float(part.sum() / (whole.sum() or 1)) for name, (part, whole) in ratios.items()}

    def trivial(self) -> Baseline:
        if not self.per_word:
            scores = comparison(self.texts, [[] for _ in self.texts]).score()
            entities = sum(len(text.entities or ()) for text in self.texts)
            return Baseline("Finding no entity", scores, is_fair_test=entities >= _FEWEST_ENTITIES)
        tags = Counter(entity.label for text in self.texts for entity in text.entities or ())
        commonest = max(tags, key=tags.__getitem__, default="")
        guesses = [entities_of([commonest] * len(text.words), per_word=True) for text in self.texts]
        return Baseline("The commonest tag", comparison(self.texts, guesses).score())

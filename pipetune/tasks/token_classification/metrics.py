"""Scores over entities, by scikit-learn. One is right if its first word, its last word and its type are."""

from __future__ import annotations

from typing import Any, Iterable, Sequence

import numpy as np

from pipetune.data_utils.readers.tags import Span, tags_of

NAMES = ["f1", "precision", "recall", "accuracy"]
_NONE = 0


class Comparison:
    """Every stretch of words that is an entity, truly or as predicted, with the type that each side gives it."""

    def __init__(self, texts: Iterable[tuple[Sequence[Span], Sequence[Span], int]]) -> None:
        """`texts` has the true entities, the predicted ones and the count of words."""
        codes = {"": _NONE}
        stretches, words = [], []
        for row, (true, predicted, count) in enumerate(texts):
            sides = [
                {(start, end): codes.setdefault(label, len(codes)) for start, end, label in side}
                for side in (true, predicted)
            ]
            stretches += [(row, *(side.get(each, _NONE) for side in sides)) for each in {**sides[0], **sides[1]}]
            words.append((sum(map(str.__eq__, tags_of(true, count), tags_of(predicted, count))), count))
        self._types, self.rows = list(codes)[1:], len(words)
        self._rows, self._true, self._predicted = np.array(stretches, np.int64).reshape(-1, 3).T
        self._right_words, self._words = np.array(words, np.int64).reshape(-1, 2).T

    def _scores(self, average: str | None, weights: np.ndarray) -> Any:
        from sklearn.metrics import precision_recall_fscore_support

        labels = range(1, len(self._types) + 1)
        settings = {"labels": list(labels), "average": average, "sample_weight": weights, "zero_division": 0}
        return precision_recall_fscore_support(self._true, self._predicted, **settings)

    def score(self, rows: np.ndarray | None = None) -> dict[str, float]:
        """Returns the scores of all texts, or of these rows, which may repeat."""
        counts = np.ones(self.rows) if rows is None else np.bincount(rows, minlength=self.rows)
        weights = counts[self._rows]
        precision, recall, f1, _ = self._scores("micro", weights) if weights.any() else (0, 0, 0, None)
        accuracy = counts @ self._right_words / max(1, counts @ self._words)
        return dict(zip(NAMES, map(float, (f1, precision, recall, accuracy))))

    def counts_by_row(self) -> np.ndarray:
        """[rows, 5]: the right, the predicted and the true entities, then the rightly tagged words and all words."""
        kinds = (self._true == self._predicted, self._predicted != _NONE, self._true != _NONE)
        entities = [np.bincount(self._rows[is_kind], minlength=self.rows) for is_kind in kinds]
        return np.column_stack([*entities, self._right_words, self._words])

    def details(self) -> dict[str, Any]:
        columns = self._scores(None, np.ones(len(self._rows))) if self._types else ()
        by_type = {
            name: {"precision": float(precision), "recall": float(recall), "f1": float(f1), "entities": int(count)}
            for name, precision, recall, f1, count in zip(self._types, *columns)
        }
        return {"per_class": dict(sorted(by_type.items()))}

    def confusion(self) -> tuple[list[str], np.ndarray]:
        """[true, predicted], where (none) stands for a stretch that is no entity on that side."""
        counts = np.zeros((len(self._types) + 1,) * 2, np.int64)
        np.add.at(counts, (self._true, self._predicted), 1)
        order = [*(1 + np.argsort(self._types)).tolist(), _NONE]
        return [*sorted(self._types), "(none)"], counts[np.ix_(order, order)]

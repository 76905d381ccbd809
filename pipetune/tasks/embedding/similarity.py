"""Judges an embedder by whether the similarities of pairs are in the order of their scores."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Iterator, Sequence

import numpy as np

from pipetune.data_utils.schemas.pairs import PairSet
from pipetune.data_utils.splits.pairs import row_keys
from pipetune.tasks.embedding.judging import SHOWN_CHARACTERS, SHOWN_ROWS, Judge, Vectors
from pipetune.tasks.retrieval.embedder import DOCUMENT, QUERY
from pipetune.tasks.scorer import Baseline, ScoredRows, Scorer
from pipetune.utilities.analysis import ReportTable
from pipetune.utilities.wording import shortened

METRICS = ["spearman", "pearson"]


def kinds_of(pair_set: PairSet) -> tuple[str, str]:
    """Returns the kinds of a pair's two texts. Two sentences both get the prompt of a query."""
    return QUERY, QUERY if pair_set.is_symmetric else DOCUMENT


def _ranks(values: np.ndarray) -> np.ndarray:
    from scipy import stats

    return stats.rankdata(values)


def _correlations(labels: np.ndarray, similarities: np.ndarray) -> dict[str, float]:
    if np.ptp(labels) == 0 or np.ptp(similarities) == 0:
        return dict.fromkeys(METRICS, float("nan"))
    spearman = np.corrcoef(_ranks(labels), _ranks(similarities))[0, 1]
    return {"spearman": float(spearman), "pearson": float(np.corrcoef(labels, similarities)[0, 1])}


@dataclass
class SimilarityScorer(Scorer):
    """A pair's outcome is its similarity, in a column of one as a regression's is."""

    rows: ScoredRows
    labels: np.ndarray

    def take(self, rows: np.ndarray) -> SimilarityScorer:
        return replace(self, rows=self.rows.take(rows), labels=self.labels[rows])

    def scores(self, outcomes: np.ndarray, rows: np.ndarray, names: Sequence[str]) -> dict[str, float]:
        correlations = _correlations(self.labels[rows], outcomes[rows, 0])
        return {name: correlations[name] for name in names}

    def targets_and_decisions(self, outcomes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.labels, outcomes[:, 0]

    def trivial(self) -> Baseline:
        return Baseline("A random order", dict.fromkeys(METRICS, 0.0))


class SimilarityJudge(Judge):
    """A pair's score is compared with the similarity of its two vectors."""

    metric_names = METRICS

    def __init__(self, pair_set: PairSet) -> None:
        self._pair_set = pair_set
        self.kinds = kinds_of(pair_set)
        self.columns = ([pair.query for pair in pair_set.pairs], [pair.passage for pair in pair_set.pairs])
        self.labels = np.array([pair.score for pair in pair_set.pairs])

    def outcomes(self, vectors: Vectors) -> np.ndarray:
        return np.einsum("pd,pd->p", *vectors)[:, None]

    def scores(self, outcomes: np.ndarray) -> dict[str, float]:
        return _correlations(self.labels, outcomes[:, 0])

    def scorer(self, learnt: np.ndarray) -> SimilarityScorer:
        contents = list(zip(*self.columns, self.labels.tolist()))
        return SimilarityScorer(ScoredRows.of(contents, row_keys(self._pair_set), learnt), self.labels)

    def baselines(self, vectors: Vectors) -> dict[str, dict[str, float]]:
        from sklearn.feature_extraction.text import TfidfVectorizer

        first, second = self.columns
        vectorizer = TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 4)).fit([*first, *second])
        cosines = vectorizer.transform(first).multiply(vectorizer.transform(second)).sum(1)
        return {"TF-IDF cosine": self.scores(np.asarray(cosines))}

    def worst_rows(self, vectors: Vectors) -> ReportTable:
        similarities = self.outcomes(vectors)[:, 0]
        displacements = np.abs(_ranks(self.labels) - _ranks(similarities))
        rows = []
        for row in np.argsort(-displacements, kind="stable")[:SHOWN_ROWS].tolist():
            texts = [shortened(column[row], SHOWN_CHARACTERS) for column in self.columns]
            rows.append([*texts, float(self.labels[row]), float(similarities[row])])
        return ReportTable("Pairs that are most out of order", ["text", "other text", "score", "similarity"], rows)

    def predictions(self, vectors: Vectors) -> Iterator[dict[str, Any]]:
        for pair, similarity in zip(self._pair_set.pairs, self.outcomes(vectors)[:, 0].tolist()):
            yield {"id": pair.id, "prediction": round(similarity, 6), "label": pair.score}

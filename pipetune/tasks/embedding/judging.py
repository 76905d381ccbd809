"""What judges an embedder on one split: a search of a collection, or the order of scored pairs."""

from __future__ import annotations

from typing import Any, Iterator, NamedTuple, Protocol, Sequence

import numpy as np

from pipetune.backends.engine import InferenceEngine
from pipetune.tasks.retrieval.embedder import Embedder, Encoded, normalised
from pipetune.tasks.scorer import Scorer
from pipetune.tasks.task import Evaluation
from pipetune.utilities.analysis import ReportTable

SHOWN_ROWS = 25
SHOWN_CHARACTERS = 200

_HALVINGS = 3  # of the width, for a model that was not trained with `dimensions`


class Vectors(NamedTuple):
    """The vectors of a split's first texts and of its second ones, such that dot products are similarities."""

    first: np.ndarray
    second: np.ndarray

    def shortened(self, width: int) -> Vectors:
        return Vectors(normalised(self.first[:, :width]), normalised(self.second[:, :width]))


class Judge(Protocol):
    """One split's texts, and the scores of any vectors for them."""

    metric_names: Sequence[str]
    kinds: tuple[str, str]  # of the first texts and of the second ones, which choose their prompts
    columns: tuple[Sequence[str], Sequence[str]]

    def outcomes(self, vectors: Vectors) -> np.ndarray:
        """Returns one entry for each row that is scored."""

    def scores(self, outcomes: np.ndarray) -> dict[str, float]: ...

    def scorer(self, learnt: np.ndarray) -> Scorer:
        """`learnt` are the keys of the rows that the model has been trained on."""

    def baselines(self, vectors: Vectors) -> dict[str, dict[str, float]]:
        """Returns the scores of methods that need no training, by their names."""

    def worst_rows(self, vectors: Vectors) -> ReportTable: ...

    def predictions(self, vectors: Vectors) -> Iterator[dict[str, Any]]: ...


def encoded(judge: Judge, embedder: Embedder) -> list[Encoded]:
    return [embedder.encode(texts, kind) for texts, kind in zip(judge.columns, judge.kinds)]


def shorter_widths(width: int, trained: Sequence[int] | None) -> list[int]:
    """Returns the prefixes to score, longest first: those that were trained, or else a few halves."""
    widths = trained or [width // 2**halvings for halvings in range(1, _HALVINGS + 1)]
    return sorted({each for each in widths if 0 < each < width}, reverse=True)


def evaluate(
    judge: Judge, embedder: Embedder, texts: Sequence[Encoded], engine: InferenceEngine, widths: Sequence[int] = ()
) -> Evaluation:
    """Returns the scores of the whole vectors, with those of the prefixes of these `widths` as details."""
    vectors = Vectors(*(embedder.comparable(embedder.vectors(each, engine)) for each in texts))
    outcomes = judge.outcomes(vectors)
    by_dimension = {str(width): judge.scores(judge.outcomes(vectors.shortened(width))) for width in widths}
    details = {"by_dimension": by_dimension} if by_dimension else {}
    return Evaluation(len(outcomes), judge.scores(outcomes), vectors, details, outcomes)


def dimensions_table(evaluation: Evaluation) -> ReportTable:
    metric = next(iter(evaluation.metrics))
    whole = evaluation.metrics[metric]
    by_width = {evaluation.outputs.first.shape[1]: whole}
    by_width.update(
        {int(width): scores[metric] for width, scores in evaluation.details.get("by_dimension", {}).items()}
    )
    rows = [[width, score, score - whole] for width, score in by_width.items()]
    return ReportTable("What shorter vectors cost", ["dimensions", metric, "change"], rows)

"""Judges an embedder by how well each query finds its passages among all those of a collection."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Iterator, Sequence

import numpy as np

from pipetune.data_utils.schemas.collection import Collection
from pipetune.tasks.embedding.judging import SHOWN_CHARACTERS, SHOWN_ROWS, Judge, Vectors
from pipetune.tasks.retrieval import measures, search
from pipetune.tasks.retrieval.embedder import DOCUMENT, QUERY
from pipetune.tasks.retrieval.search import Hits
from pipetune.tasks.scorer import Baseline, Ratio, ScoredRows, Scorer
from pipetune.utilities.analysis import ReportTable
from pipetune.utilities.wording import shortened

MEASURES = {"ndcg_at_10": "ndcg_cut_10", "recall_at_10": "recall_10", "mrr": "recip_rank"}
BM25 = "BM25"
FUSED = "BM25 fused with this model"

_WRITTEN_HITS = 10
_RANDOM_DRAWS = 5


def _means(outcomes: np.ndarray) -> dict[str, float]:
    return dict(zip(MEASURES, outcomes.mean(0).tolist()))


@dataclass
class RetrievalScorer(Scorer):
    """A query's outcome is its value of each measure."""

    rows: ScoredRows
    of_random_orders: np.ndarray

    def take(self, rows: np.ndarray) -> RetrievalScorer:
        return replace(self, rows=self.rows.take(rows), of_random_orders=self.of_random_orders[rows])

    def scores(self, outcomes: np.ndarray, rows: np.ndarray, names: Sequence[str]) -> dict[str, float]:
        means = _means(outcomes[rows])
        return {name: means[name] for name in names}

    def ratio(self, outcomes: np.ndarray, name: str) -> Ratio:
        return Ratio(outcomes[:, list(MEASURES).index(name)], np.ones(len(outcomes)))

    def trivial(self) -> Baseline:
        return Baseline("A random order", _means(self.of_random_orders))


class RetrievalJudge(Judge):
    """A passage that is the query's own text is passed over, unless the file calls it relevant."""

    metric_names = list(MEASURES)  # noqa: RUF012
    kinds = (QUERY, DOCUMENT)

    def __init__(self, collection: Collection) -> None:
        self._collection = collection
        self.columns = (collection.queries, collection.passages)
        self._own_texts = collection.own_texts()
        self._qrels = {
            str(query): {str(passage): max(0, grade) for passage, grade in grades.items()}
            for query, grades in enumerate(collection.grades)
        }

    def _ranking(self, hits: Hits, query: int) -> list[tuple[int, float]]:
        own_text = self._own_texts[query]
        skipped = None if own_text in self._collection.relevant(query) else own_text
        found = zip(hits.passages[query].tolist(), hits.scores[query].tolist())
        return [(passage, score) for passage, score in found if passage != skipped]

    def _measured(self, hits: Hits) -> np.ndarray:
        """Returns [queries, measures]. trec_eval gets ranks as scores, since it would order ties by their ids."""
        run = {
            str(query): {str(passage): -float(rank) for rank, (passage, _) in enumerate(self._ranking(hits, query))}
            for query in range(len(self._qrels))
        }
        measured = measures.per_query(self._qrels, run, MEASURES)
        return np.array([[measured[query][name] for name in MEASURES] for query in self._qrels])

    @cached_property
    def _bm25(self) -> Hits:
        return search.by_bm25(*self.columns)

    @cached_property
    def _of_random_orders(self) -> np.ndarray:
        random = np.random.RandomState(0)
        count = len(self._collection.passages)
        draws = []
        for _ in range(_RANDOM_DRAWS):
            starts = random.randint(count, size=(len(self._qrels), 1))
            passages = random.permutation(count)[(starts + np.arange(min(count, search.DEPTH))) % count]
            draws.append(self._measured(Hits(passages, np.zeros(passages.shape))))
        return np.mean(draws, 0)

    def outcomes(self, vectors: Vectors) -> np.ndarray:
        return self._measured(search.by_vectors(*vectors))

    def scores(self, outcomes: np.ndarray) -> dict[str, float]:
        return _means(outcomes)

    def scorer(self, learnt: np.ndarray) -> RetrievalScorer:
        collection = self._collection
        relevant = [collection.passage_keys[collection.relevant(query)] for query in range(len(collection.queries))]
        contents = [(query, sorted(keys.tolist())) for query, keys in zip(collection.queries, relevant)]
        first_passages = np.array([keys[0] for keys in relevant])  # the queries of one passage are alike
        rows = ScoredRows.of(contents, collection.query_keys, learnt, first_passages)
        return RetrievalScorer(rows, self._of_random_orders)

    def baselines(self, vectors: Vectors) -> dict[str, dict[str, float]]:
        both = search.fused(self._bm25, search.by_vectors(*vectors))
        return {BM25: _means(self._measured(self._bm25)), FUSED: _means(self._measured(both))}

    def _rank_of_answer(self, hits: Hits, query: int) -> int:
        """Returns the rank of the first relevant passage, or one more than the search's depth if none was found."""
        relevant = self._collection.relevant(query)
        ranks = (rank for rank, (passage, _) in enumerate(self._ranking(hits, query), 1) if passage in relevant)
        return next(ranks, search.DEPTH + 1)

    def worst_rows(self, vectors: Vectors) -> ReportTable:
        collection = self._collection
        hits = search.by_vectors(*vectors)
        ranks = [self._rank_of_answer(hits, query) for query in range(len(collection.queries))]
        missed = [query for query, rank in enumerate(ranks) if rank > 1]
        rows = []
        for query in sorted(missed, key=ranks.__getitem__, reverse=True)[:SHOWN_ROWS]:
            first, _ = self._ranking(hits, query)[0]
            texts = [
                collection.queries[query],
                *(collection.passages[each] for each in (collection.relevant(query)[0], first)),
            ]
            both = [ranks[query], self._rank_of_answer(self._bm25, query)]
            shown_ranks = [rank if rank <= search.DEPTH else f"over {search.DEPTH}" for rank in both]
            rows.append([*(shortened(text, SHOWN_CHARACTERS) for text in texts), *shown_ranks])
        columns = ["query", "its passage", "ranked first", "rank of its passage", "rank by BM25"]
        return ReportTable("Worst queries", columns, rows)

    def predictions(self, vectors: Vectors) -> Iterator[dict[str, Any]]:
        collection = self._collection
        hits = search.by_vectors(*vectors)
        for query, name in enumerate(collection.query_ids):
            relevant = collection.relevant(query)
            for rank, (passage, score) in enumerate(self._ranking(hits, query)[:_WRITTEN_HITS], 1):
                yield {
                    "id": name,
                    "query": collection.queries[query],
                    "rank": rank,
                    "score": round(score, 6),
                    "is_relevant": passage in relevant,
                    "passage_id": collection.passage_ids[passage],
                    "passage": shortened(collection.passages[passage], SHOWN_CHARACTERS),
                }

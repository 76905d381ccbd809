"""Exact search over a collection's passages: by vectors, by BM25, and by both."""

from __future__ import annotations

import re
from typing import Callable, NamedTuple, Sequence

import numpy as np

DEPTH = 100  # passages that are found for each query

_SCORES_AT_A_TIME = 2**24
# BM25's usual constants.
_SATURATION = 1.5
_LENGTH_WEIGHT = 0.75
_FUSION_OFFSET = 60  # of reciprocal rank fusion (Cormack et al. 2009)
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"  # in these scripts, each character counts as a word
_VOWEL_SIGNS = "\u0300-\u036f\u0900-\u0963\u0966-\u0dff"  # which Python does not count among the letters
_WORD = re.compile(rf"[{_UNSPACED}]|(?:[^\W{_UNSPACED}]|[{_VOWEL_SIGNS}])+")


class Hits(NamedTuple):
    """The passages that were found for each query, best first."""

    passages: np.ndarray  # int [queries, depth]
    scores: np.ndarray  # float32 [queries, depth]


def _best(scores_of: Callable[[slice], np.ndarray], queries: int, passages: int, depth: int) -> Hits:
    """`scores_of` gives [some queries, passages]. It is asked for a few at a time, which bounds the memory."""
    depth = min(depth, passages)
    hits = Hits(np.zeros((queries, depth), np.int64), np.zeros((queries, depth), np.float32))
    # A file's passages come in the order of their queries, which must not decide among equal scores.
    shuffled = np.argsort(np.random.RandomState(0).permutation(passages))
    step = max(1, _SCORES_AT_A_TIME // passages)
    for start in range(0, queries, step):
        part = slice(start, start + step)
        scores = np.take(scores_of(part), shuffled, axis=1)
        found = np.sort(np.argpartition(-scores, depth - 1, axis=1)[:, :depth], axis=1)
        order = np.argsort(-np.take_along_axis(scores, found, 1), axis=1, kind="stable")
        best_first = np.take_along_axis(found, order, 1)
        hits.passages[part] = shuffled[best_first]
        hits.scores[part] = np.take_along_axis(scores, best_first, 1)
    return hits


def by_vectors(queries: np.ndarray, passages: np.ndarray, depth: int = DEPTH) -> Hits:
    """Searches by the dot product."""
    return _best(lambda part: queries[part] @ passages.T, len(queries), len(passages), depth)


def _words(text: str) -> list[str]:
    return _WORD.findall(text.lower()) or [""]


def by_bm25(queries: Sequence[str], passages: Sequence[str], depth: int = DEPTH) -> Hits:
    """Searches by Lucene's form of BM25, on lower-cased words with no stemming.

    It is written out here because importing the library bm25s starts JAX, which would take a GPU's memory.
    """
    from sklearn.feature_extraction.text import CountVectorizer

    counter = CountVectorizer(analyzer=_words, dtype=np.float32)
    weights = counter.fit_transform(passages)
    lengths = np.asarray(weights.sum(1)).ravel()
    passages_with_word = np.bincount(weights.indices)
    rarity = np.log1p((len(passages) - passages_with_word + 0.5) / (passages_with_word + 0.5))
    damping = _SATURATION * (1 - _LENGTH_WEIGHT + _LENGTH_WEIGHT * lengths / lengths.mean())
    weights.data *= rarity[weights.indices] / (weights.data + np.repeat(damping, np.diff(weights.indptr)))
    by_word = weights.T.tocsr()
    asked = counter.transform(queries)
    return _best(lambda part: (asked[part] @ by_word).toarray(), len(queries), len(passages), depth)


def fused(of_bm25: Hits, of_vectors: Hits) -> Hits:
    """Joins two searches by reciprocal rank fusion, which needs no common scale of scores.

    As in a search engine, BM25 has not found a passage that shares no word with the query.
    """
    hits = Hits(np.zeros_like(of_vectors.passages), np.zeros_like(of_vectors.scores))
    for query in range(len(hits.passages)):
        totals: dict[int, float] = {}
        matching = of_bm25.passages[query][of_bm25.scores[query] > 0]
        for found in (matching, of_vectors.passages[query]):
            for rank, passage in enumerate(found.tolist(), 1):
                totals[passage] = totals.get(passage, 0) + 1 / (_FUSION_OFFSET + rank)
        best = sorted(totals, key=totals.__getitem__, reverse=True)[: hits.passages.shape[1]]
        hits.passages[query] = best
        hits.scores[query] = [totals[passage] for passage in best]
    return hits

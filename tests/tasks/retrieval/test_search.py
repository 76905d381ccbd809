import math

import numpy as np
import pytest

from pipetune.tasks.retrieval import search


def test_bm25_has_lucenes_scores():
    passages = ["The cat sat.", "the CAT, the cat and the dog", "A dog", "..."]
    hits = search.by_bm25(["cat dog unknown"], passages)
    mean_length = (3 + 7 + 2 + 1) / 4

    def term(count, length):
        return math.log(1 + 2.5 / 2.5) * count / (count + 1.5 * (0.25 + 0.75 * length / mean_length))

    assert hits.passages.tolist() == [[1, 2, 0, 3]]
    assert hits.scores[0] == pytest.approx([term(2, 7) + term(1, 7), term(1, 2), term(1, 3), 0])


@pytest.mark.parametrize(
    "query, passages", [("東京", ["大阪の天気", "東京の天気"]), ("किताब", ["कितना", "यह किताब है"])]
)
def test_bm25_finds_words_in_other_scripts(query, passages):
    hits = search.by_bm25([query], passages)
    assert hits.passages[0, 0] == 1 and hits.scores[0, 1] == 0


def test_equal_scores_do_not_follow_the_order_of_the_file():
    hits = search.by_vectors(np.ones((1, 2)), np.ones((50, 2)))
    assert sorted(hits.passages[0]) == list(range(50)) != hits.passages[0].tolist()


def test_equal_scores_do_not_fill_the_hits_from_one_end_of_the_file():
    """Held-out passages come first, so a search that matches nothing would otherwise find them all."""
    hits = search.by_bm25(["unknown"], [f"passage {number}" for number in range(1000)], 20)
    assert 250 < np.median(hits.passages) < 750 and hits.passages.std() > 150


def test_a_search_in_parts_finds_the_best(monkeypatch):
    monkeypatch.setattr(search, "_SCORES_AT_A_TIME", 100)
    queries, passages = (np.random.RandomState(seed).randn(count, 5) for seed, count in [(0, 7), (1, 40)])
    assert np.array_equal(search.by_vectors(queries, passages, 6).passages, np.argsort(-queries @ passages.T)[:, :6])


def test_fusion_prefers_what_both_searches_find():
    first, second = (search.Hits(np.array([found]), np.ones((1, 3), np.float32)) for found in ([0, 1, 2], [3, 4, 1]))
    hits = search.fused(first, second)
    assert hits.passages.tolist() == [[1, 0, 3]]
    assert hits.scores[0, 0] == pytest.approx(1 / 62 + 1 / 63)


def test_fusion_passes_over_what_shares_no_word_with_the_query():
    of_bm25 = search.Hits(np.array([[2, 1, 3]]), np.array([[4, 0, 0]], np.float32))
    of_vectors = search.Hits(np.array([[0, 1, 2]]), np.ones((1, 3), np.float32))
    assert search.fused(of_bm25, of_vectors).passages.tolist() == [[2, 0, 1]]

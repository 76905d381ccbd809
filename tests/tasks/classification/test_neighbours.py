"""The similarity of texts, and their nearest neighbours."""

import numpy as np
import pytest

from pipetune.data_utils.tokens.examples import Examples
from pipetune.tasks.classification.neighbours import TextVectors, unit
from tests.tasks.classification.few_labels_kit import wordless


def texts_of(token_lists, vectors, counted):
    segments = [[(tokens, [0] * len(tokens))] for tokens in token_lists]
    examples = Examples.from_segments(segments, list(map(len, token_lists)))
    return TextVectors.of(vectors, examples, counted)


@pytest.mark.parametrize("count", [2, 31, 1100])
def test_the_neighbours_are_the_nearest_other_texts_in_order(count):
    vectors = unit(np.random.RandomState(0).randn(count, 8))
    cosines = vectors @ vectors.T
    np.fill_diagonal(cosines, -2)
    neighbours = wordless(vectors).neighbours()
    highest = -np.sort(-cosines, axis=1)[:, : min(30, count - 1)]
    np.testing.assert_allclose(np.take_along_axis(cosines, neighbours.rows, 1), highest, atol=1e-6)
    np.testing.assert_allclose(neighbours.similarities, 0.7 * highest, atol=1e-6)


def test_shared_words_and_their_order_tell_apart_texts_with_one_vector():
    texts = texts_of([[1, 2, 3], [7, 8, 9], [3, 2, 1]] * 2, np.ones((6, 4)), counted=6)
    neighbours = texts.neighbours()
    assert neighbours.rows[0, 0] == 3
    assert set(neighbours.rows[0, 1:3]) == {2, 5}
    same, reordered, _, unrelated, _ = neighbours.similarities[0]
    assert same == pytest.approx(0.3)
    assert unrelated == 0
    assert 0.05 < reordered < 0.25


def test_texts_that_are_not_counted_change_no_similarity_of_the_others():
    counted = [[1, 2, 3], [1, 2, 4], [1, 5, 3], [1, 6]]
    vectors = np.random.RandomState(0).randn(6, 4)
    alone = texts_of(counted, vectors[:4], 4).neighbours()
    with_more = texts_of([*counted, [1, 2, 4], [1, 2, 6]], vectors, 4)[:4].neighbours()
    np.testing.assert_array_equal(with_more.similarities, alone.similarities)

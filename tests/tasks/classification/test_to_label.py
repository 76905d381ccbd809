"""The choice of rows to label, on made-up clusters."""

import numpy as np

from pipetune.data_utils.schemas.rows import LabelSpace
from pipetune.tasks.classification import to_label
from tests.tasks.classification.few_labels_kit import wordless

LABELS = LabelSpace("single_label", ("a", "b"))
CLUSTERS = np.repeat(np.arange(5), [25, 25, 25, 15, 1])
VECTORS = np.eye(16)[CLUSTERS] + 0.03 * np.random.RandomState(0).randn(len(CLUSTERS), 16)


def chosen(cluster_doubts, labelled_clusters=()):
    texts = wordless(VECTORS)
    labelled = wordless(np.eye(16)[list(labelled_clusters)])
    return to_label.choose(LABELS, np.array(cluster_doubts)[CLUSTERS], texts, labelled, texts.neighbours())


def test_each_doubtful_group_gets_a_row_before_any_gets_two_or_an_odd_text_gets_one():
    assert CLUSTERS[chosen([0.4, 0.5, 0.001, 0.4, 1])[:4]].tolist() == [1, 0, 3, 4]


def test_a_group_with_a_labelled_row_waits():
    assert CLUSTERS[chosen([0.4, 0.5, 0.001, 0.4, 1], labelled_clusters=[1])[:3]].tolist() == [0, 3, 4]


def test_hundreds_of_doubtful_near_duplicates_get_one_row():
    random = np.random.RandomState(0)
    texts = wordless(np.concatenate([np.ones(64) + 0.3 * random.randn(300, 64), random.randn(200, 64)]))
    doubts = np.repeat([0.9, 0.1], [300, 200])
    rows = to_label.choose(LABELS, doubts, texts, texts[:0], texts.neighbours())
    assert np.flatnonzero(rows < 300).tolist() == [0]


def test_no_row_is_listed_twice_even_if_nothing_is_in_doubt():
    assert sorted(chosen([0] * 5)) == list(range(len(CLUSTERS)))


def test_two_sure_models_that_disagree_leave_a_row_in_doubt():
    first = np.array([[50.0, 0], [50, 0]])
    second = np.array([[50.0, 0], [0, 50]])
    np.testing.assert_allclose(to_label.doubts_of([first, second]), [0, 0.5], atol=1e-9)

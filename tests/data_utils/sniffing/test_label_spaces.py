"""The label space of a run, alone and against a fine-tuned model's names."""

import pytest

from pipetune.data_utils.schemas.rows import LabelSpace
from tests.data_utils.file_samples import labels_of, load, save_labels, warnings_in

SENTIMENT = LabelSpace("single_label", ("Positive", "Negative", "Neutral"))
SCORING = {"do_training": False}


@pytest.mark.parametrize(
    ("cells", "warning"),
    [
        (["praise", "praise", "Praise", "fault"], "'praise', 'Praise' are read as one"),
        (["top up", "top  up", "fault"], "'top up', 'top  up' are read as one"),
        (["praise", "praise.", "ｐｒａｉｓｅ", "fault"], "'praise', 'praise.', 'ｐｒａｉｓｅ' are read as one"),
        (["0", "1", "2", "n/a"], "'n/a' is read as no label, in 1 row"),
        (["a", "b", "#N/A"], "'#N/A' is read as no label, in 1 row"),
        (["a", "", "b"], "1 row without a label, taken as unlabelled text"),
        (range(101, 109), "Most of the 8 labels occur only once"),
    ],
)
def test_labels_that_are_merged_or_left_out_get_a_warning(tmp_path, caplog, cells, warning):
    load(save_labels(tmp_path, cells))
    assert warning in warnings_in(caplog)


def test_a_class_that_training_lacks_is_named_and_kept(tmp_path, caplog):
    dataset = load(save_labels(tmp_path, "ac"), validation_file=save_labels(tmp_path, "ab", "dev.csv"))
    assert (dataset.labels.names, labels_of(dataset)) == (("a", "b", "c"), ["a", "c"])
    assert "dev.csv has labels that no training row has, so the model cannot learn them: 'b'" in warnings_in(caplog)


@pytest.mark.parametrize("cells", [["Negative", "Positive"], ["NEGATIVE", "positive"], ["1", "0", "2"]])
def test_a_model_s_names_keep_their_order(tmp_path, cells):
    dataset = load(save_labels(tmp_path, cells), known=SENTIMENT)
    assert dataset.labels is SENTIMENT
    assert dataset.phases[0].targets.tolist()[:2] == [1, 0]


@pytest.mark.parametrize("cells", [["Negative", "Angry"], ["0", "1"], ["1", "2", "3"], ["0.5", "1"]])
def test_other_labels_are_another_task(tmp_path, cells):
    path = save_labels(tmp_path, cells)
    assert load(path, known=SENTIMENT).labels == load(path).labels


def test_numbers_as_a_model_s_names_are_not_positions(tmp_path):
    known = LabelSpace("single_label", ("1", "0"))
    assert load(save_labels(tmp_path, [0, 1]), known=known).phases[0].targets.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("known", "cells", "targets"),
    [
        (SENTIMENT, ["1", "1"], [1, 1]),
        (LabelSpace("regression", ("score",)), ["1", "4"], [1.0, 4.0]),
        (LabelSpace("multi_label", ("b", "a")), ["a", "b"], [[0, 1], [1, 0]]),
    ],
)
def test_scoring_follows_the_model_s_problem(tmp_path, known, cells, targets):
    dataset = load(validation_file=save_labels(tmp_path, cells), known=known, run=SCORING)
    assert (dataset.labels, dataset.phases) == (known, [])
    assert dataset.held_out["validation"].targets.tolist() == targets

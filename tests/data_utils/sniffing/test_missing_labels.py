"""Cells that mean no label."""

import pytest

from tests.data_utils.file_samples import CASES, load, save_labels, warnings_in


def test_a_rare_dash_is_left_out_and_counted(caplog):
    dataset = load(CASES / "nli_dash.jsonl")
    assert (dataset.labels.names, len(dataset.phases[0])) == (("contradiction", "entailment", "neutral"), 22)
    assert "'-' is read as no label, in 2 rows" in warnings_in(caplog)
    assert "-" in load(CASES / "nli_dash.jsonl", no_label=[]).labels.names
    assert "neutral" not in load(CASES / "nli_dash.jsonl", no_label=["-", "neutral"]).labels.names


@pytest.mark.parametrize(
    ("others", "rare", "is_class"),
    [("+0", "-", True), ("012", "-1", False), ("ab", "-1", False), ("ab", "?", False)],
)
def test_a_scale_keeps_its_rare_class(tmp_path, others, rare, is_class):
    assert (rare in load(save_labels(tmp_path, [*others * 20, rare])).labels.names) == is_class


def test_a_test_file_of_marks_is_predicted_and_not_scored():
    test = load(CASES / "marks_train.tsv", test_file=CASES / "marks_test_none.tsv").held_out["test"]
    assert (len(test), test.targets) == (6, None)


def test_a_class_that_is_called_none_is_scored(tmp_path):
    test = save_labels(tmp_path, ["NONE"] * 2, "test.csv")
    assert load(save_labels(tmp_path, ["NONE", "SOME"]), test_file=test).held_out["test"].targets.tolist() == [0, 0]


def test_minus_one_as_a_data_frame_writes_it(tmp_path):
    train = save_labels(tmp_path, ["0.0", "1.0", "2.0"] * 20 + ["-1.0"])
    dataset = load(train, test_file=save_labels(tmp_path, ["-1.0"] * 30, "test.csv"))
    assert (dataset.labels.names, dataset.held_out["test"].targets) == (tuple("012"), None)


@pytest.mark.parametrize(("classes", "is_scored"), [(["a", "b"], False), (["0", "1"], True), (["true", "false"], True)])
def test_a_test_file_of_zeros_is_unlabelled_if_the_classes_are_words(tmp_path, classes, is_scored):
    dataset = load(save_labels(tmp_path, classes), test_file=save_labels(tmp_path, [0, 0], "test.csv"))
    assert (len(dataset.labels.names), dataset.held_out["test"].targets is not None) == (2, is_scored)

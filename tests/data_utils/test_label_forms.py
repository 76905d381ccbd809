"""What label cells mean, alone and against a fine-tuned model's names."""

import logging

import numpy as np
import pytest

from pipetune.data_utils.dataset import LabelSpace
from tests.data_utils.file_samples import as_csv, labels_of, load, refusal, save, save_labels, warnings_in

SENTIMENT = LabelSpace("single_label", ("Positive", "Negative", "Neutral"))
SCORING = {"do_training": False}


@pytest.mark.parametrize(
    ("cells", "names"),
    [
        (["10", "2", "-1", "2.0"], ("-1", "2", "10")),
        (["level 10", "level 2", "Level 3"], ("level 2", "Level 3", "level 10")),
        (["0.0", "1.0"], ("0", "1")),
        (["0,0", "1,0", "1,0"], ("0", "1")),
        (["1.000000e+00", "0.000000e+00"], ("0", "1")),
        (["007", "7"], ("007", "7")),
        (["TRUE", "true", "False"], ("False", "TRUE")),
        (["NA", "null", "None", "nan"], ("NA", "nan", "None", "null")),
        ([" a", "a ", "é", "e\u0301"], ("a", "é")),
        (["['a']", "['b']"], ("a", "b")),
        (["Food, drink", "Travel"], ("Food, drink", "Travel")),
    ],
)
def test_classes(tmp_path, cells, names):
    assert load(save_labels(tmp_path, cells)).labels == LabelSpace("single_label", names)


@pytest.mark.parametrize(
    ("cells", "amounts"),
    [
        (["1.5", "2", "-2.5e-1"], [1.5, 2, -0.25]),
        (["1,5", "2", "4,25"], [1.5, 2, 4.25]),
        (["−0,5", "１.５"], [-0.5, 1.5]),
        (["1,234.5", "1.234,5"], [1234.5, 1234.5]),
    ],
)
def test_amounts(tmp_path, cells, amounts):
    dataset = load(save_labels(tmp_path, cells))
    assert (dataset.labels.problem, labels_of(dataset)) == ("regression", amounts)
    assert dataset.phases[0].targets.dtype == np.float32


@pytest.mark.parametrize(
    "cells",
    [
        ['["a", "b"]', '["b"]', "[]", '["a"]'],
        ["['a', 'b']", "['b']", "[]", "['a']"],
        ["['a' 'b']", "['b']", "[]", "['a']"],
        ["[a, b]", "b", "", "a"],
        ["a, b", "b", "", "a"],
        ["b|a", "b", "", "a"],
        ["a;b;", "b", "", "a"],
    ],
)
def test_lists_in_a_cell(tmp_path, cells):
    assert labels_of(load(save_labels(tmp_path, cells))) == [["a", "b"], ["b"], [], ["a"]]


def test_lists_of_0_and_1_are_positions(tmp_path):
    assert labels_of(load(save_labels(tmp_path, ["[1, 0, 1]", "[0. 1. 0.]"]))) == [["0", "2"], ["1"]]


def test_the_separator_can_be_given(tmp_path):
    assert labels_of(load(save_labels(tmp_path, ["a/b, c", "a"]), label_separator="/")) == [["a", "b, c"], ["a"]]


@pytest.mark.parametrize(("yes", "no"), [("1", "0"), ("1.0", "0.0"), ("TRUE", "FALSE"), ("x", "")])
def test_one_column_for_each_label(tmp_path, yes, no):
    rows = [["text", "spam", "rude"], ["first text", yes, yes], ["second text", no, no], ["third text", yes, no]]
    assert labels_of(load(save(tmp_path, as_csv(rows)))) == [["rude", "spam"], [], ["spam"]]


def test_label_columns_hold_only_marks(tmp_path, caplog):
    content = "text,a,b\nfirst text,1,0\nsecond text,0,1\nthird text,,0\n"
    assert labels_of(load(save(tmp_path, content), problem="single_label")) == ["a", "b"]
    assert "1 row without a label" in warnings_in(caplog)
    assert "line 5: 'b' is '2'" in refusal(save(tmp_path, content + "fourth text,1,2\n"), label_column=["a", "b"])


def test_a_comma_between_digits_is_never_settled_in_silence(tmp_path, caplog):
    ratings = save_labels(tmp_path, ["3", "4", "5", "4,5", "3,5"])
    assert "line 5: '4,5' could be two labels, or a number" in refusal(ratings)
    assert labels_of(load(ratings, problem="regression"))[-1] == 3.5
    assert labels_of(load(ratings, problem="multi_label"))[-1] == ["3", "5"]
    emotions = save_labels(tmp_path, ["3", "10", "4", "7", "3,10", "3,4", "4,7"])
    assert labels_of(load(emotions))[4] == ["3", "10"]
    assert "read '3,10' as two labels" in warnings_in(caplog)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1.5", "2.5", "n/a"], "line 4: the label 'n/a' is not a number"),
        (["1.5", "2.5", "1e300"], "line 4: the label '1e300'"),
        (["950", "1,200"], "could mark thousands"),
        (range(100, 4000, 100), "could be classes or amounts"),
        (["a", "a"], "every row has the label 'a'"),
        (["", ""], "is empty in every row"),
        ([f"class{number}" for number in range(10_001)], "the limit is 10,000"),
    ],
)
def test_unclear_or_unusable_labels_are_refused(tmp_path, cells, message):
    assert message in refusal(save_labels(tmp_path, cells))


@pytest.mark.parametrize(
    ("cells", "warning"),
    [
        (["praise", "praise", "Praise", "fault"], "'Praise', 'praise' differ only in case"),
        (["top up", "top  up", "fault"], "'top  up', 'top up' differ"),
        (["praise", "praise.", "ｐｒａｉｓｅ"], "'praise', 'praise.', 'ｐｒａｉｓｅ' differ"),
        (["0", "1", "2", "n/a"], "line 5: 'n/a' counts as a class"),
        (["a", "b", "#N/A"], "line 4: '#N/A' counts as a class"),
        (["Food, drink", "Travel"], "read 'Food, drink' as one class"),
        (["a", "", "b"], "1 row without a label, left out"),
        (list(range(30)) * 2, "If they are amounts"),
        (range(101, 109), "Most of the 8 labels occur only once"),
    ],
)
def test_doubtful_labels_get_a_warning(tmp_path, caplog, cells, warning):
    load(save_labels(tmp_path, cells))
    assert warning in warnings_in(caplog)


def test_a_row_of_totals_is_reported(tmp_path, caplog):
    load(save(tmp_path, "text;score\nfirst text;1,5\nsecond text;2,25\nTotal;3,75\n"))
    assert "line 4: 'Total' is read as an example" in warnings_in(caplog)


def test_the_problem_is_printed_and_can_be_overridden(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    stars = save_labels(tmp_path, [1, 5, 3])
    assert load(stars).labels.problem == "single_label"
    assert "single_label, with 3 classes: '1', '3', '5'. --data.problem overrides" in caplog.text
    assert labels_of(load(stars, problem="regression")) == [1, 5, 3]
    assert load(save_labels(tmp_path, ["1.1", "1.10"]), problem="single_label").labels.names == ("1.1", "1.10")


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

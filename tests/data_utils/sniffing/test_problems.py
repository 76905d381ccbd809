"""What label cells mean."""

import logging

import numpy as np
import pytest

from tests.data_utils.file_samples import labels_of, load, refusal, save, save_labels, warnings_in


@pytest.mark.parametrize(
    ("cells", "amounts"),
    [
        (["1.5", "2", "-2.5e-1"], [1.5, 2, -0.25]),
        (["1,5", "2", "4,25"], [1.5, 2, 4.25]),
        (["−0,5", "１.５"], [-0.5, 1.5]),
        (["1,234.5", "1.234,5", "2"], [1234.5, 1234.5, 2]),
    ],
)
def test_amounts(tmp_path, cells, amounts):
    dataset = load(save_labels(tmp_path, cells))
    assert (dataset.labels.problem, labels_of(dataset)) == ("regression", amounts)
    assert dataset.phases[0].targets.dtype == np.float64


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


def test_a_comma_between_digits_is_never_settled_in_silence(tmp_path, caplog):
    ratings = save_labels(tmp_path, ["3", "4", "5", "4,5", "3,5"])
    assert "line 5: '4,5' could be two labels, or a number" in refusal(ratings)
    assert labels_of(load(ratings, problem="regression"))[-1] == 3.5
    assert labels_of(load(ratings, problem="multi_label"))[-1] == ["3", "5"]
    emotions = save_labels(tmp_path, ["3", "10", "4", "7", "3,10", "3,4", "4,7"])
    assert labels_of(load(emotions))[4] == ["3", "10"]
    decimals = save_labels(tmp_path, ["3", "1", "4", "7", "7,1", "3,4", "4,7"])
    assert "could be two labels, or a number" in refusal(decimals)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1.5", "2.5", "n/a"], "line 4: the label 'n/a' is not a number"),
        (["1.5", "2.5", "1e300"], "line 4: the label '1e300'"),
        (["950", "1,200"], "could mark thousands"),
        (range(100, 4000, 100), "could be classes or regression targets"),
        (["a", "a"], "every row has the label 'a'"),
        (["", ""], "is empty in every row"),
        ([f"class{number}" for number in range(10_001)], "the limit is 10,000"),
    ],
)
def test_unclear_or_unusable_labels_are_refused(tmp_path, cells, message):
    assert message in refusal(save_labels(tmp_path, cells))


def test_a_row_of_totals_is_left_out(tmp_path, caplog):
    assert labels_of(load(save(tmp_path, "text;score\nfirst text;1,5\nsecond text;2,25\nTotal;3,75\n"))) == [1.5, 2.25]
    assert "line 4: the row 'Total' is left out" in warnings_in(caplog)


def test_the_problem_is_printed_and_can_be_overridden(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    stars = save_labels(tmp_path, [1, 5, 3])
    assert load(stars).labels.problem == "single_label"
    assert "single_label, with 3 classes: '1', '3', '5'. --data.problem overrides" in caplog.text
    assert labels_of(load(stars, problem="regression")) == [1, 5, 3]
    assert load(save_labels(tmp_path, ["1.1", "1.10"]), problem="single_label").labels.names == ("1.1", "1.10")


@pytest.mark.parametrize("form", ["${},299.00", "{},299 USD", "{},5 %", "R$ {}.299,90", "-{},5 €"])
def test_amounts_with_a_unit_are_no_lists(tmp_path, form):
    path = save_labels(tmp_path, [form.format(number) for number in (1, 2, 1, 2)])
    assert "looks like a formatted number" in refusal(path)
    assert set(load(path, problem="single_label").labels.names) == {form.format(1), form.format(2)}


def test_a_few_amounts_that_recur_are_classes(tmp_path, caplog):
    assert set(load(save_labels(tmp_path, ["$500", "$1,000", "$1,500"] * 5)).labels.names) == {
        "$500",
        "$1,000",
        "$1,500",
    }

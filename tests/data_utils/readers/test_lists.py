"""Vectors, soft targets, and names that only look like lists."""

import json
import shlex
from itertools import permutations

import numpy as np
import pytest

from tests.data_utils.file_samples import CASES, TEAMS, labels_of, load, refusal, save_labels, warnings_in


def test_bare_vectors_are_labels_by_position():
    dataset = load(CASES / "bare_vector.csv")
    assert (dataset.labels.names, dataset.phases[0].targets[:2].tolist()) == (tuple("012"), [[1, 1, 0], [0, 1, 0]])


SPELLINGS = ["{} {} {}", "{};{};{}", "{}|{}|{}", "({}, {}, {})", "{{{},{},{}}}", "{}.0,{}.0,{}.0", "{}\t{}\t{}"]
SPELLINGS += [
    "c({}, {}, {})",
    "array([{}, {}, {}], dtype=int8)",
    "tensor([{}., {}., {}.])",
    "[[{} {} {}]]",
    "[{},{}, {}]",
    "[np.int64({}), np.int64({}), np.int64({})]",
    "[tensor({}.), tensor({}.), tensor({}.)]",
]


@pytest.mark.parametrize("form", SPELLINGS)
def test_any_spelling_of_a_vector(tmp_path, form):
    rows = [[1, 1, 0], [0, 0, 1]]
    assert load(save_labels(tmp_path, [form.format(*row) for row in rows])).phases[0].targets.tolist() == rows


def test_digits_that_may_be_vectors_name_the_option(tmp_path, caplog):
    bits = save_labels(tmp_path, ["110", "001"])
    assert "If each digit is a label: --data.problem multi_label" in refusal(bits)
    assert load(bits, problem="single_label").labels.names == ("001", "110")
    assert labels_of(load(bits, problem="multi_label")) == [["0", "1"], ["2"]]
    pairs = save_labels(tmp_path, ["1,0", "0,1", "1,1"])
    assert "could be two labels, or a number" in refusal(pairs)
    assert labels_of(load(pairs, problem="multi_label")) == [["0"], ["1"], ["0", "1"]]


@pytest.mark.parametrize("cells", [["('a', 'b')", "('b',)"], ["{'a', 'b'}", "{'b'}"], ['c("a", "b")', "b"]])
def test_tuples_and_sets_of_names(tmp_path, cells):
    assert labels_of(load(save_labels(tmp_path, cells))) == [["a", "b"], ["b"]]


def test_shares_that_sum_to_one_are_a_soft_single_label():
    dataset = load(CASES / "soft_vectors.jsonl")
    assert (dataset.labels.problem, labels_of(dataset)[:3]) == ("single_label", ["0", "1", "2"])
    np.testing.assert_allclose(dataset.phases[0].soft_targets[0], [0.6, 0.2, 0.2], rtol=1e-6)


def test_other_shares_are_soft_labels():
    dataset = load(CASES / "soft_columns.csv", label_column=["billing", "shipping", "login"])
    assert (dataset.labels.problem, dataset.labels.names, labels_of(dataset)[1]) == ("multi_label", TEAMS, ["shipping"])
    np.testing.assert_allclose(dataset.phases[0].soft_targets[1], [0.2, 0.2, 0.8])


@pytest.mark.parametrize("problem", [None, "single_label"])
def test_names_in_brackets_stay_untouched(problem):
    assert set(load(CASES / "bracket_names.csv", problem=problem).labels.names) == {"[bug]", "bug", "[ui] crash [p1]"}


def test_spaces_between_labels_name_the_option(tmp_path, caplog):
    load(save_labels(tmp_path, ["very good", "good", "bad", "very bad", "C#", "F#"] * 2))
    assert not warnings_in(caplog)
    assert "--data.label-separator space" in refusal(CASES / "space_tags.csv")
    assert "shipping login" in load(CASES / "space_tags.csv", label_form="names").labels.names
    assert load(CASES / "space_tags.csv", label_separator="space").labels.names == TEAMS


@pytest.mark.parametrize("name", ["onehot.csv", "spacy_cats.jsonl"])
def test_one_label_in_every_row_is_one_class_a_row(name):
    assert labels_of(load(CASES / name))[1].endswith("shipping")
    assert load(CASES / name, problem="multi_label").labels.problem == "multi_label"


@pytest.mark.parametrize(
    ("cells", "line"),
    [
        (["1,1,0", "0,0,1"] * 3 + ["1,0"], 8),
        (["[0.7, 0.2, 0.1]"] * 5 + ["[0.5, 0.5]"], 7),
        (["[3, 1, 0]", "[0, 2, 2]"], 2),
    ],
)
def test_broken_vectors_are_not_read_as_names(tmp_path, cells, line):
    path = save_labels(tmp_path, cells)
    assert f"line {line}: the labels look like vectors" in refusal(path)
    assert load(path, problem="multi_label").labels.problem == "multi_label"


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_an_object_of_probabilities_in_a_cell(tmp_path, spell):
    hard = load(save_labels(tmp_path, map(spell, [{"a": True, "b": True, "c": False}, {"a": 0, "b": 1, "c": 0}])))
    assert (hard.labels.names, labels_of(hard)) == (tuple("abc"), [["a", "b"], ["b"]])
    soft = load(save_labels(tmp_path, map(spell, [{"a": 0.75, "b": 0.25}, {"b": 1, "a": 0}])))
    assert (labels_of(soft), soft.phases[0].soft_targets.tolist()) == (["a", "b"], [[0.75, 0.25], [0, 1]])


def test_names_that_all_hold_a_hash_stay_whole(tmp_path):
    names = ["DRINKS#PRICES", "DRINKS#QUALITY", "FOOD#PRICES", "FOOD#QUALITY"]
    assert labels_of(load(save_labels(tmp_path, names))) == names


def test_labels_on_lines_of_one_cell(tmp_path):
    assert labels_of(load(save_labels(tmp_path, ["a\nb", "a", "b"]))) == [["a", "b"], ["a"], ["b"]]


@pytest.mark.parametrize("separator", [":", " and "])
def test_other_signs_between_classes_name_the_option(tmp_path, caplog, separator):
    path = save_labels(tmp_path, ["a", "b", f"a{separator}b"])
    assert f"--data.label-separator {shlex.quote(separator)}" in refusal(path)
    assert load(path, label_separator=separator).labels.names == ("a", "b")


def test_tags_that_never_stand_alone_name_the_option(tmp_path, caplog):
    path = save_labels(tmp_path, [f"{a} {b}" for a in "abcde" for b in "abcde" if a < b] * 2)
    assert "--data.label-separator space" in refusal(path)


def test_millions_are_no_broken_vectors(tmp_path):
    assert "could mark thousands" in refusal(save_labels(tmp_path, ["2,000,000", "3,100,000"]))


@pytest.mark.parametrize(
    ("start", "between", "end"),
    [
        ("<", "><", ">"),
        ("[", "][", "]"),
        ("{", ",", "}"),
        ("[np.str_('", "'), np.str_('", "')]"),
        ("", ";#", ""),
    ],
)
def test_other_programs_lists(tmp_path, start, between, end):
    rows = [["billing"], ["login"], ["billing", "shipping"], ["login", "shipping"]]
    assert labels_of(load(save_labels(tmp_path, [start + between.join(row) + end for row in rows]))) == rows


def test_one_name_in_brackets_in_every_row_is_a_class(tmp_path):
    assert load(save_labels(tmp_path, ["<none>", "{x}", "<none>"])).labels.names == ("<none>", "{x}")


def test_a_hash_lists_labels_even_if_some_are_rare(tmp_path):
    labels = ["billing", "login", "billing#tax", "login#phone"]
    assert labels_of(load(save_labels(tmp_path, labels))) == [label.split("#") for label in labels]


def test_lists_are_not_taken_for_names_with_spaces(tmp_path, caplog):
    load(save_labels(tmp_path, [json.dumps(list(pair)) for pair in permutations("abcde", 2)]))
    assert not warnings_in(caplog)


def test_a_comma_that_may_mark_thousands_needs_the_option(tmp_path):
    path = save_labels(tmp_path, ["974", "1,111"])
    assert "line 3: '1,111' has a comma that could mark thousands" in refusal(path, problem="regression")
    assert labels_of(load(path, problem="regression", decimal_sign="point")) == [974, 1111]
    assert labels_of(load(path, problem="regression", decimal_sign="comma")) == [974, 1.111]


@pytest.mark.parametrize("sign", ["\u3001", "\uff0c"])
def test_a_chinese_comma_between_classes_names_the_option(tmp_path, caplog, sign):
    path = save_labels(tmp_path, ["a", "b", f"a{sign}b"])
    assert f"--data.label-separator '{sign}'" in refusal(path)
    assert labels_of(load(path, label_separator=sign)) == [["a"], ["b"], ["a", "b"]]


def test_hashtags_keep_their_signs(tmp_path):
    assert load(save_labels(tmp_path, ["#a", "#b", "#a;#b"])).labels.names == ("#a", "#b")


def test_names_with_a_hash_stay_classes_beside_one_without(tmp_path):
    names = ("Spam", "Tier#1", "Tier#2", "Tier#3")
    assert load(save_labels(tmp_path, names)).labels.names == names


@pytest.mark.parametrize("cells", [["{'a', 'b'}", "set()", "{'b'}"], ['c("a", "b")', "character(0)", "b"]])
def test_the_empty_set_and_r_s_empty_vector(tmp_path, cells):
    assert labels_of(load(save_labels(tmp_path, cells))) == [["a", "b"], [], ["b"]]

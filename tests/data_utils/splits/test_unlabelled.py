"""Which texts are a run's unlabelled ones, and the classes that the options declare."""

import pytest

import pipetune
from pipetune import UserError
from pipetune.data_utils.splits.loading import load_dataset
from pipetune.options.flags import Parser
from pipetune.options.training import Options
from tests import kit

LABELLED = [{"message": f"text number {index}", "intent": "ab"[index % 2] * 3} for index in range(20)]


def load(tmp_path, **data):
    for name, value in data.items():
        if name.endswith("_file"):
            data[name] = str(tmp_path / f"{name}.{'txt' if isinstance(value, str) else 'csv'}")
            if isinstance(value, str):
                (tmp_path / f"{name}.txt").write_text(value)
            else:
                kit.write_rows(data[name], value)
    return load_dataset(pipetune.load_options(data=data))


def test_empty_labels_and_a_file_of_lines_are_joined_under_the_training_files_columns(tmp_path):
    rows = [{**row, "shop": "north"} for row in [*LABELLED, {"message": "no label yet", "intent": ""}]]
    dataset = load(tmp_path, train_file=rows, unlabelled_file="first line of text\nsecond line of text\n")
    kept = dataset.unlabelled.rows.kept
    assert sorted(zip(kept["message"], kept["shop"])) == [
        ("first line of text", ""),
        ("no label yet", "north"),
        ("second line of text", ""),
    ]
    assert dataset.unlabelled.label_column == "intent"
    assert len(dataset.phases[0]) + len(dataset.held_out["validation"]) == len(LABELLED)


def test_repeats_and_texts_that_have_a_label_anywhere_are_left_out(tmp_path):
    train = [*LABELLED, {"message": "'=1+1 is two", "intent": "aaa"}]
    test = [{"message": "scored in the test", "intent": "aaa"}, {"message": "only predicted", "intent": ""}]
    texts = [*(row["message"].upper() for row in LABELLED), "=1+1 is two", "scored in the test", "only predicted"]
    unlabelled = [{"message": text} for text in [*texts, "a new one", "A new  one"]]
    dataset = load(tmp_path, train_file=train, test_file=test, unlabelled_file=unlabelled)
    assert sorted(dataset.unlabelled.rows.texts[0]) == ["a new one", "only predicted"]


def test_a_group_that_is_scored_gives_no_unlabelled_text(tmp_path):
    train = [{**row, "customer": f"c{index}"} for index, row in enumerate(LABELLED)]
    unlabelled = [{"message": f"more from c{index}", "customer": f"c{index}"} for index in range(20)]
    dataset = load(tmp_path, train_file=train, unlabelled_file=unlabelled, group_column="customer")
    assert set(dataset.unlabelled.rows.kept["customer"]) == set(dataset.phases[0].groups)


def test_the_sample_of_a_long_file_comes_from_all_of_it_in_any_order(tmp_path):
    rows = [{"text": f"line {index}"} for index in range(5000)]
    samples = [
        load(tmp_path, classes=["a", "b"], unlabelled_file=each, max_unlabelled_rows=200).unlabelled.rows.texts[0]
        for each in (rows, rows[::-1])
    ]
    assert samples[0] == samples[1]
    assert len(samples[0]) == 200
    assert 70 < sum(int(text.split()[1]) < 2500 for text in samples[0]) < 130


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"train_file": LABELLED, "classes": ["x", "y"]}, "No class of data.classes .* matches a label"),
        ({"train_file": LABELLED, "classes": ["aaa", "bbbb"]}, "line 3: 'bbb' is not among .* Did you mean 'bbbb'"),
        ({"classes": ["a", "b"], "unlabelled_file": ""}, "is empty"),
        ({"classes": ["a", "b"], "unlabelled_file": [{"id": 1, "text": ""}]}, "has no texts"),
        ({"unlabelled_file": "some text\n"}, "Nothing says what the classes"),
        ({"classes": ["names.txt"]}, "nothing to tell apart"),
        ({"classes": ["Late fee", "late_fee"]}, "one class twice"),
        ({"train_file": LABELLED, "problem": "multi_label", "unlabelled_file": "a text\n"}, "only a teacher"),
        ({"train_file": LABELLED, "problem": "multi_label", "other_class": "none"}, "one class for each row"),
    ],
)
def test_mistakes_are_named(tmp_path, data, message):
    with pytest.raises(UserError, match=message):
        load(tmp_path, **data)


@pytest.mark.parametrize(
    ("words", "classes"),
    [
        (["a", "b c"], ["a", "b c"]),
        (["a,b"], ["a", "b"]),
        (["{a: 'x, y', no: null}"], {"a": "x, y", "no": None}),
        (["[a, {b: x}]"], {"a": None, "b": "x"}),
    ],
)
def test_classes_are_a_list_or_a_mapping(words, classes):
    parser = Parser("train", "", "")
    parser.add_options(Options)
    assert pipetune.load_options(**parser.parse(["--data.classes", *words])).data.classes == classes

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
        ({"train_file": LABELLED, "other_class": ""}, "other_class"),
        ({"train_file": [{"text": "", "label": "a"}] * 3, "classes": ["a", "b"]}, "no row has both"),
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


def asked_about(count, labelled):
    """Returns the rows of a to_label.csv in which the first few labels have been filled in."""
    rows = []
    for index in range(count):
        name = "ab"[index % 2] * 3
        label = name if index < labelled else ""
        rows.append({"text": f"some text number {index}", "label": label, "suggestion": name})
    return rows


def labelled_count(dataset):
    return len(dataset.phases[0]) + len(dataset.held_out["validation"])


@pytest.mark.parametrize("titles", [("text", "label", "notes", "suggestion"), ("text", "suggestion", "label")])
def test_the_labels_are_found_after_columns_have_been_added_or_moved(tmp_path, titles):
    rows = [*asked_about(40, labelled=20), {"text": "aaa", "label": "aaa", "suggestion": "aaa"}]
    rows = [{title: row.get(title, "") for title in titles} for row in rows]
    assert labelled_count(load(tmp_path, train_file=rows, classes=["aaa", "bbb"])) == 21


def test_an_empty_column_and_one_of_classes_without_a_usual_name_stop_the_run(tmp_path):
    rows = asked_about(40, labelled=20)
    rows = [{"text": row["text"], "old": row["label"], "dept": "", "suggestion": row["suggestion"]} for row in rows]
    with pytest.raises(UserError, match="could be in 'old', 'dept'"):
        load(tmp_path, train_file=rows, classes=["aaa", "bbb"])
    assert labelled_count(load(tmp_path, train_file=rows, label_column="old")) == 20


def test_a_row_that_one_round_left_empty_may_be_labelled_in_the_next(tmp_path):
    first = kit.write_rows(tmp_path / "first.csv", asked_about(100, labelled=20))
    second = kit.write_rows(tmp_path / "second.csv", asked_about(100, labelled=70)[20:])
    dataset = load_dataset(pipetune.load_options(data={"train_file": [first, second]}))
    assert labelled_count(dataset) == 70
    assert len(dataset.unlabelled.rows) == 30


def test_texts_come_back_from_the_list_without_the_apostrophe_for_spreadsheets(tmp_path):
    rows = [{**row, "text": f"'@shop {row['text']}"} for row in asked_about(30, labelled=20)]
    rows.append({"text": "'tis only a quote", "label": "", "suggestion": "aaa"})
    texts = [f"@shop some text number {index}" for index in range(30)]
    dataset = load(tmp_path, train_file=rows, unlabelled_file=[{"text": text} for text in texts])
    assert set(dataset.phases[0].texts[0]) < set(texts)
    assert sorted(dataset.unlabelled.rows.texts[0]) == ["'tis only a quote", *texts[20:]]


@pytest.mark.parametrize("name", ["-1", "N/A", "?"])
def test_examples_of_other_are_not_taken_for_rows_without_a_label(tmp_path, name):
    rows = [*LABELLED, *({"message": f"something else {index}", "intent": name} for index in range(3))]
    dataset = load(tmp_path, train_file=rows, other_class=name)
    assert dataset.labels.other == name
    assert labelled_count(dataset) == len(rows)


def test_the_flag_that_is_offered_for_the_unlabelled_files_text_column_works(tmp_path):
    rows = [{"first": f"one of the texts {index}", "second": f"quite another one {index}"} for index in range(20)]
    with pytest.raises(UserError, match=r"--data.per-file .*unlabelled_file.csv.*text_columns"):
        load(tmp_path, train_file=LABELLED, unlabelled_file=rows)
    per_file = {"unlabelled_file.csv": {"text_columns": "second"}}
    options = {"train_file": str(tmp_path / "train_file.csv"), "unlabelled_file": str(tmp_path / "unlabelled_file.csv")}
    dataset = load_dataset(pipetune.load_options(data={**options, "per_file": per_file}))
    assert set(dataset.unlabelled.rows.texts[0]) == {row["second"] for row in rows}


def test_suggestions_that_are_longer_than_the_texts_are_no_labels_either(tmp_path):
    names = ["home and garden tools", "clothes for small children"]
    rows = [{"product": f"Widget x{index}", "dept": "", "suggestion": names[index % 2]} for index in range(40)]
    dataset = load(tmp_path, train_file=rows, classes=names)
    assert not dataset.phases
    assert set(dataset.unlabelled.rows.texts[0]) == {row["product"] for row in rows}


def test_peoples_suggestions_are_texts(tmp_path):
    rows = [
        {"id": f"s{at}", "suggestion": row["message"], "dept": row["intent"]} for at, row in enumerate(LABELLED * 2)
    ]
    dataset = load(tmp_path, train_file=rows)
    assert dataset.labels.names == ("aaa", "bbb")
    assert dataset.phases[0].texts[0][0].startswith("text number")

"""Runs that learn from class names and unlabelled texts, and the rows that they ask to have labelled."""

import codecs
import json

import numpy as np
import pytest
import yaml

import pipetune
from pipetune import UserError
from pipetune.tasks.classification import guessing
from pipetune.tasks.classification.neighbours import unit
from tests import kit
from tests.tasks.classification.few_labels_kit import CLASSES, OUTSIDE, rows_about, train, without_labels, write_encoder

TEXTS = rows_about(CLASSES, 90, seed=1)
TEST = rows_about(CLASSES, 30, seed=2)
LABELLED = rows_about(CLASSES, 12, seed=3)


def rows_to_label(folder):
    return kit.read_rows(folder / "to_label.csv", encoding="utf-8-sig")


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="module")
def from_names(encoder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("names") / "run"
    texts = without_labels(TEXTS, channel="=mail")
    return folder, train(encoder, folder, classes=CLASSES, unlabelled_file=texts)


def test_names_and_texts_make_a_model_that_says_it_has_no_score(from_names):
    folder, results = from_names
    assert "no score" in results["warnings"][0]
    assert "validation" not in results
    assert results["model_labelled_rows"] == 30
    assert "model-labelled" in (folder / "model/README.md").read_text()
    assert "model-labelled" in (folder / "report.html").read_text()
    assert pipetune.evaluate(folder, TEST)["accuracy"] > 0.9


def test_descriptions_stand_in_for_names_that_mean_nothing(encoder, tmp_path):
    described = {f"T{number}": " ".join([word] * 5) for number, word in enumerate(CLASSES)}
    test = [{**row, "label": f"T{CLASSES.index(row['label'])}"} for row in TEST]
    results = train(encoder, tmp_path / "run", classes=described, test_file=test)
    assert results["test"]["accuracy"] > 0.9
    assert "model_labelled_rows" not in results


def test_rows_to_label_have_the_inputs_columns_and_come_from_every_class(from_names):
    rows = rows_to_label(from_names[0])
    assert list(rows[0]) == ["id", "text", "channel", "label", "suggestion"]
    assert {(row["channel"], row["label"]) for row in rows} == {("'=mail", "")}
    assert {row["suggestion"] for row in rows[:3]} == set(CLASSES)
    predictions = pipetune.predict(from_names[0], [row["text"] for row in rows])
    assert [row["suggestion"] for row in rows] == [row["prediction"] for row in predictions]
    confidences = [row["confidence"] for row in predictions]
    assert sum(confidences[:15]) < sum(confidences[-15:])


def test_texts_outside_the_classes_are_listed_early_only_if_they_can_be_labelled(encoder, tmp_path, monkeypatch):
    def word_counts(classifier, rows, on_host):
        """In the tiny encoder's own vectors no text is far from any class."""
        words = np.resize(kit.WORDS, classifier.config.width).tolist()
        return unit(np.array([[text.split().count(word) for word in words] for text in rows.texts[0]]))

    monkeypatch.setattr(guessing, "frozen_vectors", word_counts)
    uneven = [*TEXTS[:24], *rows_about(CLASSES[:1], 120, seed=5)]
    texts = without_labels([*uneven, *rows_about([OUTSIDE], 40, seed=4)])

    def first_place_of_an_outside_text(name, **data):
        train(encoder, tmp_path / name, classes=CLASSES, unlabelled_file=texts, **data)
        return [*(OUTSIDE in row["text"] for row in rows_to_label(tmp_path / name)), True].index(True)

    assert first_place_of_an_outside_text("with", other_class="other") < 3
    assert first_place_of_an_outside_text("without") >= 20


def test_a_trained_model_lists_first_the_texts_that_are_unlike_its_labelled_rows(encoder, tmp_path):
    texts = without_labels([*TEXTS, *rows_about([OUTSIDE], 10, seed=4)])
    results = train(encoder, tmp_path / "run", train_file=rows_about(CLASSES, 360, seed=5), unlabelled_file=texts)
    assert "model_labelled_rows" not in results
    assert OUTSIDE in rows_to_label(tmp_path / "run")[0]["text"]


def test_a_partly_filled_list_is_a_training_file_and_its_labelled_rows_are_not_asked_for_again(
    encoder, from_names, tmp_path
):
    rows = rows_to_label(from_names[0])
    for row in rows[:20]:
        row["label"] = row["suggestion"]
    results = train(encoder, tmp_path / "run", train_file=rows, unlabelled_file=without_labels(TEXTS))
    assert results["validation"]["rows"] == 2
    labelled_ids = {row["id"] for row in rows[:20]}
    assert {row["id"] for row in kit.read_rows(tmp_path / "run/predictions/validation.csv")} <= labelled_ids
    assert {row["id"] for row in rows_to_label(tmp_path / "run")} == {row["id"] for row in rows[20:]}


@pytest.mark.parametrize("title", ["label", "category", "dept", None])
def test_a_suggestion_is_never_taken_for_a_label(encoder, tmp_path, title):
    label = {title: ""} if title else {}
    rows = [{"id": row["id"], "text": row["text"], **label, "suggestion": row["label"]} for row in TEXTS]
    with pytest.raises(UserError, match=r"empty in every row|no column holds labels"):
        train(encoder, tmp_path / "run", {"dry_run": True}, train_file=rows)


def test_a_suggestion_is_not_scored_on_either(from_names):
    with pytest.raises(UserError, match="no row has both a text and a label"):
        pipetune.evaluate(from_names[0], str(from_names[0] / "to_label.csv"))


def test_a_resumed_run_keeps_its_guesses_and_lists_rows_only_at_its_end(encoder, tmp_path, monkeypatch):
    data = {"train_file": [*LABELLED, *without_labels(TEXTS, label="")]}
    options = {"epochs": 3}
    whole = train(encoder, tmp_path / "whole", options, **data)
    train(encoder, tmp_path / "parts", {**options, "stop_after_updates": 1}, **data)
    assert not (tmp_path / "parts/to_label.csv").exists()
    # Another machine's vectors would differ a little. These differ a lot.
    monkeypatch.setattr(
        guessing, "frozen_vectors", lambda classifier, rows, _: np.ones((len(rows), classifier.config.width))
    )
    resumed = pipetune.train(resume=tmp_path / "parts")
    assert resumed["model_labelled_rows"] == whole["model_labelled_rows"] > 0
    kit.assert_identical(kit.exported(tmp_path / "parts"), kit.exported(tmp_path / "whole"))
    assert rows_to_label(tmp_path / "parts") == rows_to_label(tmp_path / "whole")


@pytest.mark.slow
def test_a_fold_does_not_take_guesses_that_its_scored_rows_have_shaped(encoder, tmp_path):
    train(encoder, tmp_path / "run", {"folds": 2}, train_file=LABELLED, unlabelled_file=without_labels(TEXTS))
    heads = []
    for folder in ("run", "run/fold-1", "run/fold-2"):
        with np.load(tmp_path / folder / "splits.npz") as stored:
            (name,) = [name for name in stored if "model_labelled_weight" in name]
            heads.append(stored[name].tobytes())
    assert len(set(heads)) == 3


def test_held_out_rows_have_no_say_in_the_guesses(encoder, tmp_path, monkeypatch):
    guess = guessing.prototypes.guess
    similarities = []

    def noting_the_neighbours(names, labelled, targets, texts, neighbours):
        similarities.append(neighbours.similarities)
        return guess(names, labelled, targets, texts, neighbours)

    monkeypatch.setattr(guessing.prototypes, "guess", noting_the_neighbours)

    def weights(name, rows):
        data = {"train_file": rows, "unlabelled_file": without_labels(TEXTS), "train_on_held_out": False}
        train(encoder, tmp_path / name, {"validation": {"export": "last"}}, **data, calibrate=False)
        return kit.exported(tmp_path / name)

    first = weights("first", LABELLED)
    (held_out,) = [row["id"] for row in kit.read_rows(tmp_path / "first/predictions/validation.csv")]
    other_text = " ".join(reversed(TEXTS[0]["text"].split()))
    changed = [{**row, "text": other_text} if row["id"] == held_out else row for row in LABELLED]
    kit.assert_identical(weights("second", changed), first)
    np.testing.assert_allclose(*similarities, atol=1e-5)  # a small leak would move these before it changed a label


def test_a_list_in_another_script_is_marked_as_utf_8_and_read_back_as_it_stands(encoder, tmp_path):
    texts = without_labels(TEXTS, city="Zürich 東京")
    train(encoder, tmp_path / "first", classes=CLASSES, unlabelled_file=texts)
    path = tmp_path / "first/to_label.csv"
    assert path.read_bytes().startswith(codecs.BOM_UTF8 + b"id,")
    content = path.read_bytes()
    for name in CLASSES:
        content = content.replace(f",,{name}\r".encode(), f",{name},{name}\r".encode(), 10)
    path.write_bytes(content)
    train(encoder, tmp_path / "second", train_file=str(path))
    rows = rows_to_label(tmp_path / "second")
    assert list(rows[0]) == ["id", "text", "city", "label", "suggestion"]
    assert [row["city"] for row in rows] == ["Zürich 東京"] * (len(TEXTS) - 30)


@pytest.mark.parametrize("count", [1, 2])
def test_a_text_or_two_are_enough_for_a_run(encoder, tmp_path, count):
    train(encoder, tmp_path / "run", classes=CLASSES, unlabelled_file={"text": [row["text"] for row in TEXTS[:count]]})
    assert len(rows_to_label(tmp_path / "run")) == count


def test_a_run_of_format_2_resumes_without_the_rows_that_it_left_out(encoder, tmp_path):
    train(encoder, tmp_path / "whole", train_file=LABELLED)
    rows = [*LABELLED, *without_labels(TEXTS, label="")]
    train(encoder, tmp_path / "old", {"stop_after_updates": 1}, train_file=rows, max_unlabelled_rows=0)
    path = tmp_path / "old/config.yml"
    config = yaml.safe_load(path.read_text())
    for name in ("max_unlabelled_rows", "unlabelled_file", "classes", "other_class"):
        del config["data"][name]
    path.write_text(yaml.safe_dump({**config, "format_version": 2}))
    assert "model_labelled_rows" not in pipetune.train(resume=tmp_path / "old")
    kit.assert_identical(kit.exported(tmp_path / "old"), kit.exported(tmp_path / "whole"))


def test_a_table_of_unlabelled_texts_is_copied_into_the_run(encoder, tmp_path):
    data = {"classes": CLASSES, "unlabelled_file": {"text": [row["text"] for row in TEXTS]}}
    pipetune.train({"model": encoder, "backend": "cpu", "run_dir": tmp_path / "run", "data": data})
    assert len(json.loads((tmp_path / "run/data/unlabelled_file.json").read_text())) == len(TEXTS)


def test_a_model_that_is_no_sentence_encoder_only_lists_rows_to_label(model, tmp_path, capsys):
    results = train(model, tmp_path / "run", train_file=LABELLED, unlabelled_file=without_labels(TEXTS))
    assert "model_labelled_rows" not in results
    assert "only for to_label.csv" in capsys.readouterr().out
    assert len(rows_to_label(tmp_path / "run")) == len(TEXTS)
    with pytest.raises(UserError, match="no sentence encoder"):
        train(model, tmp_path / "names", classes=CLASSES)

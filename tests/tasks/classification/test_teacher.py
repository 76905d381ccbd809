"""Distillation."""

import shutil

import numpy as np
import pytest

import pipetune
from pipetune import UserError
from tests import kit
from tests.tasks.classification.few_labels_kit import CLASSES, rows_about, train, without_labels, write_encoder

LABELLED = rows_about(CLASSES, 30, seed=1)
TEXTS = without_labels(rows_about(CLASSES, 120, seed=2))
TEST = rows_about(CLASSES, 30, seed=3)


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    folder = tmp_path_factory.mktemp("teacher")
    train(write_encoder(folder / "encoder"), folder / "run", {"epochs": 1}, train_file=LABELLED)
    return str(folder / "run")


@pytest.fixture(scope="module")
def student(tmp_path_factory):
    return kit.write_small_bert(tmp_path_factory.mktemp("student"), stddev=0.1, num_hidden_layers=1)


def test_a_student_learns_from_unlabelled_texts_alone_and_is_set_beside_its_teacher(teacher, student, tmp_path):
    # The student's classes are in another order than the teacher's.
    options = {"teacher": teacher, "lr": 0.01, "dropout": 0}
    data = {"unlabelled_file": TEXTS, "test_file": TEST, "classes": sorted(CLASSES, reverse=True)}
    results = train(student, tmp_path / "run", options, **data)
    assert results["test"]["accuracy"] > 0.9
    assert results["model_labelled_rows"] == len(TEXTS)
    assert results["teacher"]["test"]["accuracy"] == pytest.approx(pipetune.evaluate(teacher, TEST)["accuracy"])
    assert results["student"]["parameters"] < results["teacher"]["parameters"]
    assert "Student and teacher" in (tmp_path / "run/report.html").read_text()
    assert teacher not in (tmp_path / "run/model/README.md").read_text()


def test_rows_that_the_teacher_has_learnt_do_not_validate_its_student(teacher, student, tmp_path):
    rows = [*LABELLED, *TEST]
    train(student, tmp_path / "run", {"teacher": teacher, "epochs": 1}, train_file=rows)
    validated = {row["id"] for row in kit.read_rows(tmp_path / "run/predictions/validation.csv")}
    assert validated and validated <= {row["id"] for row in TEST}


@pytest.mark.parametrize(("problem", "outputs"), [("regression", 1), ("multi_label", 3)])
def test_a_teacher_of_numbers_or_of_several_labels_is_followed(student, tmp_path, problem, outputs):
    kinds = {"regression": "regression", "multi_label": "multi_label_classification"}
    config = {"architectures": ["BertForSequenceClassification"], "problem_type": kinds[problem], "num_labels": outputs}
    teacher = kit.write_small_bert(tmp_path / "teacher", outputs=outputs, **config)
    options = {"teacher": teacher, "lr": 0.005, "epochs": 20, "dropout": 0}
    train(student, tmp_path / "run", options, unlabelled_file=TEXTS)
    answers = []
    for model in (teacher, tmp_path / "run"):
        rows = pipetune.predict(model, [row["text"] for row in TEXTS])
        answers.append([row["prediction"] if outputs == 1 else list(row.values())[-outputs:] for row in rows])
    assert np.corrcoef(np.ravel(answers[0]), np.ravel(answers[1]))[0, 1] > 0.6
    assert not (tmp_path / "run/to_label.csv").exists()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"train_file": kit.made_up_rows(9, 1, ("cat", "dog"))}, "No class of the teacher"),
        ({"train_file": kit.made_up_rows(9, 1, (*CLASSES, "dog"))}, "'dog' is not among the classes of the teacher"),
        ({"train_file": rows_about(CLASSES[:2], 8, 1)}, "has classes that no row"),
        ({"classes": ["cat", "dog"], "unlabelled_file": TEXTS}, "but data.classes has"),
        ({"test_file": TEST}, "no texts to label"),
    ],
)
def test_a_teacher_that_does_not_fit_the_data_is_refused(teacher, student, tmp_path, data, message):
    with pytest.raises(UserError, match=message):
        train(student, tmp_path / "run", {"teacher": teacher}, **data)
    assert not (tmp_path / "run").exists()


def test_a_model_without_a_head_is_no_teacher(student, tmp_path):
    with pytest.raises(UserError, match="no classification head"):
        train(student, tmp_path / "run", {"teacher": student}, unlabelled_file=TEXTS)


def test_a_student_resumes_only_with_the_teacher_that_it_began_with(student, tmp_path):
    config = {"architectures": ["BertForSequenceClassification"], "num_labels": 3}
    teacher = kit.write_small_bert(tmp_path / "teacher", outputs=3, **config)
    options = {"teacher": teacher, "epochs": 1}
    train(student, tmp_path / "whole", options, unlabelled_file=TEXTS)
    train(student, tmp_path / "parts", {**options, "stop_after_updates": 2}, unlabelled_file=TEXTS)
    (tmp_path / "teacher").rename(tmp_path / "moved")
    kit.write_small_bert(tmp_path / "teacher", outputs=3, stddev=0.1, **config)
    with pytest.raises(UserError, match="teacher's weights differ"):
        pipetune.train(resume=tmp_path / "parts")
    shutil.rmtree(tmp_path / "teacher")
    (tmp_path / "moved").rename(tmp_path / "teacher")
    pipetune.train(resume=tmp_path / "parts")
    kit.assert_identical(kit.exported(tmp_path / "parts"), kit.exported(tmp_path / "whole"))

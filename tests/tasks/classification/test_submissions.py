"""Which probability each column of a submission gets, and what comes back of the template."""

from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import f1_score

import pipetune
from pipetune.data_utils.schemas.rows import LabelSpace
from pipetune.tasks.classification.submissions import Submission
from tests import kit


def submitted(tmp_path, columns, names, positive=None, ids=("a",)):
    template = kit.write_rows(tmp_path / "template.csv", [{"id": i, **dict.fromkeys(columns, 0)} for i in ids])
    labels = LabelSpace("single_label", names, positive)
    submission = Submission(template, labels, ids)
    shares = np.array([0.1, 0.9] if len(names) == 2 else [0.1, 0.3, 0.6])
    submission.write(labels, np.log(np.tile(shares, (len(ids), 1))), tmp_path / "out.csv")
    rows, by_share = kit.read_rows(tmp_path / "out.csv"), dict(zip(shares.tolist(), names))
    assert ([row["id"] for row in rows], list(rows[0])) == (list(ids), ["id", *columns])
    return [by_share[round(float(rows[0][column]), 6)] for column in columns]


@pytest.mark.parametrize(
    ("column", "names", "positive", "expected"),
    [
        ("is_fraud", ("fraud", "legit"), None, "fraud"),
        ("isFraud", ("fraud", "legit"), None, "fraud"),
        ("Fraud probability", ("fraud", "legit"), None, "fraud"),
        ("is_not_legit", ("fraud", "legit"), None, "fraud"),
        ("is_fraud", ("fraud", "not_fraud"), None, "fraud"),
        ("is_not_fraud", ("fraud", "not_fraud"), None, "not_fraud"),
        ("toxic", ("0", "1"), None, "1"),
        ("No-show", ("No", "Yes"), None, "Yes"),
        ("paid_with_0_delay", ("0", "1"), None, "1"),
        ("is_false", ("False", "True"), None, "True"),
        ("prob_0", ("0", "1"), None, "0"),
        ("not_a_fraud", ("fraud", "legit"), None, "legit"),
        ("fraud_free", ("fraud", "legit"), None, "legit"),
        ("target", ("fraud", "legit"), "fraud", "fraud"),
        ("legit", ("fraud", "legit"), "fraud", "legit"),
        ("p_green", ("blue", "green", "red"), None, "green"),
    ],
)
def test_a_column_gets_the_class_that_it_or_the_option_names(tmp_path, column, names, positive, expected):
    assert submitted(tmp_path, [column], names, positive) == [expected]


def test_where_neither_names_one_the_log_says_which(tmp_path, caplog):
    assert submitted(tmp_path, ["target"], ("fraud", "legit")) == ["legit"]
    assert "gets the probability of 'legit'. For that of 'fraud', set --data.positive-class" in caplog.text


def test_several_columns_each_need_a_class(tmp_path):
    names = "blue", "green", "red"
    assert submitted(tmp_path, ["Prob_Red", "prob_blue", "green"], names) == ["red", "blue", "green"]
    assert submitted(tmp_path, ["target_1", "target_0"], ("0", "1")) == ["1", "0"]
    with pytest.raises(pipetune.UserError, match="one column per class"):
        submitted(tmp_path, ["red", "other"], names)


def test_of_two_labels_that_may_go_together_neither_is_the_others_negation(tmp_path):
    template = kit.write_rows(tmp_path / "template.csv", [{"id": "a", "not_toxic": 0}])
    with pytest.raises(pipetune.UserError, match="one column per class"):
        Submission(template, LabelSpace("multi_label", ("toxic", "urgent")), ["a"])


def test_the_templates_ids_and_names_come_back_exactly(tmp_path):
    assert submitted(tmp_path, ["-", "+"], ("+", "-"), ids=["-AbC", "=x", " 007", "e\u0301"]) == ["-", "+"]


@pytest.mark.slow
def test_f1_is_that_of_the_positive_class_in_the_run_and_from_its_export(options, tmp_path):
    rows = kit.made_up_rows(30, 1, ("fraud", "legit", "legit"))
    path = kit.write_rows(tmp_path / "rows.csv", rows)
    files = {"data.train_file": path, "data.validation_file": path}
    results = pipetune.train(options(**files, **{"data.positive_class": "Fraud"}))
    predicted = [row["prediction"] for row in kit.read_rows(Path(results["run_dir"], "predictions/validation.csv"))]
    scores = [f1_score([row["label"] for row in rows], predicted, pos_label=name) for name in ("fraud", "legit")]
    assert results["validation"]["f1"] == pytest.approx(scores[0])
    assert abs(scores[0] - scores[1]) > 0.01
    kit.assert_same_scores(pipetune.evaluate(results["run_dir"], path), results["validation"])
    with pytest.raises(pipetune.UserError, match="'spam', which is not a class"):
        pipetune.train(options(**files, **{"data.positive_class": "spam"}))
    with pytest.raises(pipetune.UserError, match="not two classes"):
        pipetune.train(options(**{"data.positive_class": "red"}))

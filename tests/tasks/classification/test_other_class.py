"""The answer "none of these", and the confidence of a prediction."""

import json

import numpy as np
import pytest

import pipetune
from pipetune import UserError
from pipetune.tasks.classification.other_class import OtherOutput
from pipetune.tasks.classification.probe import Head
from tests import kit
from tests.tasks.classification.few_labels_kit import CLASSES, OUTSIDE, rows_about, train, without_labels, write_encoder

OTHER_ROWS = [{**row, "label": "none"} for row in rows_about([OUTSIDE], 30, seed=4)]
TEST = [*rows_about(CLASSES, 60, seed=2), *OTHER_ROWS]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="module")
def run(encoder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("other") / "run"
    data = {"train_file": rows_about(CLASSES, 30, seed=1), "validation_file": rows_about(CLASSES, 60, seed=3)}
    return folder, train(encoder, folder, {"epochs": 1}, **data, test_file=TEST, other_class="none")


def test_texts_outside_every_class_are_rejected_without_an_example(run):
    folder, results = run
    assert results["test"]["other_rejected"] > 0.9
    assert results["test"]["in_scope_answered"] > 0.85
    assert results["validation"]["other_rejected"] is None
    assert "Answering against rejecting" in (folder / "report.html").read_text()


def test_the_saved_model_holds_the_threshold_and_evaluate_scores_it(run):
    folder, results = run
    config = json.loads((folder / "model/config.json").read_text())
    assert config["pipetune"]["other_class"] == "none"
    assert set(config["label2id"]) == {*CLASSES, "none"}
    scores = pipetune.evaluate(folder, TEST)
    for name in ("accuracy", "other_rejected", "in_scope_answered", "in_scope_accuracy"):
        assert scores[name] == pytest.approx(results["test"][name])
    validated = pipetune.evaluate(folder, rows_about(CLASSES, 60, seed=3))
    assert validated["in_scope_answered"] == kit.saved_models_scores(results, "validation")["in_scope_answered"] < 1


@pytest.mark.slow
def test_transformers_rejects_the_same_rows(run):
    from transformers import pipeline

    classify = pipeline("text-classification", model=str(run[0] / "model"))
    answers = [answer["label"] for answer in classify([row["text"] for row in TEST])]
    assert answers == [row["prediction"] for row in kit.read_rows(run[0] / "predictions/test.csv")]


def test_further_training_keeps_the_answer(run, tmp_path):
    results = train(str(run[0]), tmp_path / "run", train_file=rows_about(CLASSES, 120, seed=6), test_file=TEST)
    assert results["other_class"]["name"] == "none"
    assert results["test"]["other_rejected"] > 0.9


def test_confidence_is_the_probability_of_the_prediction(run):
    rows = kit.read_rows(run[0] / "predictions/test.csv")
    assert list(rows[0])[:3] == ["id", "prediction", "confidence"]
    assert all(row["confidence"] == row[f"prob_{row['prediction']}"] for row in rows)


def test_examples_of_other_are_learnt_from(encoder, tmp_path):
    rows = [*rows_about(CLASSES, 60, seed=1), *({**row, "label": "None"} for row in rows_about([OUTSIDE], 20, seed=5))]
    data = {"train_file": rows, "test_file": TEST, "other_class": "none"}
    results = train(encoder, tmp_path / "run", {"epochs": 1}, **data)
    assert results["validation"]["rows"] == 20
    assert pipetune.load_options(tmp_path / "run").data.validation_fraction == 0.25
    assert len(results["test"]["per_class"]) == 4
    assert results["test"]["other_rejected"] > 0.9
    assert results["test"]["in_scope_answered"] > 0.9


def test_without_held_out_rows_the_unlabelled_ones_set_the_threshold_or_the_run_stops(encoder, tmp_path, capsys):
    with pytest.raises(UserError, match="at least 3 held-out rows"):
        train(encoder, tmp_path / "run", classes=CLASSES, other_class="none")
    texts = without_labels(rows_about(CLASSES, 90, seed=1))
    results = train(
        encoder, tmp_path / "run", classes=CLASSES, other_class="none", unlabelled_file=texts, test_file=TEST
    )
    assert "fitted on the unlabelled rows" in " ".join(capsys.readouterr().out.split())
    assert results["test"]["other_rejected"] > 0.9


@pytest.mark.parametrize("count", [5, 15, 200])
def test_the_threshold_answers_the_wanted_share_of_new_rows(count):
    from scipy import stats

    random = np.random.RandomState(0)
    output = OtherOutput(1, 1.0, np.zeros(1), answer_rate=0.96)
    shares = []
    for _ in range(300):
        logits = np.stack([random.randn(count), np.zeros(count)], axis=1)
        shares.append(stats.norm.sf(output.fitted(logits, np.zeros((count, 1)), np.zeros(count, bool)).threshold))
    assert 0.95 < np.mean(shares) < 0.98


def test_the_folded_head_gives_the_logits_that_were_scored():
    random = np.random.RandomState(0)
    head = Head(random.randn(4, 6), random.randn(4))
    features = random.randn(9, 6)
    output = OtherOutput(2, 0.3, random.randn(6), 0.96, threshold=1.5)
    expected = output.applied(head.logits(features), features)
    np.testing.assert_allclose(output.folded(head).logits(features), expected)

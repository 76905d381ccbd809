"""The temperature and the thresholds: how they are fitted, stored, applied and shown."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit, logit, softmax

import pipetune
from pipetune.data_utils.schemas.rows import LabelSpace
from pipetune.tasks.classification import calibration, confidence, metrics
from tests import kit

CLASSES, LABELS = (LabelSpace(problem, ("a", "b", "c")) for problem in ("single_label", "multi_label"))


def test_the_temperature_undoes_overconfidence():
    random = np.random.RandomState(0)
    honest = 2 * random.randn(4000, 3)
    targets = (honest + random.gumbel(size=honest.shape)).argmax(1)
    fitted = calibration.calibrated(CLASSES, targets, 3 * honest)
    assert fitted.temperature == pytest.approx(3, rel=0.05)
    np.testing.assert_allclose(metrics.probabilities(fitted, 3 * honest), softmax(honest, 1), atol=0.02)
    errors = confidence.analyse(CLASSES, targets, calibration.applied(fitted, 3 * honest), 3 * honest).errors
    assert errors["calibrated"] < 0.02 < 0.12 < errors["as trained"]


@pytest.mark.parametrize(("mistakes", "lowest"), [(0, 1), (1, 0.85)])
def test_rows_with_hardly_a_mistake_leave_the_temperature_near_one(mistakes, lowest):
    targets = np.arange(45) % 3
    logits = 2 * np.eye(3)[targets]
    targets[:mistakes] += 1
    assert lowest <= calibration.calibrated(CLASSES, targets, logits).temperature <= 1


def test_each_listed_cut_gives_its_share_when_it_is_used_as_shown():
    logits = np.stack([np.linspace(3, 12, 100), np.zeros(100)], 1)
    cuts = confidence.analyse(replace(CLASSES, names=("a", "b")), np.zeros(100, int), logits, logits).cuts.rows
    shown = [float(f"{least:.3f}") for least, _, _ in cuts]
    assert len(set(shown)) == len(shown) > 2
    assert [np.mean(expit(logits[:, 0]) >= least) for least in shown] == [share for _, share, _ in cuts]


def test_probabilities_go_on_matching_soft_targets():
    """Fitted to the verdicts, the temperature would turn a share of 0.6 into near certainty."""
    logits = np.random.RandomState(0).randn(2000, 3)
    of_classes = calibration.calibrated(CLASSES, logits.argmax(1), 2 * logits, softmax(logits, 1))
    of_labels = calibration.calibrated(LABELS, (logits > 0).astype(np.float32), 2 * logits, expit(logits))
    assert [of_classes.temperature, of_labels.temperature] == pytest.approx([2, 2], rel=0.02)


def test_thresholds_raise_the_f1_of_rare_labels_on_other_rows():
    random = np.random.RandomState(0)
    logits = random.randn(4000, 3) - 2.5
    targets = (random.rand(4000, 3) < expit(logits)).astype(np.float32)
    fitted = calibration.calibrated(LABELS, targets[:1000], logits[:1000])
    before, after = (
        metrics.score(own, targets[1000:], logits[1000:], ["micro_f1"])["micro_f1"] for own in (LABELS, fitted)
    )
    assert before < 0.1 < 0.3 < after
    assert fitted.thresholds == pytest.approx([after / 2] * 3, abs=0.06)  # the optimum for honest probabilities


def test_coverage_and_calibration_error_of_four_rows():
    sureness = np.array([0.95, 0.65, 0.85, 0.55]) + 1e-9
    logits = np.stack([logit(sureness), np.zeros(4)], 1)
    found = confidence.analyse(replace(CLASSES, names=("a", "b")), np.array([0, 1, 0, 0]), logits, logits)
    np.testing.assert_allclose(found.coverage, [(0.25, 1), (0.5, 1), (0.75, 2 / 3), (1, 0.75)])
    np.testing.assert_allclose(found.cuts.rows[0], (0.85, 0.5, 1))
    assert found.errors == pytest.approx({"as trained": (0.05 + 0.65 + 0.15 + 0.45) / 4})


@pytest.fixture(scope="module")
def multi_label_run(module_options, tmp_path_factory):
    folder, files = tmp_path_factory.mktemp("labels"), {}
    for seed, split in enumerate(["train", "validation"]):
        rows = kit.made_up_rows(40, seed, ("red", "green;rare", "blue", "red;blue"))
        files[f"data.{split}_file"] = kit.write_rows(folder / f"{split}.csv", rows)
    return pipetune.train(module_options(**files)), files["data.validation_file"]


@pytest.mark.slow
def test_predict_and_evaluate_decide_as_the_run_did(multi_label_run, tmp_path):
    results, file = multi_label_run
    run = Path(results["run_dir"])
    thresholds = results["calibration"]["thresholds"]
    rows = pipetune.predict(run, file)
    (last,) = (run / "checkpoints").iterdir()  # whose head is as it was trained

    def applies(name, row):
        return expit(logit(row[f"prob_{name}"]) / results["calibration"]["temperature"]) > thresholds[name]

    as_trained = pipetune.predict(last, file)
    expected = [[name for name in thresholds if applies(name, row)] for row in as_trained]
    assert [row["prediction"] for row in rows] == expected != [row["prediction"] for row in as_trained]
    written = kit.read_rows(run / "predictions/validation.csv")
    assert [float(row["prob_rare"]) for row in written] == pytest.approx([row["prob_rare"] for row in rows], abs=1e-5)
    kit.assert_same_scores(pipetune.evaluate(run, file), results["in_sample"]["validation"])
    for shown in ("report.html", "model/README.md"):
        assert "These scores are cross-fitted" in (run / shown).read_text()


def test_a_user_may_edit_the_rule(multi_label_run, tmp_path):
    model = shutil.copytree(Path(multi_label_run[0]["run_dir"], "model"), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())

    def predicted(**rule):
        (model / "config.json").write_text(json.dumps({**config, "pipetune": {**config["pipetune"], **rule}}))
        return pipetune.predict(model, text=["red river"])[0]

    assert predicted(thresholds={"red": 1, "green": 1, "blue": 1, "rare": 0})["prediction"] == ["rare"]
    assert logit(predicted(temperature=1)["prob_red"]) == pytest.approx(2 * logit(predicted(temperature=2)["prob_red"]))
    for name, wrong in [("temperature", 0), ("temperature", "2"), ("thresholds", {"reed": 0.5}), ("thresholds", [0.5])]:
        with pytest.raises(pipetune.UserError, match=f"pipetune.{name}"):
            predicted(**{name: wrong})


@pytest.mark.slow
def test_a_submission_has_the_calibrated_probabilities(options, tmp_path):
    rows = kit.made_up_rows(24, 2)
    template = [{"id": row["id"], "red": 0, "green": 0, "blue": 0} for row in rows]
    files = dict.fromkeys(["data.validation_file", "data.test_file"], kit.write_rows(tmp_path / "rows.csv", rows))
    files["data.submission_template"] = kit.write_rows(tmp_path / "template.csv", template)
    results = pipetune.train(options(**files))
    assert results["calibration"]["temperature"] != 1
    submitted, predicted = (
        kit.read_rows(Path(results["run_dir"], name)) for name in ("submission/submission.csv", "predictions/test.csv")
    )
    assert [row["red"] for row in submitted] == [row["prob_red"] for row in predicted]


@pytest.mark.slow
@pytest.mark.parametrize("option", ["model", "pretrained_ckpt_path"])
def test_a_run_that_only_scores_an_export_decides_as_it_does(multi_label_run, options, option):
    trained, file = multi_label_run
    changes = {option: trained["run_dir"], "data.train_file": [], "data.validation_file": file}
    results = pipetune.train(options(do_training=False, **changes))
    kit.assert_same_scores(results["validation"], kit.saved_models_scores(trained, "validation"))

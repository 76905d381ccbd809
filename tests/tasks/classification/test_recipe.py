"""The defaults that follow the model and the data: pooling, the head's start, and the held-out rows."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from sklearn.linear_model import LogisticRegression, Ridge

import pipetune
from pipetune.data_utils.schemas.rows import LabelSpace
from pipetune.run.setup import set_up
from pipetune.tasks.classification import probe
from tests import kit

RATE = "optimizer_opts.learning_rate.max_learning_rate"
LEFT_TO_US = {"num_epochs": None, RATE: None, "validation.every": "epoch", "data.validation_file": []}


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    return kit.as_sentence_encoder(kit.write_small_bert(tmp_path_factory.mktemp("encoder")))


@pytest.mark.parametrize("problem", ["single_label", "multi_label", "regression"])
def test_the_probe_is_scikit_learns(problem):
    random = np.random.RandomState(0)
    features = (random.randn(2000, 5) + 1).astype(np.float32)
    scores = (features - 1) @ random.randn(5, 3) + random.randn(2000, 3)
    weights = np.array([1.0, 2.0, 4.0])
    if problem == "regression":
        head = probe.from_priors(LabelSpace(problem, ("a",)), features, scores[:, 0].astype(np.float32), None)
        expected = Ridge(3).fit(features, scores[:, 0]).predict(features)[:, None]
    elif problem == "single_label":
        head = probe.from_priors(LabelSpace(problem, tuple("abc")), features, scores.argmax(1), weights)
        model = LogisticRegression(C=1 / 3, class_weight=dict(enumerate(weights))).fit(features, scores.argmax(1))
        expected = model.decision_function(features) + head.logits(features).mean(1, keepdims=True)
    else:
        head = probe.from_priors(LabelSpace(problem, tuple("abc")), features, (scores > 0).astype(np.float32), weights)
        models = [LogisticRegression(C=1 / 3, class_weight={0: 1, 1: weight}) for weight in weights]
        expected = np.stack([m.fit(features, y).decision_function(features) for m, y in zip(models, scores.T > 0)], 1)
    np.testing.assert_allclose(head.logits(features), expected, atol=0.06)  # scikit-learn's bias has no penalty


def test_what_is_chosen(options, encoder, files, tmp_path):
    def chosen(**changes):
        setup = set_up(options(**{**LEFT_TO_US, **changes}))
        own = setup.options
        return own.pooling, own.head_start, own.data.train_on_held_out, setup.exports_best

    sets = {"data.train_file": kit.write_rows(tmp_path / "sets.csv", kit.made_up_rows(40, 0, ("a", "b;c", "a;c")))}
    given_rows = {"data.validation_file": files["validation_file"]}
    assert chosen(model=encoder) == ("mean", "probe", True, False)
    assert chosen(model=encoder, **{"validation.patience": 2}) == ("mean", "probe", True, True)
    assert chosen(model=encoder, **given_rows) == ("mean", "probe", False, True)
    assert chosen(model=encoder, **sets) == ("mean", "priors", False, True)
    assert chosen(model=encoder, pooling="first") == chosen() == ("first", "random", False, True)
    assert chosen(**sets)[1] == chosen(**sets, **{RATE: 1e-4})[1] == "priors"
    assert chosen(model=encoder, **{"validation.export": "best"})[3]
    assert not chosen(**{"validation.export": "last", "validation.patience": 2})[3]


def test_a_head_from_priors_predicts_the_shares(options, tmp_path):
    rows = kit.made_up_rows(40, 0, ("a", "a", "a", "b"))
    changes = {"data.train_file": kit.write_rows(tmp_path / "rows.csv", rows), "data.validation_file": []}
    results = pipetune.train(options(**changes, head_start="priors", do_validation=False, **{RATE: 1e-9}))
    bias = kit.exported(results["run_dir"])["classifier.bias"]
    assert bias[0] - bias[1] == pytest.approx(np.log(30.5 / 10.5), abs=1e-4)


@pytest.mark.slow
def test_the_probe_and_the_last_fit_keep_to_balanced_sampling(options, encoder, tmp_path):
    """The texts differ only in a word that the model does not know, so it can learn only the classes' shares."""
    rows = [{"text": f"cold river x{index}", "label": "b" if index % 10 else "a"} for index in range(400)]
    changes = {"data.train_file": kit.write_rows(tmp_path / "rows.csv", rows), "data.balanced_sampling": True}
    changes = {**LEFT_TO_US, **changes, "model": encoder, "data.text_columns": "text", "data.calibrate": False}
    assert set_up(options(**changes)).options.num_epochs == 10  # of 72 rows, not 3 of 360
    results = pipetune.train(options(**{**changes, "num_epochs": 1, RATE: 1e-9}))
    assert results["trained_on_held_out"]
    assert results["validation"]["loss"] == pytest.approx(np.log(2), abs=0.02)
    assert pipetune.predict(results["run_dir"], text=["cold river x"])[0]["prob_a"] == pytest.approx(0.5, abs=0.02)


@pytest.mark.slow
def test_the_head_learns_a_later_phase_in_that_phase_alone(options, encoder, tmp_path):
    def first_scores(classes):
        later = [{"train_file": kit.write_rows(tmp_path / "later.csv", kit.made_up_rows(16, 7, classes))}]
        results = pipetune.train(options(model=encoder, later_phases=later, **{"data.validation_file": []}))
        assert "trained_on_held_out" not in results
        return results["train"]["phases"][0]["validation"]

    assert first_scores(("red", "green")) == first_scores(("blue", "red"))


@pytest.fixture(scope="module")
def run(module_options, encoder):
    """A sentence encoder with the default recipe, but for fewer epochs."""
    results = pipetune.train(module_options(model=encoder, **{**LEFT_TO_US, "num_epochs": 2, "dropout": None}))
    return Path(results["run_dir"])


@pytest.mark.slow
def test_the_held_out_rows_change_the_head_alone_and_the_run_says_so(run):
    results = json.loads((run / "results.json").read_text())
    (last,) = (run / "checkpoints").iterdir()
    trained, exported = kit.weights_in(last), kit.exported(run)
    changed = {name for name in exported if not np.array_equal(exported[name], trained[name])}
    assert changed == {"classifier.weight", "classifier.bias"}
    assert results["trained_on_held_out"]
    assert results["validation"]["loss"] == kit.read_records(run)[-1]["val_loss"]
    assert "before the head was fitted to these rows" in (run / "report.html").read_text()


@pytest.mark.slow
def test_the_probe_has_not_seen_the_held_out_rows(run, tmp_path):
    """With other texts in those rows, training ends in the same weights, and only the last fit differs."""
    options = pipetune.load_options(run / "config.yml")
    held = {row["id"] for row in kit.read_rows(run / "predictions/validation.csv")}
    rows = [
        {**row, "text": f"cold {row['id']}"} if row["id"] in held else row
        for row in kit.read_rows(options.data.train_file[0])
    ]
    changes = {"data.train_file": kit.write_rows(tmp_path / "rows.csv", rows), "run_dir": tmp_path / "run"}
    pipetune.train(pipetune.load_options(run / "config.yml", **changes))
    kit.assert_identical(*(kit.weights_in(next(own.glob("checkpoints/*"))) for own in (run, tmp_path / "run")))
    assert not np.allclose(*(kit.exported(own)["classifier.weight"] for own in (run, tmp_path / "run")))


@pytest.mark.slow
def test_it_resumes_to_the_same_weights(run, tmp_path):
    pipetune.train(pipetune.load_options(run / "config.yml", run_dir=tmp_path / "run", stop_after_updates=3))
    pipetune.train({"resume": tmp_path / "run"})
    kit.assert_identical(kit.exported(tmp_path / "run"), kit.exported(run))


@pytest.mark.slow
@pytest.mark.parametrize("option", ["model", "pretrained_ckpt_path"])
def test_training_goes_on_from_the_export_without_its_added_layer(run, options, encoder, files, option, caplog):
    stages = {"pipeline.stages": [["emb", "hid"], ["hid", "hid", "pool", "head"]]}
    with kit.started(options(**{"model": encoder, option: str(run)}, **stages)) as (setup, engine):
        assert (setup.options.pooling, setup.task.initial_weights().new) == ("mean", [])
        scores = setup.task.evaluate("validation", engine).metrics
    assert scores["loss"] == pytest.approx(pipetune.evaluate(run, files["validation_file"])["loss"], abs=1e-5)
    assert "more blocks" not in caplog.text


def test_an_added_layer_that_another_trainer_has_changed_is_kept(run, options, tmp_path):
    model = shutil.copytree(run / "model", tmp_path / "model")
    tensors = kit.weights_in(model)
    tensors["bert.encoder.layer.3.output.dense.bias"] += 0.1
    save_file(tensors, str(model / "model.safetensors"))
    setup = set_up(options(model=str(model)))
    assert (setup.options.pooling, setup.workload.blocks[-3].name) == ("first", "hid_3")


@pytest.mark.slow
def test_train_on_held_out_changes_nothing_where_it_has_no_effect(model):
    changes = {"validation.every": "epoch", "data.train_on_held_out": True, "generated_dataset": True}
    assert set_up(pipetune.load_options(model=model, **changes)).exports_best


@pytest.mark.slow
@pytest.mark.parametrize(("epochs", "every"), [(1, "epoch"), (2, "end")])
def test_where_no_epoch_was_chosen_the_scores_are_the_saved_models_own(options, files, epochs, every):
    results = pipetune.train(options(num_epochs=epochs, **{"validation.every": every}))
    assert "in_sample" not in results and "notes" not in results
    kit.assert_same_scores(pipetune.evaluate(results["run_dir"], files["validation_file"]), results["validation"])

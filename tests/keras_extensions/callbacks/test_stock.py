"""Keras's stock callbacks on the cpu and xla back ends. tests/backends/ipu has the same for Keras 2.6."""

import keras
import numpy as np
import pytest

import pipetune
from tests import kit, stock_callbacks


@pytest.mark.slow
@pytest.mark.parametrize("changes", [{}, {"fused_kernels": False}, {"xla": True}], ids=["fused", "traced", "xla"])
def test_they_work(options, tmp_path, changes):
    stock_callbacks.check_that_they_work(options, tmp_path, **changes)


def test_the_others_are_refused_before_training(options, tmp_path):
    stock_callbacks.check_that_the_others_are_refused(options, tmp_path)


@pytest.mark.slow
def test_a_monitor_that_is_not_logged_is_refused_unless_it_has_a_mode(options):
    with pytest.raises(pipetune.UserError, match=r"monitors 'val_acc', .* Did you mean 'val_accuracy'"):
        pipetune.train(options(), [keras.callbacks.EarlyStopping("val_acc")])
    own = keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(mine=-epoch))
    train = pipetune.train(options(num_epochs=4), [own, keras.callbacks.EarlyStopping("mine", mode="max")])["train"]
    assert (train["updates"], train["stopped_early"]) == (12, True)


@pytest.mark.slow
def test_a_subclass_of_a_refused_callback_is_refused_and_a_namesake_is_not(options):
    class Warm(keras.callbacks.LearningRateScheduler):
        pass

    class ReduceLROnPlateau(keras.callbacks.Callback):
        pass

    with pytest.raises(pipetune.UserError, match="LearningRateScheduler"):
        pipetune.train(options(), [Warm(lambda epoch: 0.1)])
    assert pipetune.train(options(), [ReduceLROnPlateau()])["finished"]


def saving(name, **settings):
    return keras.callbacks.ModelCheckpoint(f"{name}.weights.h5", save_weights_only=True, **settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("run", "make", "message"),
    [
        ("t5", lambda: keras.callbacks.EarlyStopping(restore_best_weights=True), "monitors 'val_loss', .* not log"),
        ("ranking", lambda: saving("best", save_best_only=True), "monitors 'val_loss', .* It logs .*val_map"),
        ("regression", lambda: keras.callbacks.EarlyStopping("accuracy"), "monitors 'accuracy', .* not log"),
        ("epoch", lambda: keras.callbacks.EarlyStopping("val_acc", mode="max"), "Did you mean 'val_accuracy'"),
        ("epoch", lambda: saving("{epoch}-{val_acc:.2f}"), "names its files by 'val_acc'"),
        ("epoch", lambda: saving("{val_loss:.2f}", save_freq=2), "save_freq='epoch'"),
        ("end", lambda: saving("{val_loss:.2f}"), "--validation.every epoch"),
        (4, lambda: keras.callbacks.EarlyStopping("val_accuracy"), "--validation.every epoch"),
    ],
)
def test_one_that_would_not_get_its_value_is_refused(options, tmp_path, monkeypatch, run, make, message):
    monkeypatch.chdir(tmp_path)
    numbers = kit.write_rows(tmp_path / "numbers.csv", kit.made_up_rows(9, 1, (0.5, 1.25, 3.5)))
    tasks = {
        "t5": kit.text_to_text(tmp_path),
        "ranking": kit.ranking(tmp_path),
        "regression": {"data.train_file": numbers, "data.validation_file": numbers},
    }
    changes = {**tasks.get(run, {}), "validation.every": "epoch" if run in tasks else run}
    with pytest.raises(pipetune.UserError, match=message):
        pipetune.train(options(**changes, num_epochs=2, run_dir=tmp_path / "run"), [make()])
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_an_epochs_logs_are_its_means(options, tmp_path):
    history = keras.callbacks.History()
    callbacks = [history, keras.callbacks.CSVLogger(tmp_path / "log.csv"), saving(tmp_path / "{epoch}-{update}")]
    records = kit.read_records(pipetune.train(options(num_epochs=2), callbacks)["run_dir"])[:12]
    sizes = np.diff([0, *(record["num_samples"] for record in records)]).reshape(2, 6)
    for name in ("loss", "accuracy"):
        values = np.reshape([record[name] for record in records], (2, 6))
        assert history.history[name] == pytest.approx(np.average(values, 1, sizes))
    assert [row["epoch"] for row in kit.read_rows(tmp_path / "log.csv")] == ["0", "1"]
    assert (tmp_path / "2-12.weights.h5").exists()

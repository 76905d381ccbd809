"""What callbacks can do with `self.model` where no Keras model trains."""

import gc
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import pipetune
from pipetune.keras_extensions.keras_view import KerasView
from pipetune.run.setup import set_up
from tests import kit


class Meddler(keras.callbacks.Callback):
    """After each update, passes one of the model's variables to a function."""

    def __init__(self, act):
        super().__init__()
        self.act = act

    def on_train_begin(self, logs):
        self.weight = self.model.get_layer("hid_0").trainable_variables[0]

    def on_train_batch_end(self, update, logs):
        self.act(update, self.weight)


@pytest.mark.slow
def test_a_variable_that_is_kept_follows_the_training_and_a_value_that_is_kept_does_not(options):
    kept = []
    pipetune.train(options(), [Meddler(lambda _, weight: kept.append((tf.identity(weight.value), weight.numpy())))])
    assert len({copy.tobytes() for _, copy in kept}) == 6
    assert all(np.array_equal(tensor, copy) for tensor, copy in kept)


@pytest.mark.slow
def test_what_a_callback_sets_or_adds_is_trained_on(options):
    seen = []

    def act(update, weight):
        seen.append(weight.numpy())
        if update == 2:
            weight.assign(tf.fill(weight.shape, 0.25))
        if update == 4:
            weight.assign_add(tf.ones(weight.shape))

    pipetune.train(options(), [Meddler(act)])
    assert 0 < np.abs(seen[2] - 0.25).max() < 0.01
    assert 0 < np.abs(seen[4] - seen[3] - 1).max() < 0.01


@pytest.mark.slow
def test_a_callback_that_only_reads_changes_nothing(options):
    reader = Meddler(lambda _, weight: tf.gather(weight.value, [0]))
    runs = [pipetune.train(options(dropout=0.1), callbacks) for callbacks in ([], [reader])]
    kit.assert_identical(*(kit.exported(run["run_dir"]) for run in runs))


@pytest.mark.slow
def test_the_model_can_be_called_and_given_to_the_functions_of_keras(options, tmp_path):
    history = keras.callbacks.History()
    run = pipetune.train(options(), [history])["run_dir"]
    model = history.model
    assert isinstance(model, keras.Model)
    trained = model.get_weights()
    path = str(tmp_path / "kept.weights.h5")
    keras.saving.save_weights(model, path)
    model.set_weights([0 * value for value in trained])
    assert not np.any(model.get_layer("head").get_weights()[0])
    keras.saving.load_weights(model, path)
    np.testing.assert_equal(model.get_weights(), trained)

    with kit.started(options(model=f"{run}/model")) as (setup, engine):
        batch = kit.micro_batches(setup)[0][0]
        np.testing.assert_allclose(model(batch.inputs), kit.logits_of(engine, batch)[0], atol=1e-5)


@pytest.mark.slow
def test_early_stopping_builds_no_keras_model_and_keeps_no_engine(options):
    def engines():
        gc.collect()
        return sum(type(each).__name__.endswith("Engine") for each in gc.get_objects())

    before = engines()
    stopping = keras.callbacks.EarlyStopping("val_accuracy", patience=9, restore_best_weights=True)
    run = pipetune.train(options(num_epochs=2, **{"validation.every": "epoch"}), [stopping])["run_dir"]
    assert stopping.model._keras_model is None
    assert engines() == before
    assert np.array_equal(stopping.model.get_weights()[0], kit.exported(run)["bert.embeddings.word_embeddings.weight"])


@pytest.mark.parametrize("make", [keras.callbacks.History, lambda: keras.callbacks.TensorBoard("board")])
def test_a_keras_callback_without_tensorflow_is_refused_before_training(options, tmp_path, monkeypatch, make):
    callback = make()
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with pytest.raises(pipetune.UserError, match=r"The Keras callback \w+ needs .*pipetune\[keras\]"):
        pipetune.train(options(run_dir=tmp_path / "run"), [callback])
    assert not (tmp_path / "run").exists()


def test_without_tensorflow_the_message_names_what_the_callback_used(options, monkeypatch):
    view = KerasView(set_up(options()).plan.blocks, [], dict, print)
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    with pytest.raises(pipetune.UserError, match=r"uses `model.summary`, which needs .*pipetune\[keras\]"):
        view.summary()

"""The fused AdamW, against the update rule that it stands in for, and beside callbacks."""

import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

import pipetune
from pipetune.backends.cpu.arrays import aligned
from pipetune.backends.cpu.fused import updater
from pipetune.options.training import OptimizerOptions
from tests import kit
from tests.kit import assert_close, assert_identical

GROUPS = ("weights", "first_moment", "second_moment")


@pytest.mark.slow
def test_the_update_is_that_of_the_traced_rule(options, monkeypatch):
    monkeypatch.setattr("pipetune.backends.cpu.fused.updater._JOB_VALUES", 100)  # so that tensors are cut up
    recipe = {"optimizer_opts.weight_decay_rate": 0.5, "optimizer_opts.max_grad_norm": 0.5, "global_batch.size": 2}
    recipe["optimizer_opts.learning_rate.head_learning_rate"] = 0.01
    outcomes = []
    for fused in (True, False):
        with kit.started(options(**recipe, fused_kernels=fused)) as (setup, engine):
            before, _ = kit.snapshot(engine), kit.fit(setup, engine, 0, 6)
            after = {group: kit.snapshot(engine, group) for group in GROUPS}
            outcomes.append({**after, "weights": {name: after["weights"][name] - before[name] for name in before}})
    for group in GROUPS:
        assert_close(outcomes[0][group], outcomes[1][group], relative=1e-3)
    # No text is this long, so the last position has only decayed.
    last = [outcome["weights"]["bert.embeddings.position_embeddings.weight"][-1] for outcome in outcomes]
    assert last[0].all()
    np.testing.assert_allclose(*last, rtol=1e-3)


def test_moments_end_at_zero_and_not_among_the_denormal_numbers():
    scalars = updater.adamw_scalars(OptimizerOptions(beta2=0.9), factor=1, rate=0, count=1, decays=False)
    weights, means, squares = np.ones((3, 8), np.float32)
    left = [updater.adamw(scalars, np.zeros(8, np.float32), weights, means, squares) for _ in range(1000)]
    assert (left[0], left[-1], means.any(), squares.any()) == (True, False, False, False)


def test_setting_the_head_leaves_the_other_weights_where_they_were_loaded(options):
    """Otherwise the first update would hold the model twice."""
    with kit.started(options()) as (setup, engine):
        loaded, before = dict(engine.tensors("weights")), kit.snapshot(engine)
        engine.assign("weights", [("classifier.bias", np.full(3, 5, np.float32))])
        assert_identical(loaded, before)
        kit.fit(setup, engine, 0, 2)
        trained = dict(engine.tensors("weights"))
        assert all(np.shares_memory(trained[name], loaded[name]) for name in loaded)
        assert 0 < np.abs(trained["classifier.bias"] - 5).max() < 0.01


class Meddler(keras.callbacks.Callback):
    def __init__(self, act):
        super().__init__()
        self.act = act

    def on_train_batch_end(self, update, logs):
        self.act(update, self.model.get_layer("hid_0").trainable_variables[0])


@pytest.mark.slow
def test_a_weight_that_a_callback_keeps_stays_as_it_was(options):
    kept = []
    pipetune.train(options(), [Meddler(lambda _, weight: kept.append((tf.identity(weight.value), weight.numpy())))])
    assert len({copy.tobytes() for _, copy in kept}) == 6
    assert all(np.array_equal(tensor, copy) for tensor, copy in kept)


@pytest.mark.slow
def test_a_weight_that_a_callback_only_reads_is_updated_in_place(options):
    seen = []
    meddler = Meddler(lambda _, weight: seen.append((np.asarray(weight.value.value()).ctypes.data, weight.numpy())))
    pipetune.train(options(), [meddler])
    assert len({copy.tobytes() for _, copy in seen}) == 6
    assert len({address for address, _ in seen}) == 1


@pytest.mark.slow
def test_a_weight_that_a_callback_adds_to_is_trained_on(options):
    seen = []

    def act(update, weight):
        weight.assign_add(tf.ones(weight.shape))
        seen.append(weight.numpy())

    pipetune.train(options(), [Meddler(act)])
    assert np.abs(seen[-1] - seen[0] - 5).max() < 0.05


@pytest.mark.slow
def test_a_weight_that_a_callback_sets_is_trained_on(options):
    seen = []

    def act(update, weight):
        seen.append(weight.numpy())
        if update == 2:
            weight.assign(tf.fill(weight.shape, 0.25))

    pipetune.train(options(), [Meddler(act)])
    assert 0 < np.abs(seen[2] - 0.25).max() < 0.01


@pytest.mark.slow
def test_a_callback_that_looks_up_rows_changes_nothing(options):
    """That puts a variable in TensorFlow's copy-on-read mode for good."""

    class Looker(keras.callbacks.Callback):
        def on_train_begin(self, logs):
            for weight in self.model.trainable_variables:
                tf.gather(weight.value, [0])

    runs = [pipetune.train(options(dropout=0.1), callbacks) for callbacks in ([], [Looker()])]
    assert_identical(*(kit.exported(run["run_dir"]) for run in runs))


@pytest.mark.slow
def test_a_weight_that_a_callback_keeps_holds_no_other_in_memory(options, monkeypatch):
    made, kept = [], []

    def recorded(*arguments, **keywords):
        array = aligned(*arguments, **keywords)
        made.append(weakref.ref(array.base))
        return array

    monkeypatch.setattr("pipetune.backends.cpu.fused.updater.aligned", recorded)
    meddler = Meddler(lambda _, weight: kept.append(tf.convert_to_tensor(weight.value)))
    pipetune.train(options(), [meddler])
    held = sum(room().nbytes for room in made if room() is not None)
    assert 0 < held / 4 < 2 * meddler.model.count_params()

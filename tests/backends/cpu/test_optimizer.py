"""The update by kernels against the same in NumPy, and beside callbacks."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import pipetune
from tests import kit
from tests.kit import assert_close, assert_identical

GROUPS = ("weights", "first_moment", "second_moment")


@pytest.mark.slow
def test_the_update_is_that_of_the_plain_rule(options):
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


def test_setting_the_head_leaves_the_other_weights_where_they_were_loaded(options):
    """Otherwise the first update would hold the model twice."""
    with kit.started(options()) as (setup, engine):
        loaded = dict(engine.tensors("weights"))
        engine.assign("weights", [("classifier.bias", np.full(3, 5, np.float32))])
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

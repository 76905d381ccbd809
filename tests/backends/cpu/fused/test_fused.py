"""The fused CPU kernels, against the Keras layers and the update rule that they stand in for."""

import importlib.util
import sys
import weakref

import keras
import numpy as np
import pytest
import scipy.stats
import tensorflow as tf

import pipetune
from pipetune.backends.cpu import implementations
from pipetune.backends.cpu.arrays import aligned
from pipetune.backends.cpu.fused import compiling, products, rowwise, update_kernels
from pipetune.backends.cpu.fused.compiling import VECTOR, VECTOR_OUT, kernel
from pipetune.backends.cpu.fused.scalars import MASK, drop, dropout_masks, exp_of_negative
from pipetune.backends.cpu.machine import Machine
from pipetune.backends.plan_summary import plan_from_record, plan_record
from pipetune.model.kernels import Kernels
from pipetune.options.training import OptimizerOptions
from pipetune.run.setup import set_up
from tests import kit
from tests.kit import assert_close, assert_identical, exact, raw_gradients

GROUPS = ("weights", "first_moment", "second_moment")


@kernel(VECTOR, MASK, VECTOR_OUT)
def dropped(values, mask, out):
    drop(values, mask, 0, out)


def factors(size, rate, seed):
    out = np.empty(size, np.float32)
    dropped(np.ones(size, np.float32), dropout_masks([rate], np.array(seed))[0], out)
    return out


@pytest.mark.parametrize(
    ("changes", "fused"),
    [
        ({}, True),
        ({"fused_kernels": False}, False),
        ({"xla": True}, False),
        ({"precision": "mixed_bfloat16"}, False),
        ({"backend": "gpu"}, False),
    ],
)
def test_which_runs_are_fused(options, changes, fused):
    assert pipetune.train(options(**changes, dry_run=True))["layout"]["fused"] is fused


def test_another_activation_keeps_its_traced_blocks(options, tmp_path):
    assert not set_up(options(model=kit.write_small_bert(tmp_path / "relu", hidden_act="relu"))).plan.fused


def test_without_numba_a_run_goes_on_and_says_what_it_misses(options, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "numba" else find(name))
    plan = set_up(options()).plan
    assert not plan.fused
    assert "pip install numba" in plan.notes[0]


def test_the_same_with_numbas_compiler_switched_off(options, monkeypatch):
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")
    plan = set_up(options()).plan
    assert not plan.fused
    assert "unset NUMBA_DISABLE_JIT" in plan.notes[0]


def test_kernels_that_do_not_import_are_a_clear_error(options, monkeypatch):
    monkeypatch.setitem(sys.modules, "pipetune.backends.cpu.fused.encoder", None)
    with pytest.raises(pipetune.UserError, match="--fused-kernels false"):
        pipetune.train(options())


def test_a_stored_layout_that_names_no_kernels_resumes_without_them(options):
    setup = set_up(options())
    record = plan_record(setup.plan)
    assert plan_from_record(record, setup.workload.blocks).fused
    del record["fused"]
    assert not plan_from_record(record, setup.workload.blocks).fused


@pytest.mark.parametrize("layout", [{}, {**exact(2, micro_batch_size=3), "packing": False}])
def test_gradients_and_logits_are_those_of_the_traced_blocks(options, layout):
    outcomes = []
    for fused in (True, False):
        with kit.started(options(**layout, fused_kernels=fused)) as (setup, engine):
            outcomes.append(kit.gradients_of(engine, kit.shares(setup)))
            batch = kit.shares(setup)[0][0]
            np.testing.assert_allclose(next(engine.predict([batch]))[1], engine.model(batch.inputs), atol=1e-5)
    assert_close(*outcomes)


def test_dropout_acts_where_the_keras_layers_have_it(options, monkeypatch):
    """A lone segment's masks have the same order in both, so the layers can be given the kernels' masks."""

    graphs = []  # a Python operation dies with the graph that it was traced in

    def with_fused_masks(self, x, rate, seed):
        graphs.append(tf.compat.v1.get_default_graph())
        drawn = tf.numpy_function(lambda size, seed: factors(size, rate, seed), [tf.size(x), seed], tf.float32)
        return x * tf.ensure_shape(tf.reshape(drawn, tf.shape(x)), x.shape)

    monkeypatch.setattr(Kernels, "dropout", with_fused_masks)
    monkeypatch.setattr("pipetune.backends.cpu.traced.programs._made", {})
    model = kit.write_small_bert(options.folder / "m", hidden_dropout_prob=0.2, attention_probs_dropout_prob=0.4)
    alone = {**exact(micro_batch_size=1), "packing": False, "model": model, "dropout": None}
    assert_close(raw_gradients(options(**alone)), raw_gradients(options(**alone, fused_kernels=False)))


def test_under_dropout_a_packed_rows_gradient_is_the_slope_of_its_loss(options):
    with kit.started(options(**exact(), dropout=0.3)) as (setup, engine):
        start, gradients = kit.snapshot(engine), kit.gradients_of(engine, kit.shares(setup))
        name = "bert.encoder.layer.0.attention.self.query.weight"
        size, losses = np.linalg.norm(gradients[name]), []
        for step in (0.01, -0.01):
            engine._step_outfeed.dequeue()
            engine.assign("weights", [(name, start[name] + step * gradients[name] / size)])
            engine.gradients(kit.shares(setup))
            losses.append(np.sum(engine._step_outfeed.dequeue()["loss"]))
    assert (losses[0] - losses[1]) / 0.02 == pytest.approx(size, rel=0.01)


def test_masks_drop_their_share_and_are_unrelated():
    masks = np.array([factors(200_000, 0.1, seed) for seed in ([3, 4], [3, 5], [3, 12], [2, 4], [-3, -4])])
    assert masks.mean(1) == pytest.approx(1, abs=0.003)
    assert (masks == 0).mean(1) == pytest.approx(0.1, abs=0.003)
    shifted = [np.roll(masks[0], by) for by in (1, 2, 128, 768)]
    assert np.corrcoef([*masks, *shifted]) == pytest.approx(np.eye(9), abs=0.01)
    assert (factors(1000, 0, [3, 4]) == 1).all()


def test_gelu_and_its_slope_are_exact_to_float32():
    x = np.concatenate([np.linspace(-12, 12, 100_001), [-1e30, 1e30]]).astype(np.float32)[None]
    wide, slopes, without_slopes = x.astype(np.float64), np.empty_like(x), x.copy()
    rowwise.gelu(x, slopes)
    rowwise.gelu(without_slopes, slopes[:0])
    share = scipy.stats.norm.cdf(wide)
    for actual in (x, without_slopes):
        np.testing.assert_allclose(actual, wide * share, atol=4e-7, rtol=3e-7)
    np.testing.assert_allclose(slopes, share + wide * scipy.stats.norm.pdf(wide), atol=5e-7)


def test_the_exponential_is_exact_to_float32_and_keeps_a_nan():
    @kernel(VECTOR_OUT)
    def exponentials(values):
        for index in range(len(values)):
            values[index] = exp_of_negative(values[index])

    x = np.array([*np.linspace(-40, 0, 10_001), -np.inf, -1e9, np.nan], np.float32)
    expected = np.exp(x.astype(np.float64))
    exponentials(x)
    np.testing.assert_allclose(x, expected, rtol=3e-6)


def test_spare_cores_share_the_products(options, monkeypatch):
    expected, helped, submit = raw_gradients(options(**exact(), dropout=0.1)), [], products._HELPERS.submit
    monkeypatch.setattr(implementations, "this_machine", lambda: Machine(cores=3, memory=2**40))
    monkeypatch.setattr(products, "_SMALLEST_SHARE", 1)
    monkeypatch.setattr(products, "TILE_COLUMNS", 1)
    monkeypatch.setattr(products._HELPERS, "submit", lambda *job: helped.append(job) or submit(*job))
    assert_close(raw_gradients(options(**exact(), dropout=0.1)), expected)
    assert len(helped) == 2 * 3 * 6 * 3  # helpers, blocks, dense layers, and products for each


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
    last = [own["weights"]["bert.embeddings.position_embeddings.weight"][-1] for own in outcomes]
    assert last[0].all()
    np.testing.assert_allclose(*last, rtol=1e-3)


def test_moments_end_at_zero_and_not_among_the_denormal_numbers():
    scalars = update_kernels.adamw_scalars(OptimizerOptions(beta2=0.9), factor=1, rate=0, count=1, decays=False)
    weights, means, squares = np.ones((3, 8), np.float32)
    left = [update_kernels.adamw(scalars, np.zeros(8, np.float32), weights, means, squares) for _ in range(1000)]
    assert (left[0], left[-1], means.any(), squares.any()) == (True, False, False, False)


class Meddler(keras.callbacks.Callback):
    def __init__(self, act):
        super().__init__()
        self.act = act

    def on_train_batch_end(self, update, logs):
        self.act(update, self.model.get_layer("hid_0").trainable_variables[0])


def test_a_weight_that_a_callback_keeps_stays_as_it_was(options):
    kept = []
    pipetune.train(options(), [Meddler(lambda _, weight: kept.append((tf.identity(weight.value), weight.numpy())))])
    assert len({copy.tobytes() for _, copy in kept}) == 6
    assert all(np.array_equal(tensor, copy) for tensor, copy in kept)


def test_a_weight_that_a_callback_sets_is_trained_on(options):
    seen = []

    def act(update, weight):
        seen.append(weight.numpy())
        if update == 2:
            weight.assign(tf.fill(weight.shape, 0.25))

    pipetune.train(options(), [Meddler(act)])
    assert 0 < np.abs(seen[2] - 0.25).max() < 0.01


def test_a_callback_that_looks_up_rows_changes_nothing(options):
    """That puts a variable in TensorFlow's copy-on-read mode for good."""

    class Looker(keras.callbacks.Callback):
        def on_train_begin(self, logs):
            for weight in self.model.trainable_variables:
                tf.gather(weight.value, [0])

    runs = [pipetune.train(options(dropout=0.1), callbacks) for callbacks in ([], [Looker()])]
    assert_identical(*(kit.exported(run["run_dir"]) for run in runs))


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


def test_predictions_can_do_without_the_kernels(options, monkeypatch):
    run = pipetune.train(options())["run_dir"]
    (fused,) = pipetune.predict(run, text=["red train"])
    monkeypatch.setitem(sys.modules, "pipetune.backends.cpu.fused.encoder", None)
    with pytest.raises(pipetune.UserError, match="--fused-kernels false"):
        pipetune.predict(run, text=["red train"])
    assert pipetune.predict(run, text=["red train"], fused_kernels=False) == [pytest.approx(fused, abs=1e-5)]


def test_a_damaged_cache_is_repaired(tmp_path, monkeypatch):
    def doubling():
        @kernel(VECTOR_OUT)
        def double(values):
            values[0] *= 2

        return double

    monkeypatch.setattr(compiling.numba.config, "CACHE_DIR", str(tmp_path))
    doubling()
    assert doubling().stats.cache_hits
    for path in tmp_path.rglob("*.nb?"):
        path.write_bytes(b"")
    values = np.ones(1, np.float32)
    doubling()(values)
    assert values[0] == 2
    assert doubling().stats.cache_hits


def test_a_cache_that_cannot_be_written_is_done_without(tmp_path, monkeypatch):
    def full(*arguments):
        raise OSError("No space left on device")

    said = []
    monkeypatch.setattr(compiling.numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("numba.core.caching.IndexDataCacheFile._open_for_write", full)
    monkeypatch.setattr(compiling, "_say_once", lambda level, message: said.append(message))

    @kernel(VECTOR_OUT)
    def triple(values):
        values[0] *= 3

    values = np.ones(1, np.float32)
    triple(values)
    assert values[0] == 3
    assert ["NUMBA_CACHE_DIR" in message for message in said] == [True]

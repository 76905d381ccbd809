"""Precision, overflow, optimizers and learning rates."""

import numpy as np
import pytest
import tensorflow as tf

import pipetune
from pipetune.data_utils.packing import Shape
from pipetune.keras_extensions import optimizers
from pipetune.keras_extensions.loss_scale import LossScale
from pipetune.keras_extensions.schedules import schedule
from pipetune.model.kernels import Kernels
from pipetune.options.training import OptimizerOptions
from tests import kit


@pytest.fixture(scope="module")
def in_float32(module_options):
    with kit.started(module_options()) as (setup, engine):
        return kit.fit(setup, engine, 0, 1)[0]


@pytest.mark.parametrize("precision", ["float16", "mixed_float16", "mixed_bfloat16"])
def test_half_precision_logs_the_loss_and_norm_of_float32(options, in_float32, precision):
    with kit.started(options(precision=precision, **{"optimizer_opts.loss_scaling": 256})) as (setup, engine):
        before, (report,) = kit.snapshot(engine), kit.fit(setup, engine, 0, 1)
        assert (report.loss, report.grad_norm) == pytest.approx((in_float32.loss, in_float32.grad_norm), rel=0.03)
        assert report.grad_norm != in_float32.grad_norm
        assert before["classifier.weight"].dtype == ("float16" if precision == "float16" else "float32")
        assert (kit.snapshot(engine)["classifier.weight"] != before["classifier.weight"]).any()

        all_padding = setup.task.collator.collate([], {}, Shape(2, 8, 2))
        assert all(not value.any() for value in kit.gradients_of(engine, [[all_padding]] * 4).values())


def test_layer_norm_of_a_constant_vector_is_finite_in_float16():
    x = tf.fill([2, 8], tf.constant(3, tf.float16))
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = Kernels().layer_norm(x, tf.ones(8), tf.zeros(8), 1e-12)
    assert np.isfinite(y).all()
    assert np.isfinite(tape.gradient(y, x)).all()


def test_an_overflow_skips_the_update_on_every_stage_and_lowers_the_scale(options):
    with kit.started(options(precision="mixed_float16", **kit.exact(3))) as (setup, engine):

        def state():
            return {
                (g, n): v
                for g in ("weights", "first_moment", "second_moment")
                for n, v in kit.snapshot(engine, g).items()
            }

        engine.restore_counters({"applied_updates": 0, "loss_scale": 64, "clean_updates": 0})
        assert not kit.fit(setup, engine, 0, 1)[0].skipped
        before = state()
        engine.restore_counters({"applied_updates": 1, "loss_scale": 2.0**30, "clean_updates": 1})
        assert kit.fit(setup, engine, 1, 2)[0].skipped
        kit.assert_identical(state(), before)
        assert engine.counters() == {"applied_updates": 1, "loss_scale": 2.0**29, "clean_updates": 0}


def test_a_dynamic_scale_grows_again():
    scale = LossScale(8, dynamic=True, clean_updates=1999)
    scale.record(overflowed=False)
    assert (scale.value, scale.clean_updates) == (16, 0)


def test_a_run_that_stays_non_finite_stops_with_advice(options, tmp_path):
    changes = {**kit.PLAIN_SGD, "optimizer_opts.learning_rate.max_learning_rate": 1e30, "num_epochs": 5}
    with pytest.raises(pipetune.TrainingError, match=r"not been finite.*Lower --optimizer-opts"):
        pipetune.train(options(**changes, run_dir=str(tmp_path / "run")))
    assert kit.read_records(tmp_path / "run")[-1]["skipped_updates"] >= 5


@pytest.mark.parametrize("value", [1 + 2**-12, -0.3, 1e-8, 1000.1])
def test_stochastic_rounding_is_unbiased_and_picks_a_neighbour(value):
    rounded = optimizers.round_stochastically(tf.fill([200_000], value), tf.constant([1, 2])).numpy()
    low, high = np.unique(rounded)
    assert np.nextafter(low, high) == high
    assert np.mean(rounded == high) == pytest.approx(
        (np.float32(value) - float(low)) / (float(high) - float(low)), abs=0.01
    )


def test_stochastic_rounding_lets_small_updates_reach_float16_weights(options):
    recipe = {**kit.PLAIN_SGD, "precision": "float16", "optimizer_opts.loss_scaling": 64}
    recipe["optimizer_opts.learning_rate"] = {"schedule_name": "constant", "max_learning_rate": 1e-4}
    moved = []
    for rounding in (False, True):
        with kit.started(options(**recipe, enable_stochastic_rounding=rounding)) as (setup, engine):
            before, _ = kit.snapshot(engine), kit.fit(setup, engine, 0, 5)
            moved.append(sum((value != before[name]).sum() for name, value in kit.snapshot(engine).items()))
    assert moved[1] > 2 * moved[0]


def in_numpy(name, weight, gradients, decays):
    """Rate 0.1, decay 0.5, momentum 0.8 and the default betas."""
    first = second = 0
    for count, gradient in enumerate(gradients, 1):
        if name == "SGD":
            step = first = 0.8 * first + gradient
        else:
            first, second = 0.9 * first + 0.1 * gradient, 0.999 * second + 0.001 * gradient**2
            step = (
                first / (1 - 0.9**count) / (np.sqrt(second / (1 - 0.999**count)) + (1e-6 if name == "LAMB" else 1e-8))
            )
        step = step + 0.5 * weight * decays
        trust = np.linalg.norm(weight) / np.linalg.norm(step) if name == "LAMB" and decays else 1
        weight = weight - 0.1 * trust * step
    return weight


@pytest.mark.parametrize("as_rows", [False, True])
@pytest.mark.parametrize("decays", [False, True])
@pytest.mark.parametrize("name", ["AdamW", "LAMB", "SGD"])
def test_update_rules(name, decays, as_rows):
    start, *gradients = np.random.RandomState(0).randn(4, 5, 3).astype(np.float32)
    options = OptimizerOptions(name=name, weight_decay_rate=0.5, momentum=0.8)
    weight, moments = tf.constant(start), [tf.zeros((5, 3)) for _ in options.moment_names]
    for count, gradient in enumerate(gradients, 1):
        gradient[count] = 0  # a row that was not read; it also stands in as the padding of the slices
        rows = [row for row in range(5) if row != count]
        slices = tf.IndexedSlices(gradient[[*rows, count]], tf.constant([*rows, 0]))
        weight, moments = optimizers.updated(
            options,
            weight,
            slices if as_rows else gradient,
            moments,
            rate=0.1,
            count=tf.constant(count, tf.float32),
            decays=decays,
        )
    np.testing.assert_allclose(weight, in_numpy(name, start, gradients, decays), atol=1e-5)


@pytest.mark.parametrize(
    ("name", "warmup", "expected"),
    [
        ("up_down", 2, [1e-7, 0.5, 1, 0.5, 0.25, 1e-7]),
        ("up_down", 0, [1, 4 / 6, 3 / 6, 2 / 6, 1 / 6, 1e-7]),
        ("cosine", 2, [0.5, 1, 1, 0.85355339, 0.5, 0.14644661]),
        ("constant", 2, [1] * 6),
        ("warmupconstant", 2, [0.5, 1, 1, 1, 1, 1]),
        ("warmuplinear", 2, [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("warmuplinear", 0, [1, 5 / 6, 4 / 6, 3 / 6, 2 / 6, 1 / 6]),
        ("constantlinear", 2, [1, 1, 1, 0.75, 0.5, 0.25]),
    ],
)
def test_learning_rate_schedules(name, warmup, expected):
    assert schedule(name, 1, 6, warmup) == pytest.approx(expected)


def test_the_head_has_its_own_rate_and_warm_up_can_be_counted_in_updates(options):
    rates = {"schedule_name": "warmupconstant", "warmup_updates": 4, "max_learning_rate": 0.04, "head_learning_rate": 2}
    with kit.started(options(**kit.PLAIN_SGD, **{"optimizer_opts.learning_rate": rates})) as (setup, engine):
        before, gradients = kit.snapshot(engine), kit.gradients_of(engine, kit.shares(setup))
        kit.fit(setup, engine, 0, 1)
        moved = {name: before[name] - value for name, value in kit.snapshot(engine).items() if name in gradients}
    expected = {n: g * (0.5 if "pooler" in n or "classifier" in n else 0.01) for n, g in gradients.items()}
    kit.assert_close(moved, expected, relative=1e-3)


def test_dropout_keeps_the_mean_and_drops_its_share():
    dropped = Kernels().dropout(tf.ones([501, 333]), 0.1, tf.constant([3, 4])).numpy()
    assert (dropped.mean(), np.mean(dropped == 0)) == pytest.approx((1, 0.1), abs=0.003)

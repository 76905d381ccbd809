"""Stochastic rounding of float16 weights."""

import numpy as np
import pytest
import tensorflow as tf

from pipetune.backends.cpu.traced.updater import round_stochastically
from tests import kit


@pytest.mark.parametrize("value", [1 + 2**-12, -0.3, 1e-8, 1000.1])
def test_stochastic_rounding_is_unbiased_and_picks_a_neighbour(value):
    rounded = round_stochastically(tf.fill([200_000], value), tf.constant([1, 2])).numpy()
    low, high = np.unique(rounded)
    assert np.nextafter(low, high) == high
    assert np.mean(rounded == high) == pytest.approx(
        (np.float32(value) - float(low)) / (float(high) - float(low)), abs=0.01
    )


@pytest.mark.slow
def test_stochastic_rounding_lets_small_updates_reach_float16_weights(options):
    recipe = {**kit.PLAIN_SGD, "precision": "float16", "optimizer_opts.loss_scaling": 64}
    recipe["optimizer_opts.learning_rate"] = {"schedule_name": "constant", "max_learning_rate": 1e-4}
    moved = []
    for rounding in (False, True):
        with kit.started(options(**recipe, enable_stochastic_rounding=rounding)) as (setup, engine):
            before, _ = kit.snapshot(engine), kit.fit(setup, engine, 0, 5)
            moved.append(sum((value != before[name]).sum() for name, value in kit.snapshot(engine).items()))
    assert moved[1] > 2 * moved[0]

"""TensorFlow's operations, where they are more than a library call."""

import numpy as np
import pytest
import tensorflow as tf

from pipetune.keras_extensions.tensorflow_ops import TensorFlowOps


def test_layer_norm_of_a_constant_vector_is_finite_in_float16():
    x = tf.fill([2, 8], tf.constant(3, tf.float16))
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = TensorFlowOps().layer_norm(x, tf.ones(8), tf.zeros(8), 1e-12)
    assert np.isfinite(y).all()
    assert np.isfinite(tape.gradient(y, x)).all()


def test_dropout_keeps_the_mean_and_drops_its_share():
    dropped = TensorFlowOps().dropout(tf.ones([501, 333]), 0.1, tf.constant([3, 4])).numpy()
    assert (dropped.mean(), np.mean(dropped == 0)) == pytest.approx((1, 0.1), abs=0.003)

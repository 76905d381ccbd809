"""The update rules and the loss scale."""

import numpy as np
import pytest

from pipetune.keras_extensions.tensorflow_ops import TensorFlowOps
from pipetune.optimization import optimizers
from pipetune.optimization.optimizers import LossScale
from pipetune.options.training import OptimizerOptions
from tests.numpy_ops import NumpyOps


def test_a_dynamic_scale_grows_again():
    scale = LossScale(8, dynamic=True, clean_updates=1999)
    scale.record(overflowed=False)
    assert (scale.value, scale.clean_updates) == (16, 0)


def by_the_formulas(name, weight, gradients, decays):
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
@pytest.mark.parametrize("ops", [TensorFlowOps(), NumpyOps()], ids=["TensorFlow", "NumPy"])
def test_update_rules(ops, name, decays, as_rows):
    start, *gradients = np.random.RandomState(0).randn(4, 5, 3).astype(np.float32)
    options = OptimizerOptions(name=name, weight_decay_rate=0.5, momentum=0.8)
    state = [ops.asarray(start, "float32"), *(ops.zeros_like(start) for _ in options.moment_names)]
    for count, gradient in enumerate(gradients, 1):
        gradient[count] = 0  # a row that was not read; it also stands in as the padding of the slices
        rows = [row for row in range(5) if row != count]
        slices = optimizers.SparseGradient(np.array([*rows, 0]), gradient[[*rows, count]])
        given = slices if as_rows else gradient
        state = optimizers.apply_update(ops, options, state, given, 0.1, ops.asarray(count, "float32"), decays)
    np.testing.assert_allclose(state[0], by_the_formulas(name, start, gradients, decays), atol=1e-5)

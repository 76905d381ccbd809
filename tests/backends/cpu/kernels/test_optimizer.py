"""The optimizer's kernels against the same rule in NumPy."""

import numpy as np
import pytest

from pipetune.backends.cpu.kernel_optimizer import KernelOptimizer
from pipetune.backends.cpu.kernels.steps import Team
from pipetune.backends.cpu.kernels.target import this_cpu
from pipetune.backends.cpu.optimizer import Optimizer, values_of
from pipetune.model.blocks import Parameter
from pipetune.optimization.optimizers import SparseGradient
from pipetune.options.training import OptimizerOptions
from tests.backends.cpu.kernels import kit

PARAMETERS = [
    Parameter("matrix", (700, 101), "matrix"),
    Parameter("bias", (7,), "bias"),
    Parameter("table", (2000, 19), "table"),
]


def started(options, target=None):
    weights = dict(zip((p.name for p in PARAMETERS), kit.normal(*(p.shape for p in PARAMETERS))))
    arguments = options, PARAMETERS, weights
    return Optimizer(*arguments) if target is None else KernelOptimizer(*arguments, Team(target), target, 2)


def assert_same_updates(options, target):
    optimizers = started(options), started(options, target)
    gradients = {p.name: np.empty(p.shape, np.float32) for p in PARAMETERS}
    random = np.random.RandomState(0)
    for count, rows in enumerate(([3, 1999], [0, 3], None, [5]), 1):
        values = np.empty((len(rows or range(2000)), 19), np.float32)
        gradients["table"] = SparseGradient(np.array(rows), values) if rows else values
        for gradient in map(values_of, gradients.values()):
            gradient[...] = random.randn(*gradient.shape)
        assert optimizers[1].norm(gradients) == pytest.approx(optimizers[0].norm(gradients), rel=1e-6)
        for optimizer in optimizers:
            optimizer.apply(gradients, 0.5, [0.1, 0.2, 0.3], count)
        for name, expected in optimizers[0].states.items():
            np.testing.assert_allclose(optimizers[1].states[name], expected, atol=2e-6, rtol=1e-5)


@kit.every_target
def test_adamw(target):
    assert_same_updates(OptimizerOptions(weight_decay_rate=0.3), target)


@pytest.mark.parametrize("options", [{"name": "LAMB"}, {"name": "SGD"}, {"name": "SGD", "momentum": 0.8}], ids=str)
def test_the_other_rules(options):
    assert_same_updates(OptimizerOptions(weight_decay_rate=0.3, **options), this_cpu())


def test_moments_end_at_zero_and_not_among_the_denormal_numbers():
    optimizer = started(OptimizerOptions(weight_decay_rate=0.3), this_cpu())
    for group in optimizer.moments:
        optimizer.set_moment(group, "table", np.full((2000, 19), 1.005e-35, np.float32))
    gradients = {p.name: np.zeros(p.shape, np.float32) for p in PARAMETERS}
    gradients["table"] = SparseGradient(np.array([0]), np.zeros((1, 19), np.float32))
    left = []
    for count in range(1, 8):
        optimizer.apply(gradients, 1, [0, 0, 0], count)
        left.append(any(moment.any() for moment in optimizer.states["table"][1:]))
    assert (left[0], left[-1]) == (True, False)

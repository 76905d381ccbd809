"""Runs a function by the kernels and by NumPy in float64. These tests need no framework, so they also run on ARM."""

import platform

import numpy as np
import pytest

from pipetune.backends.cpu.autodiff.array_ops import ArrayOps
from pipetune.backends.cpu.autodiff.tape import Rounding, TapeOps, Tensor, plain
from pipetune.backends.cpu.kernels import tiles
from pipetune.backends.cpu.kernels.bfloat16 import fastest_format
from pipetune.backends.cpu.kernels.target import Target, this_cpu
from pipetune.backends.cpu.recording.kernel_ops import KernelOps

SEED = np.array([3, -4], np.int32)
_OLDER = [Target("haswell", "+sse2,+avx,+avx2,+fma"), Target("x86-64", "+sse2")]


def _runs(target):
    return platform.machine() == "x86_64" and all(this_cpu().has(name[1:]) for name in target.features.split(","))


every_target = pytest.mark.parametrize(
    "target",
    [
        pytest.param(this_cpu(), id="this CPU"),
        *(pytest.param(target, id=target.name, marks=pytest.mark.slow) for target in _OLDER if _runs(target)),
    ],
)


def bfloat16_formats():
    """Those that this CPU can run."""
    found = {tiles.ROUNDED, fastest_format(this_cpu()), *[tiles.DOT_PRODUCT] * this_cpu().has("avx512bf16")}
    return [pytest.param(form, id=form.tile.__name__) for form in sorted(found, key=repr)]


def kernel_ops(target=None, form=tiles.FLOAT32, threads=1):
    ops = KernelOps(target or this_cpu(), form)
    ops.rounding = Rounding(forward=True, backward=True)
    ops.threads = threads
    return ops


def numpy_ops():
    return TapeOps(ArrayOps("float64"))


def normal(*shapes):
    random = np.random.RandomState(0)
    return [random.randn(*shape).astype(np.float32) for shape in shapes]


def differentiated(ops, function, arrays, upstream=None):
    """The result, and the gradient of each array."""
    tensors = [Tensor(ops.inner.astype(array, "float32"), ops) for array in arrays]
    tape = ops.new_tape()
    result = function(ops, *tensors)
    upstream = np.random.RandomState(1).randn(*result.shape) if upstream is None else upstream(result.shape)
    gradients = ops.backward(tape, [(result, ops.inner.astype(upstream, "float32"))])
    return [plain(result), *(gradients[tensor] for tensor in tensors)]


def assert_like_numpy(ops, function, arrays, relative=1e-5):
    expected = differentiated(numpy_ops(), function, arrays)
    for number, (actual, wanted) in enumerate(zip(differentiated(ops, function, arrays), expected)):
        assert actual.shape == wanted.shape
        assert np.linalg.norm(actual - wanted) <= relative * np.linalg.norm(wanted), f"array {number}"

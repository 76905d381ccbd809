"""Chooses between the kernels and plain NumPy. The kernels are imported only when used, since that loads a compiler."""

from __future__ import annotations

import functools
import importlib.util
import logging
import sys
from typing import Any, Sequence

import numpy as np

from pipetune.backends.cpu.autodiff.array_ops import ArrayOps, RoundingOps
from pipetune.backends.cpu.autodiff.tape import Rounding, TapeOps
from pipetune.backends.cpu.optimizer import Optimizer
from pipetune.model.blocks import Block
from pipetune.model.weights import Tensors

log = logging.getLogger(__name__)

_CHECKED_SHAPES = (37, 2100), (70, 2100)  # with partial tiles and panels, and more than one part of the depth


def can_compile_kernels() -> bool:
    return sys.version_info >= (3, 10) and importlib.util.find_spec("llvmlite") is not None


class PlainOperations:
    """Makes the `ops` and the optimizer of `--fused-kernels false`."""

    def __init__(self, precision: str) -> None:
        self._is_mixed = precision == "mixed_bfloat16"

    def ops(self) -> TapeOps:
        return TapeOps(ArrayOps(), RoundingOps() if self._is_mixed else None)

    def blas_threads(self, threads: int) -> int:
        return threads

    def optimizer(self, ops: Any, threads: int, *arguments: Any) -> Optimizer:
        return Optimizer(*arguments)

    def for_prediction(self, blocks: Sequence[Block], weights: Tensors) -> Tensors:
        return weights


class KernelOperations(PlainOperations):
    """Makes the same with kernels, for this CPU unless another `target` is given."""

    def __init__(self, precision: str, target: Any = None) -> None:
        from pipetune.backends.cpu.kernels.target import this_cpu
        from pipetune.backends.cpu.kernels.tiles import FLOAT32

        self.target = target or this_cpu()
        self.form = bfloat16_format(self.target) if precision == "mixed_bfloat16" else FLOAT32

    def ops(self) -> TapeOps:
        from pipetune.backends.cpu.recording.kernel_ops import KernelOps

        return KernelOps(self.target, self.form)

    def blas_threads(self, threads: int) -> int:
        """BLAS has little to do here, and its threads would spin beside those of the kernels."""
        return 1

    def optimizer(self, ops: Any, threads: int, *arguments: Any) -> Optimizer:
        from pipetune.backends.cpu.kernel_optimizer import KernelOptimizer

        options, parameters, weights = arguments
        return KernelOptimizer(options, parameters, weights, ops.workspace.team, self.target, threads)

    def for_prediction(self, blocks: Sequence[Block], weights: Tensors) -> Tensors:
        from pipetune.backends.cpu.recording.packed import packed

        return packed(blocks, weights, self.form, self.target)


def operations_for(precision: str, *, fused: bool) -> PlainOperations:
    return KernelOperations(precision) if fused else PlainOperations(precision)


def multiplies_correctly(target: Any, form: Any) -> bool:
    """Whether a format's matmul agrees with NumPy's. Whole numbers are exact in every format, and in any order."""
    from pipetune.backends.cpu.recording.kernel_ops import KernelOps

    x, matrix = (np.random.RandomState(0).randint(-8, 8, shape).astype(np.float32) for shape in _CHECKED_SHAPES)
    ops = KernelOps(target, form)
    ops.rounding = Rounding(forward=True)
    return np.array_equal(ops.linear(x, matrix), np.einsum("ti,oi->to", x, matrix))


@functools.lru_cache(maxsize=None)
def bfloat16_format(target: Any) -> Any:
    """Returns the fastest way to multiply bfloat16 that passes a check on this CPU."""
    from pipetune.backends.cpu.kernels.bfloat16 import fastest_format
    from pipetune.backends.cpu.kernels.tiles import ROUNDED

    form = fastest_format(target)
    if form == ROUNDED or multiplies_correctly(target, form):
        return form
    log.warning("This CPU's bfloat16 kernel (%s) failed its check, so a slower one is used", form.tile.__name__)
    return ROUNDED


def has_fast_bfloat16() -> bool:
    from pipetune.backends.cpu.kernels.bfloat16 import fastest_format
    from pipetune.backends.cpu.kernels.target import this_cpu

    return fastest_format(this_cpu()).per_word > 1

"""The machine's peak: the fastest matmul of BERT-base's feed-forward shape that any library here makes."""

from __future__ import annotations

import time
from functools import partial
from typing import Any, Callable

import numpy as np

from benchmarks.harness import CORES, Figures, print_table, run_job
from benchmarks.turns import seconds

ROWS = 2048
DEPTH = 768
COLUMNS = 3072
TYPES = ("float32", "bfloat16")
_SECONDS = 1.5  # for each library and type; long enough to meet a quiet moment


def _best_rate(multiply: Callable[[], Any]) -> float:
    """Returns GFLOP/s."""
    until = time.perf_counter() + _SECONDS
    shortest = seconds(multiply)
    while time.perf_counter() < until:
        shortest = min(shortest, seconds(multiply))
    return 2 * ROWS * DEPTH * COLUMNS / shortest / 1e9


def _operands() -> tuple[np.ndarray, np.ndarray]:
    random = np.random.default_rng(0)
    return random.standard_normal((ROWS, DEPTH), np.float32), random.standard_normal((DEPTH, COLUMNS), np.float32)


def pytorch() -> Figures:
    import torch

    rates = {}
    for name in TYPES:
        left, right = (torch.from_numpy(operand).to(getattr(torch, name)) for operand in _operands())
        rates[name] = _best_rate(partial(torch.matmul, left, right, out=left @ right))
    return rates


def numpy() -> Figures:
    left, right = _operands()
    return {"float32": _best_rate(partial(np.matmul, left, right, out=left @ right))}


def pipetune() -> Figures:
    """The right operand is packed ahead, as in prediction. Rounding the left one to bfloat16 is on the clock."""
    from pipetune.backends.cpu.arrays import FLOAT_BYTES, Memory
    from pipetune.backends.cpu.operations import KernelOperations
    from pipetune.backends.cpu.recording.packed import PackedMatrix

    left, right = _operands()
    rates = {}
    for name, precision in zip(TYPES, ("float32", "mixed_bfloat16")):
        kernels = KernelOperations(precision)
        ops: Any = kernels.ops()
        ops.rounding = ops.rounding._replace(forward=True)
        ops.threads = CORES
        room = Memory(FLOAT_BYTES * right.size, np.zeros).floats([right.size])
        matrix = PackedMatrix(right.T, kernels.form, room, kernels.target)
        assert np.linalg.norm(ops.linear(left, matrix)[:8] - left[:8] @ right) < 0.01 * np.linalg.norm(left[:8] @ right)
        rates[name] = _best_rate(partial(ops.linear, left, matrix))
    return rates


def measure_peaks() -> dict[str, float]:
    """Prints each library's GFLOP/s, and returns the best in each type."""
    rates = {library: run_job("matmul", library.lower()) for library in ("PyTorch", "NumPy", "pipetune")}
    table = [
        [library, *(f"{own[name]:.0f}" if name in own else "" for name in TYPES)] for library, own in rates.items()
    ]
    print_table(f"GFLOP/s of a matmul of {ROWS} x {DEPTH} by {DEPTH} x {COLUMNS}", ["", *TYPES], table)
    return {name: max(own.get(name, 0) for own in rates.values()) for name in TYPES}


if __name__ == "__main__":
    measure_peaks()

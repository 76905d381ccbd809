"""The passes over memory that a weight update makes."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import types
from numpy import float32

from pipetune.backends.cpu.fused.compiling import INDICES, MATRIX, MATRIX_OUT, VECTOR, VECTOR_OUT, kernel
from pipetune.options.training import OptimizerOptions

# The moments of a row that is no longer read would otherwise decay into denormal numbers, which are slow.
_SMALLEST_MOMENT = float32(1e-35)
_FLOAT32_RUN = 1024  # values that are summed in float32


@kernel(VECTOR, returns=types.float64)
def sum_of_squares(values: Any) -> float:
    total = 0.0
    for start in range(0, len(values), _FLOAT32_RUN):
        run, squares = values[start : start + _FLOAT32_RUN], float32(0)
        for index in range(len(run)):
            squares += run[index] * run[index]
        total += float(squares)
    return total


def adamw_scalars(options: OptimizerOptions, *, factor: float, rate: float, count: int, decays: bool) -> np.ndarray:
    beta1, beta2 = options.beta1, options.beta2
    debiased = rate / (1 - beta1**count), (1 - beta2**count) ** -0.5
    rest = options.resolved_epsilon, rate * options.weight_decay_rate * decays
    return np.array([beta1, 1 - beta1, beta2, 1 - beta2, factor, *debiased, *rest], float32)


@kernel(VECTOR, VECTOR, VECTOR_OUT, VECTOR_OUT, VECTOR_OUT, returns=types.boolean)
def adamw(scalars: Any, gradients: Any, weights: Any, means: Any, squares: Any) -> bool:
    """The rule of `optimizers.updated`, in place. Returns whether any moment is left."""
    beta1, to_mean, beta2, to_square, factor, step, spread, epsilon, decay = scalars
    has_moments = False
    for index in range(len(weights)):
        gradient, weight = factor * gradients[index], weights[index]
        mean = beta1 * means[index] + to_mean * gradient
        square = beta2 * squares[index] + to_square * gradient * gradient
        weights[index] = weight - (step * mean / (np.sqrt(square) * spread + epsilon) + decay * weight)
        keeps_mean, keeps_square = abs(mean) >= _SMALLEST_MOMENT, square >= _SMALLEST_MOMENT
        means[index], squares[index] = mean if keeps_mean else float32(0), square if keeps_square else float32(0)
        has_moments |= keeps_mean | keeps_square
    return has_moments


@kernel(VECTOR, MATRIX, INDICES, types.Array(types.boolean, 1, "C"), *[MATRIX_OUT] * 3)
def adamw_on_table(
    scalars: Any, rows: Any, places: Any, has_moments: Any, weights: Any, means: Any, squares: Any
) -> None:
    """A row's gradient is `rows[places[row]]`, or zero where that is -1. Most words are never read, and only decay."""
    zeros, decay = np.zeros(weights.shape[1], float32), scalars[-1]
    for row in range(len(weights)):
        own = weights[row]
        if places[row] >= 0 or has_moments[row]:
            gradient = rows[places[row]] if places[row] >= 0 else zeros
            has_moments[row] = adamw(scalars, gradient, own, means[row], squares[row])
        else:
            for column in range(len(own)):
                own[column] -= decay * own[column]

"""The steps between a block's products. Each works on [tokens, width], one token at a time while it is in cache."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import types
from numpy import float32

from pipetune.backends.cpu.fused.compiling import INDICES, MATRIX, MATRIX_OUT, VECTOR, VECTOR_OUT, kernel
from pipetune.backends.cpu.fused.scalars import MASK, drop, normal_distribution


@kernel(VECTOR, MATRIX_OUT)
def repeat_row(row: Any, out: Any) -> None:
    for token in range(len(out)):
        for column in range(len(row)):
            out[token, column] = row[column]


@kernel(MATRIX, VECTOR_OUT)
def sum_rows(rows: Any, total: Any) -> None:
    """Adds to `total`."""
    for token in range(len(rows)):
        for column in range(len(total)):
            total[column] += rows[token, column]


@kernel(MATRIX, INDICES, MATRIX_OUT)
def add_rows(rows: Any, places: Any, totals: Any) -> None:
    """Places may repeat."""
    for token in range(len(rows)):
        place = places[token]
        for column in range(rows.shape[1]):
            totals[place, column] += rows[token, column]


@kernel(MATRIX_OUT, MATRIX_OUT)
def gelu(x: Any, slopes: Any) -> None:
    """In place. `slopes` gets the derivative, unless it has no rows."""
    for token in range(len(x)):
        row = x[token]
        if len(slopes):
            slope = slopes[token]
            for column in range(len(row)):
                value = row[column]
                share, density = normal_distribution(value)
                row[column], slope[column] = value * share, share + value * density
        else:
            for column in range(len(row)):
                row[column] *= normal_distribution(row[column])[0]


@kernel(MATRIX, MATRIX_OUT)
def gelu_gradient(slopes: Any, gradient: Any) -> None:
    """In place."""
    for token in range(len(slopes)):
        for column in range(slopes.shape[1]):
            gradient[token, column] *= slopes[token, column]


@kernel(MATRIX, MATRIX, MASK, VECTOR, VECTOR, types.float32, MATRIX_OUT, VECTOR_OUT, MATRIX_OUT)
def add_and_norm(
    residual: Any, branch: Any, mask: Any, gain: Any, bias: Any, epsilon: float, units: Any, inverses: Any, out: Any
) -> None:
    """out = norm(residual + dropout(branch)), and may be `branch`. The gradient needs `units` and `inverses`."""
    width = residual.shape[1]
    for token in range(len(residual)):
        unit, own, result = units[token], residual[token], out[token]
        drop(branch[token], mask, token * width, unit)
        total = float32(0)
        for column in range(width):
            unit[column] += own[column]
            total += unit[column]
        mean, squares = total / float32(width), float32(0)
        for column in range(width):
            unit[column] -= mean
            squares += unit[column] * unit[column]
        inverse = inverses[token] = float32(1) / np.sqrt(squares / float32(width) + epsilon)
        for column in range(width):
            unit[column] *= inverse
            result[column] = unit[column] * gain[column] + bias[column]


@kernel(MATRIX, MATRIX, VECTOR, MASK, VECTOR, MATRIX_OUT, MATRIX_OUT, VECTOR_OUT, VECTOR_OUT)
def add_and_norm_gradients(
    upstream: Any,
    units: Any,
    inverses: Any,
    mask: Any,
    gain: Any,
    of_residual: Any,
    of_branch: Any,
    of_gain: Any,
    of_bias: Any,
) -> None:
    """`of_gain` and `of_bias` are added to."""
    width = upstream.shape[1]
    for token in range(len(upstream)):
        own, unit, result = upstream[token], units[token], of_residual[token]
        total, along_unit = float32(0), float32(0)
        for column in range(width):
            scaled = own[column] * gain[column]
            total += scaled
            along_unit += scaled * unit[column]
        for column in range(width):
            of_gain[column] += own[column] * unit[column]
            of_bias[column] += own[column]
        mean, along_unit, inverse = total / float32(width), along_unit / float32(width), inverses[token]
        for column in range(width):
            result[column] = (own[column] * gain[column] - mean - unit[column] * along_unit) * inverse
        drop(result, mask, token * width, of_branch[token])

"""What the tape and its rules need of NumPy, beyond `ops`."""

from __future__ import annotations

import math
from typing import Any, Sequence

import numpy as np

from pipetune.model.numpy_ops import NumpyOps
from pipetune.model.ops import Array
from pipetune.model.quantised import Quantised

_OPERATORS = "add", "subtract", "multiply", "divide", "negative", "less", "less_equal", "greater", "greater_equal"


class ArrayOps(NumpyOps):
    """The inner `ops` of a tape over NumPy's arrays."""

    def __init__(self, floats: str = "float32") -> None:
        super().__init__(floats)
        for name in _OPERATORS:
            setattr(self, name, getattr(np, name))

    def transposed_matmul(self, a: Array, b: Array) -> Array:
        """Multiplies the transpose of `a` by `b`."""
        return self.matmul(a.swapaxes(-1, -2), b)

    def astype(self, x: Any, dtype: Any) -> Any:
        """A packed or quantised weight stays as it is."""
        return super().astype(x, dtype) if isinstance(x, (np.ndarray, np.generic, int, float)) else x

    def embed(self, table: Any, ids: Array, is_vocabulary: bool = False) -> Array:
        return table.rows(ids) if isinstance(table, Quantised) else table[ids]

    def index(self, x: Array, key: Any) -> Array:
        return x[key]

    def join(self, axis: int, *arrays: Array) -> Array:
        return np.concatenate(arrays, axis)

    def split_like(self, x: Array, axis: int, arrays: Sequence[Array]) -> list[Array]:
        """Undoes the `join` of these arrays."""
        return np.split(x, np.cumsum([array.shape[axis] for array in arrays[:-1]], dtype=int), axis)

    def sum_to(self, x: Array, shape: Sequence[int]) -> Array:
        """Sums over the axes along which an array of that shape was broadcast."""
        if x.shape == shape:
            return x
        added = x.ndim - len(shape)
        stretched = [added + axis for axis, size in enumerate(shape) if size == 1]
        return x.sum((*range(added), *stretched)).reshape(shape)

    def activation_backward(self, name: str, gradient: Array, x: Array) -> Array:
        if name == "relu":
            return gradient * (x > 0)
        if name == "sigmoid":
            return gradient * self.sigmoid(x) * self.sigmoid(-x)
        if name == "gelu_tanh":
            scale = math.sqrt(2 / math.pi)
            gate = np.tanh(scale * (x + 0.044715 * x * x * x))
            return gradient * (1 + gate + x * (1 - gate * gate) * scale * (1 + 3 * 0.044715 * x * x)) / 2
        from scipy import special

        return gradient * (special.ndtr(x) + x * np.exp(x * x / -2) / math.sqrt(2 * math.pi))


def _rounded(x: Array) -> Array:
    import ml_dtypes

    return x.astype(ml_dtypes.bfloat16).astype(x.dtype)


class RoundingOps(ArrayOps):
    """These `ops` round the operands of every matmul to bfloat16."""

    def matmul(self, a: Array, b: Array, transpose_b: bool = False) -> Array:
        return super().matmul(_rounded(a), _rounded(b), transpose_b)

    def linear(self, x: Array, matrix: Array, bias: Array | None = None) -> Array:
        return super().linear(_rounded(x), _rounded(matrix), bias)

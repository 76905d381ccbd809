"""`ops` in NumPy, for forward passes alone."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from pipetune.model import dropout
from pipetune.model.composite_ops import CompositeOps
from pipetune.model.ops import Array, Function

_NUMPYS_OWN = (
    "arange concatenate pad reshape tile transpose zeros_like abs clip equal exp expm1 log maximum minimum sqrt "
    "cos sin split square tanh where all argmax cumsum max mean sum shape"
)


class NumpyOps(CompositeOps):
    """An `Ops` that computes in the one type `floats`, whichever float type is asked for."""

    def __init__(self, floats: str = "float32") -> None:
        self._floats = floats
        for name in _NUMPYS_OWN.split():
            setattr(self, name, getattr(np, name))
        self.take, self.norm = partial(np.take, axis=0), np.linalg.norm
        self.relu, self.softplus = partial(np.maximum, 0), partial(np.logaddexp, 0)

    def astype(self, x: Array, dtype: Any) -> Array:
        return np.asarray(x, self._floats if np.dtype(dtype).kind == "f" else dtype)

    asarray = astype

    def one_hot(self, indices: Array, depth: int, axis: int = -1, dtype: Any = "float32") -> Array:
        return self.astype(np.moveaxis(np.asarray(indices)[..., None] == np.arange(depth), -1, axis), dtype)

    def rsqrt(self, x: Array) -> Array:
        return 1 / np.sqrt(x)

    def sigmoid(self, x: Array) -> Array:
        return np.exp(-np.logaddexp(0, -x))

    def log_softmax(self, x: Array) -> Array:
        shifted = x - x.max(-1, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))

    def softmax(self, x: Array) -> Array:
        powers = np.exp(x - x.max(-1, keepdims=True))
        return powers / powers.sum(-1, keepdims=True)

    def top_k(self, x: Array, k: int) -> tuple[Array, Array]:
        """Returns the k largest values and their indices. Ties go to the lower index. For small k this beats a sort."""
        left = x.copy() if k > 1 else x
        found = [left.argmax(-1)[..., None]]
        while len(found) < k:
            np.put_along_axis(left, found[-1], -np.inf, -1)
            found.append(left.argmax(-1)[..., None])
        indices = np.concatenate(found, -1)
        return np.take_along_axis(x, indices, -1), indices

    def matmul(self, a: Array, b: Array, transpose_b: bool = False) -> Array:
        return a @ (np.swapaxes(b, -1, -2) if transpose_b else b)

    def linear(self, x: Array, matrix: Array, bias: Array | None = None) -> Array:
        return x @ matrix.T + (0 if bias is None else bias)

    def embed(self, table: Array, ids: Array, is_vocabulary: bool = False) -> Array:
        return table[ids]

    def add_rows(self, total: Array, indices: Array, rows: Array) -> Array:
        total = total.copy()
        np.add.at(total, indices, rows)
        return total

    def conv2d(self, x: Array, filters: Array) -> Array:
        windows = np.lib.stride_tricks.sliding_window_view(x, filters.shape[:2], (1, 2))
        return np.tensordot(windows.transpose(0, 1, 2, 4, 5, 3), filters, 3)  # which copies the longest runs

    def gelu(self, x: Array, approximate: bool = False) -> Array:
        if approximate:
            return x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
        from scipy import special

        return x * special.ndtr(x)

    def layer_norm(self, x: Array, weight: Array, bias: Array, epsilon: float) -> Array:
        x = x - x.mean(1, keepdims=True)
        x /= np.sqrt(np.square(x).mean(1, keepdims=True) + epsilon)
        return x * weight + bias

    def dropout(self, x: Array, rate: float, seed: Array) -> Array:
        first, second = seed.astype(np.uint32)[:, None]
        bits = dropout.random_bits(np.arange(x.size, dtype=np.uint32), dropout.keys_of(first, second))
        return np.where(bits.reshape(x.shape) >= dropout.threshold_of(rate), x * (1 / (1 - rate)), 0)

    def cross_entropy(self, logits: Array, labels: Array) -> Array:
        return -self.log_softmax(logits)[np.arange(len(labels)), labels]

    def checkpoint(self, x: Array) -> Array:
        return x

    def stack_in_turn(self, function: Function, count: int) -> Array:
        return np.stack([function(number) for number in range(count)])

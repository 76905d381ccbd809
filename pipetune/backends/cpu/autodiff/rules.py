"""The table of backward rules.

A rule takes (ops, the result's gradient, the result, the operation's arguments). It returns a function for each leading
argument, which computes that argument's gradient if it is needed. The tape sums a gradient over any broadcast axes.
"""

from __future__ import annotations

from functools import partial
from typing import Any, Callable, Optional, Sequence

import numpy as np

from pipetune.model.ops import Array
from pipetune.optimization.optimizers import SparseGradient

ByArgument = Sequence[Optional[Callable[[], Any]]]
Rule = Callable[..., Any]

WITHOUT_GRADIENT = frozenset(
    "all arange argmax asarray equal greater greater_equal less less_equal one_hot shape zeros_like".split()  # noqa: SIM905
)


def _by_derivative(derivative: Callable[..., Array]) -> Rule:
    """Makes the rule of an element-wise function, from `derivative(ops, x, result)`."""
    return lambda ops, g, y, x: [lambda: g * derivative(ops, x, y)]


def _activation(name: str) -> Rule:
    return lambda ops, g, y, x: [lambda: ops.activation_backward(name, g, x)]


def _gelu(ops: Any, g: Array, y: Array, x: Array, approximate: bool = False) -> ByArgument:
    return [lambda: ops.activation_backward("gelu_tanh" if approximate else "gelu", g, x)]


def _spread(g: Array, x: Array, axis: int | None, keepdims: bool) -> Array:
    """Gives a reduction's result, or its gradient, the shape of what was reduced."""
    return np.broadcast_to(g if keepdims or axis is None else np.expand_dims(g, axis), x.shape)


def _sum(ops: Any, g: Array, y: Array, x: Array, axis: int | None = None, keepdims: bool = False) -> ByArgument:
    return [lambda: _spread(g, x, axis, keepdims)]


def _mean(ops: Any, g: Array, y: Array, x: Array, axis: int | None = None, keepdims: bool = False) -> ByArgument:
    return [lambda: _spread(g * (y.size / x.size), x, axis, keepdims)]


def _max(ops: Any, g: Array, y: Array, x: Array, axis: int | None = None, keepdims: bool = False) -> ByArgument:
    """Equal largest values share the gradient."""
    is_largest = x == _spread(y, x, axis, keepdims)
    has_ties = np.count_nonzero(is_largest) > y.size
    share = g / is_largest.sum(axis, g.dtype, keepdims=keepdims) if has_ties else g
    return [lambda: _spread(share, x, axis, keepdims) * is_largest]


def _scattered(x: Array, key: Any, g: Array) -> Array:
    total = np.zeros(x.shape, g.dtype)
    np.add.at(total, key, g)
    return total


def _index(ops: Any, g: Array, y: Array, x: Array, key: Any) -> ByArgument:
    total = np.zeros(x.shape, g.dtype)
    total[key] = g  # `ops` has only basic indexing, which picks nothing twice
    return [lambda: total]


def _take(ops: Any, g: Array, y: Array, x: Array, indices: Array, axis: int = 0) -> ByArgument:
    return [lambda: _scattered(x, (*[slice(None)] * axis, indices), g)]


def _top_k(ops: Any, gradients: Sequence[Array], results: Sequence[Array], x: Array, k: int) -> ByArgument:
    total = np.zeros_like(x)
    np.put_along_axis(total, results[1], gradients[0], -1)
    return [lambda: total]


def _join(ops: Any, g: Array, y: Array, axis: int, *arrays: Array) -> ByArgument:
    pieces = ops.split_like(g, axis, arrays)
    return [None, *(partial(pieces.__getitem__, number) for number in range(len(arrays)))]


def _pad(ops: Any, g: Array, y: Array, x: Array, widths: Sequence[Sequence[int]]) -> ByArgument:
    return [lambda: g[tuple(slice(before, before + size) for (before, _), size in zip(widths, x.shape))]]


def _tile(ops: Any, g: Array, y: Array, x: Array, repeats: Sequence[int]) -> ByArgument:
    paired = [size for pair in zip(repeats, x.shape) for size in pair]
    return [lambda: g.reshape(paired).sum(tuple(range(0, len(paired), 2)))]


def _matmul(ops: Any, g: Array, y: Array, a: Array, b: Array, transpose_b: bool = False) -> ByArgument:
    return [
        lambda: ops.matmul(g, b, transpose_b=not transpose_b),
        lambda: ops.transposed_matmul(g, a) if transpose_b else ops.transposed_matmul(a, g),
    ]


def _linear(ops: Any, g: Array, y: Array, x: Array, matrix: Array, bias: Array = None) -> ByArgument:
    return [lambda: ops.matmul(g, matrix), lambda: ops.transposed_matmul(g, x), lambda: g]


def _conv2d(ops: Any, g: Array, y: Array, x: Array, filters: Array) -> ByArgument:
    height, width = g.shape[1:3]
    rows = g.reshape(-1, g.shape[3])
    for_x = np.zeros_like(x)
    for_filters = np.empty_like(filters)
    for down, across in np.ndindex(filters.shape[:2]):
        window = np.s_[:, down : down + height, across : across + width]
        for_x[window] += (rows @ filters[down, across].T).reshape(x[window].shape)
        for_filters[down, across] = x[window].reshape(len(rows), -1).T @ rows
    return [lambda: for_x, lambda: for_filters]


def _layer_norm(ops: Any, g: Array, y: Array, x: Array, weight: Array, bias: Array, epsilon: float) -> ByArgument:
    centred = x - x.mean(1, keepdims=True)
    factor = ops.rsqrt(np.square(centred).mean(1, keepdims=True) + epsilon)
    standard = centred * factor
    scaled = g * weight
    shift = scaled.mean(1, keepdims=True) + standard * (scaled * standard).mean(1, keepdims=True)
    return [lambda: (scaled - shift) * factor, lambda: g * standard, lambda: g]


def _cross_entropy(ops: Any, g: Array, y: Array, logits: Array, labels: Array) -> ByArgument:
    at_labels = np.arange(len(labels)), labels
    gradient = logits - (y + logits[at_labels])[:, None]  # the loss gives the logarithm of the softmax's divisor
    np.exp(gradient, out=gradient)
    gradient[at_labels] -= 1
    gradient *= g[:, None]
    return [lambda: gradient]


RULES: dict[str, Rule] = {
    "add": lambda ops, g, y, a, b: [lambda: g, lambda: g],
    "subtract": lambda ops, g, y, a, b: [lambda: g, lambda: -g],
    "multiply": lambda ops, g, y, a, b: [lambda: g * b, lambda: g * a],
    "divide": lambda ops, g, y, a, b: [lambda: g / b, lambda: -g * y / b],
    "negative": lambda ops, g, y, x: [lambda: -g],
    "maximum": lambda ops, g, y, a, b: [lambda: g * (a >= b), lambda: g * (a < b)],
    "minimum": lambda ops, g, y, a, b: [lambda: g * (a <= b), lambda: g * (a > b)],
    "clip": lambda ops, g, y, x, lowest, highest: [lambda: g * (x == y)],
    "where": lambda ops, g, y, condition, a, b: [None, lambda: g * condition, lambda: g * ~condition],
    "abs": _by_derivative(lambda ops, x, y: np.sign(x)),
    "cos": _by_derivative(lambda ops, x, y: -np.sin(x)),
    "exp": _by_derivative(lambda ops, x, y: y),
    "expm1": _by_derivative(lambda ops, x, y: y + 1),
    "log": _by_derivative(lambda ops, x, y: 1 / x),
    "rsqrt": _by_derivative(lambda ops, x, y: -0.5 * y / x),
    "sin": _by_derivative(lambda ops, x, y: np.cos(x)),
    "softplus": _by_derivative(lambda ops, x, y: ops.sigmoid(x)),
    "sqrt": _by_derivative(lambda ops, x, y: 0.5 / y),
    "square": _by_derivative(lambda ops, x, y: 2 * x),
    "tanh": _by_derivative(lambda ops, x, y: 1 - y * y),
    "gelu": _gelu,
    "relu": _activation("relu"),
    "sigmoid": _activation("sigmoid"),
    "dropout": lambda ops, g, y, x, rate, seed: [lambda: ops.dropout(g, rate, seed)],
    "sum": _sum,
    "mean": _mean,
    "max": _max,
    "norm": _by_derivative(lambda ops, x, y: x / y),
    "cumsum": lambda ops, g, y, x, axis: [lambda: np.flip(np.flip(g, axis).cumsum(axis), axis)],
    "softmax": lambda ops, g, y, x: [lambda: y * (g - (g * y).sum(-1, keepdims=True))],
    "log_softmax": lambda ops, g, y, x: [lambda: g - np.exp(y) * g.sum(-1, keepdims=True)],
    "top_k": _top_k,
    "index": _index,
    "take": _take,
    "embed": lambda ops, g, y, table, ids, is_vocabulary=False: [lambda: SparseGradient(ids, g)],
    "add_rows": lambda ops, g, y, total, indices, rows: [lambda: g, None, lambda: g[indices]],
    "reshape": lambda ops, g, y, x, shape: [lambda: ops.reshape(g, x.shape)],
    "transpose": lambda ops, g, y, x, order: [lambda: g.transpose(np.argsort(order))],
    "split": lambda ops, gradients, results, x, parts, axis: [lambda: ops.join(axis, *gradients)],
    "join": _join,
    "pad": _pad,
    "tile": _tile,
    "matmul": _matmul,
    "linear": _linear,
    "conv2d": _conv2d,
    "layer_norm": _layer_norm,
    "cross_entropy": _cross_entropy,
}

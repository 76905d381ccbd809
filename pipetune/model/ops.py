"""The namespace of operations in which blocks, losses and update rules are written. Each back end supplies one."""

from __future__ import annotations

from typing import Any, Callable, Protocol

from pipetune.model.composite_ops import CompositeOps

# A back end's array. It has `dtype`, basic indexing, and the operators of arithmetic, order and logic, but not `==`.
Array = Any
Function = Callable[..., Array]


class Ops(CompositeOps, Protocol):
    """Operations have the names and positional arguments of NumPy's, or else of `jax.nn`'s. A dtype may be a name."""

    # Making and arranging arrays. `take` picks along the first axis, and `pad` adds zeros.
    arange: Function
    asarray: Function
    astype: Function
    concatenate: Function
    one_hot: Function
    pad: Function
    reshape: Function
    split: Function  # into equal parts
    take: Function
    tile: Function
    transpose: Function
    zeros_like: Function

    # Element by element.
    abs: Function
    clip: Function
    cos: Function
    equal: Function
    exp: Function
    expm1: Function
    log: Function
    maximum: Function
    minimum: Function
    relu: Function
    rsqrt: Function
    sigmoid: Function
    sin: Function
    softplus: Function
    sqrt: Function
    square: Function
    tanh: Function
    where: Function

    # Over an axis. `argmax` gives int32, and `norm` spans the whole array. The last three work on the last axis.
    all: Function
    argmax: Function
    cumsum: Function
    max: Function
    mean: Function
    norm: Function
    sum: Function
    log_softmax: Function
    softmax: Function
    top_k: Function  # gives (values, indices), the largest first

    def shape(self, x: Array) -> list[Any]:
        """Python numbers for the sizes that are known while tracing, and scalar arrays for the others."""

    def matmul(self, a: Array, b: Array, transpose_b: bool = False) -> Array: ...

    def linear(self, x: Array, matrix: Array, bias: Array | None = None) -> Array:
        """x is [tokens, inputs], and the matrix [outputs, inputs]."""

    def embed(self, table: Array, ids: Array, is_vocabulary: bool = False) -> Array:
        """The rows `ids` [tokens] of a weight. A back end may keep the gradient sparse, or split a vocabulary."""

    def add_rows(self, total: Array, indices: Array, rows: Array) -> Array:
        """`total` with `rows` added at `indices`."""

    def conv2d(self, x: Array, filters: Array) -> Array:
        """[batch, height, width, inputs] by [height, width, inputs, outputs], with no padding and a stride of 1."""

    def gelu(self, x: Array, approximate: bool = False) -> Array: ...

    def layer_norm(self, x: Array, weight: Array, bias: Array, epsilon: float) -> Array:
        """x is [tokens, width]. The statistics are float32, since BERT's epsilon is zero in float16."""

    def dropout(self, x: Array, rate: float, seed: Array) -> Array:
        """The mask is a pure function of `seed` (int32 [2]), so a recomputed pass draws the same one."""

    def cross_entropy(self, logits: Array, labels: Array) -> Array:
        """The loss of each row of logits [rows, classes], for int32 labels [rows]."""

    def checkpoint(self, x: Array) -> Array:
        """x, marked as a point from which activations can be recomputed."""

    def stack_in_turn(self, function: Function, count: int) -> Array:
        """`function(0)` to `function(count - 1)`, stacked. Where a back end can, one call is in memory at a time."""

"""An encoder block's two passes, on [tokens, width].

Each is one compiled call, since threads that take turns at the interpreter's lock would cost a small model more than
its arithmetic. Their `py_func`s do the same, and can share each product out over `threads`.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numba import types

from pipetune.backends.cpu.fused import rowwise
from pipetune.backends.cpu.fused.attention import SPANS, attend, attend_gradients
from pipetune.backends.cpu.fused.compiling import MATRIX, MATRIX_OUT, VECTOR, VECTOR_OUT, kernel
from pipetune.backends.cpu.fused.products import multiply

# The order of `matrices`, and of `vectors`, which go on with each norm's gain and bias.
DENSE_ROLES = ("query", "key", "value", "projection", "expand", "contract")
NORM_ROLES = ("attention_norm", "output_norm")


class Activations(NamedTuple):
    """What the forward pass leaves for the backward one."""

    queries: np.ndarray
    keys: np.ndarray
    values: np.ndarray
    attended: np.ndarray
    first_units: np.ndarray
    normed: np.ndarray
    inner: np.ndarray
    slopes: np.ndarray
    last_units: np.ndarray
    inverses: np.ndarray  # [norms, tokens]


_SHARED = (
    *(SPANS, types.int64, types.Array(types.uint32, 2, "C", readonly=True)),
    *(types.UniTuple(MATRIX, 6), types.UniTuple(VECTOR, 10)),
    *(types.NamedUniTuple(MATRIX_OUT, len(Activations._fields), Activations), VECTOR_OUT, types.int64),
)


@kernel(MATRIX, MATRIX, types.float32, MATRIX_OUT, *_SHARED)
def forward(
    x: Any,
    context: Any,
    epsilon: float,
    out: Any,
    spans: Any,
    heads: int,
    masks: Any,
    matrices: Any,
    vectors: Any,
    kept: Activations,
    shares: Any,
    threads: int,
) -> None:
    """The tokens of `x` attend to those of `context`."""

    def dense(layer: Any, source: Any, result: Any) -> Any:
        rowwise.repeat_row(vectors[layer], result)
        multiply(source, False, matrices[layer], True, True, result, threads)

    dense(0, x, kept.queries)
    dense(1, context, kept.keys)
    dense(2, context, kept.values)
    attend(kept.queries, kept.keys, kept.values, spans, heads, masks[0], shares, kept.attended)
    dense(3, kept.attended, out)
    rowwise.add_and_norm(
        x, out, masks[1], vectors[6], vectors[7], epsilon, kept.first_units, kept.inverses[0], kept.normed
    )
    dense(4, kept.normed, kept.inner)
    rowwise.gelu(kept.inner, kept.slopes)
    dense(5, kept.inner, out)
    rowwise.add_and_norm(
        kept.normed, out, masks[2], vectors[8], vectors[9], epsilon, kept.last_units, kept.inverses[1], out
    )


@kernel(MATRIX, types.UniTuple(MATRIX_OUT, 6), types.UniTuple(VECTOR_OUT, 10), *[MATRIX_OUT] * 3, *_SHARED)
def backward(
    upstream: Any,
    of_dense: Any,
    of_vectors: Any,
    scratch: Any,
    of_x: Any,
    of_context: Any,
    spans: Any,
    heads: int,
    masks: Any,
    matrices: Any,
    vectors: Any,
    kept: Activations,
    shares: Any,
    threads: int,
) -> None:
    """`of_dense` gets the gradient of each dense layer's result. `of_context` is added to, and may be `of_x`."""

    def back_through(layer: Any, add: Any, of_source: Any) -> Any:
        rowwise.sum_rows(of_dense[layer], of_vectors[layer])
        multiply(of_dense[layer], False, matrices[layer], False, add, of_source, threads)

    rowwise.add_and_norm_gradients(
        upstream,
        kept.last_units,
        kept.inverses[1],
        masks[2],
        vectors[8],
        scratch,
        of_dense[5],
        of_vectors[8],
        of_vectors[9],
    )
    back_through(5, False, of_dense[4])
    rowwise.gelu_gradient(kept.slopes, of_dense[4])
    back_through(4, True, scratch)
    rowwise.add_and_norm_gradients(
        scratch,
        kept.first_units,
        kept.inverses[0],
        masks[1],
        vectors[6],
        of_x,
        of_dense[3],
        of_vectors[6],
        of_vectors[7],
    )
    back_through(3, False, scratch)
    attend_gradients(
        scratch,
        kept.queries,
        kept.keys,
        kept.values,
        spans,
        heads,
        masks[0],
        shares,
        of_dense[0],
        of_dense[1],
        of_dense[2],
    )
    back_through(0, True, of_x)
    back_through(1, True, of_context)
    back_through(2, True, of_context)

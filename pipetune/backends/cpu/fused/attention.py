"""Attention within each segment of a stream of tokens. Nothing is padded, masked or transposed."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import types
from numpy import float32

from pipetune.backends.cpu.fused.compiling import MATRIX, MATRIX_OUT, VECTOR, VECTOR_OUT, helper, kernel
from pipetune.backends.cpu.fused.products import gemm
from pipetune.backends.cpu.fused.scalars import MASK, drop, exp_of_negative

SPANS = types.Array(types.int64, 2, "C", readonly=True)


def spans_of(segments: np.ndarray, picked: np.ndarray | None) -> tuple[np.ndarray, int]:
    """[spans, 4]: where a run of queries starts and ends, and where its keys do; and the scores that a head makes.

    Places count through all rows, and a segment's tokens are adjacent. The queries are all tokens, or the `picked`
    ones, each a span of its own.
    """
    is_border = np.ones(segments.size + 1, bool)
    is_border[:-1].reshape(segments.shape)[:, 1:] = segments[:, 1:] != segments[:, :-1]
    borders = is_border.nonzero()[0]
    if picked is None:
        edges = [borders[:-1], borders[1:]] * 2
    else:
        queries, ends = np.arange(len(picked) + 1), borders.searchsorted(picked, "right")
        edges = [queries[:-1], queries[1:], borders[ends - 1], borders[ends]]
    return np.array(edges, np.int64).T.copy(), int((edges[1] - edges[0]) @ (edges[3] - edges[2]))


@helper
def _softmax(scores: Any) -> None:
    for query in range(len(scores)):
        row = scores[query]
        highest, total = row[0], float32(0)
        for key in range(len(row)):
            highest = row[key] if row[key] > highest else highest
        for key in range(len(row)):
            row[key] = exp_of_negative(row[key] - highest)
            total += row[key]
        for key in range(len(row)):
            row[key] /= total


@helper
def _softmax_gradient(shares: Any, gradient: Any) -> None:
    """Turns the gradient of the shares into that of the scores."""
    for query in range(len(shares)):
        share, row, expected = shares[query], gradient[query], float32(0)
        for key in range(len(row)):
            expected += share[key] * row[key]
        for key in range(len(row)):
            row[key] = share[key] * (row[key] - expected)


@kernel(MATRIX, MATRIX, MATRIX, SPANS, types.int64, MASK, VECTOR_OUT, MATRIX_OUT)
def attend(queries: Any, keys: Any, values: Any, spans: Any, heads: int, mask: Any, shares: Any, out: Any) -> None:
    """`shares` gets the attention weights before dropout, by span and head."""
    size, first = queries.shape[1] // heads, 0
    scale = float32(size**-0.5)
    for span in range(len(spans)):
        asking, asked = slice(spans[span, 0], spans[span, 1]), slice(spans[span, 2], spans[span, 3])
        shape = spans[span, 1] - spans[span, 0], spans[span, 3] - spans[span, 2]
        count = shape[0] * shape[1]
        kept = np.empty(count, float32)
        for head in range(heads):
            own, flat = slice(head * size, (head + 1) * size), shares[first : first + count]
            gemm(queries[asking, own], False, keys[asked, own], True, scale, 0, flat.reshape(shape))
            _softmax(flat.reshape(shape))
            drop(flat, mask, first, kept)
            gemm(kept.reshape(shape), False, values[asked, own], False, 1, 0, out[asking, own])
            first += count


@kernel(*[MATRIX] * 4, SPANS, types.int64, MASK, VECTOR, *[MATRIX_OUT] * 3)
def attend_gradients(
    upstream: Any,
    queries: Any,
    keys: Any,
    values: Any,
    spans: Any,
    heads: int,
    mask: Any,
    shares: Any,
    of_queries: Any,
    of_keys: Any,
    of_values: Any,
) -> None:
    for token in range(len(keys)):  # these two are sums, since spans may share their keys
        for column in range(keys.shape[1]):
            of_keys[token, column] = of_values[token, column] = 0
    size, first = queries.shape[1] // heads, 0
    scale = float32(size**-0.5)
    for span in range(len(spans)):
        asking, asked = slice(spans[span, 0], spans[span, 1]), slice(spans[span, 2], spans[span, 3])
        shape = spans[span, 1] - spans[span, 0], spans[span, 3] - spans[span, 2]
        count = shape[0] * shape[1]
        kept, gradient = np.empty(count, float32), np.empty(count, float32)
        for head in range(heads):
            own, flat = slice(head * size, (head + 1) * size), shares[first : first + count]
            drop(flat, mask, first, kept)
            gemm(kept.reshape(shape), True, upstream[asking, own], False, 1, 1, of_values[asked, own])
            gemm(upstream[asking, own], False, values[asked, own], True, 1, 0, kept.reshape(shape))
            drop(kept, mask, first, gradient)
            of_scores = gradient.reshape(shape)
            _softmax_gradient(flat.reshape(shape), of_scores)
            gemm(of_scores, False, keys[asked, own], False, scale, 0, of_queries[asking, own])
            gemm(of_scores, True, queries[asking, own], False, scale, 1, of_keys[asked, own])
            first += count

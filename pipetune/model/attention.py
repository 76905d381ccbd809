"""Attention within the segments of packed rows, with windows, relative positions and rotary positions.

A segment's tokens are adjacent, so the offset between two of them is that of their places in the row.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from pipetune.utilities.arithmetic import ceil_div

# Those of ops.py, which imports this module, since `Ops` inherits its functions.
Array = Any
Ops = Any

_MASKED_SCORE = -1e9  # scores are float32 in every precision
_CHUNK = 512  # queries


class AttentionConfig(NamedTuple):
    """The settings of a layer's attention."""

    heads: int
    scale: float  # of the products in a score
    dropout: float
    window: int | None = None  # the largest offset, either way
    is_causal: bool = False  # whether a token sees none after it


class Relative(NamedTuple):
    """What the offset of a key from its query adds to their score: a `bias`, or else two more products."""

    buckets: np.ndarray  # int32 [2 x reach + 1], for each offset from -reach. Those beyond share the outermost
    bias: Array = None  # [buckets, heads], or what `Ops.shared_bias` made of that
    keys: Array = None  # [buckets, width], which meet the query
    queries: Array = None  # [buckets, width], which meet the key


class _Tokens(NamedTuple):
    """The tokens at some positions, which are the same in every row."""

    places: Array  # [count]
    segments: Array  # [rows, count]
    queries: Array  # [rows, heads, count, head width], as are the next two
    keys: Array
    values: Array

    def at(self, ops: Ops, places: Array) -> _Tokens:
        by_head = (ops.take(x, places, axis=2) for x in (self.queries, self.keys, self.values))
        return _Tokens(places, ops.take(self.segments, places, axis=1), *by_head)


def split_heads(ops: Ops, x: Array, like: Array, heads: int) -> Array:
    """[tokens, width] -> [rows, heads, length, width / heads], with the rows and length of `like`."""
    return ops.transpose(ops.reshape(x, [*ops.shape(like)[:2], heads, ops.shape(x)[-1] // heads]), [0, 2, 1, 3])


def join_heads(ops: Ops, x: Array) -> Array:
    """The reverse."""
    _, heads, _, head_width = ops.shape(x)
    return ops.reshape(ops.transpose(x, [0, 2, 1, 3]), [-1, heads * head_width])


def mask_bias(ops: Ops, allowed: Array) -> Array:
    """bool [rows, queries, keys] -> what to add to scores [rows, heads, queries, keys]"""
    return ops.astype(~allowed, "float32")[:, None] * _MASKED_SCORE


def same_segment(ops: Ops, query_segments: Array, key_segments: Array) -> Array:
    """Padding is segment 0 and attends to itself, so that no row of scores is wholly masked."""
    return ops.equal(query_segments[:, :, None], key_segments[:, None, :])


def rotary_angles(ops: Ops, positions: Array, head_width: int, base: float) -> Array:
    """float32 [tokens, head_width / 2]"""
    speeds = 1 / np.float32(base) ** (np.arange(0, head_width, 2, dtype=np.float32) / np.float32(head_width))
    return ops.astype(ops.reshape(positions, [-1, 1]), "float32") * ops.asarray(speeds, "float32")


def rotate(ops: Ops, x: Array, positions: Array, heads: int, base: float) -> Array:
    """x is [tokens, width]. In each head, value i of the first half and of the second turn together."""
    width = ops.shape(x)[1]
    angles = rotary_angles(ops, positions, width // heads, base)[:, None]
    cos, sin = ops.cos(angles), ops.sin(angles)
    first, second = ops.split(ops.reshape(ops.astype(x, "float32"), [-1, heads, width // heads]), 2, 2)
    turned = ops.concatenate([first * cos - second * sin, second * cos + first * sin], 2)
    return ops.astype(ops.reshape(turned, [-1, width]), x.dtype)


def _with_buckets(ops: Ops, tokens: Array, by_bucket: Array, buckets: Array) -> Array:
    """[rows, heads, i, j]: the product of token i with the vector of `buckets[i, j]`."""
    rows, heads, length, head_width = ops.shape(tokens)
    count = ops.shape(by_bucket)[0]
    vectors = ops.transpose(ops.reshape(by_bucket, [count, heads, head_width]), [1, 0, 2])
    products = ops.astype(ops.matmul(tokens, vectors[None], transpose_b=True), "float32")
    listed = ops.reshape(ops.transpose(products, [2, 3, 0, 1]), [-1, rows, heads])
    return ops.transpose(ops.take(listed, ops.arange(length)[:, None] * count + buckets), [2, 3, 0, 1])


def _relative_scores(ops: Ops, queries: Array, keys: Array, offsets: Array, scale: float, relative: Relative) -> Array:
    """`queries` are already scaled."""
    if relative.bias is not None and len(ops.shape(relative.bias)) == 4:
        return relative.bias
    reach = len(relative.buckets) // 2
    buckets = ops.take(ops.asarray(relative.buckets, "int32"), ops.clip(offsets, -reach, reach) + reach)
    if relative.bias is not None:
        return ops.transpose(ops.take(ops.astype(relative.bias, "float32"), buckets), [2, 0, 1])[None]
    by_key = _with_buckets(ops, keys, relative.queries * scale, ops.transpose(buckets, [1, 0]))
    return _with_buckets(ops, queries, relative.keys, buckets) + ops.transpose(by_key, [0, 1, 3, 2])


def queries_at_once(length: int) -> int:
    """Returns how many of a row's queries have their scores in memory together, if `attend` goes in chunks."""
    return length if length <= 2 * _CHUNK else _CHUNK


def attend(
    ops: Ops,
    queries: Array,
    keys: Array,
    values: Array,
    segments: Array,
    key_segments: Array,
    how: AttentionConfig,
    relative: Relative | None,
    seed: Array | None,
) -> Array:
    """Is `Ops.attend` in plain operations.

    A long row of known length goes in chunks of queries, whose scores are not kept for the backward pass.
    """
    queries = split_heads(ops, queries if how.scale == 1 else queries * how.scale, segments, how.heads)
    keys, values = (split_heads(ops, x, key_segments, how.heads) for x in (keys, values))
    length = ops.shape(segments)[1]
    has_offsets = how.window is not None or how.is_causal or relative is not None
    in_chunks = not relative and isinstance(length, int) and queries_at_once(length) < length
    row = _Tokens(ops.arange(length) if has_offsets or in_chunks else None, segments, queries, keys, values)

    def attended(asking: _Tokens, seen: _Tokens, number: Array) -> Array:
        scores = ops.astype(ops.matmul(asking.queries, seen.keys, transpose_b=True), "float32")
        scores = scores + mask_bias(ops, same_segment(ops, asking.segments, seen.segments))
        offsets: Array = seen.places[None] - asking.places[:, None] if has_offsets else None
        if how.window is not None:
            scores = scores + ops.astype(ops.abs(offsets) > how.window, "float32") * _MASKED_SCORE
        if how.is_causal:
            scores = scores + ops.astype(offsets > 0, "float32") * _MASKED_SCORE
        if relative:
            scores = scores + _relative_scores(ops, asking.queries, seen.keys, offsets, how.scale, relative)
        probabilities = ops.astype(ops.softmax(scores), values.dtype)
        if seed is not None:
            probabilities = ops.dropout(probabilities, how.dropout, seed + ops.asarray([number, 0], "int32"))
        return ops.matmul(probabilities, seen.values)

    if key_segments is not segments:
        seen = row._replace(segments=key_segments)
        if has_offsets:
            key_length = ops.shape(key_segments)[1]
            seen = seen._replace(places=ops.arange(key_length) - (key_length - length))
        return join_heads(ops, attended(row, seen, 0))
    if not in_chunks:
        return join_heads(ops, attended(row, row, 0))

    def chunk(number: Array) -> Array:
        """All chunks have one shape, so the last is filled up with the row's last token."""
        start, seen = number * _CHUNK, row
        if how.window is not None:
            span = min(length, _CHUNK + 2 * how.window)
            seen = row.at(ops, ops.clip(start - how.window, 0, length - span) + ops.arange(span))
        return attended(row.at(ops, ops.minimum(start + ops.arange(_CHUNK), length - 1)), seen, number)

    chunks = ops.stack_in_turn(chunk, ceil_div(length, _CHUNK))
    count, rows, heads, _, head_width = ops.shape(chunks)
    joined = ops.reshape(ops.transpose(chunks, [1, 2, 0, 3, 4]), [rows, heads, count * _CHUNK, head_width])
    return join_heads(ops, joined[:, :, :length])


def first_tokens(ops: Ops, segments: Array, slots: Array) -> Array:
    """float32 [rows, slots, length]: 1 at each slot's token."""
    return ops.one_hot(slots, ops.shape(segments)[1])


def segments_at_slots(ops: Ops, segments: Array, slots: Array) -> Array:
    return ops.sum(ops.one_hot(slots, ops.shape(segments)[1], dtype="int32") * segments[:, None, :], 2)


def mean_weights(ops: Ops, segments: Array, slots: Array) -> Array:
    """float32 [rows, slots, length]: each token's share in the mean of the slot's segment."""
    members = ops.astype(same_segment(ops, segments_at_slots(ops, segments, slots), segments), "float32")
    return members / ops.sum(members, 2, keepdims=True)

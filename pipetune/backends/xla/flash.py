"""Attention within packed rows through cuDNN's flash attention, which keeps its scores out of the card's memory.

Only JAX's public call is used. It knows neither packed segments nor a window to both sides, and has no dropout. So:

- Segments are told apart by more columns in each head. Their product is 0 within a segment, and far below 0 across two.
- Under a window, the row is cut into blocks of queries. Each is a short row of its own, with the keys within its reach.
"""

from __future__ import annotations

from functools import lru_cache
from itertools import combinations, islice
from math import comb
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from pipetune.model.attention import AttentionConfig
from pipetune.model.ops import Array
from pipetune.utilities.arithmetic import ceil_div

# `xla` is JAX's own account of what cuDNN computes. It runs anywhere, and so lets the tests do without a card.
Implementation = Literal["cudnn", "xla"]

SHORTEST_ROW = 512  # the scores of shorter rows cost little, and are not worth the check at the start
_CODE_WIDTH = 16
_CODES = comb(_CODE_WIDTH, _CODE_WIDTH // 2)
_PENALTY = -(2.0**14)  # float16 holds it
_WIDEST_HEAD = 128  # that cuDNN takes before Hopper
_HEAD_ALIGNMENT = 8
_BLOCK = 128  # queries


def suits(how: AttentionConfig, length: int, width: int) -> bool:
    """Returns whether `attend` takes rows of this length, with this many values for each token."""
    head_width = width // how.heads
    head_fits = head_width % _HEAD_ALIGNMENT == 0 and head_width + _CODE_WIDTH <= _WIDEST_HEAD
    return head_fits and SHORTEST_ROW <= length < _CODES and not how.is_causal


@lru_cache(maxsize=None)
def _segment_codes(count: int) -> np.ndarray:
    """Returns distinct rows of bits. Half of each row's bits are set, so each row has one that any other lacks."""
    codes = np.zeros((count, _CODE_WIDTH), bool)
    for code, set_bits in zip(codes, islice(combinations(range(_CODE_WIDTH), _CODE_WIDTH // 2), count)):
        code[list(set_bits)] = True
    return codes


def _over_whole_rows(queries: Array, keys: Array, values: Array, segments: Array, using: Implementation) -> Array:
    rows, length, heads, head_width = queries.shape
    codes = jnp.asarray(_segment_codes(length + 1))[segments]

    def extended(x: Array, columns: Array) -> Array:
        for_each_head = jnp.broadcast_to(columns[:, :, None], (rows, length, heads, _CODE_WIDTH))
        return jnp.concatenate([x, for_each_head.astype(x.dtype)], axis=3)

    attended = jax.nn.dot_product_attention(
        extended(queries, codes),
        extended(keys, jnp.where(codes, 0, _PENALTY)),
        extended(values, jnp.zeros_like(codes)),
        scale=1.0,
        implementation=using,
    )
    return attended[..., :head_width]


def _within_window(
    queries: Array, keys: Array, values: Array, segments: Array, window: int, using: Implementation
) -> Array:
    rows, length, heads, head_width = queries.shape
    count = ceil_div(length, _BLOCK)
    margin = _BLOCK // 2 * ceil_div(window, _BLOCK // 2)

    def in_blocks(x: Array, margin: int, fill: int = 0) -> Array:
        """[rows, length, ...] -> [rows x count, margin + block + margin, ...]"""
        shifts = 1 + 2 * margin // _BLOCK
        padding = [(0, 0), (margin, count * _BLOCK - length + margin)] + [(0, 0)] * (x.ndim - 2)
        blocks = jnp.pad(x, padding, constant_values=fill).reshape(rows, count + shifts - 1, _BLOCK, *x.shape[2:])
        overlapping = jnp.concatenate([blocks[:, shift : shift + count] for shift in range(shifts)], axis=2)
        return overlapping.reshape(rows * count, *overlapping.shape[2:])

    # The places beyond a row's ends are a segment of their own, so that every query sees at least itself.
    same_segment = in_blocks(segments, 0, fill=-1)[:, :, None] == in_blocks(segments, margin, fill=-1)[:, None, :]
    offsets = jnp.arange(-margin, _BLOCK + margin)[None] - jnp.arange(_BLOCK)[:, None]
    attended = jax.nn.dot_product_attention(
        in_blocks(queries, 0),
        in_blocks(keys, margin),
        in_blocks(values, margin),
        mask=(same_segment & (jnp.abs(offsets) <= window))[:, None],
        scale=1.0,
        implementation=using,
    )
    return attended.reshape(rows, count * _BLOCK, heads, head_width)[:, :length]


def attend(
    queries: Array, keys: Array, values: Array, segments: Array, how: AttentionConfig, using: Implementation
) -> Array:
    """Returns [tokens, width] from three arrays of that shape. `segments` is [rows, length]."""
    by_head = [x.reshape(*segments.shape, how.heads, -1) for x in (queries * how.scale, keys, values)]
    if how.window is None:
        attended = _over_whole_rows(by_head[0], by_head[1], by_head[2], segments, using)
    else:
        attended = _within_window(by_head[0], by_head[1], by_head[2], segments, how.window, using)
    return attended.reshape(queries.shape)

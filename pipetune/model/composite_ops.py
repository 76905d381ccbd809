"""The operations that are written in terms of simpler ones. A back end overrides those for which it has a kernel."""

from __future__ import annotations

from typing import Any, Protocol

import numpy as np

from pipetune.model import attention
from pipetune.model.attention import Array, AttentionConfig, Relative


class CompositeOps(Protocol):
    """The part of `Ops` that every back end inherits."""

    def attend(
        self: Any,
        queries: Array,
        keys: Array,
        values: Array,
        segments: Array,
        key_segments: Array,
        how: AttentionConfig,
        relative: Relative | None = None,
        seed: Array | None = None,
    ) -> Array:
        """Attends within segments, on arrays [tokens, width]. Without a `seed` there is no dropout.

        `key_segments` is `segments` itself where a row attends to itself. Otherwise offsets count as if a row's
        queries were the last of its keys. A query whose segment has no keys gets a result that means nothing.
        """
        return attention.attend(self, queries, keys, values, segments, key_segments, how, relative, seed)

    def rotate(self: Any, x: Array, positions: Array, heads: int, base: float) -> Array:
        """Applies rotary positions to x [tokens, width]."""
        return attention.rotate(self, x, positions, heads, base)

    def layer_norm_without_bias(self: Any, x: Array, weight: Array, epsilon: float) -> Array:
        return self.layer_norm(x, weight, weight * 0, epsilon)

    def rms_norm(self: Any, x: Array, weight: Array, epsilon: float) -> Array:
        """Normalises the last axis without centring it. The statistics are float32."""
        wide = self.astype(x, "float32")
        normalised = wide * self.rsqrt(self.mean(self.square(wide), -1, keepdims=True) + epsilon)
        return self.astype(normalised, x.dtype) * self.astype(weight, x.dtype)

    def at_slots(self: Any, x: Array, segments: Array, slots: Array) -> Array:
        """Picks each slot's token: [tokens, width] becomes [all slots, width]."""
        width = self.shape(x)[-1]
        picks = self.astype(attention.first_tokens(self, segments, slots), x.dtype)
        return self.reshape(self.matmul(picks, self.reshape(x, [*self.shape(segments), width])), [-1, width])

    def segments_at_slots(self: Any, segments: Array, slots: Array) -> Array:
        """Returns the segment of each slot's token, [rows, slots]."""
        return attention.segments_at_slots(self, segments, slots)

    def reached_rows(self: Any, table: Array, buckets: np.ndarray, segments: Array) -> tuple[Array, Any]:
        """Returns a table of relative positions and its buckets. With free shapes, rows that no offset has can go."""
        return table, buckets

    def shared_bias(self: Any, table: Array, buckets: np.ndarray, queries: Any, keys: Any) -> Array:
        """Prepares a table [buckets, heads] as the `Relative.bias` of many layers, for rows of those lengths.

        Here that is float32 [1, heads, queries, keys]. Only offsets matter, so it suits every packed segment.
        """
        reach = len(buckets) // 2
        by_offset = self.matmul(self.one_hot(buckets, self.shape(table)[0]), table)
        offsets = self.arange(keys)[None] - (self.arange(queries) + (keys - queries))[:, None]
        return self.transpose(self.take(by_offset, self.clip(offsets, -reach, reach) + reach), [2, 0, 1])[None]

"""T5's arithmetic on hidden states [rows, length, width]. Training's layers and generation both run these."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Callable, Tuple

import numpy as np
import tensorflow as tf

from pipetune.model.block import flat, in_rows, merge_heads, split_heads
from pipetune.model.kernels import Kernels
from pipetune.model.t5_spec import T5Spec, bucket_of

KeysAndValues = Tuple[tf.Tensor, tf.Tensor]  # each [rows, heads, length, head width]


def position_bias(
    spec: T5Spec, table: tf.Tensor, queries: tf.Tensor, keys: tf.Tensor, *, looks_ahead: bool
) -> tf.Tensor:
    """float32 [1, heads, queries, keys] for those positions. Only offsets matter, so it suits every packed segment."""
    reach = spec.max_distance
    buckets = bucket_of(np.arange(-reach, reach + 1), spec.buckets, reach, looks_ahead=looks_ahead)
    by_offset = tf.matmul(tf.one_hot(buckets, spec.buckets), tf.cast(table, tf.float32))
    offsets = tf.clip_by_value(keys[None] - queries[:, None], -reach, reach) + reach
    return tf.transpose(tf.gather(by_offset, offsets), [2, 0, 1])[None]


@dataclass(frozen=True)
class T5Math:
    spec: T5Spec
    weight: Callable[[str], tf.Tensor]  # by role
    dense: Callable[[str, tf.Tensor], tf.Tensor]  # by role, of [tokens, inputs]
    kernels: Kernels
    dropout: Callable[[tf.Tensor], tf.Tensor] = tf.identity

    def norm(self, role: str, x: tf.Tensor) -> tf.Tensor:
        wide = tf.cast(x, tf.float32)
        unit = wide * tf.math.rsqrt(tf.reduce_mean(tf.square(wide), -1, keepdims=True) + self.spec.epsilon)
        return tf.cast(unit, x.dtype) * self.weight(role)

    def _heads(self, role: str, x: tf.Tensor) -> tf.Tensor:
        return split_heads(self.dense(role, flat(x)), x, self.spec.heads)

    def keys_and_values(self, layer: str, x: tf.Tensor) -> KeysAndValues:
        return self._heads(f"{layer}_k", x), self._heads(f"{layer}_v", x)

    def _attend(self, layer: str, x: tf.Tensor, context: KeysAndValues, bias: tf.Tensor) -> tf.Tensor:
        """T5 does not scale its scores."""
        scores = tf.cast(tf.matmul(self._heads(f"{layer}_q", x), context[0], transpose_b=True), tf.float32)
        attention = self.dropout(tf.cast(tf.nn.softmax(scores + bias), x.dtype))
        return self.dropout(in_rows(self.dense(f"{layer}_o", merge_heads(tf.matmul(attention, context[1]))), x))

    def self_attention(
        self, x: tf.Tensor, bias: tf.Tensor, earlier: KeysAndValues | None = None
    ) -> tuple[tf.Tensor, KeysAndValues]:
        """The new state, and the keys and values of `earlier` positions and these."""
        normed = self.norm("self_norm", x)
        context = self.keys_and_values("self", normed)
        if earlier is not None:
            context = tf.concat([earlier[0], context[0]], 2), tf.concat([earlier[1], context[1]], 2)
        return x + self._attend("self", normed, context, bias), context

    def cross_attention(self, x: tf.Tensor, memory: KeysAndValues, mask: tf.Tensor) -> tf.Tensor:
        return x + self._attend("cross", self.norm("cross_norm", x), memory, mask)

    def feed_forward(self, x: tf.Tensor) -> tf.Tensor:
        normed = flat(self.norm("feed_norm", x))
        if self.spec.is_gated:
            gate = self.kernels.activation(self.spec.activation, self.dense("feed_wi_0", normed))
            inner = gate * self.dense("feed_wi_1", normed)
        else:
            inner = self.kernels.activation(self.spec.activation, self.dense("feed_wi", normed))
        return x + self.dropout(in_rows(self.dense("feed_wo", self.dropout(inner)), x))

    def logits(self, x: tf.Tensor) -> tf.Tensor:
        normed = tf.cast(self.dropout(self.norm("norm", x)), tf.float32)
        scale = self.spec.width**-0.5 if self.spec.scales_output else 1.0
        return in_rows(self.dense("output", flat(normed * scale)), x)

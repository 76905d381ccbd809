"""The blocks of a BERT-like classifier over packed rows.

A row holds several segments. `segments` [rows, length] numbers them from 1, with 0 for padding, and `slots`
[rows, slots] gives the position of each one's first token, which is the one that the head reads.
"""

from __future__ import annotations

from typing import Sequence

import tensorflow as tf

from pipetune.model.block import Block, dimensions, flat, in_rows, mask_scores, merge_heads, same_segment, split_heads
from pipetune.model.encoder_spec import EncoderSpec


class Embeddings(Block):
    settings: EncoderSpec

    def call(self, inputs: Sequence[tf.Tensor], training: bool | None = None) -> list[tf.Tensor]:
        token_ids, type_ids, positions, seed = inputs
        spec = self.settings
        x = self.lookup("word", token_ids, is_vocabulary=True)
        if spec.token_types:
            # RoBERTa's table has one row, whatever types a tokenizer gives the second text.
            x += self.lookup("token_type", tf.minimum(type_ids, spec.token_types - 1))
        x += self.lookup("position", positions + spec.first_position)
        x = self.dropout(self.norm("norm", x, spec.epsilon), spec.hidden_dropout, seed, 0, training)
        return [in_rows(x, token_ids), self.next_seed(seed)]


class EncoderBlock(Block):
    """Given `slots` as a fourth input, it computes only those positions, and returns [rows, slots, width]."""

    settings: EncoderSpec

    def call(self, inputs: Sequence[tf.Tensor], training: bool | None = None) -> list[tf.Tensor]:
        hidden, segments, seed, *slots = inputs
        spec = self.settings
        context = flat(hidden)
        x, query_segments = context, segments
        if slots:
            picks = tf.one_hot(slots[0], dimensions(segments)[1], dtype=tf.int32)  # [rows, slots, length]
            x = flat(tf.matmul(tf.cast(picks, hidden.dtype), hidden))
            query_segments = tf.reduce_sum(picks * segments[:, None, :], 2)

        scale = (spec.width // spec.heads) ** -0.5
        queries = split_heads(self.dense("query", x) * scale, query_segments, spec.heads)
        keys = split_heads(self.dense("key", context), segments, spec.heads)
        values = split_heads(self.dense("value", context), segments, spec.heads)
        scores = tf.cast(tf.matmul(queries, keys, transpose_b=True), tf.float32)
        attention = tf.cast(tf.nn.softmax(scores + mask_scores(same_segment(query_segments, segments))), x.dtype)
        attention = self.dropout(attention, spec.attention_dropout, seed, 0, training)
        attended = self.dense("projection", merge_heads(tf.matmul(attention, values)))
        if spec.family.dropout_after_attention:
            attended = self.dropout(attended, spec.hidden_dropout, seed, 1, training)
        x = self.norm("attention_norm", x + attended, spec.epsilon)

        inner = self.kernels.activation(spec.activation, self.dense("expand", x))
        fed = self.dropout(self.dense("contract", inner), spec.hidden_dropout, seed, 2, training)
        x = self.norm("output_norm", x + fed, spec.epsilon)
        return [self.kernels.block_border(in_rows(x, query_segments)), self.next_seed(seed)]


class Pooler(Block):
    settings: EncoderSpec

    def call(self, inputs: Sequence[tf.Tensor], training: bool | None = None) -> list[tf.Tensor]:
        first_tokens, seed = inputs
        x, family = flat(first_tokens), self.settings.family
        if family.dropout_before_pooler:
            x = self.dropout(x, self.settings.head_dropout, seed, 0, training)
        x = self.kernels.activation(family.pooler_activation, self.dense("dense", x))
        return [in_rows(x, first_tokens), self.next_seed(seed)]


def group_members(groups: tf.Tensor) -> tf.Tensor:
    """[all slots, all slots], 1 where the column's slot is in the group that the row's slot leads.

    `groups` [rows, slots] gives each slot's leader, as an index into all slots of the micro-batch.
    """
    leaders = tf.reshape(groups, [-1])
    return tf.one_hot(leaders, dimensions(leaders)[0], axis=0)


def mean_over_groups(x: tf.Tensor, groups: tf.Tensor) -> tf.Tensor:
    """x is float32 [all slots, width]. Each leader gets its group's mean, and every other slot zero."""
    members = group_members(groups)
    return tf.matmul(members / tf.maximum(tf.reduce_sum(members, 1, keepdims=True), 1), x)


class Head(Block):
    """Float32 logits [rows, slots, outputs]. Given `groups` as a third input, it averages over a text's windows."""

    settings: EncoderSpec

    def call(self, inputs: Sequence[tf.Tensor], training: bool | None = None) -> tf.Tensor:
        pooled, seed, *groups = inputs
        x = self.dropout(flat(pooled), self.settings.head_dropout, seed, 0, training)
        logits = self.dense("dense", tf.cast(x, tf.float32))
        return in_rows(mean_over_groups(logits, groups[0]) if groups else logits, pooled)

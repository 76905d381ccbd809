"""The loss and the count of right answers, summed over a micro-batch."""

from __future__ import annotations

from typing import Sequence

import tensorflow as tf


def classification_objective(
    problem: str, positive_weights: Sequence[float] | None, targets: tf.Tensor, logits: tf.Tensor, weights: tf.Tensor
) -> dict[str, tf.Tensor]:
    """logits are [rows, slots, outputs] and weights [rows, slots]. `positive_weights` apply to multi_label."""
    real = tf.cast(weights > 0, tf.float32)
    if problem == "single_label":
        chosen = tf.one_hot(tf.cast(targets, tf.int32), logits.shape[-1])
        losses = -tf.reduce_sum(chosen * tf.nn.log_softmax(logits), -1)
        right = tf.equal(tf.argmax(logits, -1, output_type=tf.int32), tf.cast(targets, tf.int32))
    elif problem == "multi_label":
        emphasis = tf.constant(positive_weights or 1.0, tf.float32)
        losses = tf.reduce_mean(
            emphasis * targets * tf.nn.softplus(-logits) + (1 - targets) * tf.nn.softplus(logits), -1
        )
        right = tf.reduce_all(tf.equal(logits > 0, targets > 0.5), -1)
    else:
        losses = tf.square(logits[..., 0] - targets)
        right, real = tf.zeros_like(weights, tf.bool), tf.zeros_like(real)
    return {
        "loss": tf.reduce_sum(weights * losses),
        "correct": tf.reduce_sum(real * tf.cast(right, tf.float32)),
        "counted": tf.reduce_sum(real),
    }

"""Cross-entropy and the count of right next tokens, summed over a micro-batch."""

from __future__ import annotations

import tensorflow as tf


def token_objective(targets: tf.Tensor, logits: tf.Tensor, weights: tf.Tensor) -> dict[str, tf.Tensor]:
    """logits are [rows, length, vocabulary], and the other two [rows, length]."""
    labels, scores = tf.reshape(tf.cast(targets, tf.int32), [-1]), tf.reshape(logits, [-1, logits.shape[-1]])
    weights = tf.reshape(weights, [-1])
    real = tf.cast(weights > 0, tf.float32)
    right = tf.equal(tf.argmax(scores, 1, output_type=tf.int32), labels)
    return {
        "loss": tf.reduce_sum(weights * tf.nn.sparse_softmax_cross_entropy_with_logits(labels, scores)),
        "correct": tf.reduce_sum(real * tf.cast(right, tf.float32)),
        "counted": tf.reduce_sum(real),
    }

"""CEDR's pairwise loss, summed over a micro-batch."""

from __future__ import annotations

import tensorflow as tf


def ranking_objective(rivals: tf.Tensor, scores: tf.Tensor, weights: tf.Tensor) -> dict[str, tf.Tensor]:
    """At a relevant candidate's slot, `rivals` [rows, slots] has the other one's index into all slots."""
    own = scores[..., 0]
    margins = own - tf.gather(tf.reshape(own, [-1]), tf.cast(rivals, tf.int32))
    real = tf.cast(weights > 0, tf.float32)
    return {
        "loss": tf.reduce_sum(weights * tf.sigmoid(-margins)),  # 1 - softmax, with no logarithm
        "correct": tf.reduce_sum(real * tf.cast(margins > 0, tf.float32)),
        "counted": tf.reduce_sum(real),
    }

"""The few operations that a back end may replace with its own. These forms run wherever TensorFlow does."""

from __future__ import annotations

import math
from typing import Any, Callable

import tensorflow as tf

_DRAW_VALUES = 2**16


@tf.custom_gradient
def _exact_gelu(x: tf.Tensor) -> Any:
    # Written out because the derived gradient makes twice as many passes over the model's widest tensor.
    share = 0.5 * tf.math.erf(x * math.sqrt(0.5)) + 0.5

    def gradient(upstream: tf.Tensor) -> tf.Tensor:
        return upstream * (share + x * tf.exp(tf.square(x) * -0.5 - 0.5 * math.log(2 * math.pi)))

    return x * share, gradient


def _normalise(x: tf.Tensor, gain: tf.Tensor, bias: tf.Tensor, epsilon: float) -> tf.Tensor:
    """Layer norm of x [tokens, width], with a gradient that keeps one tensor where the derived one keeps three."""

    @tf.custom_gradient
    def apply(x: tf.Tensor, gain: tf.Tensor, bias: tf.Tensor) -> Any:
        centred = x - tf.reduce_mean(x, 1, keepdims=True)
        inverse_deviation = tf.math.rsqrt(tf.reduce_mean(tf.square(centred), 1, keepdims=True) + epsilon)
        unit = centred * inverse_deviation

        def gradient(upstream: tf.Tensor) -> Any:
            scaled = upstream * gain
            along_unit = tf.reduce_mean(scaled * unit, 1, keepdims=True)
            inner = scaled - tf.reduce_mean(scaled, 1, keepdims=True) - unit * along_unit
            return inner * inverse_deviation, tf.reduce_sum(upstream * unit, 0), tf.reduce_sum(upstream, 0)

        return tf.nn.bias_add(unit * gain, bias), gradient

    return apply(x, gain, bias)


class Kernels:
    def dropout(self, x: tf.Tensor, rate: float, seed: tf.Tensor) -> tf.Tensor:
        """The mask is a pure function of `seed` (int32 [2]), so a recomputed pass draws the same one."""
        dropped_values = min(round(rate * _DRAW_VALUES), _DRAW_VALUES - 1)
        size = tf.size(x)
        # Random bits are the dearest part, so each 32-bit draw decides two elements.
        bits = tf.random.stateless_uniform([(size + 1) // 2], seed, minval=None, maxval=None, dtype=tf.int32)
        draws = tf.reshape(tf.reshape(tf.bitcast(bits, tf.int16), [-1])[:size], tf.shape(x))
        kept = tf.cast(tf.cast(draws, tf.int32) >= dropped_values - _DRAW_VALUES // 2, x.dtype)
        return x * tf.ensure_shape(kept * (_DRAW_VALUES / (_DRAW_VALUES - dropped_values)), x.shape)

    def layer_norm(self, x: tf.Tensor, gain: tf.Tensor, bias: tf.Tensor, epsilon: float) -> tf.Tensor:
        """x is [tokens, width]. Statistics are float32, since BERT's epsilon is zero in float16."""
        wide, gain, bias = (tf.cast(tensor, tf.float32) for tensor in (x, gain, bias))
        return tf.cast(_normalise(wide, gain, bias, epsilon), x.dtype)

    def activation(self, name: str, x: tf.Tensor) -> tf.Tensor:
        if name == "gelu":
            return _exact_gelu(x)
        if name == "gelu_tanh":
            wide = tf.cast(x, tf.float32)  # the cube overflows float16 from 41 on
            inner = math.sqrt(2 / math.pi) * (wide + 0.044715 * wide * tf.square(wide))
            return tf.cast(0.5 * wide * (1 + tf.tanh(inner)), x.dtype)
        return {"relu": tf.nn.relu, "tanh": tf.tanh, "silu": lambda x: x * tf.sigmoid(x)}[name](x)

    def lookup(self, table: tf.Tensor, ids: tf.Tensor, *, is_vocabulary: bool = False) -> tf.Tensor:
        """The rows `ids` [tokens] of `table`."""
        return tf.gather(table, ids)

    def shared(self, function: Callable[..., tf.Tensor], *tensors: tf.Tensor) -> tf.Tensor:
        """Calls a function that every block repeats, so that a back end can keep one copy of its code."""
        return function(*tensors)

    def block_border(self, hidden: tf.Tensor) -> tf.Tensor:
        """Marks a block's output as a point from which activations can be recomputed."""
        return hidden

"""`ops` for TensorFlow, from version 2.6 on."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import tensorflow as tf

from pipetune.model.ops import Function, Ops

_DRAW_VALUES = 2**16


@tf.custom_gradient
def _exact_gelu(x: tf.Tensor) -> Any:
    # Written out because the derived gradient makes twice as many passes over the model's widest tensor.
    cdf = 0.5 * tf.math.erf(x * math.sqrt(0.5)) + 0.5

    def gradient(upstream: tf.Tensor) -> tf.Tensor:
        return upstream * (cdf + x * tf.exp(tf.square(x) * -0.5 - 0.5 * math.log(2 * math.pi)))

    return x * cdf, gradient


def _layer_norm(x: tf.Tensor, weight: tf.Tensor, bias: tf.Tensor, epsilon: float) -> tf.Tensor:
    """Layer norm of x [tokens, width], with a gradient that keeps one tensor where the derived one keeps three."""

    @tf.custom_gradient
    def apply(x: tf.Tensor, weight: tf.Tensor, bias: tf.Tensor) -> Any:
        centred = x - tf.reduce_mean(x, 1, keepdims=True)
        inverse_stddev = tf.math.rsqrt(tf.reduce_mean(tf.square(centred), 1, keepdims=True) + epsilon)
        normalised = centred * inverse_stddev

        def gradient(upstream: tf.Tensor) -> Any:
            scaled = upstream * weight
            projection = tf.reduce_mean(scaled * normalised, 1, keepdims=True)
            inner = scaled - tf.reduce_mean(scaled, 1, keepdims=True) - normalised * projection
            return inner * inverse_stddev, tf.reduce_sum(upstream * normalised, 0), tf.reduce_sum(upstream, 0)

        return tf.nn.bias_add(normalised * weight, bias), gradient

    return apply(x, weight, bias)


class TensorFlowOps(Ops):
    """The forms that run on any of TensorFlow's devices. A back end overrides those for which it has its own."""

    arange = staticmethod(tf.range)
    asarray = staticmethod(tf.constant)
    astype = staticmethod(tf.cast)
    concatenate = staticmethod(tf.concat)
    cumsum = staticmethod(tf.cumsum)
    one_hot = staticmethod(tf.one_hot)
    pad = staticmethod(tf.pad)
    reshape = staticmethod(tf.reshape)
    split = staticmethod(tf.split)
    take = staticmethod(tf.gather)
    tile = staticmethod(tf.tile)
    transpose = staticmethod(tf.transpose)
    zeros_like = staticmethod(tf.zeros_like)
    abs = staticmethod(tf.abs)
    clip = staticmethod(tf.clip_by_value)
    cos = staticmethod(tf.cos)
    equal = staticmethod(tf.equal)
    exp = staticmethod(tf.exp)
    expm1 = staticmethod(tf.math.expm1)
    log = staticmethod(tf.math.log)
    maximum = staticmethod(tf.maximum)
    minimum = staticmethod(tf.minimum)
    relu = staticmethod(tf.nn.relu)
    rsqrt = staticmethod(tf.math.rsqrt)
    sigmoid = staticmethod(tf.sigmoid)
    sin = staticmethod(tf.sin)
    softplus = staticmethod(tf.nn.softplus)
    sqrt = staticmethod(tf.sqrt)
    square = staticmethod(tf.square)
    tanh = staticmethod(tf.tanh)
    where = staticmethod(tf.where)
    all = staticmethod(tf.reduce_all)
    argmax = staticmethod(partial(tf.argmax, output_type=tf.int32))
    max = staticmethod(tf.reduce_max)
    mean = staticmethod(tf.reduce_mean)
    norm = staticmethod(tf.norm)
    sum = staticmethod(tf.reduce_sum)
    log_softmax = staticmethod(tf.nn.log_softmax)
    softmax = staticmethod(tf.nn.softmax)
    top_k = staticmethod(tf.math.top_k)

    def shape(self, x: tf.Tensor) -> list[Any]:
        return [tf.shape(x)[axis] if size is None else size for axis, size in enumerate(x.shape.as_list())]

    def matmul(self, a: tf.Tensor, b: tf.Tensor, transpose_b: bool = False) -> tf.Tensor:
        return tf.matmul(a, b, transpose_b=transpose_b)

    def linear(self, x: tf.Tensor, matrix: tf.Tensor, bias: tf.Tensor | None = None) -> tf.Tensor:
        output = tf.matmul(x, matrix, transpose_b=True)
        return output if bias is None else tf.nn.bias_add(output, bias)

    def embed(self, table: tf.Tensor, ids: tf.Tensor, is_vocabulary: bool = False) -> tf.Tensor:
        return tf.gather(table, ids)

    def add_rows(self, total: tf.Tensor, indices: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
        return tf.tensor_scatter_nd_add(total, indices[:, None], rows)

    def conv2d(self, x: tf.Tensor, filters: tf.Tensor) -> tf.Tensor:
        return tf.nn.conv2d(x, filters, 1, "VALID")

    def gelu(self, x: tf.Tensor, approximate: bool = False) -> tf.Tensor:
        if not approximate:
            return _exact_gelu(x)
        wide = tf.cast(x, tf.float32)  # the cube overflows float16 from 41 on
        inner = math.sqrt(2 / math.pi) * (wide + 0.044715 * wide * tf.square(wide))
        return tf.cast(0.5 * wide * (1 + tf.tanh(inner)), x.dtype)

    def layer_norm(self, x: tf.Tensor, weight: tf.Tensor, bias: tf.Tensor, epsilon: float) -> tf.Tensor:
        wide, weight, bias = (tf.cast(tensor, tf.float32) for tensor in (x, weight, bias))
        return tf.cast(_layer_norm(wide, weight, bias, epsilon), x.dtype)

    def dropout(self, x: tf.Tensor, rate: float, seed: tf.Tensor) -> tf.Tensor:
        dropped_values = min(round(rate * _DRAW_VALUES), _DRAW_VALUES - 1)
        size = tf.size(x)
        # Random bits are the dearest part, so each 32-bit draw decides two elements.
        bits = tf.random.stateless_uniform([(size + 1) // 2], seed, minval=None, maxval=None, dtype=tf.int32)
        draws = tf.reshape(tf.reshape(tf.bitcast(bits, tf.int16), [-1])[:size], tf.shape(x))
        kept = tf.cast(tf.cast(draws, tf.int32) >= dropped_values - _DRAW_VALUES // 2, x.dtype)
        return x * tf.ensure_shape(kept * (_DRAW_VALUES / (_DRAW_VALUES - dropped_values)), x.shape)

    def cross_entropy(self, logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        return tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)

    def checkpoint(self, x: tf.Tensor) -> tf.Tensor:
        return x

    def stack_in_turn(self, function: Function, count: int) -> tf.Tensor:
        return tf.stack([function(number) for number in range(count)])

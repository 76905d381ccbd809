"""AdamW, LAMB and SGD as pure functions of float32 tensors. Both back ends apply these same rules."""

from __future__ import annotations

import math
from typing import Any, Callable, Sequence

import tensorflow as tf

from pipetune.options.training import OptimizerOptions

_FLOAT32_EXPONENT_BITS = 0x7F800000
_FLOAT16_SMALLEST_NORMAL = 2.0**-14
_FLOAT16_PRECISION = 2.0**-10


def debiasing(beta: float, count: tf.Tensor) -> tf.Tensor:
    """1 - beta ** count, without the cancellation that float32 suffers in the first updates."""
    return -tf.math.expm1(count * math.log(beta)) if beta else tf.ones_like(count)


def clip_factor(norm: Any, max_norm: float | None) -> Any:
    """What to multiply the gradients by. `norm`, a number or a tensor, spans the whole model."""
    smaller = tf.minimum if tf.is_tensor(norm) else min
    return smaller(1.0, max_norm / (norm + 1e-6)) if max_norm else 1.0


def _plus(total: tf.Tensor, gradient: Any, term: Callable[[tf.Tensor], tf.Tensor] = tf.identity) -> tf.Tensor:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.tensor_scatter_nd_add(total, gradient.indices[:, None], term(gradient.values))
    return total + term(gradient)


def updated(
    options: OptimizerOptions,
    weight: tf.Tensor,
    gradient: tf.Tensor | tf.IndexedSlices,
    moments: Sequence[tf.Tensor],
    *,
    rate: tf.Tensor,
    count: tf.Tensor,
    decays: bool,
) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """The new weight and moments. `count` numbers this update from 1, leaving out skipped ones.

    Biases and norm gains do not decay, and under LAMB they are not scaled by a trust ratio either. Slices must not
    hold a row twice, zeros aside; the rows that they lack still decay and move, as under a dense gradient.
    """
    if options.name == "SGD":
        moments = [_plus(options.momentum * moment, gradient) for moment in moments]
        direction = moments[0] if moments else _plus(tf.zeros_like(weight), gradient)
    else:
        mean = _plus(options.beta1 * moments[0], gradient, lambda part: (1 - options.beta1) * part)
        square = _plus(options.beta2 * moments[1], gradient, lambda part: (1 - options.beta2) * tf.square(part))
        moments = [mean, square]
        spread = tf.sqrt(square) * tf.math.rsqrt(debiasing(options.beta2, count)) + options.resolved_epsilon
        direction = mean * (1 / debiasing(options.beta1, count)) / spread
    if decays and options.weight_decay_rate:
        direction += options.weight_decay_rate * weight
    if options.name == "LAMB" and decays:
        weight_norm, direction_norm = tf.norm(weight), tf.norm(direction)
        rate *= tf.where((weight_norm > 0) & (direction_norm > 0), weight_norm / direction_norm, 1.0)
    return weight - rate * direction, list(moments)


def round_stochastically(x: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """float32 to one of its two float16 neighbours, such that the expected result is x itself."""
    power_of_two = tf.bitcast(tf.bitwise.bitwise_and(tf.bitcast(x, tf.int32), _FLOAT32_EXPONENT_BITS), tf.float32)
    spacing = tf.maximum(power_of_two, _FLOAT16_SMALLEST_NORMAL) * _FLOAT16_PRECISION
    steps = x / spacing
    below = tf.floor(steps)
    goes_up = tf.random.stateless_uniform(tf.shape(x), seed, alg="philox") < steps - below
    return tf.cast((below + tf.cast(goes_up, tf.float32)) * spacing, tf.float16)

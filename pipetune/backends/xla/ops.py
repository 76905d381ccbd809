"""`ops` for JAX."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pipetune.backends.xla import flash
from pipetune.model import attention
from pipetune.model.attention import AttentionConfig, Relative
from pipetune.model.dropout import keys_of, random_bits, threshold_of
from pipetune.model.ops import Array, Function, Ops

# Only its inputs are kept for the backward pass. XLA may still share the work, where it has both passes before it.
_cheap_to_redo = partial(jax.checkpoint, prevent_cse=False)


@jax.custom_vjp
def _float32_scores(queries: Array, keys: Array) -> Array:
    """Returns queries @ keys.T without rounding it to half precision, in which a score of 40 is off by up to 0.125."""
    return jnp.matmul(queries, jnp.swapaxes(keys, -1, -2), preferred_element_type=jnp.float32)


def _scores_forward(queries: Array, keys: Array) -> tuple[Array, tuple[Array, Array]]:
    return _float32_scores(queries, keys), (queries, keys)


def _scores_backward(factors: tuple[Array, Array], upstream: Array) -> tuple[Array, Array]:
    """JAX's own rule would do these two matmuls in float32."""
    _, pullback = jax.vjp(lambda queries, keys: jnp.matmul(queries, jnp.swapaxes(keys, -1, -2)), *factors)
    return pullback(upstream.astype(factors[0].dtype))


_float32_scores.defvjp(_scores_forward, _scores_backward)


@dataclass(frozen=True)
class JaxOps(Ops):
    """On GPUs and TPUs, JAX rounds the factors of a float32 product unless it is told not to."""

    is_mixed: bool = False  # then the few dense layers in float32 may use TF32, or three passes of bfloat16
    flash_attention: flash.Implementation | None = None
    autocast: str | None = None  # the dtype to which dense layers round their inputs, and in which they answer

    arange = staticmethod(jnp.arange)
    asarray = staticmethod(jnp.asarray)
    astype = staticmethod(jnp.astype)
    concatenate = staticmethod(jnp.concatenate)
    cumsum = staticmethod(jnp.cumsum)
    one_hot = staticmethod(jax.nn.one_hot)
    pad = staticmethod(jnp.pad)
    reshape = staticmethod(jnp.reshape)
    split = staticmethod(jnp.split)
    take = staticmethod(partial(jnp.take, axis=0, mode="clip"))
    tile = staticmethod(jnp.tile)
    transpose = staticmethod(jnp.transpose)
    zeros_like = staticmethod(jnp.zeros_like)
    abs = staticmethod(jnp.abs)
    clip = staticmethod(jnp.clip)
    cos = staticmethod(jnp.cos)
    equal = staticmethod(jnp.equal)
    exp = staticmethod(jnp.exp)
    expm1 = staticmethod(jnp.expm1)
    log = staticmethod(jnp.log)
    maximum = staticmethod(jnp.maximum)
    minimum = staticmethod(jnp.minimum)
    relu = staticmethod(jax.nn.relu)
    rsqrt = staticmethod(lax.rsqrt)
    sigmoid = staticmethod(jax.nn.sigmoid)
    sin = staticmethod(jnp.sin)
    softplus = staticmethod(jax.nn.softplus)
    sqrt = staticmethod(jnp.sqrt)
    square = staticmethod(jnp.square)
    tanh = staticmethod(jnp.tanh)
    where = staticmethod(jnp.where)
    all = staticmethod(jnp.all)
    argmax = staticmethod(jnp.argmax)
    max = staticmethod(jnp.max)
    mean = staticmethod(jnp.mean)
    norm = staticmethod(lambda x: jnp.sqrt(jnp.sum(jnp.square(x))))
    sum = staticmethod(jnp.sum)
    log_softmax = staticmethod(jax.nn.log_softmax)
    softmax = staticmethod(jax.nn.softmax)
    top_k = staticmethod(lax.top_k)

    def shape(self, x: Array) -> list[Any]:
        return list(x.shape)

    def matmul(self, a: Array, b: Array, transpose_b: bool = False) -> Array:
        precision = "highest" if a.dtype == jnp.float32 else None
        return jnp.matmul(a, jnp.swapaxes(b, -1, -2) if transpose_b else b, precision=precision)

    def linear(self, x: Array, matrix: Array, bias: Array | None = None) -> Array:
        if self.autocast:
            x, matrix, bias = jax.tree.map(lambda array: array.astype(self.autocast), (x, matrix, bias))
        precision = None if x.dtype != jnp.float32 else "high" if self.is_mixed else "highest"
        product = jnp.einsum("ti,oi->to", x, matrix, precision=precision)
        return product if bias is None else product + bias

    def attend(
        self,
        queries: Array,
        keys: Array,
        values: Array,
        segments: Array,
        key_segments: Array,
        how: AttentionConfig,
        relative: Relative | None = None,
        seed: Array | None = None,
    ) -> Array:
        if queries.dtype == jnp.float32:
            return attention.attend(self, queries, keys, values, segments, key_segments, how, relative, seed)
        is_plain_self_attention = key_segments is segments and relative is None and seed is None
        if self.flash_attention and is_plain_self_attention and flash.suits(how, segments.shape[1], queries.shape[1]):
            return self._flash(queries, keys, values, segments, how)
        return attention.attend(_ScoringOps(), queries, keys, values, segments, key_segments, how, relative, seed)

    def _flash(self, queries: Array, keys: Array, values: Array, segments: Array, how: AttentionConfig) -> Array:
        assert self.flash_attention is not None
        return flash.attend(queries, keys, values, segments, how, self.flash_attention)

    def embed(self, table: Array, ids: Array, is_vocabulary: bool = False) -> Array:
        return self.take(table, ids)

    def add_rows(self, total: Array, indices: Array, rows: Array) -> Array:
        return total.at[indices].add(rows)

    def conv2d(self, x: Array, filters: Array) -> Array:
        axes = "NHWC", "HWIO", "NHWC"
        return lax.conv_general_dilated(x, filters, (1, 1), "VALID", dimension_numbers=axes, precision="highest")

    def gelu(self, x: Array, approximate: bool = False) -> Array:
        def apply(x: Array) -> Array:
            wide = x.astype(jnp.float32)  # the cube overflows float16 from 41 on
            exact = 0.5 * wide * (1 + lax.erf(wide * 0.5**0.5))
            return (jax.nn.gelu(wide, approximate=True) if approximate else exact).astype(x.dtype)

        return _cheap_to_redo(apply)(x)

    def layer_norm(self, x: Array, weight: Array, bias: Array, epsilon: float) -> Array:
        def apply(x: Array, weight: Array, bias: Array) -> Array:
            wide = x.astype(jnp.float32)
            centred = wide - wide.mean(1, keepdims=True)
            normalised = centred * lax.rsqrt(jnp.square(centred).mean(1, keepdims=True) + epsilon)
            return (normalised * weight + bias).astype(x.dtype)

        return _cheap_to_redo(apply)(x, weight, bias)

    def dropout(self, x: Array, rate: float, seed: Array) -> Array:
        # A keyed hash of each element's index fuses into its neighbours, and is far less work than Threefry.
        first, second = lax.bitcast_convert_type(seed, jnp.uint32)
        bits = random_bits(lax.iota(jnp.uint32, x.size).reshape(x.shape), keys_of(first, second))
        is_kept = bits >= jnp.uint32(threshold_of(rate))
        # Scaled in float32: in bfloat16, 1 / 0.9 is off by 0.2%.
        return jnp.where(is_kept, x.astype(jnp.float32) * (1 / (1 - rate)), 0).astype(x.dtype)

    def cross_entropy(self, logits: Array, labels: Array) -> Array:
        picked = jnp.take_along_axis(logits, labels[:, None], 1, mode="clip")[:, 0]
        return jax.nn.logsumexp(logits, 1) - picked

    def checkpoint(self, x: Array) -> Array:
        return x

    def stack_in_turn(self, function: Function, count: int) -> Array:
        """A loop, since XLA runs calls that are written out side by side."""
        return lax.map(_cheap_to_redo(function), jnp.arange(count))


@dataclass(frozen=True)
class _ScoringOps(JaxOps):
    """The operations within attention in half precision. There, the matmuls by a transpose are those of the scores."""

    def matmul(self, a: Array, b: Array, transpose_b: bool = False) -> Array:
        return _float32_scores(a, b) if transpose_b else super().matmul(a, b)

"""`ops` for JAX."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pipetune.model.ops import Array, Function, Ops

# Only its inputs are kept for the backward pass. XLA may still share the work, where it has both passes before it.
_cheap_to_redo = partial(jax.checkpoint, prevent_cse=False)


def _mixed(x: Array, key: Array) -> Array:
    """A bijection of uint32. With two rounds in place of three, a mask resembles some of its own shifts."""
    x = (x ^ (x >> 17)) * jnp.uint32(0xED5AD4BB) ^ key
    x = (x ^ (x >> 11)) * jnp.uint32(0xAC4C1B51)
    x = (x ^ (x >> 15)) * jnp.uint32(0x31848BAB)
    return x ^ (x >> 14)


@dataclass(frozen=True)
class JaxOps(Ops):
    """On GPUs and TPUs, JAX rounds the factors of a float32 product unless it is told not to."""

    is_mixed: bool = False  # then the few dense layers in float32 may use TF32, or three passes of bfloat16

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
        precision = None if x.dtype != jnp.float32 else "high" if self.is_mixed else "highest"
        product = jnp.einsum("ti,oi->to", x, matrix, precision=precision)
        return product if bias is None else product + bias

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

    def layer_norm(self, x: Array, gain: Array, bias: Array, epsilon: float) -> Array:
        def apply(x: Array, gain: Array, bias: Array) -> Array:
            wide = x.astype(jnp.float32)
            centred = wide - wide.mean(1, keepdims=True)
            normalised = centred * lax.rsqrt(jnp.square(centred).mean(1, keepdims=True) + epsilon)
            return (normalised * gain + bias).astype(x.dtype)

        return _cheap_to_redo(apply)(x, gain, bias)

    def dropout(self, x: Array, rate: float, seed: Array) -> Array:
        # A keyed hash of each element's index fuses into its neighbours, and is far less work than Threefry.
        first, second = lax.bitcast_convert_type(seed, jnp.uint32)
        offset = _mixed(second, first)
        bits = _mixed(lax.iota(jnp.uint32, x.size).reshape(x.shape) + offset, _mixed(first, offset))
        is_kept = bits >= jnp.uint32(min(round(rate * 2**32), 2**32 - 1))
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

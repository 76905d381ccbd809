"""What a block's function works with, and the steps that all transformers share.

Hidden states are [rows, length, width] between blocks, and [tokens, width] in dense layers and norms. A row holds
several segments: `segments` [rows, length] numbers them from 1, with 0 for padding.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic, Mapping, TypeVar

from pipetune.model.ops import Array, Ops

_MASKED_SCORE = -1e9  # scores are float32 in every precision

_Config = TypeVar("_Config")


@dataclass
class Scope(Generic[_Config]):
    """One call of one block: the operations, and the block's config, weights and dropout seed."""

    ops: Ops
    config: _Config
    weights: Mapping[str, Array]  # by role, in the dtype in which they are stored
    dtype: str = "float32"  # of the arithmetic
    seed: Array | None = None  # int32 [2]; None turns dropout off
    dropout_calls: int = 0

    def weight(self, role: str, dtype: str | None = None) -> Array:
        return self.ops.astype(self.weights[role], dtype or self.dtype)

    def embed(self, role: str, ids: Array, *, is_vocabulary: bool = False) -> Array:
        """[tokens, width]. The rows are cast, not the table, which keeps the gradient sparse."""
        rows = self.ops.embed(self.weights[role], self.ops.reshape(ids, [-1]), is_vocabulary)
        return self.ops.astype(rows, self.dtype)

    def dense(self, role: str, x: Array) -> Array:
        """x is [tokens, inputs]; the result has its dtype."""
        bias = self.weight(f"{role}_bias", x.dtype) if f"{role}_bias" in self.weights else None
        return self.ops.linear(x, self.weight(f"{role}_weight", x.dtype), bias)

    def layer_norm(self, role: str, x: Array, epsilon: float) -> Array:
        return self.ops.layer_norm(x, self.weights[f"{role}_weight"], self.weights[f"{role}_bias"], epsilon)

    def dropout(self, x: Array, rate: float) -> Array:
        """Each call takes the next seed, even at a rate of 0. Stored runs resume with the masks of this order."""
        offset = self.dropout_calls
        self.dropout_calls += 1
        if self.seed is None or rate == 0:
            return x
        return self.ops.dropout(x, rate, self.seed + self.ops.asarray([0, offset], "int32"))

    def attention(self, queries: Array, keys: Array, values: Array, bias: Array, dropout: float) -> Array:
        """[tokens, width], from three of [rows, heads, length, head width] and a float32 bias on the scores."""
        ops = self.ops
        scores = ops.astype(ops.matmul(queries, keys, transpose_b=True), "float32")
        probabilities = self.dropout(ops.astype(ops.softmax(scores + bias), queries.dtype), dropout)
        _, heads, _, head_width = ops.shape(values)
        return ops.reshape(ops.transpose(ops.matmul(probabilities, values), [0, 2, 1, 3]), [-1, heads * head_width])


def activate(ops: Ops, name: str, x: Array) -> Array:
    if name in ("gelu", "gelu_tanh"):
        return ops.gelu(x, approximate=name == "gelu_tanh")
    return x * ops.sigmoid(x) if name == "silu" else {"relu": ops.relu, "tanh": ops.tanh}[name](x)


def flatten(ops: Ops, x: Array) -> Array:
    """[rows, length, width] -> [tokens, width]"""
    return ops.reshape(x, [-1, ops.shape(x)[-1]])


def unflatten(ops: Ops, x: Array, like: Array) -> Array:
    """[tokens, width] -> [rows, length, width], with the rows and length of `like`."""
    return ops.reshape(x, [*ops.shape(like)[:2], ops.shape(x)[-1]])


def split_heads(ops: Ops, x: Array, like: Array, heads: int) -> Array:
    """[tokens, width] -> [rows, heads, length, width / heads], with the rows and length of `like`."""
    return ops.transpose(ops.reshape(x, [*ops.shape(like)[:2], heads, ops.shape(x)[-1] // heads]), [0, 2, 1, 3])


def mask_bias(ops: Ops, allowed: Array) -> Array:
    """bool [rows, queries, keys] -> what to add to scores [rows, heads, queries, keys]"""
    return ops.astype(~allowed, "float32")[:, None] * _MASKED_SCORE


def same_segment(ops: Ops, query_segments: Array, key_segments: Array) -> Array:
    """Padding is segment 0 and attends to itself, so that no row of scores is wholly masked."""
    return ops.equal(query_segments[:, :, None], key_segments[:, None, :])

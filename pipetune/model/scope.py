"""What a block's function works with, and the steps that all transformers share.

Hidden states are [rows, length, width] between blocks, and [tokens, width] in dense layers and norms. A row holds
several segments: `segments` [rows, length] numbers them from 1, with 0 for padding.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Generic, Mapping, TypeVar

from pipetune.model.attention import AttentionConfig, Relative
from pipetune.model.ops import Array, Ops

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
        output = self.ops.linear(x, self.weight(f"{role}_weight", x.dtype), bias)
        if f"{role}_down" not in self.weights:
            return output
        config: Any = self.config  # an encoder's, as only those have adapters
        low_rank = self.ops.linear(x, self.weight(f"{role}_down", x.dtype)) * config.lora_scale
        return output + self.ops.linear(low_rank, self.weight(f"{role}_up", x.dtype))

    def layer_norm(self, role: str, x: Array, epsilon: float) -> Array:
        weight = self.weights[f"{role}_weight"]
        if f"{role}_bias" in self.weights:
            return self.ops.layer_norm(x, weight, self.weights[f"{role}_bias"], epsilon)
        return self.ops.layer_norm_without_bias(x, weight, epsilon)

    def _next_seed(self, rate: float) -> Array | None:
        """Each call takes the next seed, even at a rate of 0. It returns None where nothing is to be dropped."""
        offset = self.dropout_calls
        self.dropout_calls += 1
        return None if self.seed is None or rate == 0 else self.seed + self.ops.asarray([0, offset], "int32")

    def dropout(self, x: Array, rate: float) -> Array:
        seed = self._next_seed(rate)
        return x if seed is None else self.ops.dropout(x, rate, seed)

    def attend(
        self,
        queries: Array,
        keys: Array,
        values: Array,
        segments: Array,
        how: AttentionConfig,
        relative: Relative | None = None,
        key_segments: Array | None = None,
    ) -> Array:
        """Calls `Ops.attend` with the next seed. Without `key_segments`, the rows attend to themselves."""
        key_segments = segments if key_segments is None else key_segments
        seed = self._next_seed(how.dropout)
        return self.ops.attend(queries, keys, values, segments, key_segments, how, relative, seed)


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

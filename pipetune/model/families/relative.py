"""What MPNet and DeBERTa share: BERT's layer, in whose attention one table of relative positions takes part."""

from __future__ import annotations

from abc import abstractmethod
from dataclasses import replace

import numpy as np

from pipetune.model.attention import AttentionConfig, Relative
from pipetune.model.blocks import Block, Parameter
from pipetune.model.families.base import EncoderConfig
from pipetune.model.families.bert import BertConfig, after_attention
from pipetune.model.ops import Array
from pipetune.model.scope import Scope, flatten, unflatten


class RelativeConfig(BertConfig):
    """An encoder whose layers all read one table, with a row for each bucket of offsets between two tokens."""

    @abstractmethod
    def table_parameters(self) -> dict[str, Parameter]:
        """Returns the `table`, and its `norm` if it has one."""

    @abstractmethod
    def buckets(self, offsets: np.ndarray) -> np.ndarray:
        """Returns the table's row for each offset, as int32. An offset is the key's position less the query's."""

    @abstractmethod
    def attention_terms(
        self, scope: Scope[RelativeConfig], table: Array, buckets: np.ndarray
    ) -> tuple[AttentionConfig, Relative]:
        """Returns how a layer attends, and what it makes of the table [rows, heads or width] to add to its scores."""

    def embedding_blocks(self) -> list[Block]:
        table = Block("relative", None, relative_table, self, (), ("relative",), self.table_parameters(), seeds=0)
        return [*super().embedding_blocks(), table]

    def layer_block(self, index: int) -> Block:
        return replace(
            super().layer_block(index),
            function=relative_layer,
            inputs=("hidden", "segments", "relative"),
            attends_in_chunks=False,
        )

    def for_first_tokens(self, layer: Block) -> Block:
        """Returns a classifier's last layer. Every token attends, and only the first go on from there."""
        layer = replace(layer, inputs=(*layer.inputs, "slots"))
        return replace(layer, flops_per_token=6 * self.width**2, saved_per_token=5 * self.width)


def relative_table(scope: Scope[EncoderConfig]) -> Array:
    """[1, buckets, heads or width]. It travels to every layer, so that no weight is shared between devices."""
    table = scope.weight("table")
    return (scope.layer_norm("norm", table, scope.config.epsilon) if "norm_weight" in scope.weights else table)[None]


def relative_layer(
    scope: Scope[RelativeConfig], hidden: Array, segments: Array, table: Array, slots: Array | None = None
) -> Array:
    """Given `slots`, it goes on from attention with only those positions, and returns [rows, slots, width]."""
    ops = scope.ops
    config = scope.config
    x = flatten(ops, hidden)
    buckets = config.buckets(np.arange(1 - config.max_length, config.max_length))
    table, buckets = ops.reached_rows(flatten(ops, table), buckets, segments)
    how, relative = config.attention_terms(scope, table, buckets)
    queries, keys, values = (scope.dense(role, x) for role in ("query", "key", "value"))
    attended = scope.attend(queries, keys, values, segments, how, relative)
    if slots is not None:
        x = ops.at_slots(x, segments, slots)
        attended = ops.at_slots(attended, segments, slots)
    return ops.checkpoint(unflatten(ops, after_attention(scope, x, attended), segments if slots is None else slots))

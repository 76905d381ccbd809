"""An encoder of any family over packed rows, bare or with a classifier's head, as a list of blocks.

`slots` [rows, slots] gives the position of each segment's first token, which is the one that a classifier reads.
`groups` [rows, slots] gives each slot's leader, as an index into all slots: the first segment of the same text.
"""

from __future__ import annotations

from pipetune.model.blocks import Block, dense_parameters
from pipetune.model.families.base import EncoderConfig
from pipetune.model.ops import Array, Ops
from pipetune.model.partial import partly_trained
from pipetune.model.scope import Scope, flatten, unflatten


def classifier(scope: Scope[EncoderConfig], pooled: Array, groups: Array | None = None) -> Array:
    """Float32 logits [rows, slots, outputs]. Given `groups`, it averages them over each text's segments."""
    ops = scope.ops
    x = scope.dropout(flatten(ops, pooled), scope.config.head_dropout)
    logits = scope.dense("dense", ops.astype(x, "float32"))
    return unflatten(ops, logits if groups is None else mean_over_groups(ops, logits, groups), pooled)


def mean_over_groups(ops: Ops, x: Array, groups: Array) -> Array:
    """x is float32 [all slots, width]. Each leader gets its group's mean, and every other slot zero."""
    leaders = ops.reshape(groups, [-1])
    members = ops.one_hot(leaders, ops.shape(leaders)[0], axis=0)  # [leader, member]
    return ops.matmul(members / ops.maximum(ops.sum(members, 1, keepdims=True), 1), x)


def encoder_blocks(config: EncoderConfig) -> list[Block]:
    """The bare encoder, which ends with `hidden` [rows, length, width]."""
    layers = [config.layer_block(index) for index in range(config.layers)]
    return partly_trained(config, config.embedding_blocks(), layers)


def classifier_blocks(config: EncoderConfig, outputs: int, *, grouped: bool = False) -> list[Block]:
    """A Hugging Face sequence classifier, which ends with `logits`. If `grouped`, it also reads `groups`."""
    head_parameters = dense_parameters("dense", config.family.classifier, config.width, outputs, in_head=True)
    head_inputs = ("pooled", "groups") if grouped else ("pooled",)
    head = Block("head", "head", classifier, config, head_inputs, ("logits",), head_parameters, outputs)
    return [*config.with_pooler(encoder_blocks(config)), head]

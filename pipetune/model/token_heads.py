"""Heads that read every token: one that tags them, and one that finds where an answer starts and ends."""

from __future__ import annotations

from typing import Sequence

from pipetune.model.blocks import Block, dense_parameters
from pipetune.model.encoder import encoder_blocks
from pipetune.model.families.base import HIDDEN, EncoderConfig
from pipetune.model.ops import Array, Function
from pipetune.model.scope import Scope, flatten, unflatten

ANSWER_LOGITS = "start_logits", "end_logits"


def _logits(scope: Scope[EncoderConfig], hidden: Array, dropout: float) -> Array:
    """float32 [tokens, outputs]"""
    ops = scope.ops
    x = scope.config.token_head_features(scope, flatten(ops, hidden))
    return scope.dense("output", ops.astype(scope.dropout(x, dropout), "float32"))


def tagger(scope: Scope[EncoderConfig], hidden: Array) -> Array:
    """[rows, length, tags]"""
    config = scope.config
    dropout = config.head_dropout if config.family.tagger_has_head_dropout else config.hidden_dropout
    return unflatten(scope.ops, _logits(scope, hidden, dropout), hidden)


def answer_finder(scope: Scope[EncoderConfig], hidden: Array) -> tuple[Array, Array]:
    """Two of [rows, length]."""
    ops, shape = scope.ops, scope.ops.shape(hidden)[:2]
    starts, ends = ops.split(_logits(scope, hidden, scope.config.answer_dropout), 2, 1)
    return ops.reshape(starts, shape), ops.reshape(ends, shape)


def _blocks(config: EncoderConfig, function: Function, outputs: Sequence[str], name: str, count: int) -> list[Block]:
    before = config.token_head_parameters()
    parameters = {**before, **dense_parameters("output", name, config.width, count, in_head=True)}
    flops = 2 * sum(parameter.size for parameter in parameters.values())
    return [*encoder_blocks(config), Block("head", "head", function, config, HIDDEN, outputs, parameters, flops)]


def tagger_blocks(config: EncoderConfig, tags: int) -> list[Block]:
    return _blocks(config, tagger, ["logits"], "classifier", tags)


def answer_blocks(config: EncoderConfig) -> list[Block]:
    return _blocks(config, answer_finder, ANSWER_LOGITS, config.family.answer_head, 2)


def output_count(head: Block) -> int:
    """Returns how many logits the head gives for each token, over all its outputs."""
    return head.parameters["output_bias"].size


def output_names(head: Block) -> list[str]:
    """Returns the names of the last layer's weights, which a model for another task may have in the same shape."""
    return [parameter.name for role, parameter in head.parameters.items() if role.startswith("output_")]


def shapes_per_token(head: Block) -> dict[str, tuple[int, ...]]:
    """What each of its outputs has for one token. Nothing, for a head that reads whole texts."""
    if head.function is tagger:
        return {"logits": (output_count(head),)}
    return dict.fromkeys(ANSWER_LOGITS, ()) if head.function is answer_finder else {}

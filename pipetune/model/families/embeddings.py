"""The embeddings with which every encoder starts: tables of words, token types and positions, and a norm."""

from __future__ import annotations

from pipetune.model.blocks import Block, Parameter, norm_parameters
from pipetune.model.families.base import HIDDEN, EncoderConfig
from pipetune.model.ops import Array, Ops
from pipetune.model.scope import Scope, unflatten


def embeddings(scope: Scope[EncoderConfig], token_ids: Array, type_ids: Array, positions: Array) -> Array:
    words = scope.embed("word", token_ids, is_vocabulary=True)
    return embeddings_from_words(scope, words, token_ids, type_ids, positions)


def position_ids(ops: Ops, config: EncoderConfig, token_ids: Array, positions: Array) -> Array:
    """Returns each token's row of the position table, [tokens]. `positions` count from the start of each segment.

    RoBERTa and its relatives do not count a padding token, even one that the text spells out. It gets a row of its own.
    """
    positions = ops.reshape(positions, [-1])
    if not config.family.positions_follow_padding_id:
        return positions
    is_counted = 1 - ops.astype(ops.equal(ops.reshape(token_ids, [-1]), config.padding_id), "int32")
    counts = ops.cumsum(is_counted, 0)
    segment_starts = ops.arange(ops.shape(positions)[0]) - positions
    counts_before_segment = ops.take(counts - is_counted, segment_starts)
    return (counts - counts_before_segment) * is_counted + config.padding_id


def embeddings_from_words(
    scope: Scope[EncoderConfig], x: Array, token_ids: Array, type_ids: Array, positions: Array
) -> Array:
    """x is each token's row of the word table, [tokens, width]."""
    ops, config = scope.ops, scope.config
    if config.token_types:
        # RoBERTa's table has one row, whatever types a tokenizer gives the second text.
        x = x + scope.embed("token_type", ops.minimum(type_ids, config.token_types - 1))
    if config.family.has_position_table:
        x = x + scope.embed("position", position_ids(ops, config, token_ids, positions))
    x = scope.dropout(scope.layer_norm("norm", x, config.epsilon), config.hidden_dropout)
    return unflatten(ops, scope.dense("project", x) if "project_weight" in scope.weights else x, positions)


def embedding_block(config: EncoderConfig, table_width: int) -> Block:
    """Returns the block `emb`. Tables of another width than the model's need a `project` layer added to it."""
    family = config.family
    width = config.width
    prefix = family.prefix + "embeddings"
    tables = {
        "word": (family.word_table, config.vocabulary),
        "position": ("position_embeddings", config.positions if family.has_position_table else 0),
        "token_type": ("token_type_embeddings", config.token_types),
    }
    parameters = {
        role: Parameter(f"{prefix}.{name}.weight", (rows, table_width), "table")
        for role, (name, rows) in tables.items()
        if rows
    }
    parameters.update(norm_parameters("norm", f"{prefix}.{family.embedding_norm}", table_width))
    inputs = "token_ids", "type_ids", "positions"
    return Block("emb", "emb", embeddings, config, inputs, HIDDEN, parameters, 50 * width, 2 * width, width=width)

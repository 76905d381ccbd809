"""BERT and its relatives over packed rows: the function of each block, and the lists of blocks that make a model.

`slots` [rows, slots] gives the position of each segment's first token, which is the one that a classifier reads.
`groups` [rows, slots] gives each slot's leader, as an index into all slots: the first segment of the same text.
"""

from __future__ import annotations

from dataclasses import replace

from pipetune.model import modernbert
from pipetune.model.attention import Attending, Relative, first_tokens, mask_bias, same_segment, split_heads
from pipetune.model.blocks import Block, Parameter, dense_parameters, norm_parameters
from pipetune.model.families import EncoderConfig
from pipetune.model.ops import Array, Ops
from pipetune.model.partial import partly_trained
from pipetune.model.position_buckets import buckets_of
from pipetune.model.scope import Scope, activate, flatten, unflatten

HIDDEN = ("hidden",)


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


def encoder_layer(scope: Scope[EncoderConfig], hidden: Array, segments: Array, slots: Array | None = None) -> Array:
    """Given `slots`, it computes only those positions, and returns [rows, slots, width]."""
    ops, config = scope.ops, scope.config
    context = flatten(ops, hidden)
    x, query_segments = context, segments
    if slots is not None:
        picks = ops.one_hot(slots, ops.shape(segments)[1], dtype="int32")  # [rows, slots, length]
        x = flatten(ops, ops.matmul(ops.astype(picks, hidden.dtype), hidden))
        query_segments = ops.sum(picks * segments[:, None, :], 2)

    scale = (config.width // config.heads) ** -0.5
    queries = split_heads(ops, scope.dense("query", x) * scale, query_segments, config.heads)
    keys = split_heads(ops, scope.dense("key", context), segments, config.heads)
    values = split_heads(ops, scope.dense("value", context), segments, config.heads)
    mask = mask_bias(ops, same_segment(ops, query_segments, segments))
    attended = scope.attention(queries, keys, values, mask, config.attention_dropout)
    return ops.checkpoint(unflatten(ops, _after_attention(scope, x, attended), query_segments))


def _after_attention(scope: Scope[EncoderConfig], x: Array, attended: Array) -> Array:
    ops, config = scope.ops, scope.config
    attended = scope.dense("projection", attended)
    attended = scope.dropout(attended, config.hidden_dropout if config.family.dropout_after_attention else 0)
    x = scope.layer_norm("attention_norm", x + attended, config.epsilon)

    inner = activate(ops, config.activation, scope.dense("expand", x))
    fed_forward = scope.dropout(scope.dense("contract", inner), config.hidden_dropout)
    return scope.layer_norm("output_norm", x + fed_forward, config.epsilon)


def relative_table(scope: Scope[EncoderConfig]) -> Array:
    """[1, buckets, heads or width]. It travels to every layer, so that no weight is shared between devices."""
    table = scope.weight("table")
    return (scope.layer_norm("norm", table, scope.config.epsilon) if "norm_weight" in scope.weights else table)[None]


def relative_layer(
    scope: Scope[EncoderConfig], hidden: Array, segments: Array, table: Array, slots: Array | None = None
) -> Array:
    """BERT's layer with MPNet's relative positions (Song et al. 2020), or DeBERTa's (He et al. 2021).

    Given `slots`, it goes on from attention with only those positions, and returns [rows, slots, width].
    """
    ops, config = scope.ops, scope.config
    assert config.relative is not None
    x, buckets = flatten(ops, hidden), buckets_of(config.relative, config.max_length)
    table, buckets = scope.reached_rows(flatten(ops, table), buckets, segments)
    if config.relative.kind == "bias":
        products, relative = 1, Relative(buckets, bias=table)
    else:
        table = scope.dropout(table, config.hidden_dropout)
        products, relative = 3, Relative(buckets, keys=scope.dense("key", table), queries=scope.dense("query", table))
    how = Attending(config.heads, (products * config.width // config.heads) ** -0.5, config.attention_dropout)
    queries, keys, values = (scope.dense(role, x) for role in ("query", "key", "value"))
    attended = scope.attend(queries, keys, values, segments, how, relative)
    if slots is not None:
        x, attended = scope.at_slots(x, segments, slots), scope.at_slots(attended, segments, slots)
    return ops.checkpoint(unflatten(ops, _after_attention(scope, x, attended), segments if slots is None else slots))


def pooler(scope: Scope[EncoderConfig], hidden: Array, segments: Array | None = None, slots: Array = None) -> Array:
    """Without `segments` and `slots`, `hidden` has only the first tokens."""
    ops, config = scope.ops, scope.config
    if segments is not None:
        hidden = ops.matmul(ops.astype(first_tokens(ops, segments, slots), hidden.dtype), hidden)
    x = scope.dropout(flatten(ops, hidden), config.pooler_dropout)
    return unflatten(ops, activate(ops, config.pooler_activation, scope.dense("dense", x)), hidden)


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


def _embedding_block(config: EncoderConfig) -> Block:
    family, width = config.family, config.width
    prefix, table_width, flops = family.prefix + "embeddings", config.embedding_width or width, 50 * width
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
    norm = norm_parameters("norm", f"{prefix}.{family.embedding_norm}", table_width)
    parameters.update(modernbert.with_bias(norm, config.modernbert.norm_bias) if config.modernbert else norm)
    if table_width != width:
        parameters.update(dense_parameters("project", f"{prefix}_project", table_width, width))
        flops += 2 * table_width * width
    inputs = "token_ids", "type_ids", "positions"
    return Block("emb", "emb", embeddings, config, inputs, HIDDEN, parameters, flops, 2 * width, width=width)


def _relative_block(config: EncoderConfig) -> Block:
    assert config.relative is not None
    prefix, rows = config.family.prefix + "encoder.", config.relative.rows
    if config.relative.kind == "bias":
        parameters = {"table": Parameter(f"{prefix}relative_attention_bias.weight", (rows, config.heads), "table")}
    else:
        parameters = {"table": Parameter(f"{prefix}rel_embeddings.weight", (rows, config.width), "table")}
        parameters.update(norm_parameters("norm", f"{prefix}LayerNorm", config.width))
    return Block("relative", None, relative_table, config, (), ("relative",), parameters, seeds=0)


def _layer_block(config: EncoderConfig, index: int) -> Block:
    family, width, inner = config.family, config.width, config.inner_width
    names = {role: family.prefix + family.block.format(index) + name for role, name in family.block_names.items()}
    parameters: dict[str, Parameter] = {}
    for role in ("query", "key", "value", "projection"):
        parameters.update(dense_parameters(role, names[role], width, width))
    parameters.update(norm_parameters("attention_norm", names["attention_norm"], width))
    parameters.update(dense_parameters("expand", names["expand"], width, inner))
    parameters.update(dense_parameters("contract", names["contract"], inner, width))
    parameters.update(norm_parameters("output_norm", names["output_norm"], width))
    # The key bias shifts all of a query's scores alike, which softmax undoes. Its gradient is exactly zero, and
    # computing it would only hand Adam rounding noise to amplify. In DeBERTa it also meets the offset's query.
    is_disentangled = config.relative is not None and config.relative.kind == "disentangled"
    for role in config.zeroed_biases if is_disentangled else ("key", *config.zeroed_biases):
        bias, zeroed = parameters[f"{role}_bias"], role in config.zeroed_biases
        parameters[f"{role}_bias"] = replace(bias, trainable=False, has_effect=False, zeroed=zeroed)
    block = Block(f"hid_{index}", "hid", encoder_layer, config, ("hidden", "segments"), HIDDEN, parameters, width=width)
    if config.relative:
        block = replace(block, function=relative_layer, inputs=("hidden", "segments", "relative"))
    flops, saved = 8 * width**2 + 4 * width * inner, 10 * width + 3 * inner
    return replace(block, flops_per_token=flops, saved_per_token=saved, attention_heads=config.heads)


def encoder_blocks(config: EncoderConfig) -> list[Block]:
    """The bare encoder, which ends with `hidden` [rows, length, width]."""
    below = [_embedding_block(config), *([_relative_block(config)] if config.relative else [])]
    layer = modernbert.layer_block if config.modernbert else _layer_block
    return partly_trained(config, below, [layer(config, index) for index in range(config.layers)])


def classifier_blocks(config: EncoderConfig, outputs: int, *, grouped: bool = False) -> list[Block]:
    """A Hugging Face sequence classifier, which ends with `logits`. If `grouped`, it also reads `groups`."""
    family, width = config.family, config.width
    *encoder, last = encoder_blocks(config)
    pooler_parameters = dense_parameters("dense", family.pooler, width, width, in_head=True)
    pool = Block("pool", "pool", pooler, config, ("hidden", "segments", "slots"), ("pooled",), pooler_parameters, width)
    if config.modernbert:
        pool = modernbert.pool_block(config)
    elif last.function is encoder_layer:
        # The last layer needs keys and values for every token, and all the rest for the first tokens alone.
        last = replace(last, flops_per_token=4.5 * width**2, saved_per_token=3 * width, attention_heads=0)
        last, pool = replace(last, inputs=pool.inputs), replace(pool, inputs=HIDDEN)
    else:
        last = replace(last, flops_per_token=6 * width**2, saved_per_token=5 * width, inputs=(*last.inputs, "slots"))
        pool = replace(pool, inputs=HIDDEN)
    head_parameters = dense_parameters("dense", family.classifier, width, outputs, in_head=True)
    head_inputs = ("pooled", "groups") if grouped else ("pooled",)
    head = Block("head", "head", classifier, config, head_inputs, ("logits",), head_parameters, outputs)
    return [*encoder, last, pool, head]

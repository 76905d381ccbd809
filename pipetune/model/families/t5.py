"""T5 (Raffel et al. 2020) and mT5: the config, the arithmetic on hidden states [rows, length, width], and the blocks.

Training and generation run the same arithmetic. A packed row has a source side and a target side, each with a length of
its own. Segment n of the target side belongs to segment n of the source side, and 0 is padding.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Tuple

import numpy as np

from pipetune.model.attention import AttentionConfig, Relative
from pipetune.model.blocks import Block, Parameter
from pipetune.model.families.config_checks import ACTIVATIONS, Json, check_numbers
from pipetune.model.ops import Array
from pipetune.model.position_buckets import position_buckets
from pipetune.model.scope import Scope, activate, flatten, unflatten
from pipetune.utilities.errors import UserError

KeysAndValues = Tuple[Array, Array]  # each [rows, length, heads x head width]

SHARED = "shared.weight"
LM_HEAD = "lm_head.weight"


@dataclass(frozen=True)
class T5Config:
    """T5's sizes and settings, read from its config.json."""

    architecture: ClassVar[str] = "T5ForConditionalGeneration"  # the class that loads a saved model
    usual_feed_forward: ClassVar[str] = "relu"
    may_scale_output: ClassVar[bool] = True

    vocabulary: int
    width: int
    heads: int
    head_width: int
    inner_width: int
    encoder_layers: int
    decoder_layers: int
    activation: str
    is_gated: bool
    dropout: float
    epsilon: float
    buckets: int
    max_distance: int
    start_id: int
    end_id: int
    scales_output: bool
    has_lm_head: bool  # or else the output layer is the word table

    @classmethod
    def from_config(cls, config: Json, name: str, dropout: float | None = None) -> T5Config:
        """Reads the config.json of a model of this family. A `dropout` replaces its rate."""
        sizes = ("vocab_size", "d_model", "num_heads", "d_kv", "d_ff", "num_layers")
        if not all(config.get(key) for key in sizes):
            raise UserError(f"The config.json of {name} must have {', '.join(sizes)}. Choose another --model.")
        optional = "num_decoder_layers", "relative_attention_num_buckets", "relative_attention_max_distance"
        check_numbers(config, name, sizes=[*sizes, *optional], fractions=["dropout_rate", "layer_norm_epsilon"])
        feed_forward = config.get("feed_forward_proj", cls.usual_feed_forward)
        activation = "gelu_new" if feed_forward == "gated-gelu" else feed_forward.replace("gated-", "")
        if activation not in ACTIVATIONS:
            raise UserError(f"The model {name} has feed_forward_proj '{feed_forward}', which is not supported.")
        says_tied = config.get("tie_word_embeddings") is not False
        scales_output = cls.may_scale_output and config.get("scale_decoder_outputs", says_tied)
        return cls(
            vocabulary=config["vocab_size"],
            width=config["d_model"],
            heads=config["num_heads"],
            head_width=config["d_kv"],
            inner_width=config["d_ff"],
            encoder_layers=config["num_layers"],
            decoder_layers=config.get("num_decoder_layers") or config["num_layers"],
            activation=ACTIVATIONS[activation],
            is_gated=feed_forward.startswith("gated-"),
            dropout=config.get("dropout_rate", 0.1) if dropout is None else dropout,
            epsilon=config.get("layer_norm_epsilon", 1e-6),
            buckets=config.get("relative_attention_num_buckets", 32),
            max_distance=config.get("relative_attention_max_distance", 128),
            start_id=config.get("decoder_start_token_id") or 0,
            end_id=config.get("eos_token_id", 1),
            scales_output=scales_output,
            has_lm_head=not scales_output,
        )


class MT5Config(T5Config):
    """mT5 is T5 with other defaults, and never scales its output."""

    architecture = "MT5ForConditionalGeneration"
    usual_feed_forward = "gated-gelu"
    may_scale_output = False


class Seeing(NamedTuple):
    """Which tokens of a row attend to which."""

    segments: Array
    key_segments: Array
    relative: Relative | None = None
    is_causal: bool = False


def buckets_of(config: T5Config, stack: str) -> np.ndarray:
    reach = config.max_distance
    return position_buckets(np.arange(-reach, reach + 1), config.buckets, reach, bidirectional=stack == "encoder")


def position_bias(scope: Scope[T5Config], stack: str, queries: Any, keys: Any) -> Array:
    """Returns the `Relative.bias` of all of a stack's layers, for rows of so many queries and keys."""
    table = scope.weight(f"{stack}_bias", "float32")
    return scope.ops.shared_bias(table, buckets_of(scope.config, stack), queries, keys)


def embed(scope: Scope[T5Config], ids: Array) -> Array:
    return scope.dropout(unflatten(scope.ops, scope.embed("word", ids, is_vocabulary=True), ids), scope.config.dropout)


def _rms_norm(scope: Scope[T5Config], role: str, x: Array) -> Array:
    return scope.ops.rms_norm(x, scope.weights[role], scope.config.epsilon)


def keys_and_values(scope: Scope[T5Config], layer: str, x: Array) -> KeysAndValues:
    ops = scope.ops
    keys, values = (unflatten(ops, scope.dense(f"{layer}_{role}", flatten(ops, x)), x) for role in "kv")
    return keys, values


def _attend(scope: Scope[T5Config], layer: str, x: Array, context: KeysAndValues, seeing: Seeing) -> Array:
    """T5 does not scale its scores."""
    ops = scope.ops
    config = scope.config
    queries = scope.dense(f"{layer}_q", flatten(ops, x))
    keys, values = (flatten(ops, array) for array in context)
    how = AttentionConfig(config.heads, 1, config.dropout, is_causal=seeing.is_causal)
    attended = scope.attend(queries, keys, values, seeing.segments, how, seeing.relative, seeing.key_segments)
    return scope.dropout(unflatten(ops, scope.dense(f"{layer}_o", attended), x), config.dropout)


def self_attention(
    scope: Scope[T5Config], x: Array, seeing: Seeing, past: KeysAndValues | None = None
) -> tuple[Array, KeysAndValues]:
    """Returns the new state, and the keys and values of the `past` positions and these."""
    normed = _rms_norm(scope, "self_norm", x)
    keys, values = keys_and_values(scope, "self", normed)
    if past is not None:
        keys = scope.ops.concatenate([past[0], keys], 1)
        values = scope.ops.concatenate([past[1], values], 1)
    return x + _attend(scope, "self", normed, (keys, values), seeing), (keys, values)


def cross_attention(scope: Scope[T5Config], x: Array, memory: KeysAndValues, seeing: Seeing) -> Array:
    return x + _attend(scope, "cross", _rms_norm(scope, "cross_norm", x), memory, seeing)


def feed_forward(scope: Scope[T5Config], x: Array) -> Array:
    ops, config = scope.ops, scope.config
    normed = flatten(ops, _rms_norm(scope, "feed_norm", x))
    if config.is_gated:
        inner = activate(ops, config.activation, scope.dense("feed_wi_0", normed)) * scope.dense("feed_wi_1", normed)
    else:
        inner = activate(ops, config.activation, scope.dense("feed_wi", normed))
    output = scope.dense("feed_wo", scope.dropout(inner, config.dropout))
    return x + scope.dropout(unflatten(ops, output, x), config.dropout)


def final_norm(scope: Scope[T5Config], x: Array) -> Array:
    return scope.dropout(_rms_norm(scope, "norm", x), scope.config.dropout)


def lm_head(scope: Scope[T5Config], x: Array) -> Array:
    """Float32 logits [rows, length, vocabulary]."""
    ops, config = scope.ops, scope.config
    normed = ops.astype(final_norm(scope, x), "float32")
    scale = config.width**-0.5 if config.scales_output else 1.0
    return unflatten(ops, scope.dense("output", flatten(ops, normed * scale)), x)


def _embeddings(scope: Scope[T5Config], source_ids: Array, target_ids: Array) -> list[Array]:
    """Returns the embeddings and the position bias of the encoder, and then those of the decoder."""
    outputs = []
    for ids, stack in ((source_ids, "encoder"), (target_ids, "decoder")):
        length = scope.ops.shape(ids)[1]
        outputs += [embed(scope, ids), position_bias(scope, stack, length, length)]
    return outputs


def encoder_layer(scope: Scope[T5Config], x: Array, bias: Array, segments: Array) -> Array:
    x, _ = self_attention(scope, x, Seeing(segments, segments, Relative(buckets_of(scope.config, "encoder"), bias)))
    return scope.ops.checkpoint(feed_forward(scope, x))


def _decoder_layer(
    scope: Scope[T5Config], x: Array, bias: Array, segments: Array, memory: Array, source_segments: Array
) -> Array:
    relative = Relative(buckets_of(scope.config, "decoder"), bias)
    x, _ = self_attention(scope, x, Seeing(segments, segments, relative, is_causal=True))
    x = cross_attention(scope, x, keys_and_values(scope, "cross", memory), Seeing(segments, source_segments))
    return scope.ops.checkpoint(feed_forward(scope, x))


def _layer_block(config: T5Config, stack: str, index: int) -> Block:
    width, joined, inner = config.width, config.heads * config.head_width, config.inner_width
    attention = {"q": (joined, width), "k": (joined, width), "v": (joined, width), "o": (width, joined)}
    expansions = {"wi_0": (inner, width), "wi_1": (inner, width)} if config.is_gated else {"wi": (inner, width)}
    sublayers = [("self", "SelfAttention", attention), ("feed", "DenseReluDense", {**expansions, "wo": (width, inner)})]
    if stack == "encoder":
        inputs = ["source", "source_bias", "source_segments"]
        block = Block(f"enc_{index}", "enc", encoder_layer, config, inputs, ["source"], width=width, side="source")
    else:
        inputs = ["target", "target_bias", "target_segments", "memory", "source_segments"]
        block = Block(f"dec_{index}", "dec", _decoder_layer, config, inputs, ["target"], width=width, side="target")
        sublayers.insert(1, ("cross", "EncDecAttention", attention))
    parameters = {}
    for number, (role, module, matrices) in enumerate(sublayers):
        prefix = f"{stack}.block.{index}.layer.{number}"
        parameters[f"{role}_norm"] = Parameter(f"{prefix}.layer_norm.weight", (width,), "norm_weight")
        for matrix, shape in matrices.items():
            parameters[f"{role}_{matrix}_weight"] = Parameter(f"{prefix}.{module}.{matrix}.weight", shape, "matrix")
    # Costs are per token of source and target together, of which a block sees about half.
    flops = sum(parameter.size for parameter in parameters.values())
    saved, heads = 4 * width * len(sublayers) + inner * (1 + len(expansions)), config.heads // 2
    return replace(
        block,
        parameters=parameters,
        flops_per_token=flops,
        saved_per_token=saved,
        attention_heads=heads,
        has_outliers=True,
    )


def t5_blocks(config: T5Config) -> list[Block]:
    """`emb` has the position-bias tables and hands the biases on as activations, so only `head` shares a weight."""
    width = config.width
    words = Parameter(SHARED, (config.vocabulary, width), "table")
    tables = {"word": words}
    for stack in ("encoder", "decoder"):
        name = f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        tables[f"{stack}_bias"] = Parameter(name, (config.buckets, config.heads), "bias")
    memory = {"norm": Parameter("encoder.final_layer_norm.weight", (width,), "norm_weight")}
    head = {
        "norm": Parameter("decoder.final_layer_norm.weight", (width,), "norm_weight", in_head=True),
        "output_weight": Parameter(LM_HEAD, words.shape, "matrix", in_head=True) if config.has_lm_head else words,
    }
    ids, embedded = ["source_ids", "target_ids"], ["source", "source_bias", "target", "target_bias"]
    return [
        Block("emb", "emb", _embeddings, config, ids, embedded, tables, 20 * width, width, width=width),
        *(_layer_block(config, "encoder", index) for index in range(config.encoder_layers)),
        Block("memory", None, final_norm, config, ["source"], ["memory"], memory, width=width),
        *(_layer_block(config, "decoder", index) for index in range(config.decoder_layers)),
        Block(
            "head",
            "head",
            lm_head,
            config,
            ["target"],
            ["logits"],
            head,
            words.size,
            config.vocabulary,
            side="target",
        ),
    ]

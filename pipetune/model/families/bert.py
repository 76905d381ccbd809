"""BERT (Devlin et al. 2019): its names, its layer and its pooler. Most other families build on these."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Sequence

from pipetune.model.attention import AttentionConfig
from pipetune.model.blocks import Block, Parameter, dense_parameters, norm_parameters
from pipetune.model.families.base import HIDDEN, EncoderConfig, Family
from pipetune.model.families.embeddings import embedding_block
from pipetune.model.ops import Array
from pipetune.model.scope import Scope, activate, flatten, unflatten

BERT = Family(
    architecture="BertForSequenceClassification",
    prefix="bert.",
    block="encoder.layer.{}.",
    block_names={
        "query": "attention.self.query",
        "key": "attention.self.key",
        "value": "attention.self.value",
        "projection": "attention.output.dense",
        "attention_norm": "attention.output.LayerNorm",
        "expand": "intermediate.dense",
        "contract": "output.dense",
        "output_norm": "output.LayerNorm",
    },
    pooler="bert.pooler.dense",
    classifier="classifier",
    config_keys={
        "vocabulary": "vocab_size",
        "width": "hidden_size",
        "layers": "num_hidden_layers",
        "heads": "num_attention_heads",
        "inner_width": "intermediate_size",
        "activation": "hidden_act",
        "hidden_dropout": "hidden_dropout_prob",
        "attention_dropout": "attention_probs_dropout_prob",
        "head_dropout": "classifier_dropout",
        "positions": "max_position_embeddings",
        "token_types": "type_vocab_size",
        "epsilon": "layer_norm_eps",
        "padding_id": "pad_token_id",
    },
    defaults={
        "activation": "gelu",
        "hidden_dropout": 0.1,
        "attention_dropout": 0.1,
        "positions": 512,
        "token_types": 2,
        "epsilon": 1e-12,
        "padding_id": 0,
    },
)


@dataclass(frozen=True)
class BertConfig(EncoderConfig):
    """An encoder with BERT's blocks."""

    family = BERT
    # The key bias shifts all of a query's scores alike, which softmax undoes. Its gradient is exactly zero, and
    # computing it would only hand Adam rounding noise to amplify.
    biases_without_effect: ClassVar[tuple[str, ...]] = ("key",)

    def embedding_blocks(self) -> list[Block]:
        return [embedding_block(self, self.width)]

    def layer_block(self, index: int) -> Block:
        width = self.width
        inner = self.inner_width
        names = self.family.layer_modules(index)
        parameters: dict[str, Parameter] = {}
        for role in ("query", "key", "value", "projection"):
            parameters.update(dense_parameters(role, names[role], width, width))
        parameters.update(norm_parameters("attention_norm", names["attention_norm"], width))
        parameters.update(dense_parameters("expand", names["expand"], width, inner))
        parameters.update(dense_parameters("contract", names["contract"], inner, width))
        parameters.update(norm_parameters("output_norm", names["output_norm"], width))
        for role in (*self.biases_without_effect, *self.zeroed_biases):
            bias = replace(parameters[f"{role}_bias"], trainable=False, has_effect=False)
            parameters[f"{role}_bias"] = replace(bias, zeroed=role in self.zeroed_biases)
        block = Block(f"hid_{index}", "hid", encoder_layer, self, ("hidden", "segments"), HIDDEN, parameters)
        flops = 8 * width**2 + 4 * width * inner
        saved = 10 * width + 3 * inner
        return replace(
            block,
            flops_per_token=flops,
            saved_per_token=saved,
            attention_heads=self.heads,
            attends_in_chunks=True,
            width=width,
        )

    def with_pooler(self, encoder: Sequence[Block]) -> list[Block]:
        parameters = dense_parameters("dense", self.family.pooler, self.width, self.width, in_head=True)
        pool = Block("pool", "pool", pooler, self, HIDDEN, ("pooled",), parameters, self.width)
        return [*encoder[:-1], self.for_first_tokens(encoder[-1]), pool]

    def for_first_tokens(self, layer: Block) -> Block:
        """Returns a classifier's last layer. It needs keys and values for every token, and the rest for the first."""
        layer = replace(layer, inputs=(*layer.inputs, "slots"), attention_heads=0)
        return replace(layer, flops_per_token=4.5 * self.width**2, saved_per_token=3 * self.width)


def encoder_layer(scope: Scope[EncoderConfig], hidden: Array, segments: Array, slots: Array | None = None) -> Array:
    """Given `slots`, it computes only those positions, and returns [rows, slots, width]."""
    ops, config = scope.ops, scope.config
    context = flatten(ops, hidden)
    x = context if slots is None else ops.at_slots(context, segments, slots)
    query_segments = segments if slots is None else ops.segments_at_slots(segments, slots)

    queries = scope.dense("query", x)
    keys = scope.dense("key", context)
    values = scope.dense("value", context)
    how = AttentionConfig(config.heads, (config.width // config.heads) ** -0.5, config.attention_dropout)
    attended = scope.attend(queries, keys, values, query_segments, how, key_segments=segments)
    return ops.checkpoint(unflatten(ops, after_attention(scope, x, attended), query_segments))


def after_attention(scope: Scope[Any], x: Array, attended: Array) -> Array:
    """The rest of the layer, from its input `x` and the result of attention, both [tokens, width]."""
    ops, config = scope.ops, scope.config
    attended = scope.dense("projection", attended)
    attended = scope.dropout(attended, config.hidden_dropout if config.family.dropout_after_attention else 0)
    x = scope.layer_norm("attention_norm", x + attended, config.epsilon)

    inner = activate(ops, config.activation, scope.dense("expand", x))
    fed_forward = scope.dropout(scope.dense("contract", inner), config.hidden_dropout)
    return scope.layer_norm("output_norm", x + fed_forward, config.epsilon)


def pooler(scope: Scope[EncoderConfig], hidden: Array) -> Array:
    """`hidden` has only the first tokens, [rows, slots, width]."""
    ops, config = scope.ops, scope.config
    x = scope.dropout(flatten(ops, hidden), config.pooler_dropout)
    return unflatten(ops, activate(ops, config.pooler_activation, scope.dense("dense", x)), hidden)

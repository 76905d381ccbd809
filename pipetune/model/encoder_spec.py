"""An encoder's sizes, read from its Hugging Face config, and the blocks that follow from them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Mapping

from pipetune.model.blueprint import BlockSpec, Parameter, dense, layer_norm
from pipetune.model.families import FAMILIES, Family
from pipetune.utilities.errors import UserError

# Hugging Face's names for activations, and ours.
ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


@dataclass(frozen=True)
class EncoderSpec:
    model_type: str
    vocabulary: int
    width: int
    blocks: int
    heads: int
    inner_width: int
    activation: str
    hidden_dropout: float
    attention_dropout: float
    head_dropout: float
    positions: int
    token_types: int  # 0: the family has no such table
    epsilon: float
    padding_id: int
    zeroed_biases: tuple[str, ...] = ()  # roles

    @classmethod
    def from_config(cls, config: Mapping[str, Any], name: str, dropout: float | None = None) -> EncoderSpec:
        model_type = config.get("model_type")
        if model_type not in FAMILIES:
            raise UserError(
                f"The model {name} is of type '{model_type}', which this task does not support. "
                f"Choose a --model of type {', '.join(FAMILIES)}; a T5 needs --task text_to_text."
            )
        family = FAMILIES[model_type]
        found = {ours: config[key] for ours, key in family.config_keys.items() if config.get(key) is not None}
        settings = {**family.defaults, **found}
        settings.setdefault("head_dropout", settings["hidden_dropout"])
        if dropout is not None:
            settings.update(hidden_dropout=dropout, attention_dropout=dropout, head_dropout=dropout)
        missing = [key for ours, key in family.config_keys.items() if ours not in settings]
        if missing:
            raise UserError(f"The config.json of {name} lacks {', '.join(missing)}. Add it, or choose another --model.")
        if settings["activation"] not in ACTIVATIONS:
            raise UserError(
                f"The model {name} has the activation '{settings['activation']}' ({family.config_keys['activation']}). "
                f"Supported are {', '.join(ACTIVATIONS)}."
            )
        if (config.get("position_embedding_type") or "absolute") != "absolute" or config.get("is_decoder"):
            raise UserError(f"The model {name} is not a plain encoder with absolute positions. Choose another --model.")
        if settings["width"] % settings["heads"]:
            raise UserError(
                f"{family.config_keys['width']} ({settings['width']}) must be a multiple of "
                f"{family.config_keys['heads']} ({settings['heads']}) in the config of {name}."
            )
        return cls(model_type=model_type, **{**settings, "activation": ACTIVATIONS[settings["activation"]]})

    @property
    def family(self) -> Family:
        return FAMILIES[self.model_type]

    @property
    def first_position(self) -> int:
        return self.padding_id + 1 if self.family.positions_follow_padding_id else 0

    @property
    def max_length(self) -> int:
        return self.positions - self.first_position


def embedding_block(spec: EncoderSpec) -> BlockSpec:
    prefix = spec.family.prefix + "embeddings."
    rows = {"word": spec.vocabulary, "position": spec.positions, "token_type": spec.token_types}
    tables = {
        role: Parameter(f"{prefix}{role}_embeddings.weight", (count, spec.width), "table")
        for role, count in rows.items()
        if count
    }
    parameters = {**tables, **layer_norm("norm", prefix + "LayerNorm", spec.width)}
    return BlockSpec("emb", "emb", parameters, 50 * spec.width, 2 * spec.width, width=spec.width)


def encoder_block(spec: EncoderSpec, index: int, *, first_tokens_only: bool = False) -> BlockSpec:
    family, width, inner = spec.family, spec.width, spec.inner_width
    names = {role: family.prefix + family.block.format(index) + name for role, name in family.block_names.items()}
    parameters: dict[str, Parameter] = {}
    for role in ("query", "key", "value", "projection"):
        parameters.update(dense(role, names[role], width, width))
    parameters.update(layer_norm("attention_norm", names["attention_norm"], width))
    parameters.update(dense("expand", names["expand"], width, inner))
    parameters.update(dense("contract", names["contract"], inner, width))
    parameters.update(layer_norm("output_norm", names["output_norm"], width))
    # The key bias shifts all of a query's scores alike, which softmax undoes. Its gradient is exactly zero, and
    # computing it would only hand Adam rounding noise to amplify.
    parameters["key_bias"] = replace(parameters["key_bias"], trainable=False)
    for role in spec.zeroed_biases:
        parameters[f"{role}_bias"] = replace(parameters[f"{role}_bias"], trainable=False, zeroed=True)
    block = BlockSpec(f"hid_{index}", "hid", parameters, width=width, is_gelu_encoder=spec.activation == "gelu")
    if first_tokens_only:
        return replace(block, flops_per_token=4.5 * width**2, saved_per_token=3 * width)
    flops = 8 * width**2 + 4 * width * inner
    return replace(block, flops_per_token=flops, saved_per_token=10 * width + 3 * inner, attention_heads=spec.heads)


def classifier_blocks(spec: EncoderSpec, outputs: int) -> list[BlockSpec]:
    """The blocks of a Hugging Face sequence classifier, in order."""
    family = spec.family
    return [
        embedding_block(spec),
        *(encoder_block(spec, index, first_tokens_only=index == spec.blocks - 1) for index in range(spec.blocks)),
        BlockSpec("pool", "pool", dense("dense", family.pooler, spec.width, spec.width, in_head=True), spec.width),
        BlockSpec("head", "head", dense("dense", family.classifier, spec.width, outputs, in_head=True), outputs),
    ]

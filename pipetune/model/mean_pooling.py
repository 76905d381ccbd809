"""A head that reads the mean of a text's tokens, as sentence encoders were pretrained to be read.

Hugging Face's classifiers read the first token. So that they load such a model all the same, it is saved with one more
encoder layer, which attends to all tokens alike and so puts their mean into the first. `mean_pooler` is what that layer
and the saved model's pooler compute. The weights of both are constants.
"""

from __future__ import annotations

from typing import Iterator

import numpy as np

from pipetune.model.attention import first_tokens, mean_weights
from pipetune.model.blocks import Block
from pipetune.model.encoder import classifier_blocks, encoder_blocks
from pipetune.model.families import read_encoder_config
from pipetune.model.families.base import EncoderConfig
from pipetune.model.ops import Array
from pipetune.model.scope import Scope, activate, flatten, unflatten
from pipetune.model.weights import SafetensorsStore, comparable_name
from pipetune.utilities.model_source import SETTINGS_KEY, ModelSource

# The layer's residual connection adds the first token, which the mean outweighs by the square of this. A larger gain
# could overflow in float16.
_GAIN = 8
_POOLER_GAIN = 0.25  # tanh is nearly straight over normalised values times this


def was_pretrained_with_mean(source: ModelSource) -> bool:
    """Returns whether the model's sentence-transformers files say that it was pretrained with mean pooling."""
    pooling = source.minor_json("1_Pooling/config.json")
    return bool(pooling.get("pooling_mode_mean_tokens") or pooling.get("pooling_mode") == "mean")


def _pooler_bias(config: EncoderConfig) -> float:
    """ReLU and GELU would drop the negative half."""
    return 0.0 if config.pooler_activation == "tanh" else 1.0


def mean_pooler(scope: Scope[EncoderConfig], hidden: Array, segments: Array, slots: Array) -> Array:
    """[rows, length, width] -> [rows, slots, width]"""
    ops, config = scope.ops, scope.config
    token_weights = mean_weights(ops, segments, slots) + first_tokens(ops, segments, slots) / _GAIN**2
    x = flatten(ops, ops.matmul(token_weights, ops.astype(hidden, "float32")))
    x = x - ops.mean(x, -1, keepdims=True)
    x = x * ops.rsqrt(ops.mean(ops.square(x), -1, keepdims=True) + config.epsilon / _GAIN**4)
    pooled = activate(ops, config.pooler_activation, x * _POOLER_GAIN + _pooler_bias(config))
    return unflatten(ops, ops.astype(pooled, scope.dtype), slots)


def mean_classifier_blocks(config: EncoderConfig, outputs: int, *, grouped: bool = False) -> list[Block]:
    """Returns the blocks of a classifier with mean pooling, under the same names as `classifier_blocks` gives."""
    head = classifier_blocks(config, outputs, grouped=grouped)[-1]
    pool = Block("pool", "pool", mean_pooler, config, ("hidden", "segments", "slots"), ("pooled",), width=config.width)
    return [*encoder_blocks(config), pool, head]


def exported_constants(longer: EncoderConfig) -> Iterator[tuple[str, np.ndarray]]:
    """The last layer and the pooler of the saved model. `longer` is its config, with the layer that is added."""
    *_, layer, pooler, _ = classifier_blocks(longer, 1)
    identity = np.eye(longer.width, dtype=np.float32)
    for role, parameter in layer.parameters.items():
        if role in ("value_weight", "projection_weight"):
            yield parameter.name, identity * _GAIN
        else:
            yield parameter.name, np.full(parameter.shape, parameter.kind == "norm_weight", np.float32)
    yield pooler.parameters["dense_weight"].name, identity * _POOLER_GAIN
    yield pooler.parameters["dense_bias"].name, np.full(longer.width, _pooler_bias(longer), np.float32)


def added_tensors(source: ModelSource) -> list[str]:
    """The names of those constants, if this is such a saved model and no other trainer has changed them."""
    config = source.config() if source.find("config.json") else {}
    if (config.get(SETTINGS_KEY) or {}).get("pooling") != "mean":
        return []
    store = SafetensorsStore(source.name, source.weight_files())
    constants = dict(exported_constants(read_encoder_config(config, source.name)))
    for name, value in constants.items():
        if comparable_name(name) not in store.shapes or not np.array_equal(store.read(name), value):
            return []
    return list(constants)


def layer_count(config: EncoderConfig, change: int) -> dict[str, int]:
    """The entry of config.json for so many more layers."""
    return {config.family.config_keys["layers"]: config.layers + change}

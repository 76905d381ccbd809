"""Wires the blocks of a sequence classifier into a Keras functional model."""

from __future__ import annotations

from typing import Mapping, Sequence

import keras

from pipetune.model.block import BlockFactory, model_inputs
from pipetune.model.blueprint import BlockSpec
from pipetune.model.encoder_layers import Embeddings, EncoderBlock, Head, Pooler
from pipetune.model.encoder_spec import EncoderSpec


def build_classifier(
    spec: EncoderSpec,
    blocks: Sequence[BlockSpec],
    factory: BlockFactory,
    input_shapes: Mapping[str, Sequence[int | None]],
) -> keras.Model:
    embedding, *encoder, last, pooler, head = blocks
    inputs = model_inputs(input_shapes)
    segments = inputs["segments"]

    tokens = [inputs["token_ids"], inputs["type_ids"], inputs["positions"]]
    hidden, seed = factory.make(Embeddings, embedding, spec)([*tokens, inputs["seed"]])
    for block in encoder:
        hidden, seed = factory.make(EncoderBlock, block, spec)([hidden, segments, seed])
    first_tokens, seed = factory.make(EncoderBlock, last, spec)([hidden, segments, seed, inputs["slots"]])
    pooled, seed = factory.make(Pooler, pooler, spec)([first_tokens, seed])
    groups = [inputs["groups"]] if "groups" in inputs else []
    logits = factory.make(Head, head, spec)([pooled, seed, *groups])

    return keras.Model(inputs, logits, name=spec.model_type.replace("-", "_"))

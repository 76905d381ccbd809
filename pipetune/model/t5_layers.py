"""T5's blocks over packed rows, and their functional model.

A row has a source side and a target side, each with a length of its own. Segment n of the target side belongs to
segment n of the source side, and 0 is padding.
"""

from __future__ import annotations

import itertools
from typing import Mapping, Sequence

import keras
import tensorflow as tf

from pipetune.model.block import Block, BlockFactory, dimensions, in_rows, mask_scores, model_inputs, same_segment
from pipetune.model.blueprint import BlockSpec
from pipetune.model.t5_math import T5Math, position_bias
from pipetune.model.t5_spec import T5Spec


class T5Block(Block):
    settings: T5Spec

    def math(self, seed: tf.Tensor, training: bool | None) -> T5Math:
        sites = itertools.count()
        return T5Math(
            self.settings,
            self.weight,
            self.dense,
            self.kernels,
            lambda x: self.dropout(x, self.settings.dropout, seed, next(sites), training),
        )


class T5Embeddings(T5Block):
    """Both sides' embeddings, and both stacks' position biases."""

    def call(self, inputs: Sequence[tf.Tensor], training: bool | None = None) -> list[tf.Tensor]:
        *sides, seed = inputs
        math, outputs = self.math(seed, training), []
        for ids, stack in zip(sides, ("encoder", "decoder")):
            positions, table = tf.range(dimensions(ids)[1]), self.weight(f"{stack}_bias", "float32")
            outputs += [
                math.dropout(in_rows(self.lookup("word", ids, is_vocabulary=True), ids)),
                position_bias(self.settings, table, positions, positions, looks_ahead=stack == "encoder"),
            ]
        return [*outputs, self.next_seed(seed)]


class T5EncoderBlock(T5Block):
    def call(self, inputs: Sequence[tf.Tensor], training: bool | None = None) -> list[tf.Tensor]:
        x, bias, segments, seed = inputs
        math = self.math(seed, training)
        x, _ = math.self_attention(x, bias + mask_scores(same_segment(segments, segments)))
        return [self.kernels.block_border(math.feed_forward(x)), self.next_seed(seed)]


class T5Memory(T5Block):
    """What the decoder reads of the source."""

    def call(self, inputs: Sequence[tf.Tensor], training: bool | None = None) -> list[tf.Tensor]:
        x, seed = inputs
        math = self.math(seed, training)
        return [math.dropout(math.norm("norm", x)), self.next_seed(seed)]


class T5DecoderBlock(T5Block):
    def call(self, inputs: Sequence[tf.Tensor], training: bool | None = None) -> list[tf.Tensor]:
        x, bias, segments, memory, source_segments, seed = inputs
        math, positions = self.math(seed, training), tf.range(dimensions(segments)[1])
        visible = same_segment(segments, segments) & (positions[None] <= positions[:, None])
        x, _ = math.self_attention(x, bias + mask_scores(visible))
        source_mask = mask_scores(same_segment(segments, source_segments))
        x = math.cross_attention(x, math.keys_and_values("cross", memory), source_mask)
        return [self.kernels.block_border(math.feed_forward(x)), self.next_seed(seed)]


class T5Head(T5Block):
    """Float32 logits [rows, target length, vocabulary]."""

    def call(self, inputs: Sequence[tf.Tensor], training: bool | None = None) -> tf.Tensor:
        x, seed = inputs
        return self.math(seed, training).logits(x)


def build_t5(
    spec: T5Spec, blocks: Sequence[BlockSpec], factory: BlockFactory, input_shapes: Mapping[str, Sequence[int | None]]
) -> keras.Model:
    embedding, *stacks, head = blocks
    inputs = model_inputs(input_shapes)
    sources, targets = inputs["source_segments"], inputs["target_segments"]

    embedded = factory.make(T5Embeddings, embedding, spec)([inputs["source_ids"], inputs["target_ids"], inputs["seed"]])
    source, source_bias, target, target_bias, seed = embedded
    for block in stacks:
        if block.kind == "enc":
            source, seed = factory.make(T5EncoderBlock, block, spec)([source, source_bias, sources, seed])
        elif block.kind is None:
            source, seed = factory.make(T5Memory, block, spec)([source, seed])
        else:
            target, seed = factory.make(T5DecoderBlock, block, spec)(
                [target, target_bias, targets, source, sources, seed]
            )
    logits = factory.make(T5Head, head, spec)([target, seed])

    return keras.Model(inputs, logits, name="t5")

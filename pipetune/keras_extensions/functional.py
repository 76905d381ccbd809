"""A list of blocks as a Keras functional model, with one thin layer for each. It works under Keras 2.6 and Keras 3."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

import keras
import tensorflow as tf

from pipetune.keras_extensions.graphs import cached_graph
from pipetune.model.blocks import DTYPES, Block, run_blocks
from pipetune.model.ops import Ops


class BlockLayer(keras.layers.Layer):
    """Holds a block's weights, and calls its function. It takes a list of what the block reads."""

    def __init__(self, block: Block, ops: Ops, precision: str, variables: dict[str, Any]) -> None:
        """Adds its weights to `variables`, by Hugging Face's names, unless an earlier block shares them."""
        weight_dtype, self.arithmetic_dtype = DTYPES[precision]
        super().__init__(name=block.name, dtype=weight_dtype, autocast=False)
        self.block, self.ops = block, ops
        for role, parameter in block.parameters.items():
            if parameter.name not in variables:
                settings = {"shape": parameter.shape, "initializer": "zeros", "trainable": parameter.trainable}
                variables[parameter.name] = self.add_weight(name=f"{block.name}_{role}", **settings)
            setattr(self, f"_{role}", variables[parameter.name])  # which makes Keras track it
        self.built = True

    def compute_output_spec(self, inputs: Sequence[Any], training: bool | None = None) -> list[Any]:
        """Keras 3 would trace every layer to learn the shapes of its outputs. Equal blocks share one trace."""
        weights = tuple((role, parameter.shape) for role, parameter in self.block.parameters.items())
        shapes = tuple((tensor.shape, tensor.dtype) for tensor in inputs)
        key = self.block.function, self.block.config, weights, shapes, self.arithmetic_dtype
        trace = super().compute_output_spec
        outputs = cached_graph(key, lambda: [(tensor.shape, tensor.dtype) for tensor in trace(inputs)])
        return [keras.KerasTensor(shape, dtype) for shape, dtype in outputs]

    def call(self, inputs: Sequence[tf.Tensor], training: bool | None = None) -> list[tf.Tensor]:
        used = [role for role, parameter in self.block.parameters.items() if parameter.has_effect]
        weights = {role: tf.convert_to_tensor(getattr(self, f"_{role}")) for role in used}
        return self.block.apply(self.ops, weights, inputs, self.arithmetic_dtype, bool(training))


def build_model(
    blocks: Sequence[Block], ops: Ops, precision: str, shapes: Mapping[str, Any]
) -> tuple[keras.Model, dict[str, Any]]:
    """Returns the model for inputs of `shapes`, and its variables by Hugging Face's names. They start as zeros."""
    variables: dict[str, Any] = {}

    def call_layer(block: Block, arrays: list[Any]) -> Sequence[Any]:
        return BlockLayer(block, ops, precision, variables)(arrays)

    shapes = {**shapes, "seed": (None, 2)}  # Keras 2 refuses inputs whose fixed first dimensions differ
    inputs = {name: keras.Input(batch_shape=shape, dtype="int32", name=name) for name, shape in shapes.items()}
    arrays = run_blocks(blocks, inputs, call_layer)
    outputs = [arrays[name] for name in blocks[-1].outputs]
    return keras.Model(inputs, outputs if len(outputs) > 1 else outputs[0], name="pipetune"), variables

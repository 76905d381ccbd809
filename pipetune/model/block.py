"""The base of every layer, and the factory that gives layers their weights, precision and kernels.

Layers use plain `tf` operations and cast by hand, so they behave alike under Keras 2.6 and Keras 3.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field
from typing import Any, Callable, ContextManager, Hashable, Mapping, Sequence, TypeVar

import keras
import tensorflow as tf

from pipetune.model.blueprint import BlockSpec
from pipetune.model.kernels import Kernels

# precision -> (weights, computation)
DTYPES = {
    "float32": ("float32", "float32"),
    "float16": ("float16", "float16"),
    "mixed_float16": ("float32", "float16"),
    "mixed_bfloat16": ("float32", "bfloat16"),
}

SEEDS_PER_BLOCK = 8
_MASKED_SCORE = -1e9  # scores are float32 in every precision


class Block(keras.layers.Layer):
    """One named block. Hidden states are [rows, length, width] between blocks and [tokens, width] inside them.

    The dropout seed, int32 [1, 2], travels with the hidden state, and each block hands on the next block's seed.
    Blocks with equal `settings` therefore compute the same function of their weights and inputs.
    """

    def __init__(self, factory: BlockFactory, spec: BlockSpec, settings: Any) -> None:
        weight_dtype, self.math_dtype = DTYPES[factory.precision]
        super().__init__(name=spec.name, dtype=weight_dtype, autocast=False)
        self.settings = settings
        self.kernels = factory.kernels
        self.spec = spec
        for role, parameter in spec.parameters.items():
            if parameter.name not in factory.variables:
                factory.variables[parameter.name] = self.add_weight(
                    name=f"{spec.name}_{role}",
                    shape=parameter.shape,
                    initializer="zeros",
                    trainable=parameter.trainable,
                )
            setattr(self, f"_{role}", factory.variables[parameter.name])
        self.built = True

    @property
    def program_key(self) -> tuple[Any, ...]:
        tensors = tuple((role, p.shape, p.trainable) for role, p in self.spec.parameters.items())
        return type(self), self.settings, tensors, self.dtype, self.math_dtype

    def weight(self, role: str, dtype: str | None = None) -> tf.Tensor:
        return tf.cast(tf.convert_to_tensor(getattr(self, f"_{role}")), dtype or self.math_dtype)

    def lookup(self, role: str, ids: tf.Tensor, *, is_vocabulary: bool = False) -> tf.Tensor:
        """[tokens, width]. The rows are cast, not the table, which keeps the gradient sparse."""
        table = self.weight(role, self.dtype)
        return tf.cast(self.kernels.lookup(table, tf.reshape(ids, [-1]), is_vocabulary=is_vocabulary), self.math_dtype)

    def dense(self, role: str, x: tf.Tensor) -> tf.Tensor:
        """x is [tokens, inputs]; the result has its dtype."""
        matrix = self.weight(f"{role}_weight", x.dtype)
        bias = self.spec.parameters.get(f"{role}_bias")
        if bias is None or not bias.trainable:  # a frozen bias is zero or has no effect
            return self.kernels.shared(_product, x, matrix)
        return self.kernels.shared(_affine, x, matrix, self.weight(f"{role}_bias", x.dtype))

    def norm(self, role: str, x: tf.Tensor, epsilon: float) -> tf.Tensor:
        gain, bias = self.weight(f"{role}_weight", self.dtype), self.weight(f"{role}_bias", self.dtype)
        return self.kernels.layer_norm(x, gain, bias, epsilon)

    def dropout(self, x: tf.Tensor, rate: float, seed: tf.Tensor, site: int, training: bool | None) -> tf.Tensor:
        if not training or rate == 0:
            return x
        return self.kernels.dropout(x, rate, seed[0] + tf.constant([0, site]))

    @staticmethod
    def next_seed(seed: tf.Tensor) -> tf.Tensor:
        return seed + tf.constant([[0, SEEDS_PER_BLOCK]])


def _product(x: tf.Tensor, matrix: tf.Tensor) -> tf.Tensor:
    return tf.matmul(x, matrix, transpose_b=True)


def _affine(x: tf.Tensor, matrix: tf.Tensor, bias: tf.Tensor) -> tf.Tensor:
    return tf.nn.bias_add(_product(x, matrix), bias)


def dimensions(x: tf.Tensor) -> list[Any]:
    """The shape of x, with Python numbers where they are known, so that static shapes stay static."""
    known = x.shape.as_list()
    return [tf.shape(x)[axis] if size is None else size for axis, size in enumerate(known)]


def flat(x: tf.Tensor) -> tf.Tensor:
    """[rows, length, width] -> [tokens, width]"""
    return tf.reshape(x, [-1, x.shape[-1]])


def in_rows(x: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """[tokens, width] -> [rows, length, width], with the rows and length of `like`."""
    return tf.reshape(x, [*dimensions(like)[:2], x.shape[-1]])


def split_heads(x: tf.Tensor, like: tf.Tensor, heads: int) -> tf.Tensor:
    """[tokens, width] -> [rows, heads, length, width / heads]"""
    return tf.transpose(tf.reshape(x, [*dimensions(like)[:2], heads, x.shape[-1] // heads]), [0, 2, 1, 3])


def merge_heads(x: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tf.transpose(x, [0, 2, 1, 3]), [-1, x.shape[1] * x.shape[3]])


def mask_scores(allowed: tf.Tensor) -> tf.Tensor:
    """bool [rows, queries, keys] -> what to add to scores [rows, heads, queries, keys]"""
    return tf.cast(tf.logical_not(allowed), tf.float32)[:, None] * _MASKED_SCORE


def same_segment(query_segments: tf.Tensor, key_segments: tf.Tensor) -> tf.Tensor:
    """Padding is segment 0 and attends to itself, so that no row of scores is wholly masked."""
    return tf.equal(query_segments[:, :, None], key_segments[:, None, :])


_BlockType = TypeVar("_BlockType", bound=Block)


@dataclass
class BlockFactory:
    """How a back end wants a model made. `variables` collects the weights under their Hugging Face names."""

    precision: str = "float32"
    kernels: Kernels = field(default_factory=Kernels)
    placement: Callable[[str], ContextManager[Any]] = lambda block_name: contextlib.nullcontext()
    variables: dict[str, Any] = field(default_factory=dict)

    def make(self, block_type: type[_BlockType], spec: BlockSpec, settings: Hashable) -> _BlockType:
        with self.placement(spec.name):
            return block_type(self, spec, settings)


def model_inputs(shapes: Mapping[str, Sequence[int | None]]) -> dict[str, Any]:
    return {name: keras.Input(batch_shape=tuple(shape), dtype="int32", name=name) for name, shape in shapes.items()}

"""The IPU's own dropout, layer norm, GELU and lookups, and its outlining and recomputation checkpoints."""

from __future__ import annotations

from typing import Callable

import tensorflow as tf
from tensorflow.compiler.plugin.poplar.ops import gen_popnn_ops
from tensorflow.python import ipu

from pipetune.backends.ipu import rules
from pipetune.backends.plan import Plan
from pipetune.model.kernels import Kernels
from pipetune.options.training import Options


class IpuKernels(Kernels):
    def __init__(self, plan: Plan, options: Options) -> None:
        self._options = options
        self._replaces = options.replace_layers
        self._marks_checkpoints = plan.recomputation and len(plan.stages) > 1

    def dropout(self, x: tf.Tensor, rate: float, seed: tf.Tensor) -> tf.Tensor:
        if self._replaces:
            return ipu.rand_ops.dropout(x, rate=rate, seed=seed)
        return tf.nn.dropout(x, rate)  # the portable form needs 16-bit integers, which the SDK does not document

    def layer_norm(self, x: tf.Tensor, gain: tf.Tensor, bias: tf.Tensor, epsilon: float) -> tf.Tensor:
        if not self._replaces:
            return super().layer_norm(x, gain, bias, epsilon)
        # The operation behind the add-ons' LayerNormalization. A layer norm keeps no statistics between calls, so
        # the training form also serves inference.
        normalised, _, _ = gen_popnn_ops.popnn_group_norm_training(
            inputs=tf.cast(x, tf.float32),
            gamma=tf.cast(gain, tf.float32),
            beta=tf.cast(bias, tf.float32),
            data_format="NCHW",
            epsilon=epsilon,
            num_groups=1,
        )
        return tf.cast(normalised, x.dtype)

    def activation(self, name: str, x: tf.Tensor) -> tf.Tensor:
        if self._replaces and name in ("gelu", "gelu_tanh"):
            return ipu.nn_ops.gelu(x, approximate=name == "gelu_tanh")
        return super().activation(name, x)

    def lookup(self, table: tf.Tensor, ids: tf.Tensor, *, is_vocabulary: bool = False) -> tf.Tensor:
        if not self._replaces:
            return super().lookup(table, ids)
        factor = rules.serialization_factor(self._options, table.shape[0]) if is_vocabulary else 1
        return ipu.embedding_ops.embedding_lookup(table, ids, serialization_factor=factor)

    def shared(self, function: Callable[..., tf.Tensor], *tensors: tf.Tensor) -> tf.Tensor:
        return (ipu.outlined_function(function) if self._options.use_outlining else function)(*tensors)

    def block_border(self, hidden: tf.Tensor) -> tf.Tensor:
        return ipu.pipelining_ops.recomputation_checkpoint(hidden) if self._marks_checkpoints else hidden

"""`ops` for the IPU."""

from __future__ import annotations

import tensorflow as tf
from tensorflow.compiler.plugin.poplar.ops import gen_popnn_ops
from tensorflow.python import ipu

from pipetune.backends.ipu import rules
from pipetune.backends.plan import Plan
from pipetune.keras_extensions.tensorflow_ops import TensorFlowOps
from pipetune.options.training import Options


class IpuOps(TensorFlowOps):
    """The IPU's own dropout, layer norm, GELU and lookups, and its outlining and recomputation checkpoints."""

    def __init__(self, plan: Plan, options: Options) -> None:
        self._options = options
        self._replaces = options.replace_layers
        self._marks_checkpoints = plan.recomputation and len(plan.stages) > 1

    def dropout(self, x: tf.Tensor, rate: float, seed: tf.Tensor) -> tf.Tensor:
        if self._replaces:
            return ipu.rand_ops.dropout(x, rate=rate, seed=seed)
        return tf.nn.dropout(x, rate)  # the portable form needs 16-bit integers, which the SDK does not document

    def layer_norm(self, x: tf.Tensor, weight: tf.Tensor, bias: tf.Tensor, epsilon: float) -> tf.Tensor:
        if not self._replaces:
            return super().layer_norm(x, weight, bias, epsilon)
        # The operation behind the add-ons' LayerNormalization. A layer norm keeps no statistics between calls, so
        # the training form also serves inference.
        normalised, _, _ = gen_popnn_ops.popnn_group_norm_training(
            inputs=tf.cast(x, tf.float32),
            gamma=tf.cast(weight, tf.float32),
            beta=tf.cast(bias, tf.float32),
            data_format="NCHW",
            epsilon=epsilon,
            num_groups=1,
        )
        return tf.cast(normalised, x.dtype)

    def gelu(self, x: tf.Tensor, approximate: bool = False) -> tf.Tensor:
        return ipu.nn_ops.gelu(x, approximate=approximate) if self._replaces else super().gelu(x, approximate)

    def embed(self, table: tf.Tensor, ids: tf.Tensor, is_vocabulary: bool = False) -> tf.Tensor:
        if not self._replaces:
            return super().embed(table, ids)
        factor = rules.serialization_factor(self._options, table.shape[0]) if is_vocabulary else 1
        return ipu.embedding_ops.embedding_lookup(table, ids, serialization_factor=factor)

    def linear(self, x: tf.Tensor, matrix: tf.Tensor, bias: tf.Tensor | None = None) -> tf.Tensor:
        """Every block repeats this, and outlining keeps one copy of its code."""
        linear = ipu.outlined_function(super().linear) if self._options.use_outlining else super().linear
        return linear(x, matrix) if bias is None else linear(x, matrix, bias)

    def checkpoint(self, x: tf.Tensor) -> tf.Tensor:
        return ipu.pipelining_ops.recomputation_checkpoint(x) if self._marks_checkpoints else x

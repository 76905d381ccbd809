"""Sums gradients over micro-batches, replicas and the stages that share a weight."""

from __future__ import annotations

from typing import Any, Sequence

import tensorflow as tf

from pipetune.backends.host.devices import on_device


class GradientSum:
    """The sum on one stage of one replica. A table's gradient stays a list of rows until the update."""

    def __init__(self) -> None:
        self.dense: dict[str, tf.Tensor] = {}
        self.sparse: dict[str, list[tuple[tf.Tensor, tf.Tensor]]] = {}

    def add(self, names: Sequence[str], gradients: Sequence[Any]) -> None:
        for name, gradient in zip(names, gradients):
            if isinstance(gradient, tuple):
                self.sparse.setdefault(name, []).append(gradient)
            elif name in self.dense:
                self.dense[name] = tf.raw_ops.AddV2(x=self.dense[name], y=gradient)
            else:
                self.dense[name] = gradient


def take_total(name: str, shape: Sequence[int], sums: Sequence[GradientSum], device: str) -> tf.Tensor:
    """The whole gradient of one weight on `device`, added up in the order of `sums`, which give it up."""
    parts = [on_device(own.dense.pop(name), device) for own in sums if name in own.dense]
    slices = [piece for own in sums for piece in own.sparse.pop(name, ())]
    if slices:
        rows, indices = (tf.concat([on_device(piece[side], device) for piece in slices], 0) for side in (0, 1))
        parts.append(tf.raw_ops.UnsortedSegmentSum(data=rows, segment_ids=indices, num_segments=shape[0]))
    if not parts:
        return tf.zeros(shape)
    return parts[0] if len(parts) == 1 else tf.raw_ops.AddN(inputs=parts)

"""Sums gradients over micro-batches, replicas and the stages that share a weight."""

from __future__ import annotations

import abc
from itertools import chain, islice
from typing import Any, Sequence

import numpy as np
import tensorflow as tf

from pipetune.backends.cpu.arrays import aligned, as_tensor
from pipetune.backends.cpu.devices import on_device
from pipetune.backends.cpu.traced.programs import Program, once
from pipetune.model.blueprint import Parameter

_FEWEST_ROWS = 1024


class Addend(abc.ABC):
    """A gradient that is still to be computed."""

    shape: tuple[int, ...]

    @abc.abstractmethod
    def add_to(self, total: np.ndarray, *, overwrite: bool) -> None: ...


class GradientSum:
    """The sum on one stage of one replica. A table's gradient stays a list of rows until the update."""

    def __init__(self) -> None:
        self.dense: dict[str, tf.Tensor] = {}
        self.sparse: dict[str, list[tuple[tf.Tensor, tf.Tensor]]] = {}
        self.arrays: dict[str, np.ndarray] = {}  # from fused blocks
        # An addend is about as large as the activations that it replaces, so those of a lone micro-batch can wait
        # for the update. All replicas then add to one copy of the gradients, and any idle thread can do the work.
        self.may_put_off = False
        self.put_off: dict[str, list[Addend]] = {}

    def add(self, names: Sequence[str], gradients: Sequence[Any]) -> None:
        for name, gradient in zip(names, gradients):
            if isinstance(gradient, tuple):
                self.sparse.setdefault(name, []).append(gradient)
            elif isinstance(gradient, Addend) and self.may_put_off:
                self.put_off.setdefault(name, []).append(gradient)
            elif isinstance(gradient, Addend):
                is_first = name not in self.arrays
                if is_first:
                    self.arrays[name] = aligned(gradient.shape)
                gradient.add_to(self.arrays[name], overwrite=is_first)
            elif isinstance(gradient, np.ndarray):
                self.arrays[name] = self.arrays[name] + gradient if name in self.arrays else gradient
            elif name in self.dense:
                self.dense[name] = tf.raw_ops.AddV2(x=self.dense[name], y=gradient)
            else:
                self.dense[name] = gradient


def take_array(name: str, sums: Sequence[GradientSum], total: np.ndarray) -> bool:
    """Whether fused blocks gave anything for this weight. If so, `total` becomes its sum."""
    is_first = True
    for own in sums:
        if name in own.arrays:
            np.add(0 if is_first else total, own.arrays.pop(name), out=total)
            is_first = False
        for addend in own.put_off.pop(name, ()):
            addend.add_to(total, overwrite=is_first)
            is_first = False
    return not is_first


def _take_parts(name: str, shape: Sequence[int], sums: Sequence[GradientSum], device: str) -> list[tf.Tensor]:
    parts = [on_device(own.dense.pop(name), device) for own in sums if name in own.dense]
    if any(name in own.arrays or name in own.put_off for own in sums):
        array = aligned(shape)
        take_array(name, sums, array)
        parts.append(on_device(as_tensor(array), device))
    slices = [piece for own in sums for piece in own.sparse.pop(name, ())]
    if slices:
        rows, indices = (tf.concat([on_device(piece[side], device) for piece in slices], 0) for side in (0, 1))
        parts.append(tf.raw_ops.UnsortedSegmentSum(data=rows, segment_ids=indices, num_segments=shape[0]))
    return parts or [tf.zeros(shape)]


def take_totals(parameters: Sequence[Parameter], sums: Sequence[GradientSum], device: str) -> dict[str, tf.Tensor]:
    """The whole gradient of each weight on `device`, added up in the order of `sums`, which give them up."""
    parts = {p.name: _take_parts(p.name, p.shape, sums, device) for p in parameters}
    several = {name: own for name, own in parts.items() if len(own) > 1}
    counts = tuple(map(len, several.values()))

    def add(*tensors: tf.Tensor) -> list[tf.Tensor]:
        rest = iter(tensors)
        return [tf.add_n(list(islice(rest, count))) for count in counts]

    totals = {name: own[0] for name, own in parts.items()}
    if several:  # one call, since a small model would spend longer on a call per tensor than on the sums
        program = once(("sums", counts), lambda: Program(add, [tf.TensorSpec(None)] * sum(counts), xla=False))
        totals.update(zip(several, program(*chain.from_iterable(several.values()))))
    return totals


def take_rows(name: str, shape: Sequence[int], sums: Sequence[GradientSum], device: str) -> tf.IndexedSlices:
    """The same for a table that is only looked up: each row that was read, once.

    Rows of zeros round their number up to a power of two, because XLA compiles the update for each number anew.
    """
    slices = [piece for own in sums for piece in own.sparse.pop(name, ())]
    read, places = np.unique(np.concatenate([np.asarray(indices) for _, indices in slices]), return_inverse=True)
    indices = np.zeros(min(shape[0], max(_FEWEST_ROWS, 1 << (len(read) - 1).bit_length())), np.int32)
    indices[: len(read)] = read
    every_row = tf.concat([on_device(rows, device) for rows, _ in slices], 0)
    rows = tf.raw_ops.UnsortedSegmentSum(data=every_row, segment_ids=places, num_segments=len(indices))
    return tf.IndexedSlices(rows, tf.constant(indices), tf.constant(shape))
